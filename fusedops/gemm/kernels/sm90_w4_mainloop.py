"""The main loop of Hopper's persistent GEMM for 4-bit weights, with int8 or 16-bit activations.

A warp group has half of the tile's channels and all of its tokens. It reads its codes as they are
stored, by ldmatrix, and unpacks them into wgmma's left operand while its previous product runs. So
the accumulator is [channels, tokens]. A K block is multiplied in parts, each one nibble of every
byte or half-word: two parts in int8, and four in 16 bits.

ptxas serializes every wgmma if one with a register operand is in flight across the loop's back
edge. So a warp group drains once in each K block, with its next operand ready, and the other one
fills that gap.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fusedops.gemm.kernels.decoding import (
    INT4,
    MXFP4,
    UINT4,
    UINT4_FP32_SCALES,
    ZERO_MASK,
    is_int4,
)
from fusedops.gemm.kernels.half_pairs import BOTH_HALVES, move_bits, words_as_halves
from fusedops.gemm.kernels.int8_mainloop import scale_code_words, words_as_bytes
from fusedops.gemm.kernels.sm90_stages import Spec, Stages, scale_row
from fusedops.runtime.rings import buffer_of, keep_order, release, wait_until_full
from fusedops.runtime.wgmma import split_columns

# In fp16 a scale is multiplied by 16 and a code divided by it, so that a subnormal scale loses no
# more than the weight itself does. A large scale is left as it is, since it could overflow.
_FP16_SHIFT = gl.constexpr(4)
_LARGEST_SHIFTED_SCALE = gl.constexpr(2048.0)


@gluon.constexpr_function
def words_layout(rows: int) -> gl.DistributedLinearLayout:
    """A thread holds the words that it unpacks into its own share of wgmma's left operand."""
    registers = [[8, 0], [0, 4], [0, 8]] + [[64, 0]] * (rows == 128)
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [rows, 16])


@gluon.constexpr_function
def part_features(dtype: gl.dtype) -> int:
    return 512 // dtype.primitive_bitwidth


@gluon.constexpr_function
def power_of_two(exponent: int, dtype: gl.dtype) -> int:
    """A word that holds 2 ** exponent in both halves."""
    return ((dtype.exponent_bias + exponent) << dtype.fp_mantissa_width) * 0x00010001


@gluon.constexpr_function
def pair_type(dtype: gl.dtype) -> str:
    return "f16x2" if dtype == gl.float16 else "bf16x2"


@gluon.jit
def load_scale_words(
    stages: Stages, step: gl.tensor, ROW: gl.constexpr, HALF: gl.constexpr, spec: Spec
) -> gl.tensor:
    ROWS: gl.constexpr = spec.BLOCK_N // 2
    row = scale_row(stages, step, ROW, spec).slice(HALF * ROWS, ROWS)
    return row.load(gl.SliceLayout(1, words_layout(ROWS))).to(gl.int32, bitcast=True)[:, None]


@gluon.jit
def load_factors(
    stages: Stages, step: gl.tensor, k_block: gl.tensor, PART: gl.constexpr, HALF: gl.constexpr,
    spec: Spec,
) -> gl.tuple:
    """What `unpack` needs of the scales of a part's group, each [channels, 1]."""
    DTYPE: gl.constexpr = stages.x.buffers.dtype
    FIRST_K: gl.constexpr = PART * part_features(DTYPE)
    GROUP: gl.constexpr = FIRST_K // spec.GROUP_SIZE
    ROW: gl.constexpr = GROUP * spec.SCALE_ROWS // (128 // spec.GROUP_SIZE)
    words = load_scale_words(stages, step, 0 if spec.SCALE_ROWS == 1 else ROW, HALF, spec)
    if spec.FORMAT == INT4:
        words >>= (k_block & 1) * 16 + FIRST_K // 8
    if gl.int8 == DTYPE:
        factors: gl.tuple = (words,)
    elif spec.FORMAT == MXFP4:
        exponents = gl.maximum(2 * DTYPE.exponent_bias - 1 - (words >> 8 * PART & 255), 0)
        factors = (exponents * (BOTH_HALVES << DTYPE.fp_mantissa_width),)
    else:
        zeros = gl.full_like(words, 8)
        if spec.FORMAT == INT4:
            scales = ((words & 15) + 1 if spec.GROUP_SIZE == 32 else words & 255).to(gl.float32)
        elif spec.FORMAT == UINT4:
            scales, zeros = (words & ~ZERO_MASK).to(gl.float32, bitcast=True), words & ZERO_MASK
        else:
            scales = words.to(gl.float32, bitcast=True)
            if spec.FORMAT == UINT4_FP32_SCALES:
                zeros = load_scale_words(stages, step, ROW + 1, HALF, spec)
        # The float in whose last bits `unpack` puts a code.
        units = gl.full_like(words, power_of_two(DTYPE.fp_mantissa_width, DTYPE))
        if gl.float16 == DTYPE and spec.FORMAT != INT4:  # integer scales are from 1 to 16
            is_shifted = gl.abs(scales) <= _LARGEST_SHIFTED_SCALE
            SHIFTED: gl.constexpr = power_of_two(DTYPE.fp_mantissa_width - _FP16_SHIFT, DTYPE)
            scales = gl.where(is_shifted, scales * (1 << _FP16_SHIFT), scales)
            units = gl.where(is_shifted, SHIFTED, units)
        pairs = gl.inline_asm_elementwise(
            f"cvt.rn.{pair_type(DTYPE)}.f32 $0, $1, $1;", "=r,r", [scales], gl.int32, True, 1
        )
        factors = pairs, zeros * BOTH_HALVES + units, units
    return factors


@gluon.jit
def unpack(
    words: gl.tensor, factors: gl.tuple, PART: gl.constexpr, DTYPE: gl.constexpr, spec: Spec
) -> gl.tensor:
    """One part's operand, still as words: a loop that carried bytes would repack each of them."""
    if gl.int8 == DTYPE:
        scales = factors[0] >> 8 * PART & 255
        if spec.GROUP_SIZE == 32:
            groups = gl.arange(0, 16, gl.SliceLayout(0, words.type.layout))[None, :] // 8
            scales = (scales >> 4 * groups & 15) + 1
        result = scale_code_words(words >> 4 * PART, scales)
    elif spec.FORMAT == MXFP4:
        TO: gl.constexpr = DTYPE.fp_mantissa_width - 1
        result = gl.inline_asm_elementwise(
            f"{{.reg .b32 t; and.b32 t, $2, 0x80008000; lop3.b32 t, $1, {(7 << TO) * BOTH_HALVES},"
            f" t, 0xea; mul.rn.{pair_type(DTYPE)} $0, t, $3;}}",
            "=r,r,r,r",
            [move_bits(words, 4 * PART, TO), move_bits(words, 4 * PART + 3, 15), factors[0]],
            gl.int32, True, 1,
        )
    else:
        # A code in the last bits of a float is added to it, so subtracting the zero is exact.
        result = gl.inline_asm_elementwise(
            "{.reg .b32 t; lop3.b32 t, $1, 0x000F000F, $4, 0xea;"
            f" sub.rn.{pair_type(DTYPE)} t, t, $3; mul.rn.{pair_type(DTYPE)} $0, t, $2;}}",
            "=r,r,r,r,r", [part_nibbles(words, PART, spec), factors[0], factors[1], factors[2]],
            gl.int32, True, 1,
        )
    return result


@gluon.jit
def part_nibbles(words: gl.tensor, PART: gl.constexpr, spec: Spec) -> gl.tensor:
    """Words that have a 16-bit part's codes in the low nibble of each half."""
    if not is_int4(spec.FORMAT):
        nibbles = words >> 4 * PART
    elif spec.GROUP_SIZE > 32:
        # The rotated input has each span's even features, and then its odd ones.
        nibbles = words >> (PART // 2 * 4 + PART % 2 * 8)
    else:
        span = split_columns(words)[PART % 2] >> PART // 2 * 4
        nibbles = gl.join(span, span >> 8).permute(0, 2, 1).reshape(words.shape)
        nibbles = gl.convert_layout(nibbles, words.type.layout, assert_trivial=True)
    return nibbles


@gluon.jit
def start_part(
    operand: gl.tensor, x_tile: gl.shared_memory_descriptor, PART: gl.constexpr,
    acc: gl.base_value, ACC: gl.constexpr,
) -> gl.base_value:
    WIDTH: gl.constexpr = part_features(x_tile.dtype)
    if x_tile.dtype == gl.int8:
        weights = words_as_bytes(operand)
    else:
        weights = words_as_halves(operand, x_tile.dtype)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, ACC, WIDTH // 16), True)
    x_part = x_tile.slice(PART * WIDTH, WIDTH, 1).permute((1, 0))
    return warpgroup_mma(weights, x_part, acc, is_async=True)


@gluon.jit
def start_k_block(
    acc: gl.tensor, first_part: gl.tensor, words: gl.tensor, factors: gl.tuple, stages: Stages,
    step: gl.tensor, k_block: gl.tensor, HALF: gl.constexpr, spec: Spec,
) -> gl.base_value:
    """Issue a K block's products. Each part is unpacked while the one before it is multiplied."""
    ACC: gl.constexpr = acc.type.layout
    x_tile = buffer_of(stages.x, step)
    WIDTH: gl.constexpr = part_features(x_tile.dtype)
    pending = start_part(first_part, x_tile, 0, acc, ACC)
    for part in gl.static_range(1, 128 // WIDTH):
        if x_tile.dtype != gl.int8 and part * WIDTH % spec.GROUP_SIZE == 0:
            factors = load_factors(stages, step, k_block, part, HALF, spec)
        if part > 1:
            # The words pass through the wait, so that only two parts hold registers at once.
            pending, words = warpgroup_mma_wait(1, deps=(pending, words))
        operand = unpack(words, factors, part, x_tile.dtype, spec)
        pending = start_part(operand, x_tile, part, pending, ACC)
    return pending


@gluon.jit
def load_k_block(
    stages: Stages, step: gl.tensor, k_block: gl.tensor, HALF: gl.constexpr, spec: Spec
) -> gl.tuple:
    """This warp group's codes [channels, 16], and the factors of their first part."""
    ROWS: gl.constexpr = spec.BLOCK_N // 2
    wait_until_full(stages.x, step)
    words = buffer_of(stages.w, step).slice(HALF * ROWS, ROWS).load(words_layout(ROWS))
    return words, load_factors(stages, step, k_block, 0, HALF, spec)


@gluon.jit
def w4_mainloop(
    stages: Stages, first_step: gl.tensor, first_k_block: gl.tensor, HALF: gl.constexpr, spec: Spec
) -> gl.tensor:
    """One job's accumulator [BLOCK_N / 2, BLOCK_M], before the row scales."""
    DTYPE: gl.constexpr = stages.x.buffers.dtype
    INSTRUCTION: gl.constexpr = [16, spec.BLOCK_M, part_features(DTYPE) // 2]
    # Zeroed here, since an accumulator that is carried from job to job spills.
    acc = gl.zeros(
        [spec.BLOCK_N // 2, spec.BLOCK_M], gl.int32 if gl.int8 == DTYPE else gl.float32,
        gl.NVMMADistributedLayout([3, 0], [4, 1], INSTRUCTION),
    )
    words, factors = load_k_block(stages, first_step, first_k_block, HALF, spec)
    first_part = unpack(words, factors, 0, DTYPE, spec)
    last_step, to_k_block = first_step + spec.K_BLOCKS - 1, first_k_block - first_step
    for step in range(first_step, last_step):
        k_block = step + to_k_block
        pending = start_k_block(acc, first_part, words, factors, stages, step, k_block, HALF, spec)
        words, factors = load_k_block(stages, step + 1, k_block + 1, HALF, spec)
        acc, words = warpgroup_mma_wait(1, deps=(pending, words))
        first_part = unpack(words, factors, 0, DTYPE, spec)
        keep_order(stages.idle)  # or ptxas moves the unpacking below the wait
        acc, first_part = warpgroup_mma_wait(0, deps=(acc, first_part))
        release(spec.EMPTY, step)
    k_block = last_step + to_k_block
    pending = start_k_block(acc, first_part, words, factors, stages, last_step, k_block, HALF, spec)
    acc = warpgroup_mma_wait(0, deps=(pending,))
    release(spec.EMPTY, last_step)
    return acc
