"""Dequantizes an int4 weight, which also undoes its rotation and its smoothing."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.formats.int4 import FLOAT_SCALES
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.kernels.int8_mainloop import words_as_bytes
from fusedops.gemm.kernels.quantize_row import hadamard
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div

_BLOCK_N = 32


@triton.jit
def load_codes(codes: tl.tensor, offs_n: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """The codes as fp32 [BLOCK_N, 4, 32], for the K block that the grid's second axis names."""
    words = (offs_n * tl.num_programs(1) + tl.program_id(1)) * 16 + tl.arange(0, 16)[None, :]
    pairs = words_as_bytes(tl.load(codes + words, offs_n < N, other=0))
    halves = tl.permute(tl.join(pairs & 15, (pairs >> 4) & 15), (0, 2, 1))
    return tl.reshape(halves - 8, (offs_n.shape[0], 4, 32)).to(tl.float32)


@triton.jit
def load_group_scales(
    group_scales: tl.tensor, offs_n: tl.tensor, N: tl.constexpr, HAS_FLOAT_SCALES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """The scales of `load_codes`' result, as fp32 [BLOCK_N, 4]."""
    mask_n, k_block = offs_n < N, tl.program_id(1)
    spans = 4 * k_block + tl.arange(0, 4)[None, :]  # of 32 features
    if HAS_FLOAT_SCALES:
        groups = spans // (GROUP_SIZE // 32)
        scales = tl.load(group_scales + groups * N + offs_n, mask_n, other=0.0)
    else:
        words = tl.load(group_scales + k_block // 2 * N + offs_n, mask_n, other=0)
        if GROUP_SIZE == 32:
            scales = (((words >> (spans % 8 * 4)) & 15) + 1).to(tl.float32)
        else:
            scales = ((words >> (spans % 8 // 2 * 8)) & 255).to(tl.float32)
    return scales


@triton.jit
def dequantize_kernel(
    codes: tl.tensor, row_scales: tl.tensor, group_scales: tl.tensor, smoothing: tl.tensor,
    matrix: tl.tensor, N: tl.constexpr, K: tl.constexpr, HAS_FLOAT_SCALES: tl.constexpr,
    GROUP_SIZE: tl.constexpr, ROTATION: tl.constexpr, NORM: tl.constexpr, BLOCK_N: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
) -> None:
    expert = tl.program_id(2).to(tl.int64)
    codes += expert * N * 16 * tl.num_programs(1)
    row_scales += expert * N
    group_scales += expert * SCALES_STRIDE
    matrix += expert * N * K
    offs_n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    mask_n, k_block = offs_n < N, tl.program_id(1)
    values = load_codes(codes, offs_n, N)
    values *= load_group_scales(group_scales, offs_n, N, HAS_FLOAT_SCALES, GROUP_SIZE)[:, :, None]
    values = hadamard(tl.reshape(values, (BLOCK_N, 128)), ROTATION)
    values *= tl.load(row_scales + offs_n, mask_n, other=0.0) * NORM
    offs_k = k_block * 128 + tl.arange(0, 128)[None, :]
    if smoothing is not None:
        values *= tl.load(smoothing + offs_k, offs_k < K, other=0.0)
    tl.store(matrix + offs_n * K + offs_k, values, mask_n & (offs_k < K))


def dequantize_int4(w: PackedWeight, like: Tensor) -> Tensor:
    (n, k), matrix = w.shape[-2:], like.new_empty(w.shape)
    launch(
        dequantize_kernel,
        (ceil_div(n, _BLOCK_N), ceil_div(k, K_BLOCK), w.shape[:-2].numel()),
        w.codes, w.row_scales, w.group_scales, w.smoothing, matrix,
        N=n, K=k, HAS_FLOAT_SCALES=w.format == FLOAT_SCALES, GROUP_SIZE=w.group_size or K_BLOCK,
        ROTATION=w.rotation, NORM=w.rotation**-0.5, BLOCK_N=_BLOCK_N,
        SCALES_STRIDE=w.group_scales.shape[-2:].numel(),
    )
    return matrix
