"""Device code that widens 4-bit weights to int8, four at a time in 32-bit arithmetic."""

import triton
import triton.language as tl

_LOW_NIBBLES = tl.constexpr(0x0F0F0F0F)
_EIGHTS = tl.constexpr(0x08080808)
_SIGN_BITS = tl.constexpr(0x80808080 - 2**32)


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
    nibbles = ((multipliers >> (FIRST // 8)) & 15)[:, None]
    if GROUP_SIZE == 32:
        pair = tl.join(nibbles, ((multipliers >> (FIRST // 8 + 4)) & 15)[:, None])
        nibbles = tl.broadcast_to(tl.permute(pair, (0, 2, 1)), (words.shape[0], 2, 8))
        nibbles = tl.reshape(nibbles, words.shape)
    # In each byte, (code + 8) * m + 8 * (16 - m) lies in 0..240, so no carry crosses into the
    # next, and flipping the top bit takes the 128 off. Written with a minus, 16 - m would be
    # factored out by the compiler at the cost of an instruction a word.
    factors, offsets = nibbles + 1, (nibbles ^ 15) * _EIGHTS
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
def multiply_int4(
    codes: tl.tensor, multipliers: tl.tensor, x: tl.tensor,
    CHANNELS: tl.constexpr, DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """The int32 [channels, tokens] product. The arguments point at the start of each row."""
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
