"""The static tile scheduler of persistent GEMMs, dense or grouped.

Program p takes tiles p, p + programs and so on. Each of its partitions works them out for itself,
so they share no state. A grouped GEMM's rows are sorted by group, and one launch before it lists
the row tiles, none of which crosses from one group into the next.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div, next_power_of_2
from fusedops.runtime.tiles import load_clamped, swizzle_tile

# A list is int32: the number of row tiles, and then each one's group, first row and end row.
_FIELDS = tl.constexpr(3)


class Tile(NamedTuple):
    group: gl.tensor
    first_row: gl.tensor
    end_row: gl.tensor  # of its group
    first_column: gl.tensor


@gluon.jit
def count_row_tiles(row_tiles: gl.tensor | None, M: gl.tensor, BLOCK_M: gl.constexpr) -> gl.tensor:
    """A dense GEMM has no list, and all its M rows are group 0."""
    return gl.cdiv(M, BLOCK_M) if row_tiles is None else gl.load(row_tiles)


@gluon.jit
def find_tile(
    index: gl.tensor, row_tiles: gl.tensor | None, num_pid_m: gl.tensor, M: gl.tensor,
    spec: gl.tuple,
) -> Tile:  # fmt: skip
    """`spec` has the constants BLOCK_M, BLOCK_N, NUM_PID_N and GROUP_M."""
    pid_m, pid_n = swizzle_tile(index, num_pid_m, spec.NUM_PID_N, spec.GROUP_M)
    if row_tiles is None:
        group, first_row, end_row = gl.to_tensor(0), pid_m * spec.BLOCK_M, M
    else:
        fields = row_tiles + 1 + _FIELDS * pid_m
        group, first_row, end_row = gl.load(fields), gl.load(fields + 1), gl.load(fields + 2)
    return Tile(group, first_row, end_row, pid_n * spec.BLOCK_N)


@triton.jit(do_not_specialize=["num_rows", "capacity"])
def list_row_tiles_kernel(
    row_tiles: tl.tensor, offsets: tl.tuple, num_rows: tl.tensor, capacity: tl.tensor,
    GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row tile that there could be."""
    pid_m, groups = tl.program_id(0), tl.arange(0, BLOCK_GROUPS)
    exists = groups < GROUPS
    starts = load_clamped(offsets, groups - 1, exists & (groups > 0), 0, num_rows)
    ends = load_clamped(offsets, groups, exists, starts, num_rows)
    counts = tl.cdiv(ends - starts, BLOCK_M)
    earlier = tl.cumsum(counts) - counts
    tl.store(row_tiles, tl.minimum(tl.sum(counts), capacity), pid_m == 0)
    is_mine = (earlier <= pid_m) & (pid_m < earlier + counts)
    fields = row_tiles + 1 + _FIELDS * pid_m + tl.zeros_like(groups)
    tl.store(fields, groups, is_mine)
    tl.store(fields + 1, starts + (pid_m - earlier) * BLOCK_M, is_mine)
    tl.store(fields + 2, ends, is_mine)


def most_row_tiles(num_rows: int, num_groups: int, block_m: int) -> int:
    """Enough, however the rows fall to the groups."""
    return min(num_rows, ceil_div(num_rows, block_m) + num_groups - 1)


def list_row_tiles(offsets: Tensor, num_rows: int, block_m: int) -> Tensor:
    """The list for groups that end at the rows `offsets`. Both numbers must be above zero."""
    capacity = most_row_tiles(num_rows, len(offsets), block_m)
    row_tiles = offsets.new_empty(1 + _FIELDS.value * capacity, dtype=torch.int32)
    launch(
        list_row_tiles_kernel, (capacity,), row_tiles, strided(offsets), num_rows, capacity,
        GROUPS=len(offsets), BLOCK_GROUPS=next_power_of_2(len(offsets)), BLOCK_M=block_m,
        num_warps=1,
    )  # fmt: skip
    return row_tiles
