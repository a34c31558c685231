"""Writes out a uint4, FP4 or FP8 weight as floats, a run of 128 columns for each program."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.float_configs import columns_of
from fusedops.gemm.formats import PackedWeight
from fusedops.gemm.kernels.decoding import (
    FP8,
    MXFP4,
    NVFP4,
    UINT4,
    ZERO_MASK,
    scale_pointers,
    words_in_run,
)
from fusedops.gemm.kernels.quantize_floats import decode_e4m3
from fusedops.gemm.packing import RUN
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div

_BLOCK_N = 32


@triton.jit
def unpack_run(words: tl.tensor, FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """The codes [BLOCK_N, 128] in a run's words, in the order of the columns."""
    ROWS: tl.constexpr = words.shape[0]
    pair = 16 * tl.arange(0, 2)[None, None, None, :]  # a word's halves hold neighbours
    if FORMAT == FP8:
        SPAN: tl.constexpr = min(GROUP_SIZE, 64)
        spans = tl.reshape(words, (ROWS * 128 // SPAN, 1, SPAN // 4, 1))
        codes = (spans >> (8 * tl.arange(0, 2)[None, :, None, None] + pair)) & 255
    elif FORMAT == NVFP4:
        codes = (words[:, :, None, None] >> (4 * tl.arange(0, 4)[None, None, :, None] + pair)) & 15
    else:
        codes = (words[:, None, :, None] >> (4 * tl.arange(0, 4)[None, :, None, None] + pair)) & 15
    return tl.reshape(codes, (ROWS, 128))


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    return (((codes & 7) << 22) | ((codes & 8) << 28)).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def dequantize_scaled_kernel(
    codes: tl.tensor, row_scales: tl.tensor, group_scales: tl.tensor | None,
    order: tl.tensor | None, matrix: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    FEATURES: tl.constexpr, FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = words_in_run(FORMAT)
    GROUPS: tl.constexpr = 128 // GROUP_SIZE
    run, expert = tl.program_id(1), tl.program_id(2).to(tl.int64)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    mask_n, rows = offs_n < N, expert * N + offs_n
    word_ptrs = codes + (rows * (K // 128) + run) * WORDS + tl.arange(0, WORDS)[None, :]
    unpacked = unpack_run(tl.load(word_ptrs, mask_n, other=0), FORMAT, GROUP_SIZE)
    unpacked = tl.reshape(unpacked, (BLOCK_N, GROUPS, GROUP_SIZE))

    groups, scales = tl.arange(0, GROUPS)[None, :], tl.load(row_scales + rows, mask_n, other=0.0)
    if group_scales is not None:
        scale_ptrs = scale_pointers(group_scales, expert, offs_n, run, FORMAT, GROUP_SIZE, N, K)
    if FORMAT == FP8:
        values = decode_e4m3(unpacked)
        if group_scales is not None:
            scales *= tl.load(scale_ptrs + groups * N, mask_n, other=0.0)
    elif FORMAT == NVFP4:
        values = decode_e2m1(unpacked)
        scales *= decode_e4m3(tl.load(scale_ptrs + groups, mask_n, other=0).to(tl.int32))
    elif FORMAT == MXFP4:
        values = decode_e2m1(unpacked)
        halvings = (tl.load(scale_ptrs, mask_n, other=0) >> 8 * groups) & 255
        exponents = (scales.to(tl.int32, bitcast=True) >> 23) - halvings
        scales = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        if FORMAT == UINT4:
            words = tl.load(scale_ptrs + groups * N, mask_n, other=0)
            zeros, words = words & ZERO_MASK, words & -(ZERO_MASK + 1)
        else:
            words = tl.load(scale_ptrs + 2 * groups * N, mask_n, other=0)
            zeros = tl.load(scale_ptrs + (2 * groups + 1) * N, mask_n, other=0)
        values = (unpacked - zeros[:, :, None]).to(tl.float32)
        scales *= words.to(tl.float32, bitcast=True)
    values = tl.reshape(values * scales[:, :, None], (BLOCK_N, 128))

    features = run * 128 + tl.arange(0, 128)[None, :]
    if order is None:
        mask = features < FEATURES
    else:
        # Joined weights may have several columns for a feature, of which all but one are zero.
        features = tl.load(order + expert * K + features)
        mask = (features >= 0) & (values != 0)
    tl.store(matrix + rows * FEATURES + features, values, mask & mask_n)


def dequantize_scaled(w: PackedWeight, like: Tensor) -> Tensor:
    (n, features), k = w.shape[-2:], columns_of(w)
    matrix = like.new_empty(w.shape) if w.order is None else like.new_zeros(w.shape)
    launch(
        dequantize_scaled_kernel,
        (ceil_div(n, _BLOCK_N), k // RUN, w.shape[:-2].numel()),
        w.codes, w.row_scales, w.group_scales if w.group_scales.shape[-2] else None, w.order,
        matrix, N=n, K=k, FEATURES=features, FORMAT=w.format, GROUP_SIZE=w.group_size or RUN,
        BLOCK_N=_BLOCK_N,
    )
    return matrix
