"""Quantizes activations to NVFP4 or FP8, one token per program, reading each value once.

It rounds with integer arithmetic, so that it runs on cards that can't convert to either type.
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
from fusedops.runtime.launch import launch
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
def store_fp8(
    groups: tl.tensor, outputs: tl.tuple, input_scale: tl.tensor | None, token: tl.tensor,
    K: tl.constexpr, HAS_GROUPS: tl.constexpr,
) -> None:
    words, row_scales, group_scales = outputs
    absmax_bits = tl.max(magnitude_bits(groups), axis=1, keep_dims=True)  # [groups, 1]
    if HAS_GROUPS:
        scales, ids = outer_scales(absmax_bits, input_scale, 448.0), tl.arange(0, groups.shape[0])
        COUNT: tl.constexpr = K // groups.shape[1]
        tl.store(group_scales + token * COUNT + ids[:, None], scales, ids[:, None] < COUNT)
        tl.store(row_scales + token, 1.0)
    else:
        scales = outer_scales(tl.max(absmax_bits), input_scale, 448.0)
        tl.store(row_scales + token, scales)
    codes = encode(groups * tl.div_rn(1.0, scales), 8, 3, -6, 448.0)
    # Interleave each span's halves: a word takes two neighbours from each.
    SPAN: tl.constexpr = min(groups.shape[1], 64)
    codes = tl.reshape(codes, (groups.numel // SPAN, 2, SPAN // 4, 2))
    shifts = 8 * tl.arange(0, 2)[None, :, None, None] + 16 * tl.arange(0, 2)[None, None, None, :]
    packed = tl.reshape(tl.sum(tl.sum(codes << shifts, axis=3), axis=1), (groups.numel // 4,))
    offsets = tl.arange(0, groups.numel // 4)
    tl.store(words + token * (K // 4) + offsets, packed, offsets < K // 4)


@triton.jit
def quantize_floats_kernel(
    outputs: tl.tuple, x: tl.tuple, input_scale: tl.tensor | None, FORMAT: tl.constexpr,
    FEATURES: tl.constexpr, K: tl.constexpr, GROUP_SIZE: tl.constexpr, HAS_GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    pointer, row_stride = x
    token = tl.program_id(0).to(tl.int64)
    starts = GROUP_SIZE * tl.arange(0, triton.next_power_of_2(K) // GROUP_SIZE)
    features = starts[:, None] + tl.arange(0, GROUP_SIZE)[None, :]  # [groups, GROUP_SIZE]
    groups = tl.load(pointer + token * row_stride + features, features < FEATURES, other=0.0)
    if FORMAT == NVFP4:
        store_nvfp4(groups.to(tl.float32), outputs, input_scale, token, K)
    else:
        store_fp8(groups.to(tl.float32), outputs, input_scale, token, K, HAS_GROUPS)


def quantize_floats(
    x: Tensor, format: str, group_size: int | None, input_scale: Tensor | None
) -> PackedInput:
    outputs, features = FORMATS[format].empty_input(x, group_size), x.shape[-1]
    num_rows = outputs.row_scales.numel()
    launch(
        quantize_floats_kernel,
        (num_rows,),
        tuple(outputs), as_matrix(x), input_scale,
        FORMAT=format, FEATURES=features, K=padded(features), GROUP_SIZE=group_size or K_BLOCK,
        HAS_GROUPS=group_size is not None,
        num_warps=quantizer_warps(next_power_of_2(features)), **pdl_options(x, num_rows),
        # A fused multiply-add would round ties unlike the reference.
        enable_fp_fusion=False,
    )
    return outputs
