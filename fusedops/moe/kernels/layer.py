"""The MoE layer as launches: the sort, the gate/up GEMM, the down GEMM and the combine."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.kernels.dequantize import dequantize
from fusedops.moe.call import (
    NO_LORA,
    ActBits,
    ExpertLora,
    LoraGrads,
    MoeCall,
    MoeGrads,
    MoeResult,
    SortedAssignments,
)
from fusedops.moe.configs import choose_block_m, is_decode, lora_grad_config
from fusedops.moe.kernels import decode, float_gemms, quantized_gemms
from fusedops.moe.kernels.bias_grad import bias_grad
from fusedops.moe.kernels.combine import combine
from fusedops.moe.kernels.lora import Expansion, expansion_of, shrink
from fusedops.moe.kernels.operands import Operands, float_operands, quantized_operands
from fusedops.moe.kernels.routing_weight_grad import routing_weight_grad
from fusedops.moe.kernels.sort import sort_assignments
from fusedops.moe.kernels.weight_grad import weight_grad


def fused_moe(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, for_backward: bool
) -> MoeResult:
    return fused_moe_lora(x, w_gate_up, w_down, call, NO_LORA, for_backward)


def fused_moe_lora(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, lora: ExpertLora,
    for_backward: bool,
) -> MoeResult:
    max_rows = choose_block_m(call.ids.numel(), len(w_down), len(x))
    if _takes_decode_kernels(call, len(w_down), lora):
        operands = float_operands(
            x, w_gate_up, max_rows, is_gathered=True, has_halves=not call.interleaved
        )
        down_operands = partial(float_operands, w=w_down, max_rows=max_rows)
        return _decode(x, operands, down_operands, call, for_backward)
    return _forward(
        x, w_gate_up.shape, call, lora,
        lambda assignments, expansion: float_gemms.gate_up(
            x, w_gate_up, call, assignments, for_backward, max_rows, expansion
        ),
        lambda hidden, offsets, expansion: float_gemms.sorted_gemm(
            hidden, w_down, call.down_bias, offsets, max_rows, expansion
        ),
    )


def fused_moe_quantized(
    x: Tensor, w_gate_up: PackedWeight, w_down: PackedWeight, call: MoeCall, bits: ActBits,
    for_backward: bool,
) -> MoeResult:
    return fused_moe_quantized_lora(x, w_gate_up, w_down, call, NO_LORA, bits, for_backward)


def fused_moe_quantized_lora(
    x: Tensor, w_gate_up: PackedWeight, w_down: PackedWeight, call: MoeCall, lora: ExpertLora,
    bits: ActBits, for_backward: bool,
) -> MoeResult:
    max_rows = choose_block_m(call.ids.numel(), w_down.shape[0], len(x))
    if _takes_decode_kernels(call, w_down.shape[0], lora):
        operands = quantized_operands(x, w_gate_up, bits.gate_up_bits, max_rows)
        down_operands = partial(
            quantized_operands, w=w_down, act_bits=bits.down_bits, max_rows=max_rows
        )
        return _decode(x, operands, down_operands, call, for_backward)
    return _forward(
        x, w_gate_up.shape, call, lora,
        lambda assignments, expansion: quantized_gemms.gate_up(
            x, w_gate_up, bits.gate_up_bits, call, assignments, for_backward, max_rows, expansion
        ),
        lambda hidden, offsets, expansion: quantized_gemms.down(
            hidden, w_down, bits.down_bits, call.down_bias, offsets, max_rows, expansion
        ),
    )


def _takes_decode_kernels(call: MoeCall, num_experts: int, lora: ExpertLora) -> bool:
    # An adapter's rows are shrunk before the GEMM that would sort them.
    num_tokens, top_k = call.ids.shape
    return lora.gate_up_a is lora.down_a is None and is_decode(num_tokens, top_k, num_experts)


def _decode(
    x: Tensor, operands: Operands, down_operands: Callable[[Tensor], Operands], call: MoeCall,
    for_backward: bool,
) -> MoeResult:
    pre_activation = x.new_empty(call.ids.numel() if for_backward else 0, operands.spec.N.value)
    saved = pre_activation if for_backward else None
    hidden, assignments = decode.sort_and_gate_up(operands, x, call, saved)
    y = decode.down_and_combine(down_operands(hidden), hidden, call, assignments)
    return MoeResult(y, pre_activation, *assignments)


def _forward(
    x: Tensor, gate_up_shape: Sequence[int], call: MoeCall, lora: ExpertLora,
    gate_up_gemm: Callable[[SortedAssignments, Expansion | None], tuple[Tensor, Tensor | None]],
    down_gemm: Callable[[Tensor, Tensor, Expansion | None], Tensor],
) -> MoeResult:
    num_experts, gate_up_size, _ = gate_up_shape
    assignments = sort_assignments(call.ids, num_experts)
    expansion = _expansion(x, lora.gate_up_a, lora.gate_up_b, call, assignments, by_token=True)
    hidden, pre_activation = gate_up_gemm(assignments, expansion)
    expansion = _expansion(hidden, lora.down_a, lora.down_b, call, assignments)
    expert_out = down_gemm(hidden, assignments.offsets, expansion)
    y = combine(expert_out, assignments.row_of_assignment.view(call.ids.shape), call.weights)
    if pre_activation is None:
        pre_activation = x.new_empty(0, gate_up_size)
    return MoeResult(y, pre_activation, *assignments)


def _expansion(
    x: Tensor, first: Tensor | None, second: Tensor | None, call: MoeCall,
    assignments: SortedAssignments, by_token: bool = False,
) -> Expansion | None:
    """What adds x @ first[expert].T @ second[expert].T to a GEMM, if there is an adapter."""
    if first is None or second is None:
        return None
    return expansion_of(shrink(x, first, call, assignments, by_token), second)


def fused_moe_quantized_backward(
    grad_y: Tensor, w_gate_up: PackedWeight, w_down: PackedWeight, call: MoeCall,
    pre_activation: Tensor, assignments: SortedAssignments, needed: Sequence[bool],
) -> MoeGrads:
    # Only the gradients of the weights and of adapters would read x.
    return fused_moe_quantized_lora_backward(
        grad_y, w_gate_up, w_down, call, NO_LORA, pre_activation, assignments, grad_y, needed
    ).without_lora()


def fused_moe_quantized_lora_backward(
    x: Tensor, w_gate_up: PackedWeight, w_down: PackedWeight, call: MoeCall, lora: ExpertLora,
    pre_activation: Tensor, assignments: SortedAssignments, grad_y: Tensor, needed: Sequence[bool],
) -> LoraGrads:
    """The layer's experts are dequantized into scratch, for the float kernels."""
    gate_up, down = (dequantize(w, grad_y) for w in (w_gate_up, w_down))
    return fused_moe_lora_backward(
        x, gate_up, down, call, lora, pre_activation, assignments, grad_y, needed
    )


def fused_moe_backward(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, pre_activation: Tensor,
    assignments: SortedAssignments, grad_y: Tensor, needed: Sequence[bool],
    transposed: Sequence[bool],
) -> MoeGrads:
    return fused_moe_lora_backward(
        x, w_gate_up, w_down, call, NO_LORA, pre_activation, assignments, grad_y, needed, transposed
    ).without_lora()


def fused_moe_lora_backward(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, lora: ExpertLora,
    pre_activation: Tensor, assignments: SortedAssignments, grad_y: Tensor, needed: Sequence[bool],
    transposed: Sequence[bool] = (False, False),
) -> LoraGrads:
    needs, (gate_up_is_transposed, down_is_transposed) = LoraGrads(*needed), transposed
    max_rows, top_k = choose_block_m(call.ids.numel(), len(w_down), len(x)), call.ids.shape[1]
    if grad_y.stride(-1) != 1:
        grad_y = grad_y.contiguous()  # once, for all the kernels that read it

    def matrix_grad(
        by_row: Tensor, by_token: Tensor, tokens_first: bool, is_factor: bool = False
    ) -> Tensor:
        left, right = (by_token, by_row) if tokens_first else (by_row, by_token)
        side = "left" if tokens_first else "right"
        offsets, assignment_of_row, _ = assignments
        gather = side, assignment_of_row, max(top_k, 1)
        if is_factor:
            return weight_grad(left, right, offsets, *gather, lora_grad_config)
        return float_gemms.weight_grad(left, right, offsets, max_rows, *gather)

    def factor_grad(left: Tensor, right: Tensor) -> Tensor:
        return weight_grad(left, right, assignments.offsets, tunable=lora_grad_config)

    expansion = None
    if lora.down_a is not None and lora.down_b is not None:
        shrunk_grad = shrink(grad_y, lora.down_b.mT, call, assignments, by_token=True)
        expansion = expansion_of(shrunk_grad, lora.down_a.mT)
    gate_up_needs = needs.w_gate_up, needs.gate_up_bias, needs.gate_up_a, needs.gate_up_b
    grad_pre, hidden, terms = float_gemms.activation_grad(
        grad_y, w_down, call, assignments, pre_activation, max_rows=max_rows, lora=expansion,
        needs_grad_pre=needs.x or any(gate_up_needs),
        needs_hidden=needs.w_down or needs.down_a or needs.down_b,
    )

    grads: dict[str, Tensor] = {}
    if hidden is not None and needs.w_down:
        grads["w_down"] = matrix_grad(hidden, grad_y, not down_is_transposed)
    if hidden is not None and needs.down_a:
        grads["down_a"] = factor_grad(shrunk_grad, hidden)
    if hidden is not None and lora.down_a is not None and needs.down_b:
        shrunk = shrink(hidden, lora.down_a, call, assignments)
        grads["down_b"] = matrix_grad(shrunk, grad_y, tokens_first=True, is_factor=True)
    del hidden

    expansion = None
    if grad_pre is not None and lora.gate_up_a is not None and lora.gate_up_b is not None:
        shrunk_grad = shrink(grad_pre, lora.gate_up_b.mT, call, assignments)
        expansion = expansion_of(shrunk_grad, lora.gate_up_a.mT)
        if needs.gate_up_a:
            grads["gate_up_a"] = matrix_grad(shrunk_grad, x, tokens_first=False, is_factor=True)
        if needs.gate_up_b:
            shrunk = shrink(x, lora.gate_up_a, call, assignments, by_token=True)
            grads["gate_up_b"] = factor_grad(grad_pre, shrunk)
    if grad_pre is not None and needs.x:
        by_row = float_gemms.sorted_gemm(
            grad_pre, w_gate_up.mT, None, assignments.offsets, max_rows, expansion
        )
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
    return LoraGrads(*(grads.get(name, grad_y.new_empty(0)) for name in LoraGrads._fields))
