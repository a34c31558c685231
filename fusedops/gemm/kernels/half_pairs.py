"""Device code that widens codes into pairs of 16-bit floats, a pair in each 32-bit word.

One mask leaves two codes in the halves of a word, and one packed instruction finishes both. Every
result is exact.
"""

import triton
import triton.language as tl

BOTH_HALVES = tl.constexpr(0x00010001)
_SIGN_BITS = tl.constexpr(0x80008000 - 2**32)


@triton.jit
def words_as_halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """View int32 [ROWS, K / 2] as 16-bit floats [ROWS, K]. It compiles to nothing."""
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    return tl.reshape(halves, (words.shape[0], 2 * words.shape[1])).to(DTYPE, bitcast=True)


@triton.jit
def fma_pairs(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr, USE_PTX: tl.constexpr
) -> tl.tensor:
    """a * b + c in both halves of each word. Without PTX, LLVM unpacks and repacks every pair."""
    if USE_PTX:
        TEXT: tl.constexpr = (
            "fma.rn.f16x2 $0,$1,$2,$3;" if tl.float16 == DTYPE else "fma.rn.bf16x2 $0,$1,$2,$3;"
        )
        words = tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        low = half_of(a, 0, DTYPE) * half_of(b, 0, DTYPE) + half_of(c, 0, DTYPE)
        high = half_of(a, 16, DTYPE) * half_of(b, 16, DTYPE) + half_of(c, 16, DTYPE)
        words = low.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)
        words |= high.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) << 16
    return words


@triton.jit
def half_of(words: tl.tensor, BIT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return (words >> BIT).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)


@triton.jit
def multiply_pairs(
    a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, USE_PTX: tl.constexpr
) -> tl.tensor:
    """As an fma, since sm_80 has no packed bf16 multiply."""
    return fma_pairs(a, b, tl.full(a.shape, _SIGN_BITS, tl.int32), DTYPE, USE_PTX)


@triton.jit
def and_or(a: tl.tensor, MASK: tl.constexpr, b: tl.tensor, USE_PTX: tl.constexpr) -> tl.tensor:
    """(a & MASK) | b in one instruction, where the compiler would take two."""
    if USE_PTX:
        operands = [a, tl.full(a.shape, MASK, tl.int32), b]
        words = tl.inline_asm_elementwise(
            "lop3.b32 $0,$1,$2,$3,0xea;", "=r,r,r,r", operands, tl.int32, True, 1
        )
    else:
        words = (a & MASK) | b
    return words


@triton.jit
def powers_of_two(like: tl.tensor, EXPONENT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Words that hold 2 ** EXPONENT in both halves."""
    BITS: tl.constexpr = (DTYPE.exponent_bias + EXPONENT) << DTYPE.fp_mantissa_width
    return tl.full(like.shape, BITS * BOTH_HALVES, tl.int32)


@triton.jit
def move_bits(words: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    if TO >= FROM:
        moved = words << (TO - FROM)
    else:
        moved = words >> (FROM - TO)
    return moved


@triton.jit
def decode_integers(
    words: tl.tensor, zeros: tl.tensor, BIT: tl.constexpr, DTYPE: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> tl.tensor:
    """code - zero as [ROWS, 2 WORDS], for the nibbles at `BIT` of each half of each word."""
    # The float whose last mantissa bit is worth 1, so that a code there is added to it.
    units = powers_of_two(words, DTYPE.fp_mantissa_width, DTYPE)
    biased = and_or(words >> BIT, 15 * BOTH_HALVES, units, USE_PTX)
    offsets = zeros * BOTH_HALVES + (units | _SIGN_BITS)
    pairs = fma_pairs(biased, powers_of_two(words, 0, DTYPE), offsets, DTYPE, USE_PTX)
    return words_as_halves(pairs, DTYPE)


@triton.jit
def decode_floats(
    words: tl.tensor, multipliers: tl.tensor, BIT: tl.constexpr, WIDTH: tl.constexpr,
    MANTISSA: tl.constexpr, DTYPE: tl.constexpr, USE_PTX: tl.constexpr,
) -> tl.tensor:
    """Widen the floats at `BIT` of each half. `multipliers` must make up for their bias."""
    TO: tl.constexpr = DTYPE.fp_mantissa_width - MANTISSA
    MAGNITUDES: tl.constexpr = (((1 << (WIDTH - 1)) - 1) << TO) * BOTH_HALVES
    signs = move_bits(words, BIT + WIDTH - 1, 15) & _SIGN_BITS
    widened = and_or(move_bits(words, BIT, TO), MAGNITUDES, signs, USE_PTX)
    return words_as_halves(multiply_pairs(widened, multipliers, DTYPE, USE_PTX), DTYPE)
