"""Gathers each token's expert outputs and adds them in a fixed order, with no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2


@triton.jit
def combine_kernel(
    expert_out: tl.tensor, row_of_slot: tl.tensor, weights: tl.tuple | None, y: tl.tensor,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(row_of_slot + token * TOP_K + choice).to(tl.int64)
        values = tl.load(expert_out + row * HIDDEN + columns, (row >= 0) & (columns < HIDDEN), 0.0)
        if weights is None:
            acc += values.to(tl.float32)
        else:
            pointer, token_stride, choice_stride = weights
            weight = tl.load(pointer + token * token_stride + choice * choice_stride, row >= 0, 0.0)
            acc += weight.to(tl.float32) * values.to(tl.float32)
    tl.store(y + token * HIDDEN + columns, acc, columns < HIDDEN)


def combine(expert_out: Tensor, row_of_slot: Tensor, weights: Tensor | None) -> Tensor:
    """Sum each token's rows of `expert_out`, which `row_of_slot` [T, k] lists."""
    num_tokens, top_k = row_of_slot.shape
    hidden = expert_out.shape[1]
    y = expert_out.new_empty(num_tokens, hidden)
    block = min(next_power_of_2(hidden), 1024)
    launch(
        combine_kernel,
        (num_tokens, ceil_div(hidden, block)),
        expert_out, row_of_slot, strided_or_none(weights), y,
        HIDDEN=hidden, TOP_K=top_k, BLOCK=block, num_warps=clamp(block // 256, 1, 4),
    )
    return y
