"""Implements transformers' experts interface with `fused_moe`. The model keeps its router."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import _default_apply_gate
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from fusedops.integrations.transformers.activations import activation_name
from fusedops.integrations.transformers.dequantizing_experts import DequantizingExperts
from fusedops.integrations.transformers.quantized_experts import QuantizedExperts
from fusedops.moe.configs import MAX_EXPERTS
from fusedops.moe.ops import fused_moe
from fusedops.runtime.checks import FLOATS


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **lora: Any
) -> Tensor:
    """Run a MoE layer's experts on [T, H] tokens, given the router's top-k ids and weights."""
    if (activation := experts_activation(module)) is None:
        reason = why_unsupported(module)
        raise NotImplementedError(f'experts_implementation is "fusedops", and {reason}')
    gate_up, down = module.gate_up_proj, module.down_proj
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    return fused_moe(
        hidden_states, gate_up, down, top_k_weights, top_k_index,
        activation=activation,
        gate_up_bias=module.gate_up_proj_bias if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        interleaved=activation == "gpt_oss", **lora,
    ).to(hidden_states.dtype)  # fmt: skip


def runs_fused_moe(module: Any) -> bool:
    """Whether a call of this module ends in `fused_moe`, which then takes its adapters."""
    if isinstance(module, QuantizedExperts):
        return True
    return (
        hasattr(module, "is_concatenated") and module.config._experts_implementation == "fusedops"
    )


def why_unsupported(module: Any) -> str | None:
    """Return the reason why `fused_moe` can't run an experts module, or None if it can."""
    name = type(module).__name__
    if isinstance(module, QuantizedExperts):
        return "it is quantized, and runs fused_moe already"
    if isinstance(module, DequantizingExperts):
        return "it is quantized, and fused_moe can't run its family's experts"
    if not hasattr(module, "is_concatenated"):
        return f"{name} doesn't use transformers' experts interface"
    if experts_activation(module) is None:
        return f"{name} has a gate or an activation that fusedops doesn't"
    weight = module.gate_up_proj
    if weight.dtype not in FLOATS:
        return f"its weights are {weight.dtype}"
    return f"it has more than {MAX_EXPERTS} experts" if len(weight) > MAX_EXPERTS else None


def experts_activation(module: Any) -> str | None:
    """Return `fused_moe`'s name for an experts module's gate, if it has one."""
    gate = type(module)._apply_gate
    if not module.has_gate or "_apply_gate" in module.__dict__:
        return None
    if gate is GptOssExperts._apply_gate:
        return "gpt_oss" if module.alpha == 1.702 and module.limit == 7.0 else None
    return activation_name(getattr(module, "act_fn", None)) if gate is _default_apply_gate else None
