"""The int8 main loop of a GEMM with int4 weights, which it unpacks four at a time.

The weights are the left operand, which wgmma takes straight from registers, so the accumulator is
[BLOCK_N, BLOCK_M].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.gemm.formats.base import PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import FLOAT_SCALES, INTEGER_SCALES

_INTEGER_SCALES, _FLOAT_SCALES = tl.constexpr(INTEGER_SCALES), tl.constexpr(FLOAT_SCALES)
_LOW_NIBBLES = tl.constexpr(0x0F0F0F0F)
_HIGH_NIBBLES = tl.constexpr(0xF0F0F0F0 - 2**32)
_EIGHTS = tl.constexpr(0x08080808)
_SIGN_BITS = tl.constexpr(0x80808080 - 2**32)


class Quantized(NamedTuple):
    """Pointers to quantized activations or weights."""

    data: tl.tensor  # the int8 activations, or the packed codes
    row_scales: tl.tensor
    group_scales: tl.tensor | None  # None for activations whose data includes them


def input_operand(x: PackedInput) -> Quantized:
    return Quantized(x.values, x.row_scales, x.group_scales if x.group_scales.shape[-1] else None)


def weight_operand(w: PackedWeight) -> Quantized:
    return Quantized(w.codes, w.row_scales, w.group_scales)


@triton.jit
def words_as_bytes(words: tl.tensor) -> tl.tensor:
    """View [N, K / 4] int32 as [N, K] int8. It compiles to nothing."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (words.shape[0], 4 * words.shape[1]))


@triton.jit
def unpack_and_scale(
    words: tl.tensor, scale_words: tl.tensor, FIRST_K: tl.constexpr, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """int8 [BLOCK_N, 64]: code times integer scale, for the low nibbles of each row's 16 words.

    `FIRST_K` is their offset among the 256 features that the row's word of scales covers.
    """
    scales = ((scale_words >> (FIRST_K // 8)) & 255)[:, None]
    if GROUP_SIZE == 32:
        pair = tl.join(scales & 15, scales >> 4) + 1
        scales = tl.broadcast_to(tl.permute(pair, (0, 2, 1)), (words.shape[0], 2, 8))
        scales = tl.reshape(scales, words.shape)
    return words_as_bytes(scale_code_words(words, scales))


@triton.jit
def scale_code_words(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Four int8 in each word: the low nibbles of its bytes, times its scale."""
    # In each byte, (code + 8) * scale + 128 - 8 * scale lies in 0..240, so no carry crosses into
    # the next, and flipping the top bit takes the 128 off.
    offsets = _SIGN_BITS - scales * _EIGHTS
    return ((words & _LOW_NIBBLES) * scales + offsets) ^ _SIGN_BITS


@triton.jit
def integer_scale_step(
    acc: tl.tensor, code_ptrs: tl.tensor, scale_ptrs: tl.tensor, x_ptrs: tl.tensor,
    K_BLOCKS: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Accumulate one or two K blocks.

    The weights stay in registers only while they are made of loads and constants alone. With a
    k_block-time shift, an `arange` or a concatenation in between, Triton sends them through shared
    memory.
    """
    scale_words = tl.load(scale_ptrs)  # [BLOCK_N]
    for k_block in tl.static_range(K_BLOCKS):
        words = tl.load(code_ptrs + 16 * k_block)  # [BLOCK_N, 16]
        for half in tl.static_range(2):
            w = unpack_and_scale(
                words >> 4 * half, scale_words, 128 * k_block + 64 * half, GROUP_SIZE
            )
            x = tl.load(x_ptrs + (128 * k_block + 64 * half))  # [BLOCK_M, 64]
            acc = tl.dot(w, tl.trans(x), acc, out_dtype=tl.int32)
    return acc


@triton.jit
def integer_scale_loop(
    code_ptrs: tl.tensor, scale_ptrs: tl.tensor, x_ptrs: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """The scales are folded into the int8 operands, so the whole loop accumulates in int32."""
    code_ptrs = code_ptrs[:, None] + tl.arange(0, 16)[None, :]
    x_ptrs = x_ptrs[:, None] + tl.arange(0, 64)[None, :]
    acc = tl.zeros((code_ptrs.shape[0], x_ptrs.shape[0]), tl.int32)
    for _ in range(K // 256):
        acc = integer_scale_step(acc, code_ptrs, scale_ptrs, x_ptrs, 2, GROUP_SIZE)
        code_ptrs += 32
        scale_ptrs += N
        x_ptrs += 256
    if K % 256 != 0:
        acc = integer_scale_step(acc, code_ptrs, scale_ptrs, x_ptrs, 1, GROUP_SIZE)
    return acc


@triton.jit
def float_scale_loop(
    code_ptrs: tl.tensor, w_scale_ptrs: tl.tensor, x_ptrs: tl.tensor, x_scale_ptrs: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Each group's int32 result is converted and scaled on CUDA cores, and accumulated in fp32."""
    BLOCK_K: tl.constexpr = 32 if GROUP_SIZE == 32 else 64
    code_ptrs = code_ptrs[:, None] + tl.arange(0, BLOCK_K // 4)[None, :]
    x_ptrs = x_ptrs[:, None] + tl.arange(0, BLOCK_K)[None, :]
    acc = tl.zeros((code_ptrs.shape[0], x_ptrs.shape[0]), tl.float32)
    for k_block in range(K // 128):
        for start in tl.static_range(0, 128, GROUP_SIZE):
            group_acc = tl.zeros(acc.shape, tl.int32)
            for k in tl.static_range(start, start + GROUP_SIZE, BLOCK_K):
                words = tl.load(code_ptrs + k % 64 // 4) << (4 - k // 64 * 4)
                # Left in the high nibble, a code is a signed byte of 16 times its value.
                w = words_as_bytes((words & _HIGH_NIBBLES) ^ _SIGN_BITS)  # [BLOCK_N, BLOCK_K]
                group_acc = tl.dot(w, tl.trans(tl.load(x_ptrs + k)), group_acc, out_dtype=tl.int32)
            group = k_block * (128 // GROUP_SIZE) + start // GROUP_SIZE
            scaled = group_acc.to(tl.float32)
            if x_scale_ptrs is not None:
                scaled *= tl.load(x_scale_ptrs + group)[None, :]
            acc = tl.fma(scaled, tl.load(w_scale_ptrs + group * N)[:, None], acc)
        code_ptrs += 16
        x_ptrs += 128
    return acc * 0.0625


@triton.jit
def quantized_mainloop(
    x: Quantized, offs_m: tl.tensor, w: Quantized, expert: tl.tensor, offs_n: tl.tensor,
    split: tl.tensor, FORMAT: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SPLIT_K: tl.constexpr,
) -> tl.tensor:
    """One split's [BLOCK_N, BLOCK_M] accumulator, before the row scales.

    Dense and grouped GEMMs share it, and each kind of int4 scales has a branch. Every row in
    `offs_m` and `offs_n` must exist.
    """
    SPLIT_SIZE: tl.constexpr = K // SPLIT_K
    offs_m, expert, first_k = offs_m.to(tl.int64), tl.cast(expert, tl.int64), split * SPLIT_SIZE
    x_ptrs = x.data + first_k + offs_m * K
    code_ptrs = w.data + split * (SPLIT_SIZE // 8) + (expert * N + offs_n) * (K // 8)
    if FORMAT == _INTEGER_SCALES:
        w_scale_ptrs = w.group_scales + (expert * ((K + 255) // 256) + first_k // 256) * N + offs_n
        acc = integer_scale_loop(code_ptrs, w_scale_ptrs, x_ptrs, N, SPLIT_SIZE, GROUP_SIZE)
    else:
        tl.static_assert(FORMAT == _FLOAT_SCALES)
        GROUPS: tl.constexpr = K // GROUP_SIZE
        w_scale_ptrs = w.group_scales + (expert * GROUPS + first_k // GROUP_SIZE) * N + offs_n
        x_scale_ptrs = None
        if x.group_scales is not None:
            x_scale_ptrs = x.group_scales + first_k // GROUP_SIZE + offs_m * GROUPS
        acc = float_scale_loop(
            code_ptrs, w_scale_ptrs, x_ptrs, x_scale_ptrs, N, SPLIT_SIZE, GROUP_SIZE
        )
    return acc
