"""Each weight format's decoder: device code that turns a K block's words into values.

`decode_tile` feeds the GEMMs, and `decode_k_block` the kernel that dequantizes a whole weight. Each
has a branch for every format, except that int4 has a dequantizing kernel of its own.
"""

import triton
import triton.language as tl

from fusedops.gemm.formats import base, fp8, int4, mxfp4, nvfp4, uint4
from fusedops.gemm.kernels.half_pairs import (
    BOTH_HALVES,
    decode_floats,
    decode_integers,
    multiply_pairs,
    powers_of_two,
)

INT4 = tl.constexpr(int4.INTEGER_SCALES)
UINT4, UINT4_FP32_SCALES = tl.constexpr(uint4.UINT4), tl.constexpr(uint4.UINT4_FP32_SCALES)
NVFP4, MXFP4, FP8 = tl.constexpr(nvfp4.NVFP4), tl.constexpr(mxfp4.MXFP4), tl.constexpr(fp8.FP8)
ZERO_MASK = tl.constexpr(uint4.ZERO_MASK)
# A decoded NVFP4 tile is halved this many times, so that its multipliers fit 16 bits.
NVFP4_HALVINGS = tl.constexpr(7)


@triton.constexpr_function
def is_int4(format: str) -> bool:
    return format in (int4.INTEGER_SCALES, int4.FLOAT_SCALES)


@triton.constexpr_function
def is_uint4(format: str) -> bool:
    return format in (uint4.UINT4, uint4.UINT4_FP32_SCALES)


@triton.constexpr_function
def tile_features(format: str, group_size: int) -> int:
    """A tile's K. Where a word holds neighbours, 16 words would reach past a group of 32."""
    holds_neighbours = format in (int4.INTEGER_SCALES, int4.FLOAT_SCALES, fp8.FP8)
    return 16 if holds_neighbours and group_size == 32 else 32


@triton.constexpr_function
def words_in_k_block(format: str) -> int:
    return 4 * base.FORMATS[format].bits


@triton.constexpr_function
def decodes_scaled(format: str) -> bool:
    return base.FORMATS[format].decodes_scaled


@triton.jit
def decode_tile(
    code_ptrs: tl.tensor, scale_ptrs: tl.tensor | None, TILE: tl.constexpr, DTYPE: tl.constexpr,
    spec: tl.tuple,
) -> tl.tensor:
    """Tile `TILE` of a K block, [ROWS, tile_features], given pointers [ROWS, 1] to its start.

    Group scales are multiplied in only for a format that `decodes_scaled`: the others' could round.
    The tile stays in registers only while it is made of loads and constants alone.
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
        tile = decode_integers(words, 8, SPAN_START // 64 * 4 + TILE % 2 * 8, DTYPE, USE_PTX)
    elif FORMAT == FP8:
        rebias = powers_of_two(words, BIAS - 7, DTYPE)
        tile = decode_floats(words, rebias, TILE % 2 * 8, 8, 3, DTYPE, USE_PTX)
    elif FORMAT == NVFP4:
        # Two features of each word. A group is two words.
        scales = tl.load(scale_ptrs + tl.arange(0, 8)[None, :]).to(tl.int32)  # [ROWS, 8]
        scales *= BOTH_HALVES << (DTYPE.fp_mantissa_width - 3)
        scales = multiply_pairs(scales, powers_of_two(scales, BIAS - 7, DTYPE), DTYPE, USE_PTX)
        rebias = powers_of_two(scales, BIAS - 1 - NVFP4_HALVINGS, DTYPE)
        scales = multiply_pairs(scales, rebias, DTYPE, USE_PTX)
        scales = tl.broadcast_to(scales[:, :, None], (words.shape[0], 8, 2))
        scales = tl.reshape(scales, words.shape)
        tile = decode_floats(words, scales, 4 * TILE, 4, 1, DTYPE, USE_PTX)
    elif FORMAT == MXFP4:
        halvings = (tl.load(scale_ptrs) >> 8 * TILE) & 255  # [ROWS, 1]
        scales = tl.maximum(2 * BIAS - 1 - halvings, 0) * (BOTH_HALVES << DTYPE.fp_mantissa_width)
        tile = decode_floats(words, scales, 4 * TILE, 4, 1, DTYPE, USE_PTX)
    else:
        tl.static_assert(is_uint4(FORMAT), "decode_tile lacks this format")
        GROUP: tl.constexpr = TILE * TILE_K // spec.GROUP_SIZE
        zeros = tl.load(scale_ptrs + (GROUP if FORMAT == UINT4 else 2 * GROUP + 1) * spec.N)
        tile = decode_integers(words, zeros & ZERO_MASK, 4 * TILE, DTYPE, USE_PTX)
    return tile


@triton.jit
def unpack_k_block(words: tl.tensor, FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """The codes [BLOCK_N, 128] in a K block's words, in the order of the columns."""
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
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    bits = ((codes & 127) << 20) | ((codes & 128) << 24)
    return bits.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def decode_k_block(
    codes: tl.tensor, scale_ptrs: tl.tensor | None, scales: tl.tensor, mask_n: tl.tensor,
    FORMAT: tl.constexpr, N: tl.constexpr,
) -> tl.tuple:
    """The fp32 values of `codes` [ROWS, groups, group size], and their scales [ROWS, groups].

    `scales` comes in as the row scales [ROWS, 1].
    """
    groups = tl.arange(0, codes.shape[1])[None, :]
    if FORMAT == FP8:
        values = decode_e4m3(codes)
        if scale_ptrs is not None:
            scales *= tl.load(scale_ptrs + groups * N, mask_n, other=0.0)
    elif FORMAT == NVFP4:
        values = decode_e2m1(codes)
        scales *= decode_e4m3(tl.load(scale_ptrs + groups, mask_n, other=0).to(tl.int32))
    elif FORMAT == MXFP4:
        values = decode_e2m1(codes)
        halvings = (tl.load(scale_ptrs, mask_n, other=0) >> 8 * groups) & 255
        exponents = (scales.to(tl.int32, bitcast=True) >> 23) - halvings
        scales = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        if FORMAT == UINT4:
            words = tl.load(scale_ptrs + groups * N, mask_n, other=0)
            zeros, words = words & ZERO_MASK, words & -(ZERO_MASK + 1)
        else:
            tl.static_assert(FORMAT == UINT4_FP32_SCALES, "decode_k_block lacks this format")
            words = tl.load(scale_ptrs + 2 * groups * N, mask_n, other=0)
            zeros = tl.load(scale_ptrs + (2 * groups + 1) * N, mask_n, other=0)
        values = (codes - zeros[:, :, None]).to(tl.float32)
        scales *= words.to(tl.float32, bitcast=True)
    return values, scales


@triton.jit
def scale_pointers(
    group_scales: tl.tensor, expert: tl.tensor, rows: tl.tensor, k_block: tl.tensor,
    FORMAT: tl.constexpr, GROUP_SIZE: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:
    """Pointers to the first scale of a K block, for each of `rows`."""
    if FORMAT == NVFP4:
        first = group_scales.to(tl.pointer_type(tl.uint8)) + expert * N * (K // 16) + k_block * 8
        pointers = first + rows.to(tl.int64) * (K // 16)
    elif FORMAT == INT4:
        pointers = group_scales + (expert * ((K + 255) // 256) + k_block // 2) * N + rows
    else:
        IN_K_BLOCK: tl.constexpr = (
            1 if FORMAT == MXFP4 else 128 // GROUP_SIZE * (1 + (FORMAT == UINT4_FP32_SCALES))
        )
        pointers = group_scales + (expert * (K // 128) + k_block) * (IN_K_BLOCK * N) + rows
    return pointers


@triton.jit
def load_group_scale(
    scale_ptrs: tl.tensor, k_block: tl.tensor, GROUP: tl.constexpr, FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr, N: tl.constexpr,
) -> tl.tensor:
    """The fp32 scales of a K block's group, for the formats whose tiles leave them out."""
    if FORMAT == INT4:
        words = tl.load(scale_ptrs) >> (k_block % 2 * 16 + GROUP * GROUP_SIZE // 8)
        scales = ((words & 15) + 1 if GROUP_SIZE == 32 else words & 255).to(tl.float32)
    elif FORMAT == UINT4:
        scales = (tl.load(scale_ptrs + GROUP * N) & -(ZERO_MASK + 1)).to(tl.float32, bitcast=True)
    elif FORMAT == UINT4_FP32_SCALES:
        scales = tl.load(scale_ptrs + 2 * GROUP * N).to(tl.float32, bitcast=True)
    else:
        scales = tl.load(scale_ptrs + GROUP * N)
    return scales
