"""RMSNorm for rows that are too wide for registers.

A program passes over its row twice, a chunk at a time: first for the statistics, and then, from L2,
for the results. The kernels take the same arguments as those for whole rows.
"""

import triton
import triton.language as tl

from fusedops.norm.kernels.statistics import rstd
from fusedops.runtime.tiles import load_rows, load_vector, pdl_wait


@triton.jit
def hidden_end(num_rows: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """Always HIDDEN. Told so, LLVM would unroll a loop over the chunks whole, and spill."""
    return HIDDEN - tl.minimum(num_rows, 0)


@triton.jit
def load_summed(
    x: tl.tuple, residual: tl.tuple | None, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """x + residual in fp32, rounded as the new residual is, since that is all backward sees."""
    values = load_rows(x, rows, columns, mask)
    if residual is not None:
        values += load_rows(residual, rows, columns, mask)
        values = values.to(residual[0].dtype.element_ty).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_chunked_kernel(
    x: tl.tuple, residual: tl.tuple | None, weight: tl.tuple, y: tl.tensor,
    new_residual: tl.tensor, num_rows: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_HIDDEN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    tl.static_assert(BLOCK_ROWS == 1)
    pdl_wait(USE_PDL)
    rows = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    squares = tl.zeros((1, BLOCK_HIDDEN), tl.float32)
    for first in range(0, hidden_end(num_rows, HIDDEN), BLOCK_HIDDEN):
        columns = first + tl.arange(0, BLOCK_HIDDEN)
        values = load_summed(x, residual, rows, columns, columns[None, :] < HIDDEN)
        squares += values * values
    scale = rstd(squares, eps, HIDDEN)  # [1, 1]

    for first in range(0, hidden_end(num_rows, HIDDEN), BLOCK_HIDDEN):
        columns = first + tl.arange(0, BLOCK_HIDDEN)
        mask, offsets = columns[None, :] < HIDDEN, rows[:, None] * HIDDEN + columns[None, :]
        w = load_vector(weight, columns[None, :], mask)
        values = load_summed(x, residual, rows, columns, mask)  # [1, BLOCK_HIDDEN]
        if residual is not None:
            tl.store(new_residual + offsets, values, mask)
        tl.store(y + offsets, values * scale * w, mask)


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_chunked_backward_kernel(
    grad_y: tl.tuple, grad_residual: tl.tuple | None, x: tl.tuple, weight: tl.tuple,
    grad_x: tl.tensor, partial_grad_weight: tl.tensor, num_rows: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_HIDDEN: tl.constexpr,
) -> None:
    tl.static_assert(BLOCK_ROWS == 1)
    program = tl.program_id(0).to(tl.int64)
    partial = partial_grad_weight + program * HIDDEN
    for row in range(program, num_rows, tl.num_programs(0)):
        rows = row + tl.arange(0, 1)
        squares = tl.zeros((1, BLOCK_HIDDEN), tl.float32)
        products = tl.zeros((1, BLOCK_HIDDEN), tl.float32)
        for first in range(0, hidden_end(num_rows, HIDDEN), BLOCK_HIDDEN):
            columns = first + tl.arange(0, BLOCK_HIDDEN)
            mask = columns[None, :] < HIDDEN
            values = load_rows(x, rows, columns, mask)  # [1, BLOCK_HIDDEN]
            w = load_vector(weight, columns[None, :], mask)
            squares += values * values
            products += load_rows(grad_y, rows, columns, mask) * w * values
        scale = rstd(squares, eps, HIDDEN)  # [1, 1]
        projection = tl.sum(products, axis=1, keep_dims=True) * scale / HIDDEN

        for first in range(0, hidden_end(num_rows, HIDDEN), BLOCK_HIDDEN):
            columns = first + tl.arange(0, BLOCK_HIDDEN)
            mask = columns[None, :] < HIDDEN
            normed = load_rows(x, rows, columns, mask) * scale
            grad_out = load_rows(grad_y, rows, columns, mask)
            w = load_vector(weight, columns[None, :], mask)
            # The weight's gradient doesn't fit in registers either, so it is summed in L2.
            grad_w = tl.load(partial + columns[None, :], mask & (row > program), other=0.0)
            grad_in = (grad_out * w - normed * projection) * scale
            if grad_residual is not None:
                grad_in += load_rows(grad_residual, rows, columns, mask)
            tl.store(grad_x + row * HIDDEN + columns[None, :], grad_in, mask)
            tl.store(partial + columns[None, :], grad_w + grad_out * normed, mask)
