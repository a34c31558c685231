"""Rotates and rounds activations, a token a program, reading each value once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import quantizer_warps
from fusedops.gemm.format import MAX_MULTIPLIER, RUN, SMALLEST_PEAK, STEPS_IN_PEAK, padded
from fusedops.runtime.launch import as_matrix, launch
from fusedops.runtime.sizes import next_power_of_2

_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)
# Adding this to a small float rounds it to nearest even, and leaves it in the low mantissa bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def butterfly(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Each pair (a, b) of features `DISTANCE` apart becomes (a + b, a - b)."""
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    # A value's partner is the pair's sum less itself, which is exact on their bits. That compiles
    # to a register or one shuffle, where `tl.split` would go through shared memory.
    bits = pairs.to(tl.int32, bitcast=True)
    partners = (tl.sum(bits, axis=2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    signs = (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, None, :, None]
    return tl.reshape(tl.fma(pairs, signs, partners), x.shape)


@triton.jit
def hadamard(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Sylvester's transform of each block along a row, for blocks of up to 128."""
    for stage in tl.static_range(7):
        if (1 << stage) < BLOCK:
            x = butterfly(x, 1 << stage)
    return x


@triton.jit
def round_to_nearest(
    groups: tl.tensor, STEPS: tl.constexpr, LARGEST: tl.constexpr, TOP: tl.constexpr
) -> tl.tuple:
    """Multiplier times code for a row's [groups, features], and the row's peak."""
    # Compared as bits, so that a NaN is the largest instead of being ignored.
    peak_bits = tl.max(tl.abs(groups).to(tl.int32, bitcast=True), axis=1, keep_dims=True)
    row_peak = tl.max(peak_bits).to(tl.float32, bitcast=True)
    row_peak = tl.where(row_peak < _SMALLEST_PEAK, _SMALLEST_PEAK, row_peak)
    inverse_unit = tl.div_rn(1.0, row_peak * (1.0 / LARGEST))
    multipliers = tl.ceil(peak_bits.to(tl.float32, bitcast=True) * inverse_unit)
    multipliers = tl.minimum(tl.maximum(multipliers, 1.0), LARGEST)
    scaled = groups * tl.div_rn(inverse_unit * STEPS, multipliers)
    rounded = tl.minimum(tl.maximum(scaled, -TOP), TOP - 1) + _ROUNDER
    factors = tl.where(row_peak < float("inf"), multipliers, 0.0).to(tl.int32)
    return (rounded.to(tl.int32, bitcast=True) * factors).to(tl.int8), row_peak


@triton.jit
def quantize_activation_kernel(
    x: tl.tuple, values: tl.tensor, row_scales: tl.tensor,
    FEATURES: tl.constexpr, PADDED: tl.constexpr, GROUP_SIZE: tl.constexpr, ROTATION: tl.constexpr,
    STEPS: tl.constexpr, LARGEST: tl.constexpr, TOP: tl.constexpr, PEAK_TO_SCALE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pointer, row_stride = x
    GROUPS: tl.constexpr = triton.next_power_of_2(PADDED) // GROUP_SIZE
    features = tl.arange(0, GROUPS)[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    groups = tl.load(pointer + token * row_stride + features, features < FEATURES, other=0.0)
    result, row_peak = round_to_nearest(
        hadamard(groups.to(tl.float32), ROTATION), STEPS, LARGEST, TOP
    )
    tl.store(values + token * PADDED + features, result, features < PADDED)
    tl.store(row_scales + token, row_peak * PEAK_TO_SCALE)


def quantize_activation(
    x: Tensor, group_size: int | None, rotation: int, bits: int
) -> tuple[Tensor, Tensor]:
    features = x.shape[-1]
    values = x.new_empty(*x.shape[:-1], padded(features), dtype=torch.int8)
    row_scales = x.new_empty(x.shape[:-1], dtype=torch.float32)
    largest = MAX_MULTIPLIER if bits == 4 and group_size is not None else 1
    launch(
        quantize_activation_kernel,
        (row_scales.numel(),),
        as_matrix(x), values, row_scales,
        FEATURES=features, PADDED=padded(features), GROUP_SIZE=group_size or RUN, ROTATION=rotation,
        STEPS=STEPS_IN_PEAK[bits], LARGEST=largest, TOP=2 ** (bits - 1),
        PEAK_TO_SCALE=rotation**-0.5 / STEPS_IN_PEAK[bits] / largest,
        num_warps=quantizer_warps(next_power_of_2(features)),
        # A fused multiply-add would round ties unlike the reference.
        enable_fp_fusion=False,
    )
    return values, row_scales
