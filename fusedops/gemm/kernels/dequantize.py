"""Dequantizes a weight into scratch, for backward and for large batches, by K blocks."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.formats.base import INT8_MMA, PackedWeight
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.kernels.decoding import (
    decode_k_block,
    scale_pointers,
    unpack_k_block,
    words_in_k_block,
)
from fusedops.gemm.kernels.dequantize_int4 import dequantize_int4
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div

_BLOCK_N = 32


@triton.jit
def dequantize_scaled_kernel(
    codes: tl.tensor, row_scales: tl.tensor, group_scales: tl.tensor | None,
    order: tl.tensor | None, matrix: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    FEATURES: tl.constexpr, FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = words_in_k_block(FORMAT)
    GROUPS: tl.constexpr = 128 // GROUP_SIZE
    k_block, expert = tl.program_id(1), tl.program_id(2).to(tl.int64)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    mask_n, rows = offs_n < N, expert * N + offs_n
    word_ptrs = codes + (rows * (K // 128) + k_block) * WORDS + tl.arange(0, WORDS)[None, :]
    unpacked = unpack_k_block(tl.load(word_ptrs, mask_n, other=0), FORMAT, GROUP_SIZE)
    unpacked = tl.reshape(unpacked, (BLOCK_N, GROUPS, GROUP_SIZE))

    scales, scale_ptrs = tl.load(row_scales + rows, mask_n, other=0.0), None
    if group_scales is not None:
        scale_ptrs = scale_pointers(group_scales, expert, offs_n, k_block, FORMAT, GROUP_SIZE, N, K)
    values, scales = decode_k_block(unpacked, scale_ptrs, scales, mask_n, FORMAT, N)
    values = tl.reshape(values * scales[:, :, None], (BLOCK_N, 128))

    features = k_block * 128 + tl.arange(0, 128)[None, :]
    if order is None:
        mask = features < FEATURES
    else:
        # Joined weights may have several columns for a feature, of which all but one are zero.
        features = tl.load(order + expert * K + features)
        mask = (features >= 0) & (values != 0)
    tl.store(matrix + rows * FEATURES + features, values, mask & mask_n)


def dequantize(w: PackedWeight, like: Tensor) -> Tensor:
    """The weight, in `like`'s dtype."""
    if w.mainloop == INT8_MMA:
        return dequantize_int4(w, like)
    (n, features), k = w.shape[-2:], w.columns
    matrix = like.new_empty(w.shape) if w.order is None else like.new_zeros(w.shape)
    launch(
        dequantize_scaled_kernel,
        (ceil_div(n, _BLOCK_N), k // K_BLOCK, w.shape[:-2].numel()),
        w.codes, w.row_scales, w.group_scales if w.group_scales.shape[-2] else None, w.order,
        matrix, N=n, K=k, FEATURES=features, FORMAT=w.format, GROUP_SIZE=w.group_size or K_BLOCK,
        BLOCK_N=_BLOCK_N,
    )
    return matrix


def input_grad(grad_y: Tensor, w: PackedWeight) -> Tensor:
    return grad_y @ dequantize(w, grad_y)
