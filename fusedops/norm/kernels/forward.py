"""RMSNorm with an optional residual add: every value is read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.norm.configs import choose_block_hidden, norm_config
from fusedops.norm.kernels.chunked import rms_norm_chunked_kernel
from fusedops.norm.kernels.statistics import rstd
from fusedops.runtime.arguments import as_matrix, strided
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_rows, load_vector, pdl_wait


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_kernel(
    x: tl.tuple,
    residual: tl.tuple | None,
    weight: tl.tuple,
    y: tl.tensor,
    new_residual: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.arange(0, BLOCK_HIDDEN)
    mask = (rows < num_rows)[:, None] & (columns < HIDDEN)[None, :]
    offsets = rows[:, None] * HIDDEN + columns[None, :]

    # All loads go out before the first use, so that their latencies overlap.
    w = load_vector(weight, columns[None, :], columns[None, :] < HIDDEN)  # [1, BLOCK_HIDDEN]
    values = load_rows(x, rows, columns, mask)  # [BLOCK_ROWS, BLOCK_HIDDEN]
    if residual is not None:
        summed = values + load_rows(residual, rows, columns, mask)
        summed = summed.to(new_residual.dtype.element_ty)
        tl.store(new_residual + offsets, summed, mask)
        # Normalise the rounded sum, which is all that backward sees.
        values = summed.to(tl.float32)
    tl.store(y + offsets, values * rstd(values * values, eps, HIDDEN) * w, mask)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalise(x, None, weight, eps, None)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    new_residual = residual.new_empty(x.shape)
    return _normalise(x, residual, weight, eps, new_residual), new_residual


def _normalise(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, new_residual: Tensor | None
) -> Tensor:
    y = x.new_empty(x.shape)
    if y.numel() == 0:
        return y
    hidden = x.shape[-1]
    num_rows = x.numel() // hidden
    config = norm_config(hidden, device_facts(x))
    block_hidden = choose_block_hidden(hidden, is_backward=False)
    launch(
        rms_norm_kernel if hidden <= block_hidden else rms_norm_chunked_kernel,
        (ceil_div(num_rows, config.block_rows),),
        as_matrix(x),
        None if residual is None else as_matrix(residual),
        strided(weight),
        y,
        new_residual,
        num_rows,
        eps,
        HIDDEN=hidden,
        BLOCK_ROWS=config.block_rows,
        BLOCK_HIDDEN=block_hidden,
        num_warps=config.num_warps,
        **pdl_options(y, num_rows),
    )
    return y
