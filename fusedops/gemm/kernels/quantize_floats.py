"""Quantizes activations to NVFP4 or FP8, one token per program, reading each value once.

From sm_89 the hardware converts to FP8. All else rounds with integer arithmetic, to the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import quantizer_warps
from fusedops.gemm.formats.base import FORMATS, PackedInput
from fusedops.gemm.formats.packing import K_BLOCK, MIN_ABSMAX, padded
from fusedops.gemm.kernels.decoding import NVFP4, decode_e4m3
from fusedops.gemm.kernels.quantize_row import magnitude_bits
from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import next_power_of_2
from fusedops.runtime.tiles import pdl_wait

_MIN_ABSMAX = tl.constexpr(MIN_ABSMAX)


@triton.jit
def encode(
    values: tl.tensor, WIDTH: tl.constexpr, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr,
    LARGEST: tl.constexpr,
) -> tl.tensor:
    """`Minifloat.encode`, as int32."""
    magnitudes = tl.minimum(tl.abs(values), LARGEST)
    exponents = tl.maximum(magnitudes.to(tl.int32, bitcast=True) >> 23, 127 + MIN_EXPONENT)
    # The float whose last bit is worth one step. Adding it rounds, and leaves the steps there.
    rounder = (exponents + (23 - MANTISSA)) << 23
    steps = (magnitudes + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - rounder
    codes = ((exponents - (127 + MIN_EXPONENT)) << MANTISSA) + steps
    return tl.where(values < 0, codes | (1 << (WIDTH - 1)), codes)


@triton.jit
def outer_scales(
    absmax_bits: tl.tensor, input_scale: tl.tensor | None, LARGEST: tl.constexpr
) -> tl.tensor:
    """`scaled.input_row_scales`."""
    absmax = absmax_bits.to(tl.float32, bitcast=True)
    if input_scale is None:
        scales = tl.maximum(absmax, _MIN_ABSMAX) * (1.0 / LARGEST)
    else:
        scales = tl.load(input_scale)
    return tl.where(absmax < float("inf"), scales, float("nan"))


@triton.jit
def store_nvfp4(
    groups: tl.tensor, outputs: tl.tuple, input_scale: tl.tensor | None, token: tl.tensor,
    K: tl.constexpr,
) -> None:
    words, row_scales, group_scales = outputs
    ids = tl.arange(0, groups.shape[0])[:, None]
    absmax_bits = tl.max(magnitude_bits(groups), axis=1, keep_dims=True)  # [groups, 1]
    unit = outer_scales(tl.max(absmax_bits), input_scale, 6.0 * 448.0)
    ideal = absmax_bits.to(tl.float32, bitcast=True) * tl.div_rn(1.0, unit * 6.0)
    scales = encode(ideal, 8, 3, -6, 448.0)
    steps = decode_e4m3(scales) * unit
    codes = encode(groups * tl.where(steps > 0, tl.div_rn(1.0, steps), 0.0), 4, 1, 0, 6.0)
    features = tl.arange(0, 8)[None, None, :]
    nibbles = tl.reshape(codes, (groups.shape[0], 2, 8)) << (features // 2 * 4 + features % 2 * 16)
    targets = words + token * (K // 8) + 2 * ids + tl.arange(0, 2)[None, :]
    tl.store(targets, tl.sum(nibbles, axis=2), ids < K // 16)
    scale_bytes = group_scales.to(tl.pointer_type(tl.uint8))
    tl.store(scale_bytes + token * (K // 16) + ids, scales.to(tl.uint8), ids < K // 16)
    tl.store(row_scales + token, unit)


@triton.jit
def fp8_words(first: tl.tensor, second: tl.tensor, HAS_E4M3: tl.constexpr) -> tl.tensor:
    """Round a span's two halves and interleave them: a word takes two neighbours from each."""
    a, c = tl.split(tl.reshape(first, (first.shape[0], first.shape[1] // 2, 2)))
    b, d = tl.split(tl.reshape(second, (first.shape[0], first.shape[1] // 2, 2)))
    if HAS_E4M3:
        # Adding zero clears the sign of -0, as `encode` does.
        words = tl.inline_asm_elementwise(
            "{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;"
            " cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high};}",
            "=r,r,r,r,r", [a + 0.0, b + 0.0, c + 0.0, d + 0.0], tl.int32, True, 1,
        )
    else:
        words = encode(a, 8, 3, -6, 448.0) | encode(b, 8, 3, -6, 448.0) << 8
        words |= encode(c, 8, 3, -6, 448.0) << 16 | encode(d, 8, 3, -6, 448.0) << 24
    return words


@triton.jit
def quantize_fp8(
    row: tl.tensor, outputs: tl.tuple, input_scale: tl.tensor | None, token: tl.tensor,
    FEATURES: tl.constexpr, K: tl.constexpr, GROUP_SIZE: tl.constexpr, HAS_GROUPS: tl.constexpr,
    HAS_E4M3: tl.constexpr,
) -> None:
    """A thread loads its share of both halves of a span, so that it interleaves them by itself."""
    words, row_scales, group_scales = outputs
    HALF: tl.constexpr = min(GROUP_SIZE, 64) // 2
    ids = tl.arange(0, triton.next_power_of_2(K) // GROUP_SIZE)[:, None]
    lanes = tl.arange(0, GROUP_SIZE // 2)[None, :]
    features = GROUP_SIZE * ids + (lanes // HALF * 2 * HALF + lanes % HALF)
    first = tl.load(row + features, features < FEATURES, other=0.0).to(tl.float32)
    second = tl.load(row + HALF + features, features < FEATURES - HALF, other=0.0).to(tl.float32)
    absmax_bits = tl.maximum(magnitude_bits(first), magnitude_bits(second))
    absmax_bits = tl.max(absmax_bits, axis=1, keep_dims=True)  # [groups, 1]
    COUNT: tl.constexpr = K // GROUP_SIZE
    if HAS_GROUPS:
        scales = outer_scales(absmax_bits, input_scale, 448.0)
        tl.store(group_scales + token * COUNT + ids, scales, ids < COUNT)
        tl.store(row_scales + token, 1.0)
    else:
        scales = outer_scales(tl.max(absmax_bits), input_scale, 448.0)
        tl.store(row_scales + token, scales)
    inverses = tl.div_rn(1.0, scales)
    offsets = GROUP_SIZE // 4 * ids + tl.arange(0, GROUP_SIZE // 4)[None, :]
    packed = fp8_words(first * inverses, second * inverses, HAS_E4M3)
    tl.store(words + token * (K // 4) + offsets, packed, ids < COUNT)


@triton.jit
def quantize_floats_kernel(
    outputs: tl.tuple, x: tl.tuple, input_scale: tl.tensor | None, FORMAT: tl.constexpr,
    FEATURES: tl.constexpr, K: tl.constexpr, GROUP_SIZE: tl.constexpr, HAS_GROUPS: tl.constexpr,
    HAS_E4M3: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    pointer, row_stride = x
    token = tl.program_id(0).to(tl.int64)
    row = pointer + token * row_stride
    if FORMAT == NVFP4:
        starts = GROUP_SIZE * tl.arange(0, triton.next_power_of_2(K) // GROUP_SIZE)
        features = starts[:, None] + tl.arange(0, GROUP_SIZE)[None, :]  # [groups, GROUP_SIZE]
        groups = tl.load(row + features, features < FEATURES, other=0.0)
        store_nvfp4(groups.to(tl.float32), outputs, input_scale, token, K)
    else:
        quantize_fp8(
            row, outputs, input_scale, token, FEATURES, K, GROUP_SIZE, HAS_GROUPS, HAS_E4M3
        )


def quantize_floats(
    x: Tensor, format: str, group_size: int | None, input_scale: Tensor | None
) -> PackedInput:
    outputs, features = FORMATS[format].empty_input(x, group_size), x.shape[-1]
    num_rows, facts = outputs.row_scales.numel(), device_facts(x)
    launch(
        quantize_floats_kernel,
        (num_rows,),
        tuple(outputs), as_matrix(x), input_scale,
        FORMAT=format, FEATURES=features, K=padded(features), GROUP_SIZE=group_size or K_BLOCK,
        HAS_GROUPS=group_size is not None, HAS_E4M3=facts.runs_ptx and facts.has_e4m3,
        num_warps=quantizer_warps(next_power_of_2(features)), **pdl_options(x, num_rows),
        # A fused multiply-add would round ties unlike the reference.
        enable_fp_fusion=False,
    )
    return outputs
