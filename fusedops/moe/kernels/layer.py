"""The MoE layer as launches: the sort, the gate/up GEMM, the down GEMM and the combine."""

from collections.abc import Callable, Sequence

from torch import Tensor

from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.kernels.dequantize import dequantize
from fusedops.moe.call import ActBits, MoeCall, MoeGrads, MoeResult, SortedAssignments
from fusedops.moe.configs import choose_block_m, is_decode
from fusedops.moe.kernels import decode
from fusedops.moe.kernels.activation_grad import activation_grad
from fusedops.moe.kernels.bias_grad import bias_grad
from fusedops.moe.kernels.combine import combine
from fusedops.moe.kernels.gate_up import gate_up
from fusedops.moe.kernels.grouped_gemm import launch_grouped_gemm
from fusedops.moe.kernels.operands import Operands, float_operands, quantized_operands
from fusedops.moe.kernels.routing_weight_grad import routing_weight_grad
from fusedops.moe.kernels.sort import sort_assignments
from fusedops.moe.kernels.weight_grad import weight_grad


def fused_moe(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, for_backward: bool
) -> MoeResult:
    max_rows = choose_block_m(call.ids.numel(), len(w_down), len(x))
    has_halves, has_bias = not call.interleaved, call.down_bias is not None
    return _forward(
        x,
        lambda x: float_operands(x, w_gate_up, max_rows, is_gathered=True, has_halves=has_halves),
        lambda hidden: float_operands(hidden, w_down, max_rows, has_bias=has_bias),
        call, for_backward,
    )


def fused_moe_quantized(
    x: Tensor, w_gate_up: PackedWeight, w_down: PackedWeight, call: MoeCall, bits: ActBits,
    for_backward: bool,
) -> MoeResult:
    """Except in decode, each GEMM's input is quantized in one more launch."""
    (num_tokens, top_k), num_experts = call.ids.shape, w_down.shape[0]
    max_rows = choose_block_m(num_tokens * top_k, num_experts, num_tokens)
    tiling = max_rows, is_decode(num_tokens, top_k, num_experts)
    return _forward(
        x, lambda x: quantized_operands(x, w_gate_up, bits.gate_up_bits, *tiling),
        lambda hidden: quantized_operands(hidden, w_down, bits.down_bits, *tiling),
        call, for_backward,
    )


def _forward(
    x: Tensor, gate_up_operands: Callable[[Tensor], Operands],
    down_operands: Callable[[Tensor], Operands], call: MoeCall, for_backward: bool,
) -> MoeResult:
    operands = gate_up_operands(x)
    num_experts, gate_up_size = operands.spec.EXPERTS.value, operands.spec.N.value
    pre_activation = x.new_empty(call.ids.numel() if for_backward else 0, gate_up_size)
    saved = pre_activation if for_backward else None
    if is_decode(len(x), call.ids.shape[1], num_experts):
        hidden, assignments = decode.sort_and_gate_up(operands, x, call, saved)
        y = decode.down_and_combine(down_operands(hidden), hidden, call, assignments)
    else:
        assignments = sort_assignments(call.ids, num_experts)
        hidden = gate_up(operands, x, call, assignments, saved)
        operands = down_operands(hidden)
        expert_out = launch_grouped_gemm(operands, call.down_bias, assignments.offsets, hidden)
        y = combine(expert_out, assignments.row_of_assignment.view(call.ids.shape), call.weights)
    return MoeResult(y, pre_activation, *assignments)


def fused_moe_quantized_backward(
    grad_y: Tensor, w_gate_up: PackedWeight, w_down: PackedWeight, call: MoeCall,
    pre_activation: Tensor, assignments: SortedAssignments, needed: Sequence[bool],
) -> MoeGrads:
    """The layer's experts are dequantized into scratch, for the float kernels."""
    gate_up, down = (dequantize(w, grad_y) for w in (w_gate_up, w_down))
    # Only the weights' own gradients would read x.
    return fused_moe_backward(
        grad_y, gate_up, down, call, pre_activation, assignments, grad_y, needed, (False, False)
    )


def fused_moe_backward(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, pre_activation: Tensor,
    assignments: SortedAssignments, grad_y: Tensor, needed: Sequence[bool],
    transposed: Sequence[bool],
) -> MoeGrads:
    needs, (gate_up_is_transposed, down_is_transposed) = MoeGrads(*needed), transposed
    max_rows, top_k = choose_block_m(call.ids.numel(), len(w_down), len(x)), call.ids.shape[1]
    if grad_y.stride(-1) != 1:
        grad_y = grad_y.contiguous()  # once, for the four kernels that read it
    grad_pre, hidden, terms = activation_grad(
        w_down, call, assignments, pre_activation, grad_y, max_rows,
        needs_grad_pre=needs.x or needs.w_gate_up or needs.gate_up_bias, needs_hidden=needs.w_down,
    )

    def matrix_grad(by_row: Tensor, by_token: Tensor, tokens_first: bool) -> Tensor:
        left, right = (by_token, by_row) if tokens_first else (by_row, by_token)
        side = "left" if tokens_first else "right"
        offsets, assignment_of_row, _ = assignments
        return weight_grad(left, right, offsets, side, assignment_of_row, max(top_k, 1))

    grads: dict[str, Tensor] = {}
    if hidden is not None:
        grads["w_down"] = matrix_grad(hidden, grad_y, not down_is_transposed)
        del hidden
    if grad_pre is not None and needs.x:
        operands = float_operands(grad_pre, w_gate_up.mT, max_rows)
        by_row = launch_grouped_gemm(operands, None, assignments.offsets, grad_pre)
        grads["x"] = combine(by_row, assignments.row_of_assignment.view(call.ids.shape), None)
        del by_row
    if grad_pre is not None and needs.w_gate_up:
        grads["w_gate_up"] = matrix_grad(grad_pre, x, gate_up_is_transposed)
    if needs.weights:
        grads["weights"] = routing_weight_grad(call, len(w_down), terms, grad_y)
    if grad_pre is not None and call.gate_up_bias is not None and needs.gate_up_bias:
        grads["gate_up_bias"] = bias_grad(grad_pre, assignments, None, call.gate_up_bias.dtype)
    if call.down_bias is not None and needs.down_bias:
        grads["down_bias"] = bias_grad(grad_y, assignments, call.weights, call.down_bias.dtype)
    return MoeGrads(*(grads.get(name, grad_y.new_empty(0)) for name in MoeGrads._fields))
