"""The grouped product of rows that are already sorted by expert."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.kernels.products import Spec, find_tile, multiply_tile, tiling
from fusedops.runtime.launch import as_matrix, launch, product_options, strided


@triton.jit(do_not_specialize=["num_rows"])
def grouped_gemm_kernel(
    x: tl.tuple, w: tl.tuple, offsets: tl.tuple, y: tl.tensor, num_rows: tl.tensor, spec: Spec,
    ZERO_TAIL: tl.constexpr,
) -> None:
    expert, first_row, end_row, first_column = find_tile(offsets, num_rows, spec)
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, spec.BLOCK_ROWS)
    columns = first_column + tl.arange(0, spec.BLOCK_COLUMNS)
    is_row, is_column = rows < end_row, columns < spec.COLUMNS
    targets = y + rows[:, None].to(tl.int64) * spec.COLUMNS + columns[None, :]
    if expert < spec.EXPERTS:
        product = multiply_tile(x, rows, is_row, w, expert, columns, is_column, spec)
        tl.store(targets, product, is_row[:, None] & is_column[None, :])
    elif ZERO_TAIL:
        tl.store(targets, 0.0, is_row[:, None] & is_column[None, :])


def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor, zero_tail: bool = True) -> Tensor:
    """Without `zero_tail`, the rows past the last offset are left unset."""
    num_rows = x.shape[0]
    y = x.new_empty(num_rows, w.shape[1])
    grid, spec, config = tiling(num_rows, w, groups=w.shape[0] + zero_tail)
    launch(
        grouped_gemm_kernel,
        grid,
        as_matrix(x), strided(w), strided(offsets), y, num_rows, spec,
        ZERO_TAIL=zero_tail, **product_options(config),
    )
    return y
