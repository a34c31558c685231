"""Device code that the grouped products share: finding a tile, and multiplying it."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import unsplit_config
from fusedops.gemm.format import RUN
from fusedops.gemm.kernels.products import multiply_quantized, operand
from fusedops.gemm.kernels.quantize import quantize_activation
from fusedops.moe.call import Int4Parts
from fusedops.moe.configs import GroupedConfig, grouped_config
from fusedops.runtime.launch import as_matrix, device_facts, strided
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import banded_tile, load_clamped, load_vector
from fusedops.runtime.tuning import Tunable

_BAND = tl.constexpr(8)


class Spec(NamedTuple):
    """Constants in one argument. Never assign it in a kernel: that makes tensors of them."""

    EXPERTS: tl.constexpr
    COLUMNS: tl.constexpr
    DEPTH: tl.constexpr
    PRECISION: tl.constexpr
    INT4_GROUP: tl.constexpr  # 0 for float weights
    BLOCK_ROWS: tl.constexpr
    BLOCK_COLUMNS: tl.constexpr
    BLOCK_DEPTH: tl.constexpr


class Operands(NamedTuple):
    """Rows of x and the experts' matrices, as `multiply_tile` takes them, and their tiling."""

    x: tuple[Any, ...]
    w: tuple[Any, ...]
    spec: Spec
    config: GroupedConfig

    def grid(self, num_rows: int, groups: int) -> tuple[int]:
        """Enough row tiles however the rows fall into `groups`. Spare programs exit."""
        row_tiles = min(num_rows, num_rows // self.config.block_rows + groups)
        return (row_tiles * ceil_div(self.spec.COLUMNS.value, self.config.block_columns),)


def float_operands(
    x: Tensor, w: Tensor, rows: int, tunable: Tunable[GroupedConfig] = grouped_config
) -> Operands:
    """`rows` is a `row_class`."""
    config = tunable(rows, *w.shape[1:], w.element_size(), device_facts(w))
    tile = config.block_rows, config.block_columns, config.block_depth
    spec = _spec(*w.shape, dot_precision(w.dtype), 0, *tile)
    return Operands(as_matrix(x), strided(w), spec, config)


def int4_operands(x: Tensor, codes: Tensor, w: Int4Parts, bits: int, rows: int) -> Operands:
    """It quantizes `x`, in a launch of its own."""
    rounding = w.rounding(bits)
    quantized = quantize_activation(x, *rounding)
    shape = *w.row_scales.shape, quantized[0].shape[1]
    dense = unsplit_config(rows, rounding.float_scales, device_facts(x))
    tile = dense.block_tokens, dense.block_channels, 256
    config = GroupedConfig(*tile, dense.num_warps, dense.num_stages)
    spec = _spec(*shape, "ieee", w.group_size or RUN, *tile)
    return Operands(operand(*quantized), (codes, w.row_scales, w.group_scales), spec, config)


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
def multiply_floats(
    x: tl.tuple, rows: tl.tensor, is_row: tl.tensor, w: tl.tuple, expert: tl.tensor,
    columns: tl.tensor, is_column: tl.tensor, spec: Spec,
) -> tl.tensor:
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


@triton.jit
def multiply_codes(
    x: tl.tuple, rows: tl.tensor, w: tl.tuple, expert: tl.tensor, columns: tl.tensor, spec: Spec
) -> tl.tensor:
    sums = multiply_quantized(
        x, rows, w, expert, columns, 0, spec.COLUMNS, spec.DEPTH, spec.INT4_GROUP, 1
    )
    w_scales = tl.load(w[1] + expert.to(tl.int64) * spec.COLUMNS + columns)
    return tl.trans(sums.to(tl.float32) * w_scales[:, None] * tl.load(x[1] + rows)[None, :])


@triton.jit
def multiply_tile(
    x: tl.tuple, rows: tl.tensor, is_row: tl.tensor, w: tl.tuple, bias: tl.tuple | None,
    expert: tl.tensor, columns: tl.tensor, is_column: tl.tensor, spec: Spec,
) -> tl.tensor:
    """x[rows] @ w[expert, columns].T + bias[expert, columns], in fp32."""
    if spec.INT4_GROUP == 0:
        product = multiply_floats(x, rows, is_row, w, expert, columns, is_column, spec)
    else:
        # Spare rows and columns repeat the first, so that the loop needs no mask.
        if spec.COLUMNS % spec.BLOCK_COLUMNS != 0:
            columns = tl.where(is_column, columns, 0)
        product = multiply_codes(x, tl.where(is_row, rows, 0), w, expert, columns, spec)
    if bias is not None:
        pointer, expert_stride, stride = bias
        vector = (pointer + expert.to(tl.int64) * expert_stride, stride)
        product += load_vector(vector, columns, is_column)[None, :]
    return product
