"""Adds up the programs' partial sums and rounds them, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_rows

_BLOCK_ROWS = 64
_BLOCK_COLUMNS = 32


@triton.jit(do_not_specialize=["num_rows"])
def column_sum_kernel(
    partials: tl.tuple,
    out: tl.tensor,
    num_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    acc = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first_row in range(0, num_rows, BLOCK_ROWS):
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        mask = (rows < num_rows)[:, None] & (columns < COLUMNS)[None, :]
        acc += load_rows(partials, rows, columns, mask)
    tl.store(out + columns, tl.sum(acc, axis=0), columns < COLUMNS)


def column_sum(partials: Tensor, dtype: torch.dtype) -> Tensor:
    num_rows, columns = partials.shape
    out = partials.new_empty(columns, dtype=dtype)
    launch(
        column_sum_kernel,
        (ceil_div(columns, _BLOCK_COLUMNS),),
        as_matrix(partials),
        out,
        num_rows,
        COLUMNS=columns,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_COLUMNS=_BLOCK_COLUMNS,
    )
    return out
