"""Device code that the grouped products share: finding a tile, and multiplying it."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.configs import GroupedConfig, grouped_config, row_class
from fusedops.runtime.launch import device_facts
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import banded_tile, load_clamped

_BAND = tl.constexpr(8)


class Spec(NamedTuple):
    """Constants in one argument. Never assign it in a kernel: that makes tensors of them."""

    EXPERTS: tl.constexpr
    COLUMNS: tl.constexpr
    DEPTH: tl.constexpr
    PRECISION: tl.constexpr
    BLOCK_ROWS: tl.constexpr
    BLOCK_COLUMNS: tl.constexpr
    BLOCK_DEPTH: tl.constexpr


def tiling(num_rows: int, w: Tensor, groups: int) -> tuple[tuple[int], Spec, GroupedConfig]:
    """A grid with enough row tiles however the rows fall into `groups`. Spare programs exit."""
    num_experts, columns, depth = w.shape
    rows = row_class(num_rows, num_experts)
    config = grouped_config(rows, columns, depth, w.element_size(), device_facts(w))
    row_tiles = min(num_rows, num_rows // config.block_rows + groups)
    spec = _spec(
        num_experts, columns, depth, dot_precision(w.dtype),
        config.block_rows, config.block_columns, config.block_depth,
    )
    return (row_tiles * ceil_div(columns, config.block_columns),), spec, config


@functools.cache
def _spec(*values: int | str) -> Spec:
    return Spec(*map(tl.constexpr, values))


@triton.jit
def find_tile(offsets: tl.tuple, num_rows: tl.tensor, spec: Spec) -> tl.tuple:
    """This program's expert, first row, its expert's end row, and first column.

    The rows past the last offset are expert E. A spare program's first row is past its end.
    """
    COLUMN_TILES: tl.constexpr = (spec.COLUMNS + spec.BLOCK_COLUMNS - 1) // spec.BLOCK_COLUMNS
    tile, column_tile = banded_tile(tl.num_programs(0) // COLUMN_TILES, COLUMN_TILES, _BAND)
    groups = tl.arange(0, triton.next_power_of_2(spec.EXPERTS + 1))
    starts = load_clamped(offsets, groups - 1, (groups > 0) & (groups <= spec.EXPERTS), 0, num_rows)
    ends = load_clamped(offsets, groups, groups < spec.EXPERTS, starts, num_rows)
    ends = tl.where(groups == spec.EXPERTS, num_rows, ends)
    tile_counts = tl.cdiv(ends - starts, spec.BLOCK_ROWS)
    tile_in_group = tile - (tl.cumsum(tile_counts) - tile_counts)
    is_mine = (tile_in_group >= 0) & (tile_in_group < tile_counts)
    expert = tl.sum(tl.where(is_mine, groups, 0))
    first_row = tl.sum(tl.where(is_mine, starts + tile_in_group * spec.BLOCK_ROWS, 0))
    end_row = tl.sum(tl.where(is_mine, ends, 0))
    return expert, first_row, end_row, column_tile * spec.BLOCK_COLUMNS


@triton.jit
def multiply_tile(
    x: tl.tuple, rows: tl.tensor, is_row: tl.tensor, w: tl.tuple, expert: tl.tensor,
    columns: tl.tensor, is_column: tl.tensor, spec: Spec,
) -> tl.tensor:
    """x[rows] @ w[expert, columns].T in fp32."""
    x_pointer, row_stride = x
    w_pointer, expert_stride, column_stride, depth_stride = w
    steps = tl.arange(0, spec.BLOCK_DEPTH)[None, :]
    x_pointers = x_pointer + rows[:, None].to(tl.int64) * row_stride + steps
    w_pointer += expert.to(tl.int64) * expert_stride
    w_pointers = w_pointer + columns[:, None].to(tl.int64) * column_stride
    w_pointers += steps.to(tl.int64) * depth_stride

    # wgmma wants 64 rows on its left. With fewer tokens than that, the weights go there.
    WEIGHTS_LEFT: tl.constexpr = spec.BLOCK_ROWS < 64
    if WEIGHTS_LEFT:
        sums = tl.zeros((spec.BLOCK_COLUMNS, spec.BLOCK_ROWS), tl.float32)
    else:
        sums = tl.zeros((spec.BLOCK_ROWS, spec.BLOCK_COLUMNS), tl.float32)
    for depth in range(0, spec.DEPTH, spec.BLOCK_DEPTH):
        x_mask, w_mask = is_row[:, None], is_column[:, None]
        if spec.DEPTH % spec.BLOCK_DEPTH != 0:
            x_mask &= depth + steps < spec.DEPTH
            w_mask &= depth + steps < spec.DEPTH
        inputs = tl.load(x_pointers + depth, x_mask, other=0.0)
        weights = tl.load(w_pointers + tl.cast(depth, tl.int64) * depth_stride, w_mask, other=0.0)
        if WEIGHTS_LEFT:
            sums = tl.dot(weights, tl.trans(inputs), sums, input_precision=spec.PRECISION)
        else:
            sums = tl.dot(inputs, tl.trans(weights), sums, input_precision=spec.PRECISION)
    if WEIGHTS_LEFT:
        sums = tl.trans(sums)
    return sums
