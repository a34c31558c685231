"""Quantization and the GEMMs in plain PyTorch.

Rounding is discontinuous, so the kernel does these fp32 operations in this order, to the bit.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.activation.reference import gated_activation, swiglu
from fusedops.gemm.formats import FORMATS, PackedInput, PackedWeight
from fusedops.gemm.int4_layout import (
    MIN_FLOAT_SCALE,
    STEPS_IN_ABSMAX,
    QuantParams,
    padded,
    quant_params,
    unpack_codes,
    unpack_group_scales,
)
from fusedops.gemm.packing import MIN_ABSMAX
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


def quantize_activation(x: Tensor, params: QuantParams) -> PackedInput:
    """Quantize to int8 values [..., padded K]. Integer group scales are multiplied into them.

    A row with an infinity or a NaN gets a scale that isn't finite.
    """
    features = x.shape[-1]
    smoothed = x.float() if params.smoothing is None else x * params.smoothing
    rotated = F.pad(hadamard(smoothed, params.rotation), (0, padded(features) - features))
    groups = rotated.unflatten(-1, (-1, params.group_size) if params.is_grouped else (1, -1))
    absmax = groups.abs().amax(-1, keepdim=True)
    row_absmax = absmax.amax(-2, keepdim=True).clamp(min=MIN_ABSMAX)

    largest, num_floats = params.max_group_scale, params.float_groups(features)
    inverse_unit = (row_absmax * (1 / largest)).reciprocal()
    smallest = MIN_FLOAT_SCALE if num_floats else 1
    scales = absmax * inverse_unit if num_floats else (absmax * inverse_unit).ceil()
    scales = scales.nan_to_num(smallest).clamp(smallest, largest)
    top = 2 ** (params.bits - 1)
    codes = (groups * (inverse_unit * STEPS_IN_ABSMAX[params.bits] / scales)).clamp(-top, top - 1)
    codes = torch.where(row_absmax.isfinite(), codes.round(), 0)
    values = (codes if num_floats else codes * scales).flatten(-2).to(torch.int8)
    row_scales = row_absmax[..., 0, 0] * params.absmax_to_row_scale
    group_scales = scales[..., :num_floats, 0]
    return PackedInput(values.contiguous(), row_scales.contiguous(), group_scales.contiguous())


def norm_quantize(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, params: QuantParams
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A `PackedInput`'s tensors, and the new residual, which is empty without an old one."""
    summed = x if residual is None else (x + residual).contiguous()
    packed = quantize_activation(rms_norm(summed, weight, eps).to(x.dtype), params)
    return *packed, x.new_empty(0) if residual is None else summed


def swiglu_quantize(gate_up: Tensor, params: QuantParams) -> PackedInput:
    return quantize_activation(swiglu(gate_up, None), params)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return gated_activation(F.linear(x, weight, bias), None, activation)


def unrotate(values: Tensor, row_scales: Tensor, features: int, rotation: int) -> Tensor:
    return hadamard(values[..., :features], rotation) * (row_scales * rotation**-0.5)[..., None]


def dequantize(w: PackedWeight) -> Tensor:
    matrix = unrotate(_scaled_codes(w), w.row_scales, w.in_features, w.rotation)
    return matrix if w.smoothing is None else matrix * w.smoothing


def int4_gemm(
    x: PackedInput,
    w: PackedWeight,
    bias: Tensor | None,
    act_bits: int,
    dtype: torch.dtype,
    source: Tensor | None,
) -> Tensor:
    """`source`, the activations before quantization, is there only to receive the gradient."""
    y = F.linear(times_groups(x.values.float(), x.group_scales), _scaled_codes(w)) * w.row_scales
    y *= x.row_scales[..., None]
    return (y if bias is None else y + bias).to(dtype)


def int4_linear(x: Tensor, w: PackedWeight, bias: Tensor | None, act_bits: int) -> Tensor:
    return int4_gemm(
        quantize_activation(x, quant_params(w, act_bits)), w, bias, act_bits, x.dtype, None
    )


def weight_only_linear(x: Tensor, w: PackedWeight, bias: Tensor | None) -> Tensor:
    y = F.linear(x.float(), FORMATS[w.format].dequantize(w))
    return (y if bias is None else y + bias).to(x.dtype)


def quantize_floats(
    x: Tensor, format: str, group_size: int | None, input_scale: Tensor | None
) -> PackedInput:
    return FORMATS[format].round_input(x, group_size, input_scale)


def float_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, dtype: torch.dtype, source: Tensor | None
) -> Tensor:
    floats = FORMATS[w.format].dequantize_input(x, None, w.in_features, 1)
    return weight_only_linear(floats, w, bias).to(dtype)


def input_grad(grad_y: Tensor, w: PackedWeight) -> Tensor:
    return grad_y @ FORMATS[w.format].dequantize(w).to(grad_y.dtype)


def _scaled_codes(w: PackedWeight) -> Tensor:
    """Group scale times code: fp32 [..., N, padded K]."""
    scales = unpack_group_scales(w.group_scales, w.group_size, 8 * w.codes.shape[-1])
    scales = scales if scales.is_floating_point() else scales.view(torch.int8)
    return times_groups(unpack_codes(w.codes), scales).float()
