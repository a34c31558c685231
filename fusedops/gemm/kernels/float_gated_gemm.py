"""The gate/up GEMM of a few tokens with 16-bit weights, and the activation as its epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.kernels.gating import gated
from fusedops.gemm.configs import gated_config_for
from fusedops.runtime.arguments import as_matrix, strided_or_none
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.pdl import lines_to_prefetch, pdl_options
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import add_product, load_vector, pdl_wait, prefetch_rows


@triton.jit(do_not_specialize=["M"])
def gated_linear_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, y: tl.tensor, M: tl.tensor,
    WIDTH: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PREFETCH_LINES: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """The weights are the left operand, where they fill wgmma's 64 rows: gate and up in turn."""
    x_ptr, x_stride = x
    w_ptr, w_stride = w
    first = tl.program_id(0) * (BLOCK_N // 2)
    offs_m, offs_n = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    # Rows past the end repeat the last, so that the loop needs no mask. They are never stored.
    w_rows = tl.minimum(first + offs_n // 2, WIDTH - 1) + offs_n % 2 * WIDTH
    w_ptrs = w_ptr + w_rows.to(tl.int64) * w_stride
    x_ptrs = x_ptr + tl.minimum(offs_m, M - 1).to(tl.int64) * x_stride
    prefetch_rows(w_ptrs, PREFETCH_LINES)
    pdl_wait(USE_PDL)

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)[None, :]
        mask = (offs_k < K) | (K % BLOCK_K == 0)
        w_tile = tl.load(w_ptrs[:, None] + offs_k, mask, other=0.0)  # [BLOCK_N, BLOCK_K]
        x_tile = tl.load(x_ptrs[:, None] + offs_k, mask, other=0.0)  # [BLOCK_M, BLOCK_K]
        acc = add_product(acc, w_tile, tl.trans(x_tile), PRECISION)
    if bias is not None:
        acc += load_vector(bias, w_rows, True)[:, None]

    # Rounded as the GEMM's own output would be.
    pairs = tl.reshape(tl.trans(acc).to(y.dtype.element_ty), (BLOCK_M, BLOCK_N // 2, 2))
    gate, up = tl.split(pairs.to(tl.float32))  # [BLOCK_M, BLOCK_N / 2]
    result, _, _ = gated(gate, up, ACTIVATION)
    rows, features = offs_m[:, None].to(tl.int64), first + tl.arange(0, BLOCK_N // 2)[None, :]
    tl.store(y + rows * WIDTH + features, result, (rows < M) & (features < WIDTH))


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    (m, k), n = x.shape, len(weight)
    y = x.new_empty(m, n // 2)
    config, pdl = gated_config_for(m, weight, device_facts(x)), pdl_options(x, m)
    launch(
        gated_linear_kernel,
        (ceil_div(n, config.block_n), ceil_div(m, config.block_m)),
        as_matrix(x), as_matrix(weight), strided_or_none(bias), y, m,
        WIDTH=n // 2, K=k, ACTIVATION=activation, PRECISION=dot_precision(x.dtype),
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k,
        PREFETCH_LINES=lines_to_prefetch(n, k * weight.itemsize) if pdl["USE_PDL"] else 0,
        **gemm_options(config), **pdl,
    )
    return y
