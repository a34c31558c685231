"""The W4A4 GEMM with its weights widened to 8 bits first, into scratch.

At large M, each weight is then unpacked once, and not once for every tile of rows.

In fp8 the codes are exact only without integer scales: e4m3 has four significant bits, and a code
times its scale up to seven. With float scales they are, and a group's result arrives as a float.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import config_for
from fusedops.gemm.formats.base import PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import FLOAT_SCALES
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.kernels.dequantize_int4 import load_codes, load_group_scales
from fusedops.gemm.kernels.epilogue import epilogue
from fusedops.gemm.kernels.int8_mainloop import Quantized, input_operand, weight_operand
from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import swizzle_tile

_WIDEN_BLOCK_N = 64


@triton.jit
def widen_kernel(
    codes: tl.tensor, group_scales: tl.tensor, wide: tl.tensor,
    N: tl.constexpr, HAS_FLOAT_SCALES: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    offs_n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    values = load_codes(codes, offs_n, N)  # [BLOCK_N, 4, 32]
    if not HAS_FLOAT_SCALES:
        values *= load_group_scales(group_scales, offs_n, N, False, GROUP_SIZE)[:, :, None]
    starts = (offs_n * tl.num_programs(1) + tl.program_id(1)) * 128
    values = tl.reshape(values, (BLOCK_N, 128)).to(wide.dtype.element_ty)
    tl.store(wide + starts + tl.arange(0, 128)[None, :], values, offs_n < N)


@triton.jit(do_not_specialize=["M"])
def w4a4_widened_kernel(
    x: Quantized, w: Quantized, bias: tl.tuple | None, y: tl.tensor, M: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, HAS_FLOAT_SCALES: tl.constexpr, TMA: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
) -> None:
    """With float scales, BLOCK_K is the group size."""
    NUM_PID_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pid_m, pid_n = swizzle_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), NUM_PID_N, GROUP_M)
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    # Rows past the end repeat the first, so that the loop needs no mask. They are never stored.
    x_rows = tl.where(offs_m < M, offs_m, 0).to(tl.int64)
    w_rows = offs_n
    if N % BLOCK_N != 0:
        w_rows = tl.where(offs_n < N, offs_n, 0)
    if TMA:
        x_desc = tl.make_tensor_descriptor(x.data, [M, K], [K, 1], [BLOCK_M, BLOCK_K])
        w_desc = tl.make_tensor_descriptor(w.data, [N, K], [K, 1], [BLOCK_N, BLOCK_K])

    IS_FP8: tl.constexpr = w.data.dtype.element_ty != tl.int8
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32 if HAS_FLOAT_SCALES else tl.int32)
    for k in range(0, K, BLOCK_K):
        if TMA:
            x_tile = x_desc.load([pid_m * BLOCK_M, k])  # [BLOCK_M, BLOCK_K]
            w_tile = w_desc.load([pid_n * BLOCK_N, k])  # [BLOCK_N, BLOCK_K]
        else:
            offs_k = k + tl.arange(0, BLOCK_K)[None, :]
            x_tile = tl.load(x.data + x_rows * K + offs_k)
            w_tile = tl.load(w.data + w_rows[:, None].to(tl.int64) * K + offs_k)
        if HAS_FLOAT_SCALES:
            group = tl.dot(x_tile, tl.trans(w_tile), out_dtype=tl.float32 if IS_FP8 else tl.int32)
            scaled = group.to(tl.float32)
            if x.group_scales is not None:
                scaled *= tl.load(x.group_scales + x_rows * (K // BLOCK_K) + k // BLOCK_K)
            acc += scaled * tl.load(w.group_scales + k // BLOCK_K * N + w_rows)[None, :]
        else:
            acc = tl.dot(x_tile, tl.trans(w_tile), acc, out_dtype=tl.int32)
    epilogue(acc, x.row_scales, w.row_scales, bias, y, offs_m, offs_n[None, :], M, N)


def widened_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, act_bits: int, dtype: torch.dtype,
    source: Tensor | None,
) -> Tensor:
    m, n, k = x.row_scales.numel(), w.shape[0], x.values.shape[-1]
    y = x.values.new_empty(*x.row_scales.shape, n, dtype=dtype)
    config, inputs = config_for(m, w, device_facts(y)), input_operand(x)
    has_float_scales, group_size = w.format == FLOAT_SCALES, w.group_size or K_BLOCK
    # Only 4-bit activations have float group scales, and only they are exact in fp8.
    uses_fp8 = config.widen == "fp8" and inputs.group_scales is not None
    wide = w.codes.new_empty(n, k, dtype=torch.float8_e4m3fn if uses_fp8 else torch.int8)
    launch(
        widen_kernel,
        (ceil_div(n, _WIDEN_BLOCK_N), k // K_BLOCK),
        w.codes, w.group_scales, wide,
        N=n, HAS_FLOAT_SCALES=has_float_scales, GROUP_SIZE=group_size, BLOCK_N=_WIDEN_BLOCK_N,
    )
    launch(
        w4a4_widened_kernel,
        (ceil_div(m, config.block_m) * ceil_div(n, config.block_n),),
        inputs._replace(data=x.values.to(wide.dtype)), weight_operand(w)._replace(data=wide),
        strided_or_none(bias), y, m,
        N=n, K=k, HAS_FLOAT_SCALES=has_float_scales, TMA=config.tma,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n,
        BLOCK_K=group_size if has_float_scales else K_BLOCK, GROUP_M=config.group_m,
        **gemm_options(config),
    )
    return y
