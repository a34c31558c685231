"""The grouped GEMM of rows that are already sorted by expert."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.configs import choose_block_m
from fusedops.moe.kernels.mainloop import Tile, gemm_tile, weight_source
from fusedops.moe.kernels.operands import (
    Operands,
    Spec,
    find_tile,
    float_operands,
    tiles_per_program,
)
from fusedops.moe.kernels.specialized import launch_specialized
from fusedops.runtime.arguments import strided, strided_or_none
from fusedops.runtime.launch import gemm_options, launch


@triton.jit
def store_tile(y: tl.tensor, values: tl.tensor, tile: Tile, spec: Spec) -> None:
    targets = y + tile.rows[:, None].to(tl.int64) * spec.N + tile.columns[None, :]
    tl.store(targets, values, tile.row_mask[:, None] & tile.column_mask[None, :])


@triton.jit(do_not_specialize=["num_rows", "num_tiles"])
def grouped_gemm_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, offsets: tl.tuple, y: tl.tensor,
    num_rows: tl.tensor, num_tiles: tl.tensor, spec: Spec, ZERO_TAIL: tl.constexpr,
) -> None:
    inputs, weights = x, weight_source(w, spec, 1)
    if spec.TMA:
        # A tile may run into the next expert's rows, whose results are not stored.
        pointer, row_stride = x
        inputs = tl.make_tensor_descriptor(
            pointer, [num_rows, spec.K], [row_stride, 1], [spec.BLOCK_M, spec.BLOCK_K]
        )
    for turn in range(tiles_per_program(num_tiles, spec)):
        expert, first_row, end_row, first = find_tile(offsets, num_rows, turn, num_tiles, spec)
        rows = first_row + tl.arange(0, spec.BLOCK_M)
        columns = first + tl.arange(0, spec.BLOCK_N)
        tile = Tile(expert, first_row, rows, rows < end_row, first, columns, columns < spec.N)
        if (first_row < end_row) & (expert < spec.EXPERTS):
            acc = gemm_tile(inputs, weights, bias, tile, spec, spec.TMA)  # [BLOCK_M, BLOCK_N]
            store_tile(y, acc, tile, spec)
        elif ZERO_TAIL:
            store_tile(y, 0.0, tile, spec)


def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    operands = float_operands(x, w, choose_block_m(len(x), len(w), len(x)))
    return launch_grouped_gemm(operands, None, offsets, x, zero_tail=True)


def launch_grouped_gemm(
    operands: Operands, bias: Tensor | None, offsets: Tensor, x: Tensor, zero_tail: bool = False
) -> Tensor:
    """Run the GEMM. Without `zero_tail`, the rows past the last offset are left unset."""
    y = x.new_empty(len(x), operands.spec.N.value)
    num_tiles = operands.count_tiles(len(x), len(offsets) + zero_tail)
    if operands.config.warp_specialize:
        launch_specialized(operands, offsets, y, num_tiles)
        return y
    launch(
        grouped_gemm_kernel,
        operands.grid(num_tiles),
        operands.x, operands.w, strided_or_none(bias), strided(offsets), y, len(x), num_tiles,
        operands.spec, ZERO_TAIL=zero_tail, **gemm_options(operands.config),
    )
    return y
