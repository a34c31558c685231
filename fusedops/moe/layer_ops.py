"""The whole expert layer."""

from typing import Any

import torch
from torch import Tensor

from fusedops.activation.reference import GATES
from fusedops.gemm.ops import Int4Weight
from fusedops.moe import reference
from fusedops.moe.call import (
    NUM_DIFFERENTIABLE,
    SCHEMA,
    Layer,
    int4_schema,
    is_transposed,
    split_layer,
)
from fusedops.moe.configs import MAX_EXPERTS
from fusedops.runtime.checks import (
    FLOATS,
    INDICES,
    check_choice,
    check_dtype,
    check_range,
    check_shape,
    check_types,
)
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import Gradient, Op, register


def fused_moe(
    x: Tensor,
    w_gate_up: Tensor | Int4Weight,
    w_down: Tensor | Int4Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    act_bits: int = 4,
) -> Tensor:
    """Send each token through its experts' gated MLPs, and add their weighted outputs.

    No token is dropped, and nothing is read on the host. Every float tensor gets its gradient,
    except that a layer of `Int4Weight` experts is for inference.

    Args:
        x: [T, H].
        w_gate_up: [E, 2I, H], gate first, with any strides. E is at most 1,024.
        w_down: [E, H, I], with any strides. Both are tensors, or both are `Int4Weight`.
        weights: [T, k].
        ids: [T, k]. An id outside [0, E) skips its slot.
        activation: ``"silu"``, ``"gelu"``, ``"gelu_tanh"``, or ``"gpt_oss"``: the clamped gate
            (clamp(up, -7, 7) + 1) * g * sigmoid(1.702 g), where g = min(gate, 7).
        gate_up_bias: [E, 2I].
        down_bias: [E, H], added before the routing weight multiplies.
        interleaved: gate and up alternate along 2I, in the weight and in its bias.
        act_bits: 4 or 8, for `Int4Weight` experts.

    Returns:
        [T, H], in ``x``'s dtype.
    """
    check_choice("act_bits", act_bits, (4, 8))
    x, rest = autocast(x), (weights, gate_up_bias, down_bias, ids, activation, interleaved)
    if isinstance(w_gate_up, Int4Weight) and isinstance(w_down, Int4Weight):
        check_types({"x": "Tensor"}, [x])
        _check_weight_shapes(x, w_gate_up, w_down)
        parts = (*_parts(w_gate_up), *_parts(w_down))
        return _fused_moe_int4(x, w_gate_up._codes, w_down._codes, *rest, *parts, act_bits)
    if isinstance(w_gate_up, Int4Weight) or isinstance(w_down, Int4Weight):
        raise TypeError("one of w_gate_up and w_down is an Int4Weight, expected both or neither")
    args = (x, autocast(w_gate_up), autocast(w_down), *rest)
    needs_grad = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
    return _fused_moe(*args, needs_grad)[0]


def _parts(weight: Int4Weight) -> tuple[Any, ...]:
    return (
        weight._row_scales,
        weight._group_scales,
        weight._smoothing,
        weight.group_size,
        weight._rotation,
    )


def _check_weight_shapes(x: Tensor, w_gate_up: Any, w_down: Any) -> None:
    check_shape("x", x, T=None, H=None)
    check_shape("w_down", w_down, E=None, H=x.shape[1], I=None)
    num_experts, hidden, width = w_down.shape
    check_range("w_down's last dimension I", width, 1)
    check_shape("w_gate_up", w_gate_up, E=num_experts, twice_I=2 * width, H=hidden)


def _check_routing(*args: Any) -> None:
    """All but the experts' weights, of which it reads only what codes also have: E and the rows."""
    layer, _ = split_layer(args)
    (num_tokens, hidden), (num_experts, rows) = layer.x.shape, layer.w_gate_up.shape[:2]
    check_dtype("x", layer.x, FLOATS)
    check_range("the number of experts", num_experts, 0, MAX_EXPERTS)
    check_shape("ids", layer.ids, T=num_tokens, k=None)
    check_dtype("ids", layer.ids, INDICES)
    check_shape("weights", layer.weights, T=num_tokens, k=layer.ids.shape[1])
    check_dtype("weights", layer.weights, FLOATS)
    check_choice("activation", layer.activation, GATES)
    if layer.gate_up_bias is not None:
        check_shape("gate_up_bias", layer.gate_up_bias, E=num_experts, twice_I=rows)
        check_dtype("gate_up_bias", layer.gate_up_bias, FLOATS)
    if layer.down_bias is not None:
        check_shape("down_bias", layer.down_bias, E=num_experts, H=hidden)
        check_dtype("down_bias", layer.down_bias, FLOATS)


def _check(x: Tensor, w_gate_up: Tensor, w_down: Tensor, *rest: Any) -> None:
    _check_weight_shapes(x, w_gate_up, w_down)
    _check_routing(x, w_gate_up, w_down, *rest)
    check_dtype("w_gate_up", w_gate_up, (x.dtype,))
    check_dtype("w_down", w_down, (x.dtype,))


def _fake(*args: Any) -> tuple[Tensor, ...]:
    layer, (for_backward,) = split_layer(args)
    x, (num_experts, columns, _), slots = layer.x, layer.w_gate_up.shape, layer.ids.numel()
    indices = (x.new_empty(size, dtype=torch.int32) for size in (num_experts, slots, slots))
    return x.new_empty(x.shape), x.new_empty(slots if for_backward else 0, columns), *indices


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, activation, interleaved, ctx.has_pre_activation = inputs
    ctx.options = activation, interleaved
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    # Otherwise autograd would fill a tensor of zeros as large as the pre-activation.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_y: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_y is None:
        return (None,) * len(ctx.needs_input_grad)
    tensors = ctx.saved_tensors
    layer, kept = Layer._make((*tensors[:-4], *ctx.options)), tensors[-4:]
    if not ctx.has_pre_activation:  # the call was exported for inference
        kept = _fused_moe(*layer, True)[1:]
    needed = ctx.needs_input_grad
    transposed = [is_transposed(layer.w_gate_up), is_transposed(layer.w_down)]
    grads = _fused_moe_backward(*layer, *kept, grad_y, needed[:NUM_DIFFERENTIABLE], transposed)
    return tuple(
        _flipped(grads[index], index, transposed) if is_needed else None
        for index, is_needed in enumerate(needed)
    )


def _flipped(tensor: Tensor, argument: int, transposed: list[bool]) -> Tensor:
    return tensor.mT if argument in (1, 2) and transposed[argument - 1] else tensor


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    *_, needed, transposed = args
    return tuple(
        args[index].new_empty(_flipped(args[index], index, transposed).shape)
        if is_needed
        else args[0].new_empty(0)
        for index, is_needed in enumerate(needed)
    )


def _projection_flops(*args: Any) -> int:
    """Of one of an expert's three matrices, with no slot skipped."""
    layer, _ = split_layer(args)
    return layer.ids.numel() * layer.w_gate_up.shape[1] * layer.x.shape[1]


def _backward_flops(*args: Any) -> int:
    for_x, for_gate_up, for_down, *_ = args[-2]
    return (1 + 2 * for_x + 2 * for_gate_up + for_down) * _projection_flops(*args)


# Beside y it returns what backward keeps: the pre-activation if asked, and the sorted slots.
_fused_moe = register(
    Op(
        f"_fused_moe({SCHEMA}, bool for_backward) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        reference=reference.fused_moe,
        kernel="fusedops.moe.kernels.layer:fused_moe",
        fake=_fake,
        check=_check,
        flops=lambda *args: 3 * _projection_flops(*args),
        gradient=Gradient(_save, _backward),
    )
)

# A gradient for each of the layer's float tensors. Those that aren't needed are empty, and
# those of transposed weights come transposed.
_fused_moe_backward = register(
    Op(
        f"_fused_moe_backward({SCHEMA}, Tensor pre_activation, Tensor offsets, Tensor slot_of_row,"
        " Tensor row_of_slot, Tensor grad_y, bool[] needed, bool[] transposed)"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
        reference=reference.fused_moe_backward,
        kernel="fusedops.moe.kernels.layer:fused_moe_backward",
        fake=_fake_backward,
        flops=_backward_flops,
    )
)

_fused_moe_int4 = register(
    Op(
        f"_fused_moe_int4({SCHEMA}, {int4_schema('gate_up')}, {int4_schema('down')}, int act_bits)"
        " -> Tensor",
        reference=reference.fused_moe_int4,
        kernel="fusedops.moe.kernels.layer:fused_moe_int4",
        fake=lambda x, *_: x.new_empty(x.shape),
        check=_check_routing,
        flops=lambda *args: 3 * _projection_flops(*args),
    )
)
