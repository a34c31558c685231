"""Device code that decodes packed codes into a tensor core's 16-bit operand, in registers.

One mask leaves two codes in the halves of a word, and one packed instruction finishes both. Every
result is exact. A tile stays in registers only while it is made of loads and constants alone.
"""

import triton
import triton.language as tl

from fusedops.gemm import fp8, int4_layout, mxfp4, nvfp4, uint4

INT4 = tl.constexpr(int4_layout.INTEGER_SCALES)
INT4_FLOAT_SCALES = tl.constexpr(int4_layout.FLOAT_SCALES)
UINT4, UINT4_FP32_SCALES = tl.constexpr(uint4.UINT4), tl.constexpr(uint4.UINT4_FP32_SCALES)
NVFP4, MXFP4, FP8 = tl.constexpr(nvfp4.NVFP4), tl.constexpr(mxfp4.MXFP4), tl.constexpr(fp8.FP8)
ZERO_MASK = tl.constexpr(uint4.ZERO_MASK)
# A decoded NVFP4 tile is halved this many times, so that its multipliers fit 16 bits.
NVFP4_HALVINGS = tl.constexpr(7)
_BOTH_HALVES = tl.constexpr(0x00010001)
_SIGN_BITS = tl.constexpr(0x80008000 - 2**32)


@triton.constexpr_function
def is_int4(format: str) -> bool:
    return format in (int4_layout.INTEGER_SCALES, int4_layout.FLOAT_SCALES)


@triton.constexpr_function
def tile_features(format: str, group_size: int) -> int:
    """A tile's K. Where a word holds neighbours, 16 words would reach past a group of 32."""
    holds_neighbours = format in (int4_layout.INTEGER_SCALES, int4_layout.FLOAT_SCALES, fp8.FP8)
    return 16 if holds_neighbours and group_size == 32 else 32


@triton.constexpr_function
def words_in_run(format: str) -> int:
    return 32 if format == fp8.FP8 else 16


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
    return tl.full(like.shape, BITS * _BOTH_HALVES, tl.int32)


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
    """code - zero, for the nibbles at `BIT` of each half."""
    # The float whose last mantissa bit is worth 1, so that a code there is added to it.
    units = powers_of_two(words, DTYPE.fp_mantissa_width, DTYPE)
    biased = and_or(words >> BIT, 15 * _BOTH_HALVES, units, USE_PTX)
    offsets = zeros * _BOTH_HALVES + (units | _SIGN_BITS)
    return fma_pairs(biased, powers_of_two(words, 0, DTYPE), offsets, DTYPE, USE_PTX)


@triton.jit
def decode_floats(
    words: tl.tensor, multipliers: tl.tensor, BIT: tl.constexpr, WIDTH: tl.constexpr,
    MANTISSA: tl.constexpr, DTYPE: tl.constexpr, USE_PTX: tl.constexpr,
) -> tl.tensor:
    """Widen the floats at `BIT` of each half. `multipliers` must make up for their bias."""
    TO: tl.constexpr = DTYPE.fp_mantissa_width - MANTISSA
    MAGNITUDES: tl.constexpr = (((1 << (WIDTH - 1)) - 1) << TO) * _BOTH_HALVES
    signs = move_bits(words, BIT + WIDTH - 1, 15) & _SIGN_BITS
    widened = and_or(move_bits(words, BIT, TO), MAGNITUDES, signs, USE_PTX)
    return multiply_pairs(widened, multipliers, DTYPE, USE_PTX)


@triton.jit
def decode_tile(
    code_ptrs: tl.tensor, scale_ptrs: tl.tensor | None, TILE: tl.constexpr, DTYPE: tl.constexpr,
    spec: tl.tuple,
) -> tl.tensor:
    """Tile `TILE` of a run, [ROWS, tile_features], given pointers [ROWS, 1] to the run's start.

    The FP4 formats' group scales are multiplied in. The others' could round, and are left out.
    """
    FORMAT: tl.constexpr = spec.FORMAT
    USE_PTX: tl.constexpr = spec.USE_PTX
    TILE_K: tl.constexpr = tile_features(FORMAT, spec.GROUP_SIZE)
    SPAN_START: tl.constexpr = TILE // 2 * 2 * TILE_K
    BIAS: tl.constexpr = DTYPE.exponent_bias
    FIRST_WORD: tl.constexpr = (
        SPAN_START // 4 if FORMAT == FP8 else SPAN_START % 64 // 4 if is_int4(FORMAT) else 0
    )
    words = tl.load(code_ptrs + FIRST_WORD + tl.arange(0, TILE_K // 2)[None, :])
    if is_int4(FORMAT):
        # A span's even features, and then its odd ones.
        pairs = decode_integers(words, 8, SPAN_START // 64 * 4 + TILE % 2 * 8, DTYPE, USE_PTX)
    elif FORMAT == FP8:
        rebias = powers_of_two(words, BIAS - 7, DTYPE)
        pairs = decode_floats(words, rebias, TILE % 2 * 8, 8, 3, DTYPE, USE_PTX)
    elif FORMAT == NVFP4:
        # Two features of each word. A group is two words.
        scales = tl.load(scale_ptrs + tl.arange(0, 8)[None, :]).to(tl.int32)  # [ROWS, 8]
        scales *= _BOTH_HALVES << (DTYPE.fp_mantissa_width - 3)
        scales = multiply_pairs(scales, powers_of_two(scales, BIAS - 7, DTYPE), DTYPE, USE_PTX)
        rebias = powers_of_two(scales, BIAS - 1 - NVFP4_HALVINGS, DTYPE)
        scales = multiply_pairs(scales, rebias, DTYPE, USE_PTX)
        scales = tl.broadcast_to(scales[:, :, None], (words.shape[0], 8, 2))
        scales = tl.reshape(scales, words.shape)
        pairs = decode_floats(words, scales, 4 * TILE, 4, 1, DTYPE, USE_PTX)
    elif FORMAT == MXFP4:
        halvings = (tl.load(scale_ptrs) >> 8 * TILE) & 255  # [ROWS, 1]
        scales = tl.maximum(2 * BIAS - 1 - halvings, 0) * (_BOTH_HALVES << DTYPE.fp_mantissa_width)
        pairs = decode_floats(words, scales, 4 * TILE, 4, 1, DTYPE, USE_PTX)
    else:
        GROUP: tl.constexpr = TILE * TILE_K // spec.GROUP_SIZE
        zeros = tl.load(scale_ptrs + (GROUP if FORMAT == UINT4 else 2 * GROUP + 1) * spec.N)
        pairs = decode_integers(words, zeros & ZERO_MASK, 4 * TILE, DTYPE, USE_PTX)
    return words_as_halves(pairs, DTYPE)


@triton.jit
def scale_pointers(
    group_scales: tl.tensor, expert: tl.tensor, rows: tl.tensor, run: tl.tensor,
    FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:
    """Pointers to the first scale of a run, for each of `rows`."""
    if FORMAT == NVFP4:
        first = group_scales.to(tl.pointer_type(tl.uint8)) + expert * N * (K // 16) + run * 8
        pointers = first + rows.to(tl.int64) * (K // 16)
    elif FORMAT == INT4:
        pointers = group_scales + (expert * ((K + 255) // 256) + run // 2) * N + rows
    else:
        IN_RUN: tl.constexpr = (
            1 if FORMAT == MXFP4 else 128 // GROUP_SIZE * (1 + (FORMAT == UINT4_FP32_SCALES))
        )
        pointers = group_scales + (expert * (K // 128) + run) * (IN_RUN * N) + rows
    return pointers


@triton.jit
def load_group_scale(
    scale_ptrs: tl.tensor, run: tl.tensor, GROUP: tl.constexpr, FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr, N: tl.constexpr,
) -> tl.tensor:
    """The fp32 scales of a run's group, for the formats whose tiles leave them out."""
    if FORMAT == INT4:
        words = tl.load(scale_ptrs) >> (run % 2 * 16 + GROUP * GROUP_SIZE // 8)
        scales = ((words & 15) + 1 if GROUP_SIZE == 32 else words & 255).to(tl.float32)
    elif FORMAT == UINT4:
        scales = (tl.load(scale_ptrs + GROUP * N) & -(ZERO_MASK + 1)).to(tl.float32, bitcast=True)
    elif FORMAT == UINT4_FP32_SCALES:
        scales = tl.load(scale_ptrs + 2 * GROUP * N).to(tl.float32, bitcast=True)
    else:
        scales = tl.load(scale_ptrs + GROUP * N)
    return scales
