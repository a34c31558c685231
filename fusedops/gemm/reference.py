"""Quantization and the W4A4 product in plain PyTorch.

Rounding is discontinuous, so the kernel does these fp32 operations in this order, to the bit.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.activation.reference import swiglu
from fusedops.gemm.format import (
    SMALLEST_FLOAT_SCALE,
    SMALLEST_PEAK,
    STEPS_IN_PEAK,
    Rounding,
    padded,
    unpack_codes,
    unpack_group_scales,
)
from fusedops.norm.reference import rms_norm


def hadamard(x: Tensor, block: int) -> Tensor:
    """Sylvester's transform of each block of features. Divided by sqrt(block), it is orthogonal
    and its own inverse.
    """
    for stage in range(block.bit_length() - 1):
        first, second = x.unflatten(-1, (x.shape[-1] // (2 << stage), 2, 1 << stage)).unbind(-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return x


def times_groups(values: Tensor, group_scales: Tensor) -> Tensor:
    """[..., padded K] times [..., groups]; unchanged if there are none."""
    if group_scales.shape[-1] == 0:
        return values
    return (values.unflatten(-1, (group_scales.shape[-1], -1)) * group_scales[..., None]).flatten(
        -2
    )


def quantize_activation(x: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """int8 values [..., padded K], row scales, and group scales if they are floats. Integer ones
    are multiplied into the values. A row with an infinity or a NaN gets a scale that isn't finite.
    """
    rounding, features = Rounding(*options), x.shape[-1]
    smoothed = x.float() if rounding.smoothing is None else x * rounding.smoothing
    rotated = F.pad(hadamard(smoothed, rounding.rotation), (0, padded(features) - features))
    groups = rotated.unflatten(-1, (-1, rounding.group_size) if rounding.is_grouped else (1, -1))
    peaks = groups.abs().amax(-1, keepdim=True)
    row_peak = peaks.amax(-2, keepdim=True).clamp(min=SMALLEST_PEAK)

    largest, num_floats = rounding.largest_group_scale, rounding.float_groups(features)
    inverse_unit = (row_peak * (1 / largest)).reciprocal()
    smallest = SMALLEST_FLOAT_SCALE if num_floats else 1
    scales = peaks * inverse_unit if num_floats else (peaks * inverse_unit).ceil()
    scales = scales.nan_to_num(smallest).clamp(smallest, largest)
    top = 2 ** (rounding.bits - 1)
    codes = (groups * (inverse_unit * STEPS_IN_PEAK[rounding.bits] / scales)).clamp(-top, top - 1)
    codes = torch.where(row_peak.isfinite(), codes.round(), 0)
    values = (codes if num_floats else codes * scales).flatten(-2).to(torch.int8)
    row_scales = row_peak[..., 0, 0] * rounding.peak_to_row_scale
    return values.contiguous(), row_scales.contiguous(), scales[..., :num_floats, 0].contiguous()


def norm_quantize(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *options: Any
) -> tuple[Tensor, ...]:
    total = x if residual is None else (x + residual).contiguous()
    quantized = quantize_activation(rms_norm(total, weight, eps).to(x.dtype), *options)
    return *quantized, x.new_empty(0) if residual is None else total


def swiglu_quantize(gate_up: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    return quantize_activation(swiglu(gate_up, None), *options)


def weight_values(codes: Tensor, group_scales: Tensor, group_size: int | None) -> Tensor:
    """Group scale times code: fp32 [..., N, padded K]."""
    scales = unpack_group_scales(group_scales, group_size, 8 * codes.shape[-1])
    scales = scales if scales.is_floating_point() else scales.view(torch.int8)
    return times_groups(unpack_codes(codes), scales).float()


def unrotate(values: Tensor, row_scales: Tensor, features: int, rotation: int) -> Tensor:
    return hadamard(values[..., :features], rotation) * (row_scales * rotation**-0.5)[..., None]


def w4a4_gemm(
    x: Tensor,
    x_scales: Tensor,
    x_group_scales: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    group_scales: Tensor,
    bias: Tensor | None,
    group_size: int | None,
    dtype: torch.dtype,
    *_for_backward: Any,
) -> Tensor:
    inputs = times_groups(x.float(), x_group_scales)
    y = F.linear(inputs, weight_values(weight, group_scales, group_size)) * row_scales
    y *= x_scales[..., None]
    return (y if bias is None else y + bias).to(dtype)


def w4a4_input_grad(
    grad_y: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    group_scales: Tensor,
    smoothing: Tensor | None,
    group_size: int | None,
    rotation: int,
    features: int,
) -> Tensor:
    matrix = unrotate(
        weight_values(weight, group_scales, group_size), row_scales, features, rotation
    )
    return grad_y @ (matrix if smoothing is None else matrix * smoothing).to(grad_y.dtype)
