"""Device code that smooths, rotates and quantizes a row, for whichever kernel has just made it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import quantizer_warps
from fusedops.gemm.formats.base import PackedInput
from fusedops.gemm.formats.int4 import (
    MIN_FLOAT_SCALE,
    STEPS_IN_ABSMAX,
    QuantParams,
    empty_input,
)
from fusedops.gemm.formats.packing import K_BLOCK, MIN_ABSMAX, padded
from fusedops.runtime.arguments import constants
from fusedops.runtime.launch import launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import next_power_of_2

_MIN_FLOAT_SCALE = tl.constexpr(MIN_FLOAT_SCALE)
_MIN_ABSMAX = tl.constexpr(MIN_ABSMAX)
# Adding this to a small float rounds it to nearest even, and leaves it in the low mantissa bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)


class Spec(NamedTuple):
    """The compile-time constants. Never assign it in a kernel: that makes tensors of them."""

    FEATURES: tl.constexpr
    PADDED: tl.constexpr
    GROUP_SIZE: tl.constexpr
    FLOAT_GROUPS: tl.constexpr
    ROTATION: tl.constexpr
    STEPS: tl.constexpr
    MAX_GROUP_SCALE: tl.constexpr
    CODE_LIMIT: tl.constexpr
    ABSMAX_TO_SCALE: tl.constexpr


def quantizer_spec(features: int, params: QuantParams) -> Spec:
    return constants(
        Spec,
        FEATURES=features, PADDED=padded(features), GROUP_SIZE=params.group_size or K_BLOCK,
        FLOAT_GROUPS=params.float_groups(features), ROTATION=params.rotation,
        STEPS=STEPS_IN_ABSMAX[params.bits], MAX_GROUP_SCALE=params.max_group_scale,
        CODE_LIMIT=2 ** (params.bits - 1), ABSMAX_TO_SCALE=params.absmax_to_row_scale,
    )


def launch_quantizer(
    kernel: Any, x: Tensor, features: int, params: QuantParams, inputs: tuple[Any, ...]
) -> PackedInput:
    """Launch `kernel(outputs, smoothing, spec, *inputs, USE_PDL)`, one program per row of `x`."""
    outputs, spec = empty_input(x, features, params), quantizer_spec(features, params)
    num_rows = outputs.row_scales.numel()
    launch(
        kernel, (num_rows,), tuple(outputs), params.smoothing, spec, *inputs,
        num_warps=quantizer_warps(next_power_of_2(features)), **pdl_options(x, num_rows),
        # A fused multiply-add would round ties unlike the reference.
        enable_fp_fusion=False,
    )
    return outputs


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
def first_features(COUNT: tl.constexpr, spec: Spec) -> tl.tensor:
    """The first `COUNT` features, as [groups, features in a group]."""
    groups = tl.arange(0, COUNT // spec.GROUP_SIZE)
    return groups[:, None] * spec.GROUP_SIZE + tl.arange(0, spec.GROUP_SIZE)[None, :]


@triton.jit
def row_features(spec: Spec) -> tl.tensor:
    return first_features(triton.next_power_of_2(spec.PADDED), spec)


@triton.jit
def rotate(values: tl.tensor, features: tl.tensor, smoothing: tl.tensor, spec: Spec) -> tl.tensor:
    """Smooth and rotate whole groups, which are zero past the row's end."""
    groups = values.to(tl.float32)  # [groups, GROUP_SIZE]
    if smoothing is not None:
        groups *= tl.load(smoothing + features, features < spec.FEATURES, other=0.0)
    return hadamard(groups, spec.ROTATION)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Magnitudes are compared as bits, so that a NaN is the largest instead of being ignored."""
    return tl.abs(values).to(tl.int32, bitcast=True)


@triton.jit
def quantize_row(row: tl.tensor, outputs: tl.tuple, smoothing: tl.tensor, spec: Spec) -> None:
    """Quantize and store a row, which is shaped like `row_features` and zero past its end."""
    groups = rotate(row, row_features(spec), smoothing, spec)
    store_codes(groups, 0, outputs, tl.program_id(0).to(tl.int64), 0, spec)


@triton.jit
def store_codes(
    groups: tl.tensor, other_absmax_bits: tl.tensor, outputs: tl.tuple, token: tl.tensor,
    first: tl.tensor, spec: Spec,
) -> None:
    """Round and store a token's rotated groups from feature `first` on.

    `other_absmax_bits` is the largest magnitude in the rest of the row.
    """
    absmax_bits = tl.max(magnitude_bits(groups), axis=1, keep_dims=True)  # [groups, 1]
    row_absmax = tl.maximum(tl.max(absmax_bits), other_absmax_bits).to(tl.float32, bitcast=True)
    row_absmax = tl.where(row_absmax < _MIN_ABSMAX, _MIN_ABSMAX, row_absmax)
    if outputs[0].dtype.element_ty == tl.int8:
        store_integers(groups, absmax_bits, row_absmax, outputs, token, first, spec)
    else:
        store_floats(groups, row_absmax, outputs, token, first, spec)


@triton.jit
def store_floats(
    groups: tl.tensor, row_absmax: tl.tensor, outputs: tl.tuple, token: tl.tensor,
    first: tl.tensor, spec: Spec,
) -> None:
    """For the weight-only GEMM, which decodes each span's even features and then its odd ones.

    The row is divided by a power of two, so that smoothing and rotating can't overflow fp16.
    """
    SPAN: tl.constexpr = min(spec.GROUP_SIZE, 64)
    unit = (row_absmax.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    pairs = tl.reshape(groups * tl.div_rn(1.0, unit), (groups.numel // SPAN, SPAN // 2, 2))
    result = tl.reshape(tl.permute(pairs, (0, 2, 1)), groups.shape)
    features = first + first_features(groups.numel, spec)
    tl.store(outputs[0] + token * spec.PADDED + features, result, features < spec.PADDED)
    tl.store(outputs[1] + token, unit * spec.ABSMAX_TO_SCALE)


@triton.jit
def store_integers(
    groups: tl.tensor, absmax_bits: tl.tensor, row_absmax: tl.tensor, outputs: tl.tuple,
    token: tl.tensor, first: tl.tensor, spec: Spec,
) -> None:
    values, row_scales, group_scales = outputs
    features = first + first_features(groups.numel, spec)
    inverse_unit = tl.div_rn(1.0, row_absmax * (1.0 / spec.MAX_GROUP_SCALE))
    scales = absmax_bits.to(tl.float32, bitcast=True) * inverse_unit
    if spec.FLOAT_GROUPS > 0:
        scales = tl.minimum(tl.maximum(scales, _MIN_FLOAT_SCALE), spec.MAX_GROUP_SCALE)
        group_ids = first // spec.GROUP_SIZE + tl.arange(0, groups.shape[0])[:, None]
        targets = group_scales + token * spec.FLOAT_GROUPS + group_ids
        tl.store(targets, scales, group_ids < spec.FLOAT_GROUPS)
        factors = 1.0
    else:
        scales = tl.minimum(tl.maximum(tl.ceil(scales), 1.0), spec.MAX_GROUP_SCALE)
        factors = scales
    scaled = groups * tl.div_rn(inverse_unit * spec.STEPS, scales)
    rounded = tl.minimum(tl.maximum(scaled, -spec.CODE_LIMIT), spec.CODE_LIMIT - 1) + _ROUNDER
    factors = tl.where(row_absmax < float("inf"), factors, 0.0).to(tl.int32)
    result = (rounded.to(tl.int32, bitcast=True) * factors).to(tl.int8)
    tl.store(values + token * spec.PADDED + features, result, features < spec.PADDED)
    tl.store(row_scales + token, row_absmax * spec.ABSMAX_TO_SCALE)
