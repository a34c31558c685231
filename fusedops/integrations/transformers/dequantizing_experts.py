"""Holds packed the experts that `fused_moe` can't run, and dequantizes them for each call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from fusedops.gemm.ops import FrozenWeight, QuantizedWeight

# A weight's name, and a function for what an adapter adds to it.
Delta = tuple[str, Callable[[], Tensor]]


class DequantizingExperts(nn.Module):
    """Runs the model's own experts module. Backward runs it again, so no floats are kept.

    The weights keep the names and the shapes that they have in floats.
    """

    def __init__(self, original: Any, weights: Mapping[str, QuantizedWeight]) -> None:
        super().__init__()
        # In a tuple, so that its meta weights aren't parameters of ours.
        self._original = (original,)
        self.packed = nn.ModuleDict(
            {f"{name}_codes": FrozenWeight(w, 16) for name, w in weights.items()}
        )
        self.packed_names = tuple(weights)
        self.float_parameter_names = [name for name, _ in original.named_parameters()]
        for name, parameter in original.named_parameters():
            if name not in weights:
                self.register_parameter(name, parameter)

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        if name in own.get("packed_names", ()):
            return own["_modules"]["packed"][f"{name}_codes"].view()
        if name in (settings := vars(own["_original"][0]) if "_original" in own else {}):
            return settings[name]
        return super().__getattr__(name)

    def forward(self, x: Tensor, *args: Any, deltas: Sequence[Delta] = (), **options: Any) -> Any:
        def run(x: Tensor, *args: Any) -> Any:
            weights = self._floats(x.dtype)
            for name, delta in deltas:
                weights[name] = weights[name] + delta().to(x.dtype)
            return functional_call(
                self._original[0].train(self.training), weights, (x, *args), options
            )

        return checkpoint(run, x, *args, use_reentrant=False)

    def dequantized(self, dtype: torch.dtype) -> Any:
        """Return the model's own experts module, with the values that the codes stand for."""
        (experts,) = self._original
        for name, weight in self._floats(dtype).items():
            is_packed = name in self.packed_names
            setattr(experts, name, nn.Parameter(weight, False) if is_packed else weight)
        return experts

    def _floats(self, dtype: torch.dtype) -> dict[str, Any]:
        floats = {name: getattr(self, name) for name in self.float_parameter_names}
        for name in self.packed_names:
            packed = floats[name]
            floats[name] = torch.empty(packed.shape, dtype=dtype, device=packed.device)
            for expert in range(count := packed.shape[0]):  # so that little is in fp32 at once
                floats[name][expert] = packed.shard(0, expert, count).dequantize()[0]
        return floats
