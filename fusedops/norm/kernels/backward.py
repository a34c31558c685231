"""RMSNorm's backward. The weight's gradient is summed in a fixed order, with no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.norm.configs import choose_block_hidden, norm_config
from fusedops.norm.kernels.chunked import rms_norm_chunked_backward_kernel
from fusedops.norm.kernels.column_sum import column_sum
from fusedops.norm.kernels.statistics import rstd
from fusedops.runtime.arguments import as_matrix, strided
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_rows, load_vector

# Enough loads in flight to fill the memory bus, and few enough partial sums to stay in L2.
_WARPS_PER_SM = 16


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_backward_kernel(
    grad_y: tl.tuple,
    grad_residual: tl.tuple | None,
    x: tl.tuple,
    weight: tl.tuple,
    grad_x: tl.tensor,
    partial_grad_weight: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_HIDDEN)
    w = load_vector(weight, columns[None, :], columns[None, :] < HIDDEN)
    grad_w = tl.zeros((BLOCK_ROWS, BLOCK_HIDDEN), tl.float32)

    for first_row in range(program * BLOCK_ROWS, num_rows, tl.num_programs(0) * BLOCK_ROWS):
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        mask = (rows < num_rows)[:, None] & (columns < HIDDEN)[None, :]
        values = load_rows(x, rows, columns, mask)  # [BLOCK_ROWS, BLOCK_HIDDEN]
        grad_out = load_rows(grad_y, rows, columns, mask)
        if grad_residual is not None:
            grad_bypass = load_rows(grad_residual, rows, columns, mask)

        # Recomputed, which costs less than reading it. With eps = 0 a padding row's is infinite.
        scale = tl.where((rows < num_rows)[:, None], rstd(values * values, eps, HIDDEN), 0.0)
        normed = values * scale
        grad_normed = grad_out * w
        projection = tl.sum(grad_normed * normed, axis=1, keep_dims=True) / HIDDEN
        grad_in = (grad_normed - normed * projection) * scale
        if grad_residual is not None:
            grad_in += grad_bypass
        tl.store(grad_x + rows[:, None] * HIDDEN + columns[None, :], grad_in, mask)
        grad_w += grad_out * normed

    partial = partial_grad_weight + program * HIDDEN
    tl.store(partial + columns, tl.sum(grad_w, axis=0), columns < HIDDEN)


def rms_norm_backward(
    grad_y: Tensor, grad_residual: Tensor | None, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    grad_x = x.new_empty(x.shape)
    if grad_x.numel() == 0:
        return grad_x, weight.new_zeros(weight.shape)
    hidden = x.shape[-1]
    num_rows = x.numel() // hidden
    config = norm_config(hidden, device_facts(x))
    resident = device_facts(x).num_sms * (_WARPS_PER_SM // config.num_warps)
    num_programs = min(ceil_div(num_rows, config.block_rows), resident)
    partials = x.new_empty(num_programs, hidden, dtype=torch.float32)
    block_hidden = choose_block_hidden(hidden, is_backward=True)
    launch(
        rms_norm_backward_kernel if hidden <= block_hidden else rms_norm_chunked_backward_kernel,
        (num_programs,),
        as_matrix(grad_y),
        None if grad_residual is None else as_matrix(grad_residual),
        as_matrix(x),
        strided(weight),
        grad_x,
        partials,
        num_rows,
        eps,
        HIDDEN=hidden,
        BLOCK_ROWS=config.block_rows,
        BLOCK_HIDDEN=block_hidden,
        num_warps=config.num_warps,
    )
    return grad_x, column_sum(partials, weight.dtype)
