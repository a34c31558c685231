"""Device code that numbers a grouped GEMM's tiles, and finds the tile behind a number."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.moe.kernels.operands import Spec
from fusedops.runtime.tiles import load_clamped, swizzle_tile, uniform


class Schedule(NamedTuple):
    """Each expert's rows and row tiles. The vectors are padded with experts that have none."""

    starts: tl.tensor  # [E]
    ends: tl.tensor  # [E]
    first_pid_m: tl.tensor  # [E]
    num_pid_m: tl.tensor
    num_tiles: tl.tensor


class Place(NamedTuple):
    """Where a tile lies in the sorted rows and in its expert's weight."""

    expert: tl.tensor
    first_row: tl.tensor
    end_row: tl.tensor  # of its expert
    first_column: tl.tensor


@triton.jit
def schedule_of(starts: tl.tensor, ends: tl.tensor, spec: Spec) -> Schedule:
    tile_counts = tl.cdiv(ends - starts, spec.BLOCK_M)
    num_pid_m = uniform(tl.sum(tile_counts))
    first_pid_m = tl.cumsum(tile_counts) - tile_counts
    return Schedule(starts, ends, first_pid_m, num_pid_m, num_pid_m * spec.NUM_PID_N)


@triton.jit
def load_schedule(offsets: tl.tuple, num_rows: tl.tensor, spec: Spec) -> Schedule:
    experts = tl.arange(0, spec.BLOCK_EXPERTS)
    exists = experts < spec.EXPERTS
    starts = load_clamped(offsets, experts - 1, exists & (experts > 0), 0, num_rows)
    return schedule_of(starts, load_clamped(offsets, experts, exists, starts, num_rows), spec)


@triton.jit
def find_tile(schedule: Schedule, index: tl.tensor, spec: Spec) -> Place:
    """The place of tile `index`. With no tiles at all, the first NUM_PID_N are one empty row."""
    num_pid_m = tl.maximum(schedule.num_pid_m, 1)
    pid_m, pid_n = swizzle_tile(index, num_pid_m, spec.NUM_PID_N, spec.GROUP_M)
    first_rows = schedule.starts + (pid_m - schedule.first_pid_m) * spec.BLOCK_M  # [E]
    is_mine = (pid_m >= schedule.first_pid_m) & (first_rows < schedule.ends)
    expert = tl.sum(tl.where(is_mine, tl.arange(0, spec.BLOCK_EXPERTS), 0))
    first_row = tl.sum(tl.where(is_mine, first_rows, 0))
    end_row = tl.sum(tl.where(is_mine, schedule.ends, 0))
    return Place(uniform(expert), uniform(first_row), uniform(end_row), pid_n * spec.BLOCK_N)
