"""Each expert's bias gradient: the sum of its rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.call import SortedAssignments
from fusedops.moe.kernels.weight_grad import rows_of_expert
from fusedops.runtime.arguments import as_matrix, strided
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_rows

_BLOCK_ROWS, _BLOCK_COLUMNS = 32, 128


@triton.jit(do_not_specialize=["num_rows"])
def bias_grad_kernel(
    grads: tl.tuple, offsets: tl.tuple, assignment_of_row: tl.tensor, weights: tl.tensor,
    grad_bias: tl.tensor, num_rows: tl.tensor,
    COLUMNS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start, end = rows_of_expert(offsets, expert, num_rows)
    acc = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    for first in range(start, end, BLOCK_ROWS):
        rows = first + tl.arange(0, BLOCK_ROWS)
        mask = (rows < end)[:, None] & (columns < COLUMNS)[None, :]
        if weights is None:
            acc += load_rows(grads, rows, columns, mask)
        else:
            assignments = tl.load(assignment_of_row + rows, rows < end, other=0)
            factors = tl.load(weights + assignments, rows < end, other=0.0).to(tl.float32)
            acc += load_rows(grads, assignments // TOP_K, columns, mask) * factors[:, None]
    tl.store(grad_bias + expert.to(tl.int64) * COLUMNS + columns, tl.sum(acc, 0), columns < COLUMNS)


def bias_grad(
    grads: Tensor, assignments: SortedAssignments, weights: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Sum `grads` per expert. It is by sorted row, or by token if routing `weights` multiply it."""
    num_experts, columns = len(assignments.offsets), grads.shape[1]
    grad_bias = grads.new_empty(num_experts, columns, dtype=dtype)
    launch(
        bias_grad_kernel,
        (ceil_div(columns, _BLOCK_COLUMNS), num_experts),
        as_matrix(grads), strided(assignments.offsets), assignments.assignment_of_row,
        None if weights is None else weights.contiguous(), grad_bias,
        len(assignments.assignment_of_row), COLUMNS=columns,
        TOP_K=1 if weights is None else weights.shape[1], BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK=_BLOCK_COLUMNS,
    )
    return grad_bias
