"""The routing weights' gradient: each assignment's terms, and what the down bias adds."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.call import MoeCall
from fusedops.runtime.arguments import as_matrix, strided_or_none
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_rows

_BLOCK_ASSIGNMENTS = 32
_BLOCK_HIDDEN = tl.constexpr(128)


@triton.jit(do_not_specialize=["num_assignments"])
def routing_weight_grad_kernel(
    terms: tl.tensor, ids: tl.tensor, grad_y: tl.tuple, bias: tl.tuple | None, grad: tl.tensor,
    num_assignments: tl.tensor, TERMS: tl.constexpr, EXPERTS: tl.constexpr, HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    assignments = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    experts = tl.load(ids + assignments, assignments < num_assignments, other=-1)
    experts = experts.to(tl.int64)[:, None]
    is_routed = (experts >= 0) & (experts < EXPERTS)
    term_ids = tl.arange(0, triton.next_power_of_2(TERMS))
    is_term = is_routed & (term_ids < TERMS)[None, :]
    acc = tl.sum(load_rows((terms, TERMS), assignments, term_ids, is_term), axis=1)
    if bias is not None:
        pointer, expert_stride, stride = bias
        bias_acc = tl.zeros((BLOCK, _BLOCK_HIDDEN), tl.float32)
        for first in range(0, HIDDEN, _BLOCK_HIDDEN):
            columns = first + tl.arange(0, _BLOCK_HIDDEN)
            mask = is_routed & (columns < HIDDEN)[None, :]
            offsets = experts * expert_stride + columns[None, :] * stride
            biases = tl.load(pointer + offsets, mask, other=0.0)
            grads = load_rows(grad_y, assignments // TOP_K, columns, mask)
            bias_acc += grads * biases.to(tl.float32)
        acc += tl.sum(bias_acc, axis=1)
    tl.store(grad + assignments, acc, assignments < num_assignments)


def routing_weight_grad(call: MoeCall, num_experts: int, terms: Tensor, grad_y: Tensor) -> Tensor:
    grad = call.weights.new_empty(call.weights.shape)
    launch(
        routing_weight_grad_kernel,
        (ceil_div(grad.numel(), _BLOCK_ASSIGNMENTS),),
        terms, call.ids.contiguous(), as_matrix(grad_y), strided_or_none(call.down_bias), grad,
        grad.numel(), TERMS=terms.shape[1], EXPERTS=num_experts, HIDDEN=grad_y.shape[1],
        TOP_K=grad.shape[1], BLOCK=_BLOCK_ASSIGNMENTS,
    )
    return grad
