"""The grouped product of rows that are already sorted by expert."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.configs import row_class
from fusedops.moe.kernels.products import Operands, Spec, find_tile, float_operands, multiply_tile
from fusedops.runtime.launch import launch, product_options, strided, strided_or_none


@triton.jit(do_not_specialize=["num_rows"])
def grouped_gemm_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, offsets: tl.tuple, y: tl.tensor,
    num_rows: tl.tensor, spec: Spec, ZERO_TAIL: tl.constexpr,
) -> None:
    expert, first_row, end_row, first_column = find_tile(offsets, num_rows, spec)
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, spec.BLOCK_ROWS)
    columns = first_column + tl.arange(0, spec.BLOCK_COLUMNS)
    is_row, is_column = rows < end_row, columns < spec.COLUMNS
    targets = y + rows[:, None].to(tl.int64) * spec.COLUMNS + columns[None, :]
    if expert < spec.EXPERTS:
        product = multiply_tile(x, rows, is_row, w, bias, expert, columns, is_column, spec)
        tl.store(targets, product, is_row[:, None] & is_column[None, :])
    elif ZERO_TAIL:
        tl.store(targets, 0.0, is_row[:, None] & is_column[None, :])


def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    operands = float_operands(x, w, row_class(len(x), len(w), len(x)))
    return multiply_groups(operands, None, offsets, x, zero_tail=True)


def multiply_groups(
    operands: Operands, bias: Tensor | None, offsets: Tensor, x: Tensor, zero_tail: bool = False
) -> Tensor:
    """Without `zero_tail`, the rows past the last offset are left unset."""
    y = x.new_empty(len(x), operands.spec.COLUMNS.value)
    launch(
        grouped_gemm_kernel,
        operands.grid(len(x), len(offsets) + zero_tail),
        operands.x, operands.w, strided_or_none(bias), strided(offsets), y, len(x), operands.spec,
        ZERO_TAIL=zero_tail, **product_options(operands.config),
    )
    return y
