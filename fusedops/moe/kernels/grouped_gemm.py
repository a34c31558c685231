"""The grouped product of rows that are already sorted by expert."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.configs import row_class
from fusedops.moe.kernels.operands import Operands, Spec, count_turns, find_tile, float_operands
from fusedops.moe.kernels.products import Tile, describe_weights, multiply_tile
from fusedops.moe.kernels.specialized import multiply_specialized
from fusedops.runtime.arguments import strided, strided_or_none
from fusedops.runtime.launch import launch, product_options


@triton.jit
def store_tile(y: tl.tensor, values: tl.tensor, tile: Tile, spec: Spec) -> None:
    targets = y + tile.rows[:, None].to(tl.int64) * spec.COLUMNS + tile.columns[None, :]
    tl.store(targets, values, tile.is_row[:, None] & tile.is_column[None, :])


@triton.jit(do_not_specialize=["num_rows", "num_tiles"])
def grouped_gemm_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, offsets: tl.tuple, y: tl.tensor,
    num_rows: tl.tensor, num_tiles: tl.tensor, spec: Spec, ZERO_TAIL: tl.constexpr,
) -> None:
    inputs, weights = x, describe_weights(w, spec, 1)
    if spec.TMA:
        # A tile may run into the next expert's rows, whose products are not stored.
        inputs = (tl.make_tensor_descriptor(
            x[0], [num_rows, spec.DEPTH], [x[1], 1], [spec.BLOCK_ROWS, spec.BLOCK_DEPTH]
        ),)
    for turn in range(count_turns(num_tiles, spec)):
        expert, first_row, end_row, first = find_tile(offsets, num_rows, turn, num_tiles, spec)
        rows = first_row + tl.arange(0, spec.BLOCK_ROWS)
        columns = first + tl.arange(0, spec.BLOCK_COLUMNS)
        tile = Tile(expert, first_row, rows, rows < end_row, first, columns, columns < spec.COLUMNS)
        if (first_row < end_row) & (expert < spec.EXPERTS):
            store_tile(y, multiply_tile(inputs, weights, bias, tile, spec), tile, spec)
        elif ZERO_TAIL:
            store_tile(y, 0.0, tile, spec)


def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    operands = float_operands(x, w, row_class(len(x), len(w), len(x)))
    return multiply_groups(operands, None, offsets, x, zero_tail=True)


def multiply_groups(
    operands: Operands, bias: Tensor | None, offsets: Tensor, x: Tensor, zero_tail: bool = False
) -> Tensor:
    """Without `zero_tail`, the rows past the last offset are left unset."""
    y = x.new_empty(len(x), operands.spec.COLUMNS.value)
    num_tiles = operands.count_tiles(len(x), len(offsets) + zero_tail)
    if operands.config.warp_specialize:
        multiply_specialized(operands, offsets, y, num_tiles)
        return y
    launch(
        grouped_gemm_kernel,
        operands.grid(num_tiles),
        operands.x, operands.w, strided_or_none(bias), strided(offsets), y, len(x), num_tiles,
        operands.spec, ZERO_TAIL=zero_tail, **product_options(operands.config),
    )
    return y
