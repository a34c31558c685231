"""LoRA on experts. A narrow grouped GEMM shrinks the rows to the rank, and the experts' own GEMM
expands them into its accumulator, so an adapter's wide output is never stored.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.call import MoeCall, SortedAssignments
from fusedops.moe.configs import choose_block_m, lora_shrink_config
from fusedops.moe.kernels.mainloop import Tile, gemm_tile
from fusedops.moe.kernels.operands import Spec, float_operands
from fusedops.moe.kernels.outputs import store_tile
from fusedops.moe.kernels.schedule import find_tile, load_schedule
from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import gemm_options, launch

# `add_expansion`'s argument: shrunk rows [T k, r], a factor [E, N, r], its strides, and r.
Expansion = tuple[Any, ...]

_BLOCK_RANK = tl.constexpr(16)


@triton.jit
def add_expansion(acc: tl.tensor, expansion: tl.tuple, tile: Tile, spec: Spec) -> tl.tensor:
    """acc + shrunk[the tile's sorted rows] @ factor[expert, columns].T."""
    shrunk, factor, expert_stride, stride_n, stride_rank = expansion[:5]
    RANK: tl.constexpr = expansion[5]
    shrunk += (tile.first_row + tl.arange(0, spec.BLOCK_M)).to(tl.int64)[:, None] * RANK
    factor += tile.expert.to(tl.int64) * expert_stride
    factor += tile.columns.to(tl.int64)[:, None] * stride_n
    for first in tl.range(0, RANK, _BLOCK_RANK, num_stages=1):
        ranks = first + tl.arange(0, _BLOCK_RANK)[None, :]
        rows = tl.load(shrunk + ranks, tile.row_mask[:, None] & (ranks < RANK), other=0.0)
        mask = tile.column_mask[:, None] & (ranks < RANK)
        columns = tl.load(factor + ranks.to(tl.int64) * stride_rank, mask, other=0.0)
        acc = tl.dot(rows, tl.trans(columns), acc, input_precision=spec.PRECISION)
    return acc


def expansion_of(shrunk: Tensor, factor: Tensor) -> Expansion:
    return shrunk, *strided(factor), tl.constexpr(shrunk.shape[1])


@triton.jit(do_not_specialize=["num_rows"])
def lora_shrink_kernel(
    x: tl.tuple, factor: tl.tuple, offsets: tl.tuple, assignment_of_row: tl.tensor | None,
    shrunk: tl.tensor, num_rows: tl.tensor, spec: Spec, TOP_K: tl.constexpr,
) -> None:
    schedule = load_schedule(offsets, num_rows, spec)
    if tl.program_id(0) >= schedule.num_tiles:
        return
    place = find_tile(schedule, tl.program_id(0), spec)
    expert, first_row, end_row, first = place
    rows, columns = first_row + tl.arange(0, spec.BLOCK_M), first + tl.arange(0, spec.BLOCK_N)
    row_mask = rows < end_row
    if assignment_of_row is not None:
        rows = tl.load(assignment_of_row + rows, row_mask, other=0) // TOP_K
    tile = Tile(expert, first_row, rows, row_mask, first, columns, columns < spec.N)
    acc = gemm_tile(x, factor, None, tile, spec, X_BY_TMA=False)  # [BLOCK_M, BLOCK_N]
    store_tile(shrunk, acc, place, first, spec, spec.N, spec.N)


def shrink(
    x: Tensor, factor: Tensor, call: MoeCall, assignments: SortedAssignments, by_token: bool = False
) -> Tensor:
    """x @ factor[expert].T, by sorted row. So is x, unless it has a row for each token."""
    num_rows, (num_tokens, top_k) = call.ids.numel(), call.ids.shape
    max_rows = choose_block_m(num_rows, len(factor), num_tokens)
    operands = float_operands(x, factor, max_rows, lora_shrink_config)
    shrunk = x.new_empty(num_rows, factor.shape[1])
    launch(
        lora_shrink_kernel,
        operands.grid(num_rows),
        operands.x, operands.w, strided(assignments.offsets),
        assignments.assignment_of_row if by_token else None, shrunk, num_rows, operands.spec,
        TOP_K=top_k, **gemm_options(operands.config),
    )
    return shrunk
