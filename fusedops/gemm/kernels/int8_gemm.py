"""The W4A4 and W4A8 GEMM on any card's int8 tensor cores: y [M, N] = x [M, K] @ w [N, K].T.

At small M, split-K keeps every SM loading.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import config_for
from fusedops.gemm.formats.base import PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import FLOAT_SCALES
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.kernels.epilogue import finish_tile
from fusedops.gemm.kernels.int8_mainloop import (
    Quantized,
    input_operand,
    quantized_mainloop,
    weight_operand,
)
from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.counters import zeroed_counters
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.pdl import lines_to_prefetch, pdl_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import pdl_wait, prefetch_rows, swizzle_tile


@triton.jit(do_not_specialize=["M"])
def w4a4_gemm_kernel(
    x: Quantized, w: Quantized, bias: tl.tuple | None, y: tl.tensor, M: tl.tensor,
    partials: tl.tensor | None, counters: tl.tensor | None,
    N: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr,
    SPLIT_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr,
    PREFETCH_LINES: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """`partials` is [M, SPLIT_K, N]."""
    NUM_PID_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pid_m, pid_n = swizzle_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), NUM_PID_N, GROUP_M)
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    # Rows past the end repeat the first, so that the loop needs no mask. They are never stored.
    x_rows, w_rows = tl.where(offs_m < M, offs_m, 0), offs_n
    if N % BLOCK_N != 0:
        w_rows = tl.where(offs_n < N, offs_n, 0)
    split = tl.program_id(1) if SPLIT_K > 1 else 0

    first_words = w_rows.to(tl.int64) * (K // 8) + split * (K // 8 // SPLIT_K)
    prefetch_rows(w.data + first_words, PREFETCH_LINES)
    pdl_wait(USE_PDL)
    # [BLOCK_N, BLOCK_M]
    acc = quantized_mainloop(x, x_rows, w, 0, w_rows, split, FORMAT, N, K, GROUP_SIZE, SPLIT_K)
    finish_tile(
        acc, x.row_scales, w.row_scales, bias, y, offs_m, offs_n, M, partials, counters, N, SPLIT_K
    )


def int4_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, act_bits: int, dtype: torch.dtype,
    source: Tensor | None,
) -> Tensor:
    m, n, k = x.row_scales.numel(), w.shape[0], x.values.shape[-1]
    y = x.values.new_empty(*x.row_scales.shape, n, dtype=dtype)
    config, pdl = config_for(m, w, device_facts(y)), pdl_options(y, m)
    num_tiles, split_k = ceil_div(m, config.block_m) * ceil_div(n, config.block_n), config.split_k
    partials = counters = None
    if split_k > 1:
        acc_dtype = torch.float32 if w.format == FLOAT_SCALES else torch.int32
        partials = y.new_empty(m, split_k, n, dtype=acc_dtype)
        counters = zeroed_counters(y, num_tiles)
    prefetches = pdl["USE_PDL"] and config.block_m < 128  # else compute is the bound
    launch(
        w4a4_gemm_kernel,
        (num_tiles, split_k),
        input_operand(x), weight_operand(w), strided_or_none(bias), y, m, partials, counters,
        N=n, K=k, FORMAT=w.format, GROUP_SIZE=w.group_size or K_BLOCK, SPLIT_K=split_k,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, GROUP_M=config.group_m,
        PREFETCH_LINES=lines_to_prefetch(n * split_k, k // 2 // split_k) if prefetches else 0,
        # The epilogue rounds as the reference does.
        **gemm_options(config), **pdl, enable_fp_fusion=False,
    )
    return y
