"""Device code that smooths, rotates and rounds a row, for whichever kernel has just made it."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import quantizer_warps
from fusedops.gemm.format import (
    RUN,
    SMALLEST_FLOAT_SCALE,
    SMALLEST_PEAK,
    STEPS_IN_PEAK,
    Rounding,
    empty_activation,
    padded,
)
from fusedops.runtime.arguments import constants
from fusedops.runtime.chaining import chain_options
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import next_power_of_2

_SMALLEST_FLOAT_SCALE = tl.constexpr(SMALLEST_FLOAT_SCALE)
_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)
# Adding this to a small float rounds it to nearest even, and leaves it in the low mantissa bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)


class Spec(NamedTuple):
    """Constants in one argument. Never assign it in a kernel: that makes tensors of them."""

    FEATURES: tl.constexpr
    PADDED: tl.constexpr
    GROUP_SIZE: tl.constexpr
    FLOAT_GROUPS: tl.constexpr
    ROTATION: tl.constexpr
    STEPS: tl.constexpr
    LARGEST: tl.constexpr
    TOP: tl.constexpr
    PEAK_TO_SCALE: tl.constexpr


def launch_quantizer(
    kernel: Any, x: Tensor, features: int, options: tuple[Any, ...], *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """A program for each row of `x`: `kernel(outputs, smoothing, spec, *args, CHAINED)`."""
    rounding = Rounding(*options)
    outputs = empty_activation(x, features, rounding)
    launch(
        kernel,
        (outputs[1].numel(),),
        outputs, rounding.smoothing, _spec(features, rounding._replace(smoothing=None)), *args,
        num_warps=quantizer_warps(next_power_of_2(features)),
        **chain_options(x, outputs[1].numel()),
        # A fused multiply-add would round ties unlike the reference.
        enable_fp_fusion=False,
    )
    return outputs


@functools.cache
def _spec(features: int, rounding: Rounding) -> Spec:
    values = (
        features, padded(features), rounding.group_size or RUN, rounding.float_groups(features),
        rounding.rotation, STEPS_IN_PEAK[rounding.bits], rounding.largest_group_scale,
        2 ** (rounding.bits - 1), rounding.peak_to_row_scale,
    )
    return constants(Spec, *values)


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
def row_features(spec: Spec) -> tl.tensor:
    """A row's features, as [groups, features in a group]."""
    groups = tl.arange(0, triton.next_power_of_2(spec.PADDED) // spec.GROUP_SIZE)
    return groups[:, None] * spec.GROUP_SIZE + tl.arange(0, spec.GROUP_SIZE)[None, :]


@triton.jit
def quantize_row(row: tl.tensor, outputs: tl.tuple, smoothing: tl.tensor, spec: Spec) -> None:
    """Store this program's row, which is shaped like `row_features` and zero past its end."""
    values, row_scales, group_scales = outputs
    token, features = tl.program_id(0).to(tl.int64), row_features(spec)
    groups = row.to(tl.float32)
    if smoothing is not None:
        groups *= tl.load(smoothing + features, features < spec.FEATURES, other=0.0)
    groups = hadamard(groups, spec.ROTATION)

    # Compared as bits, so that a NaN is the largest instead of being ignored.
    peak_bits = tl.max(tl.abs(groups).to(tl.int32, bitcast=True), axis=1, keep_dims=True)
    row_peak = tl.max(peak_bits).to(tl.float32, bitcast=True)
    row_peak = tl.where(row_peak < _SMALLEST_PEAK, _SMALLEST_PEAK, row_peak)
    inverse_unit = tl.div_rn(1.0, row_peak * (1.0 / spec.LARGEST))
    scales = peak_bits.to(tl.float32, bitcast=True) * inverse_unit
    if spec.FLOAT_GROUPS > 0:
        scales = tl.minimum(tl.maximum(scales, _SMALLEST_FLOAT_SCALE), spec.LARGEST)
        places = tl.arange(0, groups.shape[0])[:, None]
        targets = group_scales + token * spec.FLOAT_GROUPS + places
        tl.store(targets, scales, places < spec.FLOAT_GROUPS)
        factors = 1.0
    else:
        scales = tl.minimum(tl.maximum(tl.ceil(scales), 1.0), spec.LARGEST)
        factors = scales
    scaled = groups * tl.div_rn(inverse_unit * spec.STEPS, scales)
    rounded = tl.minimum(tl.maximum(scaled, -spec.TOP), spec.TOP - 1) + _ROUNDER
    factors = tl.where(row_peak < float("inf"), factors, 0.0).to(tl.int32)
    result = (rounded.to(tl.int32, bitcast=True) * factors).to(tl.int8)
    tl.store(values + token * spec.PADDED + features, result, features < spec.PADDED)
    tl.store(row_scales + token, row_peak * spec.PEAK_TO_SCALE)
