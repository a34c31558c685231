"""Device code for products with 4-bit weights, which it widens four at a time in 32-bit words."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.tiles import load_vector

_LOW_NIBBLES = tl.constexpr(0x0F0F0F0F)
_HIGH_NIBBLES = tl.constexpr(0xF0F0F0F0 - 2**32)
_EIGHTS = tl.constexpr(0x08080808)
_SIGN_BITS = tl.constexpr(0x80808080 - 2**32)


def operand(values: Tensor, row_scales: Tensor, group_scales: Tensor) -> tuple[Any, ...]:
    """A kernel argument for quantized activations or weights. Activations may lack the third."""
    return (values, row_scales, group_scales) if group_scales.numel() else (values, row_scales)


@triton.jit
def split_words(words: tl.tensor) -> tl.tensor:
    """[N, K / 4] int32 as [N, K] int8. It compiles to nothing: the bytes are already in place."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (words.shape[0], 4 * words.shape[1]))


@triton.jit
def widen_nibbles(
    words: tl.tensor, multipliers: tl.tensor, FIRST: tl.constexpr, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """Multiplier times code for the 64 low nibbles of each row's 16 words.

    `FIRST` is their first feature among the 256 that the row's word of multipliers covers.
    """
    factors = ((multipliers >> (FIRST // 8)) & 255)[:, None]
    if GROUP_SIZE == 32:
        pair = tl.join(factors & 15, factors >> 4) + 1
        factors = tl.broadcast_to(tl.permute(pair, (0, 2, 1)), (words.shape[0], 2, 8))
        factors = tl.reshape(factors, words.shape)
    # In each byte, (code + 8) * m + 128 - 8 * m lies in 0..240, so no carry crosses into the
    # next, and flipping the top bit takes the 128 off.
    offsets = _SIGN_BITS - factors * _EIGHTS
    return split_words(((words & _LOW_NIBBLES) * factors + offsets) ^ _SIGN_BITS)


@triton.jit
def multiply_runs(
    sums: tl.tensor, codes: tl.tensor, multipliers: tl.tensor, x: tl.tensor,
    RUNS: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Add one or two runs of 128 features to int32 [N, tokens] sums.

    The arguments point at [N, 16] words of codes, [N] words of multipliers and [tokens, 64] inputs.
    The weights are the left operand, which wgmma takes straight from registers. They stay there
    only while they are made of loads and constants alone: with a run-time shift, an `arange` or a
    concatenation in between, Triton sends them through shared memory.
    """
    factors = tl.load(multipliers)
    for run in tl.static_range(RUNS):
        words = tl.load(codes + 16 * run)
        for half in tl.static_range(2):
            weights = widen_nibbles(words >> (4 * half), factors, 128 * run + 64 * half, GROUP_SIZE)
            inputs = tl.load(x + (128 * run + 64 * half))
            sums = tl.dot(weights, tl.trans(inputs), sums, out_dtype=tl.int32)
    return sums


@triton.jit
def multiply_integer_groups(
    codes: tl.tensor, multipliers: tl.tensor, x: tl.tensor,
    CHANNELS: tl.constexpr, DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    codes = codes[:, None] + tl.arange(0, 16)[None, :]
    x = x[:, None] + tl.arange(0, 64)[None, :]
    sums = tl.zeros((codes.shape[0], x.shape[0]), tl.int32)
    for _ in range(DEPTH // 256):
        sums = multiply_runs(sums, codes, multipliers, x, 2, GROUP_SIZE)
        codes += 32
        multipliers += CHANNELS
        x += 256
    if DEPTH % 256 != 0:
        sums = multiply_runs(sums, codes, multipliers, x, 1, GROUP_SIZE)
    return sums


@triton.jit
def multiply_float_groups(
    codes: tl.tensor, w_scales: tl.tensor, x: tl.tensor, x_scales: tl.tensor,
    CHANNELS: tl.constexpr, DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Every group's sums pass through the CUDA cores, to be converted and scaled."""
    PIECE: tl.constexpr = 32 if GROUP_SIZE == 32 else 64
    codes = codes[:, None] + tl.arange(0, PIECE // 4)[None, :]
    x = x[:, None] + tl.arange(0, PIECE)[None, :]
    total = tl.zeros((codes.shape[0], x.shape[0]), tl.float32)
    for run in range(DEPTH // 128):
        for start in tl.static_range(0, 128, GROUP_SIZE):
            sums = tl.zeros(total.shape, tl.int32)
            for first in tl.static_range(start, start + GROUP_SIZE, PIECE):
                words = tl.load(codes + first % 64 // 4) << (4 - first // 64 * 4)
                # Left in the high nibble, a code is a signed byte of 16 times its value.
                weights = split_words((words & _HIGH_NIBBLES) ^ _SIGN_BITS)
                sums = tl.dot(weights, tl.trans(tl.load(x + first)), sums, out_dtype=tl.int32)
            group = run * (128 // GROUP_SIZE) + start // GROUP_SIZE
            scaled = sums.to(tl.float32)
            if x_scales is not None:
                scaled *= tl.load(x_scales + group)[None, :]
            total += scaled * tl.load(w_scales + group * CHANNELS)[:, None]
        codes += 16
        x += 128
    return total * 0.0625


@triton.jit
def multiply_quantized(
    x: tl.tuple, tokens: tl.tensor, w: tl.tuple, expert: tl.tensor, channels: tl.tensor,
    split: tl.tensor, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """One split's [channels, tokens] sums, before the row scales: int32, or fp32 if the group
    scales are floats. `x` and `w` are `operand`s, and every token and channel must exist.
    """
    SPAN: tl.constexpr = DEPTH // SPLITS
    tokens, expert, first = tokens.to(tl.int64), tl.cast(expert, tl.int64), split * SPAN
    inputs = x[0] + first + tokens * DEPTH
    codes = w[0] + split * (SPAN // 8) + (expert * CHANNELS + channels) * (DEPTH // 8)
    if w[2].dtype.element_ty == tl.int32:
        w_scales = w[2] + (expert * ((DEPTH + 255) // 256) + first // 256) * CHANNELS + channels
        sums = multiply_integer_groups(codes, w_scales, inputs, CHANNELS, SPAN, GROUP_SIZE)
    else:
        GROUPS: tl.constexpr = DEPTH // GROUP_SIZE
        w_scales = w[2] + (expert * GROUPS + first // GROUP_SIZE) * CHANNELS + channels
        x_scales = None
        if len(x) == 3:
            x_scales = x[2] + first // GROUP_SIZE + tokens * GROUPS
        sums = multiply_float_groups(codes, w_scales, inputs, x_scales, CHANNELS, SPAN, GROUP_SIZE)
    return sums


@triton.jit
def finish(
    sums: tl.tensor, x_scales: tl.tensor, w_scales: tl.tensor, bias: tl.tuple | None, y: tl.tensor,
    tokens: tl.tensor, channels: tl.tensor, num_tokens: tl.tensor, CHANNELS: tl.constexpr,
) -> None:
    """Scale and store sums. `tokens` and `channels` broadcast to their shape."""
    is_token, is_channel = tokens < num_tokens, channels < CHANNELS
    result = sums.to(tl.float32) * tl.load(w_scales + channels, is_channel, other=0.0)
    result *= tl.load(x_scales + tokens, is_token, other=0.0)
    if bias is not None:
        result += load_vector(bias, channels, is_channel)
    tl.store(y + tokens.to(tl.int64) * CHANNELS + channels, result, is_channel & is_token)
