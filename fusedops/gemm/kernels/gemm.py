"""The W4A4 GEMM, y [M, N] = x [M, K] @ w [N, K].T. At small M, split-K keeps every SM loading."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import config_for, unsplit_config
from fusedops.gemm.formats import GroupedOperands, PackedInput, PackedWeight
from fusedops.gemm.int4_layout import FLOAT_SCALES, RUN, quant_params
from fusedops.gemm.kernels.mainloop import (
    Quantized,
    epilogue,
    input_operand,
    quantized_mainloop,
    weight_operand,
)
from fusedops.gemm.kernels.quantize import quantize_activation
from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import pdl_wait, swizzle_tile

_REDUCE_BLOCK_N = 512


@triton.jit(do_not_specialize=["M"])
def w4a4_gemm_kernel(
    x: Quantized, w: Quantized, bias: tl.tuple | None, out: tl.tensor, M: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr,
    SPLIT_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`out` is y, or under split-K the partial accumulators [M, SPLIT_K, N]."""
    pdl_wait(USE_PDL)
    NUM_PID_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pid_m, pid_n = swizzle_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), NUM_PID_N, GROUP_M)
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    # Rows past the end repeat the first, so that the loop needs no mask. They are never stored.
    x_rows, w_rows = tl.where(offs_m < M, offs_m, 0), offs_n
    if N % BLOCK_N != 0:
        w_rows = tl.where(offs_n < N, offs_n, 0)
    split = tl.program_id(1) if SPLIT_K > 1 else 0
    # [BLOCK_N, BLOCK_M]
    acc = quantized_mainloop(x, x_rows, w, 0, w_rows, split, FORMAT, N, K, GROUP_SIZE, SPLIT_K)

    offs_m, offs_n = offs_m[None, :], offs_n[:, None]
    if SPLIT_K == 1:
        epilogue(acc, x.row_scales, w.row_scales, bias, out, offs_m, offs_n, M, N)
    else:
        targets = out + (offs_m.to(tl.int64) * SPLIT_K + split) * N + offs_n
        tl.store(targets, acc, (offs_m < M) & (offs_n < N))


@triton.jit
def add_splits_kernel(
    partials: tl.tensor, x_scales: tl.tensor, w_scales: tl.tensor, bias: tl.tuple | None,
    y: tl.tensor, N: tl.constexpr, SPLIT_K: tl.constexpr, BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Split-K's reduction, in a fixed order, and the epilogue."""
    pdl_wait(USE_PDL)
    row, offs_n = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    partials += row.to(tl.int64) * (SPLIT_K * N) + offs_n
    acc = tl.zeros((BLOCK_N,), partials.dtype.element_ty)
    for split in tl.static_range(SPLIT_K):
        acc += tl.load(partials + split * N, offs_n < N, other=0)
    epilogue(acc, x_scales, w_scales, bias, y, row, offs_n, tl.num_programs(0), N)


def int4_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, dtype: torch.dtype, source: Tensor | None
) -> Tensor:
    m, n, k = x.row_scales.numel(), w.shape[0], x.values.shape[-1]
    y = x.values.new_empty(*x.row_scales.shape, n, dtype=dtype)
    config, pdl = config_for(x, w, device_facts(y)), pdl_options(y, m)
    out = y
    if config.split_k > 1:
        acc_dtype = torch.float32 if w.format == FLOAT_SCALES else torch.int32
        out = y.new_empty(m, config.split_k, n, dtype=acc_dtype)
    launch(
        w4a4_gemm_kernel,
        (ceil_div(m, config.block_m) * ceil_div(n, config.block_n), config.split_k),
        input_operand(x), weight_operand(w), strided_or_none(bias), out, m,
        N=n, K=k, FORMAT=w.format, GROUP_SIZE=w.group_size or RUN, SPLIT_K=config.split_k,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, GROUP_M=config.group_m,
        **gemm_options(config), **pdl,
    )
    if config.split_k > 1:
        launch(
            add_splits_kernel,
            (m, ceil_div(n, _REDUCE_BLOCK_N)),
            out, x.row_scales, w.row_scales, strided_or_none(bias), y,
            N=n, SPLIT_K=config.split_k, BLOCK_N=_REDUCE_BLOCK_N, **pdl,
        )
    return y


def grouped_operands(x: Tensor, w: PackedWeight, act_bits: int, max_rows: int) -> GroupedOperands:
    packed = quantize_activation(x, quant_params(w, act_bits))
    return GroupedOperands(
        x=input_operand(packed), w=weight_operand(w),
        padded_k=packed.values.shape[-1], group_size=w.group_size or RUN,
        config=unsplit_config(max_rows, w.format == FLOAT_SCALES, device_facts(x)),
    )
