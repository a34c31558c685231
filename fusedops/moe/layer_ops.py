"""The whole MoE layer after the router."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.gemm.decode_configs import AnyWeight, bytes_of, takes_floats
from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.formats.tensors import QuantizedWeight, supported_act_bits, unwrap_weight
from fusedops.moe import reference, sharding
from fusedops.moe.call import (
    ActBits,
    MoeCall,
    MoeGrads,
    MoeResult,
    SortedAssignments,
    empty_grads,
    empty_result,
    is_transposed,
)
from fusedops.moe.configs import is_decode
from fusedops.moe.layer_checks import (
    backward_flops,
    check_float_layer,
    check_layer_shapes,
    projection_flops,
)
from fusedops.moe.lora_ops import expert_lora, fused_moe_lora, fused_moe_quantized_lora
from fusedops.runtime.checks import (
    check_choice,
)
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import register
from fusedops.runtime.sharding import always_whole
from fusedops.runtime.trials import MAX_BYTES


def fused_moe(
    x: Tensor,
    w_gate_up: Tensor | QuantizedWeight,
    w_down: Tensor | QuantizedWeight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    act_bits: int | None = None,
    gate_up_lora: tuple[Tensor, Tensor] | None = None,
    down_lora: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Send each token through its experts' gated MLPs, and add their weighted outputs.

    No token is dropped, and nothing is read on the host. Every float tensor gets its gradient.
    Quantized experts are frozen, and the gradients go straight through them.

    Args:
        x: [T, H].
        w_gate_up: [E, 2I, H], gate first, with any strides. E is at most 1,024.
        w_down: [E, H, I], with any strides. Both are tensors, or both are `QuantizedWeight`.
        weights: [T, k].
        ids: [T, k]. An id outside [0, E) skips its assignment. k is at most 1,024, and T k at
            most 2 ** 30.
        activation: ``"silu"``, ``"gelu"``, ``"gelu_tanh"``, or ``"gpt_oss"``: the clamped gate
            (clamp(up, -7, 7) + 1) * g * sigmoid(1.702 g), where g = min(gate, 7).
        gate_up_bias: [E, 2I].
        down_bias: [E, H], added before the routing weight multiplies.
        interleaved: gate and up alternate along 2I, in the weight and in its bias.
        act_bits: for quantized experts, as in `quantized_linear`. ``None`` is what each weight
            was made for.
        gate_up_lora: (A [E, r, H], B [E, 2I, r]), in ``x``'s dtype. Each expert then acts as
            ``w + B @ A``, which is never formed. Multiply A by LoRA's scaling.
        down_lora: (A [E, r, I], B [E, H, r]), likewise.

    Returns:
        [T, H], in ``x``'s dtype.
    """
    x, call = autocast(x), MoeCall(weights, gate_up_bias, down_bias, ids, activation, interleaved)
    lora = (
        None if gate_up_lora is None and down_lora is None else expert_lora(gate_up_lora, down_lora)
    )
    floats = x, w_gate_up, w_down, weights, gate_up_bias, down_bias, *(lora or ())
    needs_grad = torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in floats)
    if isinstance(w_gate_up, QuantizedWeight) and isinstance(w_down, QuantizedWeight):
        bits = ActBits(act_bits_for(w_gate_up, act_bits), act_bits_for(w_down, act_bits))
        packed = unwrap_weight(w_gate_up), unwrap_weight(w_down)
        if lora is not None:
            return fused_moe_quantized_lora(x, *packed, call, lora, bits, needs_grad).y
        return _fused_moe_quantized(x, *packed, call, bits, needs_grad).y
    if isinstance(w_gate_up, QuantizedWeight) or isinstance(w_down, QuantizedWeight):
        raise TypeError("one of w_gate_up and w_down is quantized, expected both or neither")
    check_choice("act_bits", act_bits, (4, 8, 16, None))
    if lora is not None:
        return fused_moe_lora(x, autocast(w_gate_up), autocast(w_down), call, lora, needs_grad).y
    return _fused_moe(x, autocast(w_gate_up), autocast(w_down), call, needs_grad).y


def act_bits_for(weight: QuantizedWeight, act_bits: int | None) -> int:
    if act_bits is None:
        return weight.act_bits
    check_choice("act_bits", act_bits, supported_act_bits(weight))
    return act_bits


def _save(result: MoeResult, *arguments: Any) -> tuple[Any, ...]:
    *inputs, for_backward = arguments
    return *inputs, result.pre_activation if for_backward else None, result.assignments


def _backward(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    call: MoeCall,
    pre_activation: Tensor | None,
    assignments: SortedAssignments,
    grad_y: Tensor,
    needed: set[str],
) -> Grads:
    if pre_activation is None:  # the call was exported for inference
        result = _fused_moe(x, w_gate_up, w_down, call, True)
        pre_activation, assignments = result.pre_activation, result.assignments
    flags = [name in needed for name in MoeGrads._fields]
    transposed = {"w_gate_up": is_transposed(w_gate_up), "w_down": is_transposed(w_down)}
    grads = _fused_moe_backward(
        x,
        w_gate_up,
        w_down,
        call,
        pre_activation,
        assignments,
        grad_y,
        flags,
        list(transposed.values()),
    )._asdict()
    return {name: grads[name].mT if transposed.get(name) else grads[name] for name in needed}


def _fake_backward(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, pre_activation: Tensor,
    assignments: SortedAssignments, grad_y: Tensor, needed: Sequence[bool],
    transposed: Sequence[bool],
) -> MoeGrads:  # fmt: skip
    gate_up, down = (w.mT if t else w for w, t in zip((w_gate_up, w_down), transposed, strict=True))
    return empty_grads(x, gate_up, down, call, needed)


def _suits_decode_gemm(
    facts: DeviceFacts,
    x: Tensor,
    w_gate_up: AnyWeight,
    w_down: AnyWeight,
    call: MoeCall,
    *rest: Any,
) -> bool:
    """It keeps no pre-activation, can't follow each expert's act-order, and needs a trial."""
    (num_tokens, top_k), num_experts, weights = call.ids.shape, w_down.shape[0], (w_gate_up, w_down)
    for_backward = rest[-1]
    return (
        is_decode(num_tokens, top_k, num_experts)
        and not for_backward
        and all(takes_floats(facts, x, w) and getattr(w, "order", None) is None for w in weights)
        and sum(map(bytes_of, weights)) <= num_experts * MAX_BYTES // 2
    )


_fused_moe = register(
    Op(
        "_fused_moe",
        reference.fused_moe,
        [
            Implementation(
                "fusedops.moe.kernels.sm80_decode_trials:fused_moe",
                _suits_decode_gemm,
                is_interpretable=False,
            ),
            Implementation("fusedops.moe.kernels.layer:fused_moe"),
        ],
        fake=lambda x, w_gate_up, w_down, call, for_backward: empty_result(
            x, w_gate_up, call, for_backward
        ),
        check=lambda x, w_gate_up, w_down, call, for_backward: check_float_layer(
            x, w_gate_up, w_down, call
        ),
        flops=lambda x, w_gate_up, w_down, call, for_backward: 3 * projection_flops(w_down, call),
        gradient=Gradient(_save, _backward, num_outputs=1),
        sharding=sharding.fused_moe,
    )
)

# The gradient of a transposed weight comes transposed.
_fused_moe_backward = register(
    Op(
        "_fused_moe_backward",
        reference.fused_moe_backward,
        [Implementation("fusedops.moe.kernels.layer:fused_moe_backward")],
        fake=_fake_backward,
        flops=lambda x, w_gate_up, w_down, call, *rest: backward_flops(w_down, call, rest[-2]),
        is_backward=True,
        sharding=always_whole,
    )
)


def _save_quantized(result: MoeResult, x: Tensor, *arguments: Any) -> tuple[Any, ...]:
    *inputs, for_backward = arguments
    # Frozen weights need no x, except to run forward again.
    saved = (None, result.pre_activation) if for_backward else (x, None)
    return *inputs, *saved, result.assignments


def _backward_quantized(
    w_gate_up: PackedWeight,
    w_down: PackedWeight,
    call: MoeCall,
    bits: ActBits,
    x: Tensor,
    pre_activation: Tensor | None,
    assignments: SortedAssignments,
    grad_y: Tensor,
    needed: set[str],
) -> Grads:
    if pre_activation is None:  # the call was exported for inference
        result = _fused_moe_quantized(x, w_gate_up, w_down, call, bits, True)
        pre_activation, assignments = result.pre_activation, result.assignments
    flags = [name in needed for name in MoeGrads._fields]
    return _fused_moe_quantized_backward(
        grad_y, w_gate_up, w_down, call, pre_activation, assignments, flags
    )._asdict()


_fused_moe_quantized = register(
    Op(
        "_fused_moe_quantized",
        reference.fused_moe_quantized,
        [
            Implementation(
                "fusedops.moe.kernels.sm80_decode_trials:fused_moe_quantized",
                _suits_decode_gemm,
                is_interpretable=False,
            ),
            Implementation("fusedops.moe.kernels.layer:fused_moe_quantized"),
        ],
        fake=lambda x, w_gate_up, w_down, call, bits, for_backward: empty_result(
            x, w_gate_up, call, for_backward
        ),
        check=lambda x, w_gate_up, w_down, call, bits, for_backward: check_layer_shapes(
            x, w_gate_up, w_down, call
        ),
        flops=lambda x, w_gate_up, w_down, call, bits, for_backward: (
            3 * projection_flops(w_down, call)
        ),
        gradient=Gradient(_save_quantized, _backward_quantized, num_outputs=1),
    )
)

_fused_moe_quantized_backward = register(
    Op(
        "_fused_moe_quantized_backward",
        reference.fused_moe_quantized_backward,
        [Implementation("fusedops.moe.kernels.layer:fused_moe_quantized_backward")],
        # A frozen weight's gradient is never needed, so grad_y stands in for both weights.
        fake=lambda grad_y, w_gate_up, w_down, call, pre_activation, assignments, needed: (
            empty_grads(grad_y, grad_y, grad_y, call, needed)
        ),
        flops=lambda grad_y, w_gate_up, w_down, call, pre_activation, assignments, needed: (
            backward_flops(w_down, call, needed)
        ),
        is_backward=True,
    )
)
