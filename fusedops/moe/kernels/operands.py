"""A grouped product as the kernels take it, and device code that finds a tile of it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import unsplit_config
from fusedops.gemm.format import RUN
from fusedops.gemm.kernels.products import operand
from fusedops.gemm.kernels.quantize import quantize_activation
from fusedops.moe.call import Int4Parts
from fusedops.moe.configs import GroupedConfig, grouped_config
from fusedops.runtime.arguments import as_matrix, constants, suits_tma
from fusedops.runtime.launch import device_facts
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import banded_tile, load_clamped, uniform
from fusedops.runtime.tuning import Tunable


class Spec(NamedTuple):
    """Constants in one argument. Never assign it in a kernel: that makes tensors of them."""

    EXPERTS: tl.constexpr
    COLUMNS: tl.constexpr
    DEPTH: tl.constexpr
    # Of the weights. As constants they become offsets inside the load instructions.
    COLUMN_STRIDE: tl.constexpr
    DEPTH_STRIDE: tl.constexpr
    PRECISION: tl.constexpr
    INT4_GROUP: tl.constexpr  # 0 for float weights
    BLOCK_ROWS: tl.constexpr
    BLOCK_COLUMNS: tl.constexpr
    BLOCK_DEPTH: tl.constexpr
    BAND: tl.constexpr
    TMA: tl.constexpr
    PERSISTENT: tl.constexpr


class Operands(NamedTuple):
    """Rows of x and the experts' matrices, as `multiply_tile` takes them, and their tiling."""

    x: tuple[Any, ...]
    w: tuple[Any, ...]
    spec: Spec
    config: GroupedConfig

    def count_tiles(self, num_rows: int, groups: int) -> int:
        """Enough however the rows fall into `groups`. Spare ones are skipped."""
        row_tiles = min(num_rows, num_rows // self.config.block_rows + groups)
        return row_tiles * ceil_div(self.spec.COLUMNS.value, self.config.block_columns)

    def grid(self, num_tiles: int) -> tuple[int]:
        most = device_facts(self.w[0]).num_sms if self.config.persistent else num_tiles
        return (min(num_tiles, most),)


def float_operands(
    x: Tensor, w: Tensor, rows: int, tunable: Tunable[GroupedConfig] = grouped_config,
    is_gathered: bool = False, has_bias: bool = False,
) -> Operands:
    """`rows` is a `row_class`. Operands that a tuned config can't take get the rule's."""
    config = tunable(rows, *w.shape[1:], w.element_size(), device_facts(w))
    matrix = as_matrix(x)
    if config.tma:
        fits = suits_tma(w) or (suits_tma(w.mT) and not is_gathered)
        fits &= is_gathered or suits_tma(matrix[0])
        if config.warp_specialize:
            fits &= w.is_contiguous() and not is_gathered and not has_bias
        if not fits:
            config = tunable.refuse(rows, *w.shape[1:], w.element_size(), device_facts(w))
    spec = _spec(config, *w.shape, *w.stride()[1:], dot_precision(w.dtype), 0)
    return Operands(matrix, (w, w.stride(0)), spec, config)


def int4_operands(x: Tensor, codes: Tensor, w: Int4Parts, bits: int, rows: int) -> Operands:
    """It quantizes `x`, in a launch of its own."""
    rounding = w.rounding(bits)
    quantized = quantize_activation(x, *rounding)
    shape = *w.row_scales.shape, quantized[0].shape[1]
    dense = unsplit_config(rows, rounding.float_scales, device_facts(x))
    tile = dense.block_tokens, dense.block_channels, 256
    config = GroupedConfig(*tile, dense.num_warps, dense.num_stages)
    spec = _spec(config, *shape, 0, 0, "ieee", w.group_size or RUN)
    return Operands(operand(*quantized), (codes, w.row_scales, w.group_scales), spec, config)


def _spec(config: GroupedConfig, *values: int | str) -> Spec:
    tile = config.block_rows, config.block_columns, config.block_depth
    schedule = config.band, config.tma, config.persistent
    return constants(Spec, *values, *tile, *schedule)


@triton.jit
def count_turns(num_tiles: tl.tensor, spec: Spec) -> tl.tensor:
    """How many tiles this program takes. A constant 1 compiles to no loop."""
    turns = 1
    if spec.PERSISTENT:
        turns = tl.cdiv(num_tiles - tl.program_id(0), tl.num_programs(0))
    return turns


@triton.jit
def find_tile(
    offsets: tl.tuple, num_rows: tl.tensor, turn: tl.tensor, num_tiles: tl.tensor, spec: Spec
) -> tl.tuple:
    """A tile's expert, first row, its expert's end row, and first column.

    The rows past the last offset are expert E. A spare tile's first row is past its end.
    """
    COLUMN_TILES: tl.constexpr = (spec.COLUMNS + spec.BLOCK_COLUMNS - 1) // spec.BLOCK_COLUMNS
    index = tl.program_id(0) + turn * tl.num_programs(0)
    tile, column_tile = banded_tile(index, num_tiles // COLUMN_TILES, COLUMN_TILES, spec.BAND)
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
    return uniform(expert), uniform(first_row), uniform(end_row), column_tile * spec.BLOCK_COLUMNS
