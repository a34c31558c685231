"""Runs PEFT's LoRA on experts inside `fused_moe`, where PEFT would add B A to a copy of the weight.

PEFT has no hook for an adapter on a parameter, so two of its methods are wrapped. Its layers and
their parameters stay its own, and so does the format that they are saved in.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn

from fusedops.integrations.transformers.dequantizing_experts import DequantizingExperts
from fusedops.integrations.transformers.experts import runs_fused_moe
from fusedops.integrations.transformers.quantized_experts import QuantizedExperts

# The keyword of `fused_moe` that takes each parameter's adapters.
_KEYWORDS = {"gate_up_proj": "gate_up_lora", "down_proj": "down_lora"}


@functools.cache
def register() -> None:
    merging_forward, inject_adapter = ParamWrapper.forward, BaseTuner.inject_adapter

    def forward(self: Any, x: Tensor, *args: Any, **options: Any) -> Any:
        names = [name for name in self.active_adapters if name in self.lora_A]
        is_applied = names and not (self.disable_adapters or self.merged)
        if not is_applied or options.get("adapter_names") is not None:
            return merging_forward(self, x, *args, **options)
        base, parameter = self.get_base_layer(), self.parameter_name
        if isinstance(base, DequantizingExperts) and parameter in base.packed_names:
            own = [(parameter, functools.partial(self.get_delta_weight, name)) for name in names]
            options["deltas"] = [*options.get("deltas", ()), *own]
        elif parameter in _KEYWORDS and runs_fused_moe(base):
            options[_KEYWORDS[parameter]] = _factors(self, names, x.dtype)
        else:
            return merging_forward(self, x, *args, **options)
        options.pop("adapter_names", None)
        return self.base_layer(x, *args, **options)

    @functools.wraps(inject_adapter)
    def inject_into_packed_experts(self: Any, model: nn.Module, *args: Any, **options: Any) -> Any:
        with _listing_packed_experts(model):
            return inject_adapter(self, model, *args, **options)

    ParamWrapper.forward = forward  # type: ignore[method-assign]
    BaseTuner.inject_adapter = inject_into_packed_experts  # type: ignore[method-assign]


def _factors(wrapper: Any, names: list[str], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A [E, r, K], times the scaling, and B [E, N, r]. Several adapters lie side by side in r."""
    all_a, all_b = [], []
    for name in names:
        # PEFT stores A as [E r, K] and B as [N, r E], whichever way the weight lies.
        a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
        b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts))
        all_a.append((a * wrapper.scaling[name]).to(dtype))
        all_b.append(b.permute(2, 0, 1).to(dtype).contiguous())
    if len(names) == 1:
        return all_a[0], all_b[0]
    return torch.cat(all_a, dim=1), torch.cat(all_b, dim=2)


@contextlib.contextmanager
def _listing_packed_experts(model: nn.Module) -> Iterator[None]:
    """Show PEFT, which finds its targets by name, the parameters that float experts would have.

    Their order decides how its wrappers nest, and so the keys in a saved adapter.
    """
    packed = [
        each for each in model.modules() if isinstance(each, QuantizedExperts | DequantizingExperts)
    ]
    for experts in packed:
        own = experts._parameters
        empty = torch.empty(0, device=getattr(experts, experts.packed_names[0]).device)
        experts._parameters = {
            name: own[name] if name in own else nn.Parameter(empty, False)
            for name in experts.float_parameter_names
        } | own
    try:
        yield
    finally:
        for experts in packed:
            for name in experts.packed_names:
                experts._parameters.pop(name, None)
