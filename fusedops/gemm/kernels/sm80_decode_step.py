"""One step of the decode GEMM, in which each warp unpacks a K block and multiplies on `mma.sync`.

Tiles are [warp, row or token, word]. They stay in int32 words until the MMA, since a loop that
carries int8 tensors spills. A K block's words unpack into tiles of as many words each: two of int8,
or four of 16-bit floats. A dense K block is its own tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fusedops.gemm import decode_configs
from fusedops.gemm.formats import int4, mxfp4, uint4
from fusedops.gemm.kernels.half_pairs import move_bits

DENSE = gl.constexpr(decode_configs.DENSE)
INTEGER_SCALES, FLOAT_SCALES = gl.constexpr(int4.INTEGER_SCALES), gl.constexpr(int4.FLOAT_SCALES)
_UINT4, _UINT4_FP32_SCALES = gl.constexpr(uint4.UINT4), gl.constexpr(uint4.UINT4_FP32_SCALES)
_MXFP4 = gl.constexpr(mxfp4.MXFP4)
_ZERO_MASK = gl.constexpr(uint4.ZERO_MASK)
_BOTH_HALVES = gl.constexpr(0x00010001)
_BYTE_SIGNS = gl.constexpr(0x80808080 - 2**32)
_HALF_SIGNS = gl.constexpr(0x80008000 - 2**32)
_MOVE = gl.constexpr("mov.b32 $0, $1;")


class Spec(NamedTuple):
    """The compile-time constants. Never assign it in a kernel: that makes tensors of them."""

    N: gl.constexpr
    K_BLOCKS: gl.constexpr
    FORMAT: gl.constexpr
    GROUP_SIZE: gl.constexpr
    SCALE_WORDS: gl.constexpr  # of a row, in a K block
    HAS_HALVES: gl.constexpr  # a tile takes rows from each half of N in turn: gate, up, gate...
    BLOCK_M: gl.constexpr
    BLOCK_N: gl.constexpr
    STAGES: gl.constexpr


@gluon.jit
def as_operand(
    words: gl.tensor, INDEX: gl.constexpr, MMA: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """Words as the elements in them, in the MMA's layout. It costs no instruction.

    A lane loads four neighbouring words, and the MMA wants every fourth. Both operands are
    relabelled alike, so nothing moves. A wider `k_width` would cost a MOV for each word of x.
    """
    PACK: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    quads = gl.reshape(words, (words.shape[0], words.shape[1], words.shape[2] // 16, 4, 4))
    words = gl.reshape(gl.permute(quads, (0, 1, 2, 4, 3)), words.shape)
    copies = gl.join(words, words)
    if PACK == 4:
        copies = gl.join(copies, copies)
    copies = gl.reshape(copies, (words.shape[0], words.shape[1], words.shape[2] * PACK))
    if INDEX == 1:
        copies = gl.permute(copies, (0, 2, 1))
    copies = gl.convert_layout(copies, gl.DotOperandLayout(INDEX, MMA, PACK), assert_trivial=True)
    CONSTRAINTS: gl.constexpr = "=r,r,r,r,r" if PACK == 4 else "=r,r,r"
    return gl.inline_asm_elementwise(_MOVE, CONSTRAINTS, [copies], DTYPE.value, True, pack=PACK)


@gluon.jit
def fma_pairs(a: gl.tensor, b: gl.tensor, c: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """a * b + c in both halves of each word."""
    TEXT: gl.constexpr = (
        "fma.rn.f16x2 $0, $1, $2, $3;" if gl.float16 == DTYPE else "fma.rn.bf16x2 $0, $1, $2, $3;"
    )
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], gl.int32, is_pure=True, pack=1)


@gluon.jit
def widen(
    words: gl.tensor, zeros: gl.tensor, factors: gl.tensor | None, DTYPE: gl.constexpr
) -> gl.tensor:
    """Pairs of floats: (code - zero) * factor, for the low nibble of each half. It is exact."""
    ONES: gl.constexpr = (DTYPE.exponent_bias << DTYPE.fp_mantissa_width) * _BOTH_HALVES
    # The float whose last mantissa bit is worth 1, so that an integer there is added to it.
    UNITS: gl.constexpr = ONES + (DTYPE.fp_mantissa_width << DTYPE.fp_mantissa_width) * _BOTH_HALVES
    # (words & nibbles) | UNITS in one instruction, where the compiler would take two.
    biased = gl.inline_asm_elementwise(
        "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;", "=r,r,r", [words, UNITS], gl.int32,
        is_pure=True, pack=1,
    )
    offsets = zeros * _BOTH_HALVES + (UNITS + _HALF_SIGNS)
    if factors is None:
        pairs = fma_pairs(biased, ONES, offsets, DTYPE)
    else:
        factors = fma_pairs(factors * _BOTH_HALVES + UNITS, ONES, UNITS + _HALF_SIGNS, DTYPE)
        pairs = fma_pairs(biased, factors, fma_pairs(offsets, factors, _HALF_SIGNS, DTYPE), DTYPE)
    return pairs


@gluon.jit
def widen_e2m1(
    words: gl.tensor, halvings: gl.tensor, BIT: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """Pairs of floats: the e2m1 values at `BIT` of each half, over 2 ** halvings."""
    MANTISSA: gl.constexpr = DTYPE.fp_mantissa_width
    signs = move_bits(words, BIT + 3, 15) & _HALF_SIGNS
    magnitudes = move_bits(words, BIT, MANTISSA - 1) & (7 << MANTISSA - 1) * _BOTH_HALVES
    # The factor also makes up for the two exponents' biases.
    factors = gl.maximum(2 * DTYPE.exponent_bias - 1 - halvings, 0) * (_BOTH_HALVES << MANTISSA)
    return fma_pairs(magnitudes | signs, factors, _HALF_SIGNS, DTYPE)


@gluon.jit
def axis(SIZE: gl.constexpr, DIM: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The indices along one of three dimensions."""
    if DIM == 0:
        indices = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif DIM == 1:
        indices = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        indices = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    return indices


@gluon.jit
def integer_scales(words: gl.tensor, SPAN: gl.constexpr, spec: Spec) -> gl.tensor:
    """The scales of a K block's first or second 64 features. Two warps share a word of them."""
    LAYOUT: gl.constexpr = words.type.layout
    scales = (words >> axis(words.shape[0], 0, LAYOUT) % 2 * 16 >> 8 * SPAN) & 255
    if spec.GROUP_SIZE == 32:
        scales = ((scales >> axis(16, 2, LAYOUT) // 8 * 4) & 15) + 1
    return scales


@gluon.jit
def weight_tile(
    words: gl.tensor, scales: gl.tuple, TILE: gl.constexpr, DTYPE: gl.constexpr, spec: Spec
) -> gl.tensor:
    """A K block's tile. Float scales are left out, since they could round it."""
    if spec.FORMAT == DENSE:
        tile = words
    elif spec.FORMAT == INTEGER_SCALES and gl.int8 == DTYPE:
        # With 128 added to each byte, none borrows from the next.
        factors = integer_scales(scales[0], TILE, spec)
        offsets = _BYTE_SIGNS - factors * 0x08080808
        tile = (((words >> 4 * TILE) & 0x0F0F0F0F) * factors + offsets) ^ _BYTE_SIGNS
    elif gl.int8 == DTYPE:
        # Left in the high nibble, a code is a signed byte of 16 times its value.
        tile = ((words << 4 - 4 * TILE) & 0xF0F0F0F0 - 2**32) ^ _BYTE_SIGNS
    elif spec.FORMAT == INTEGER_SCALES or spec.FORMAT == FLOAT_SCALES:
        # The even ones of 64 features, and then the odd ones.
        factors = None
        if spec.FORMAT == INTEGER_SCALES:
            factors = integer_scales(scales[0], TILE // 2, spec)
        tile = widen(words >> TILE // 2 * 4 + TILE % 2 * 8, 8, factors, DTYPE)
    elif spec.FORMAT == _MXFP4:
        tile = widen_e2m1(words, (scales[0] >> 8 * TILE) & 255, 4 * TILE, DTYPE)
    else:
        GROUP: gl.constexpr = 32 * TILE // spec.GROUP_SIZE
        zeros = scales[GROUP if spec.FORMAT == _UINT4 else 2 * GROUP + 1] & _ZERO_MASK
        tile = widen(words >> 4 * TILE, zeros, None, DTYPE)
    return tile


@gluon.jit
def input_words(word: gl.tensor, TILE: gl.constexpr, DTYPE: gl.constexpr, spec: Spec) -> gl.tensor:
    """The words of a K block of x that meet a weight tile's."""
    IS_INT4: gl.constexpr = spec.FORMAT == INTEGER_SCALES or spec.FORMAT == FLOAT_SCALES
    if IS_INT4 and gl.int8 != DTYPE and spec.GROUP_SIZE == 32:
        # The quantizer stores each group's even features and then its odd ones.
        words = word // 8 * 16 + word % 8 + (TILE // 2 * 32 + TILE % 2 * 8)
    else:
        words = word + 16 * TILE
    return words


@gluon.jit
def float_scales(scales: gl.tuple, GROUP: gl.constexpr, MMA: gl.constexpr, spec: Spec) -> gl.tensor:
    words = scales[2 * GROUP if spec.FORMAT == _UINT4_FP32_SCALES else GROUP]
    if spec.FORMAT == _UINT4:
        words &= -(_ZERO_MASK + 1)
    by_row = gl.reshape(words.to(gl.float32, bitcast=True), (words.shape[0], words.shape[1]))
    return gl.convert_layout(by_row, gl.SliceLayout(2, MMA), assert_trivial=True)[:, :, None]


@gluon.jit
def multiply_step(
    acc: gl.tensor, words: gl.tensor, scales: gl.tuple, x_tiles: gl.tuple, x_scales: gl.tuple,
    DTYPE: gl.constexpr, spec: Spec,
) -> gl.tensor:
    """Add each warp's K block to its own accumulator [BLOCK_N, BLOCK_M]. DTYPE is x's."""
    MMA: gl.constexpr = acc.type.layout
    FRAGMENT: gl.constexpr = words.type.layout
    SCALES_AFTER: gl.constexpr = (
        spec.FORMAT != DENSE and spec.FORMAT != INTEGER_SCALES and spec.FORMAT != _MXFP4
    )
    GROUPS: gl.constexpr = 128 // spec.GROUP_SIZE if SCALES_AFTER else 1
    # An int4 tile spans 64 features. It meets x once for each group in it, with the other zeroed.
    PASSES: gl.constexpr = 2 if spec.FORMAT == FLOAT_SCALES and spec.GROUP_SIZE == 32 else 1
    TILES: gl.constexpr = len(x_tiles) * PASSES // GROUPS  # in a group
    for group in gl.static_range(GROUPS):
        sums = acc
        if SCALES_AFTER:
            sums = gl.zeros(acc.shape, gl.int32 if gl.int8 == DTYPE else gl.float32, MMA)
        for tile in gl.static_range(group // PASSES * TILES, (group // PASSES + 1) * TILES):
            w = weight_tile(words, scales, tile, DTYPE, spec)
            if PASSES == 2:
                w = gl.where(axis(16, 2, FRAGMENT) // 8 == group % 2, w, 0)
            x = as_operand(x_tiles[tile], 1, MMA, DTYPE)
            sums = mma_v2(as_operand(w, 0, MMA, DTYPE), x, sums)
        if SCALES_AFTER:
            sums = sums.to(gl.float32)
            if len(x_scales) > 0:
                sums *= x_scales[group]
            sums = gl.fma(sums, float_scales(scales, group, MMA, spec), acc)
        acc = sums
    return acc
