"""Copies activations into the order in which a GEMM's wide loads need them."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.launch import launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tiles import pdl_wait

_BLOCK = 4096  # elements that a program copies


@triton.jit(do_not_specialize=["num_rows"])
def gather_kernel(
    out: tl.tensor, x: tl.tuple, assignments: tl.tuple | None, order: tl.tensor | None,
    num_rows: tl.tensor, TOP_K: tl.constexpr, FEATURES: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    pointer, row_stride = x
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    tokens, features, mask = rows, columns, (rows < num_rows) & (columns < WIDTH)
    if assignments is not None:
        assignment_of_row, num_used = assignments
        is_used = rows < tl.load(num_used)
        tokens = (tl.load(assignment_of_row + rows, is_used, other=0) // TOP_K).to(tl.int64)
        mask &= is_used
    exists = columns < FEATURES
    if order is not None:
        features = tl.load(order + columns, columns < WIDTH, other=-1)
        exists = features >= 0
    values = tl.load(pointer + tokens * row_stride + features, mask & exists, other=0)
    tl.store(out + rows * WIDTH + columns, values, mask)


def gather_rows(x: Tensor, assignment_of_row: Tensor, num_used: Tensor, top_k: int) -> Tensor:
    """Each row's token of x [T, K]. The rows from `num_used` [1] on are left unset."""
    out = x.new_empty(len(assignment_of_row), x.shape[1])
    return _launch(out, x, (assignment_of_row, num_used), None, top_k)


def gather_columns(x: Tensor, order: Tensor | None, width: int) -> Tensor:
    """x [M, K] in a weight's `width` columns, with zeros in those that hold no feature."""
    return _launch(x.new_empty(len(x), width), x, None, order, 1)


def _launch(
    out: Tensor, x: Tensor, assignments: tuple[Tensor, Tensor] | None, order: Tensor | None,
    top_k: int,
) -> Tensor:
    num_rows, width = out.shape
    block_columns = clamp(next_power_of_2(width), 1, 1024)
    block_rows = min(_BLOCK // block_columns, 128)
    launch(
        gather_kernel,
        (ceil_div(num_rows, block_rows), ceil_div(width, block_columns)),
        out, as_matrix(x), assignments, order, num_rows,
        TOP_K=top_k, FEATURES=x.shape[1], WIDTH=width, BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns, **pdl_options(x, num_rows),
    )
    return out
