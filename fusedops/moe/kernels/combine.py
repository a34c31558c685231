"""Gathers each token's expert outputs and adds them in a fixed order, with no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2


@triton.jit
def combine_tile(
    expert_out: tl.tensor, row_of_assignment: tl.tensor, weights: tl.tuple | None, y: tl.tensor,
    tokens: tl.tensor, token_mask: tl.tensor, columns: tl.tensor,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr,
) -> None:
    """Store y[tokens, columns]. `tokens` is a scalar, or a column beside a row of `columns`."""
    tokens, column_mask = tokens.to(tl.int64), columns < HIDDEN
    acc = 0.0
    for choice in tl.static_range(TOP_K):
        rows = tl.load(row_of_assignment + tokens * TOP_K + choice, token_mask, -1).to(tl.int64)
        values = tl.load(expert_out + rows * HIDDEN + columns, (rows >= 0) & column_mask, 0.0)
        if weights is None:
            acc += values.to(tl.float32)
        else:
            pointer, token_stride, choice_stride = weights
            pointers = pointer + tokens * token_stride + choice * choice_stride
            acc += tl.load(pointers, rows >= 0, 0.0).to(tl.float32) * values.to(tl.float32)
    tl.store(y + tokens * HIDDEN + columns, acc, token_mask & column_mask)


@triton.jit
def combine_kernel(
    expert_out: tl.tensor, row_of_assignment: tl.tensor, weights: tl.tuple | None, y: tl.tensor,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    combine_tile(
        expert_out, row_of_assignment, weights, y, token, token >= 0, columns, HIDDEN, TOP_K
    )


def combine(expert_out: Tensor, row_of_assignment: Tensor, weights: Tensor | None) -> Tensor:
    """Sum each token's rows of `expert_out`, which `row_of_assignment` [T, k] lists."""
    num_tokens, top_k = row_of_assignment.shape
    hidden = expert_out.shape[1]
    y = expert_out.new_empty(num_tokens, hidden)
    block = min(next_power_of_2(hidden), 1024)
    launch(
        combine_kernel,
        (num_tokens, ceil_div(hidden, block)),
        expert_out, row_of_assignment, strided_or_none(weights), y,
        HIDDEN=hidden, TOP_K=top_k, BLOCK=block, num_warps=clamp(block // 256, 1, 4),
    )
    return y
