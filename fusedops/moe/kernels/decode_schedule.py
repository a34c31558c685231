"""Sorts a few tokens' assignments by expert, and lists the row tiles, in one program."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.call import SortedAssignments
from fusedops.moe.configs import MAX_DECODE_TOKENS, choose_block_experts
from fusedops.moe.kernels.sort import count_experts, empty_assignments, load_experts
from fusedops.runtime.launch import launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import next_power_of_2
from fusedops.runtime.tiles import pdl_wait

_AT_ONCE = tl.constexpr(16)  # assignments that every other is compared with in a step


class Schedule(NamedTuple):
    num_tiles: Tensor  # [1]
    tiles: Tensor  # [most tiles, 3]: the expert, the first row and the number of rows
    token_of_row: Tensor  # [T k]


@triton.jit(do_not_specialize=["num_rows"])
def decode_schedule_kernel(
    ids: tl.tensor, out: SortedAssignments, schedule: Schedule, num_rows: tl.tensor,
    EXPERTS: tl.constexpr, BINS: tl.constexpr, TOP_K: tl.constexpr, MAX_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    assignments, bins = tl.arange(0, MAX_ROWS), tl.arange(0, BINS)
    experts = load_experts(ids, assignments, num_rows, EXPERTS)
    tl.store(out.offsets + bins, tl.cumsum(count_experts(experts, EXPERTS, BINS)), bins < EXPERTS)

    # For each assignment: its expert's first row, that expert's rows, and its own rank among them.
    starts = tl.zeros((MAX_ROWS,), tl.int32)
    counts, ranks = starts, starts
    for first in range(0, num_rows, _AT_ONCE):
        others = first + tl.arange(0, _AT_ONCE)[None, :]
        theirs = load_experts(ids, others, num_rows, EXPERTS)
        is_same = theirs == experts[:, None]  # [MAX_ROWS, _AT_ONCE]
        starts += tl.sum((theirs < experts[:, None]).to(tl.int32), axis=1)
        counts += tl.sum(is_same.to(tl.int32), axis=1)
        ranks += tl.sum((is_same & (others < assignments[:, None])).to(tl.int32), axis=1)
    rows, is_kept = starts + ranks, experts < EXPERTS
    own_rows = out.row_of_assignment + assignments
    tl.store(own_rows, tl.where(is_kept, rows, -1), assignments < num_rows)
    tl.store(out.assignment_of_row + rows, assignments, is_kept)
    tl.store(schedule.token_of_row + rows, assignments // TOP_K, is_kept)

    begins_tile = is_kept & (ranks % BLOCK_M == 0)
    tiles = schedule.tiles + 3 * (tl.cumsum(begins_tile.to(tl.int32)) - 1)
    tl.store(tiles, experts, begins_tile)
    tl.store(tiles + 1, rows, begins_tile)
    tl.store(tiles + 2, tl.minimum(counts - ranks, BLOCK_M), begins_tile)
    tl.store(schedule.num_tiles, tl.sum(begins_tile.to(tl.int32)))


def schedule_tiles(
    ids: Tensor, num_experts: int, block_m: int
) -> tuple[SortedAssignments, Schedule]:
    """What `sort_assignments` gives, and tiles of up to `block_m` rows of one expert each."""
    (num_tokens, top_k), num_rows = ids.shape, ids.numel()
    first_tiles = min(num_experts, num_rows)
    shapes = (1,), (first_tiles + (num_rows - first_tiles) // block_m, 3), (num_rows,)
    schedule = Schedule(*(ids.new_empty(shape, dtype=torch.int32) for shape in shapes))
    assignments = empty_assignments(ids, num_experts)
    launch(
        decode_schedule_kernel, (1,), ids.contiguous(), assignments, schedule, num_rows,
        EXPERTS=num_experts, BINS=choose_block_experts(num_experts), TOP_K=top_k,
        MAX_ROWS=next_power_of_2(MAX_DECODE_TOKENS * top_k), BLOCK_M=block_m, num_warps=8,
        **pdl_options(ids, num_tokens),
    )
    return assignments, schedule
