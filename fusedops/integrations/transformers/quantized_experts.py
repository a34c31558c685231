"""The module that takes the place of a transformers model's experts when they are quantized."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.gemm.formats.frozen import FrozenWeight
from fusedops.gemm.ops import QuantizedWeight
from fusedops.moe.ops import fused_moe


class QuantizedExperts(nn.Module):
    """Frozen experts under `fused_moe`. Gradients reach the input, the router and the biases."""

    packed_names = ("gate_up_proj", "down_proj")
    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        original: Any,
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        activation: str,
    ) -> None:
        super().__init__()
        self.activation, self.num_experts = activation, gate_up.shape[0]
        self.float_parameter_names = [name for name, _ in original.named_parameters(recurse=False)]
        # Not under the projections' own names, which PEFT would take for linear layers.
        self.packed_gate_up = FrozenWeight(gate_up, gate_up.act_bits)
        self.packed_down = FrozenWeight(down, down.act_bits)
        for name in ("gate_up_proj_bias", "down_proj_bias"):
            self.register_parameter(name, getattr(original, name) if original.has_bias else None)
        # For `dequantized`. In a tuple, so that its meta weights aren't parameters of ours.
        self._original = (original,)

    @property
    def gate_up_proj(self) -> QuantizedWeight:
        """[E, 2I, H], also for a family whose floats lie transposed."""
        return self.packed_gate_up.view()

    @property
    def down_proj(self) -> QuantizedWeight:
        """[E, H, I]."""
        return self.packed_down.view()

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **lora: Any
    ) -> Tensor:
        return fused_moe(
            hidden_states, self.gate_up_proj, self.down_proj, top_k_weights, top_k_index,
            activation=self.activation, interleaved=self.activation == "gpt_oss",
            gate_up_bias=self.gate_up_proj_bias, down_bias=self.down_proj_bias,
            act_bits=None, **lora,
        ).to(hidden_states.dtype)  # fmt: skip

    def dequantized(self, dtype: torch.dtype) -> Any:
        """Return the model's own experts module, with the values that the codes stand for."""
        (experts,) = self._original
        for name in self.packed_names:
            weight = getattr(self, name).dequantize().to(dtype)
            weight = weight.mT.contiguous() if experts.is_transposed else weight
            setattr(experts, name, nn.Parameter(weight, requires_grad=False))
            if experts.has_bias:
                setattr(experts, f"{name}_bias", getattr(self, f"{name}_bias"))
        return experts
