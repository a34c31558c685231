"""The expert layer as launches. Forward takes four: sort, gate and up, down, combine."""

from typing import Any

from torch import Tensor

from fusedops.moe.call import Int4Parts, Layer, SortedSlots, split_layer
from fusedops.moe.configs import row_class
from fusedops.moe.kernels.activation_grad import activation_grad
from fusedops.moe.kernels.bias_grad import bias_grad
from fusedops.moe.kernels.combine import combine
from fusedops.moe.kernels.gate_up import gate_up
from fusedops.moe.kernels.grouped_gemm import multiply_groups
from fusedops.moe.kernels.operands import Operands, float_operands, int4_operands
from fusedops.moe.kernels.routing_weight_grad import routing_weight_grad
from fusedops.moe.kernels.sort import sort_slots
from fusedops.moe.kernels.weight_grad import weight_grad


def fused_moe(*args: Any) -> tuple[Tensor, ...]:
    layer, (for_backward,) = split_layer(args)
    x, rows = layer.x, _row_class(layer)
    slots = sort_slots(layer.ids, len(layer.w_down))
    kept = x.new_empty(layer.ids.numel() if for_backward else 0, layer.w_gate_up.shape[1])
    operands = float_operands(x, layer.w_gate_up, rows, is_gathered=True)
    hidden = gate_up(operands, layer, slots, kept if for_backward else None)
    operands = float_operands(hidden, layer.w_down, rows, has_bias=layer.down_bias is not None)
    return _down(operands, hidden, layer, slots), kept, *slots


def fused_moe_int4(*args: Any) -> Tensor:
    """Each product's input is quantized in one more launch."""
    layer, (*parts, bits) = split_layer(args)
    slots, rows = sort_slots(layer.ids, len(layer.w_down)), _row_class(layer)
    operands = int4_operands(layer.x, layer.w_gate_up, Int4Parts(*parts[:5]), bits, rows)
    hidden = gate_up(operands, layer, slots)
    operands = int4_operands(hidden, layer.w_down, Int4Parts(*parts[5:]), bits, rows)
    return _down(operands, hidden, layer, slots)


def fused_moe_backward(*args: Any) -> tuple[Tensor, ...]:
    layer, (pre_activation, *order, grad_y, needed, transposed) = split_layer(args)
    wanted = [name for name, is_needed in zip(Layer._fields, needed, strict=False) if is_needed]
    slots, rows, top_k = SortedSlots(*order), _row_class(layer), layer.ids.shape[1]
    if grad_y.stride(-1) != 1:
        grad_y = grad_y.contiguous()  # once, for the four kernels that read it
    with_pre = not {"x", "w_gate_up", "gate_up_bias"}.isdisjoint(wanted)
    grad_pre, hidden, terms = activation_grad(
        layer, slots, pre_activation, grad_y, rows, with_pre, "w_down" in wanted
    )

    def matrix_grad(by_row: Tensor, by_token: Tensor, tokens_first: bool) -> Tensor:
        left, right = (by_token, by_row) if tokens_first else (by_row, by_token)
        side = "left" if tokens_first else "right"
        return weight_grad(left, right, slots.offsets, side, slots.slot_of_row, max(top_k, 1))

    grads: dict[str, Tensor] = {}
    if hidden is not None:
        grads["w_down"] = matrix_grad(hidden, grad_y, not transposed[1])
        del hidden
    if grad_pre is not None and "x" in wanted:
        operands = float_operands(grad_pre, layer.w_gate_up.mT, rows)
        by_row = multiply_groups(operands, None, slots.offsets, grad_pre)
        grads["x"] = combine(by_row, slots.row_of_slot.view(layer.ids.shape), None)
        del by_row
    if grad_pre is not None and "w_gate_up" in wanted:
        grads["w_gate_up"] = matrix_grad(grad_pre, layer.x, transposed[0])
    if "weights" in wanted:
        grads["weights"] = routing_weight_grad(layer, terms, grad_y)
    if grad_pre is not None and layer.gate_up_bias is not None and "gate_up_bias" in wanted:
        grads["gate_up_bias"] = bias_grad(grad_pre, slots, None, layer.gate_up_bias.dtype)
    if layer.down_bias is not None and "down_bias" in wanted:
        grads["down_bias"] = bias_grad(grad_y, slots, layer.weights, layer.down_bias.dtype)
    return tuple(grads.get(name, grad_y.new_empty(0)) for name in Layer._fields[: len(needed)])


def _row_class(layer: Layer) -> int:
    return row_class(layer.ids.numel(), len(layer.w_down), len(layer.x))


def _down(operands: Operands, hidden: Tensor, layer: Layer, slots: SortedSlots) -> Tensor:
    expert_out = multiply_groups(operands, layer.down_bias, slots.offsets, hidden)
    return combine(expert_out, slots.row_of_slot.view(layer.ids.shape), layer.weights)
