"""Quantization and the GEMMs in plain PyTorch.

Rounding is discontinuous, so the kernel does these fp32 operations in this order, to the bit.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.activation.reference import gated_activation, swiglu
from fusedops.gemm.formats.base import FORMATS, INT8_MMA, PackedInput, PackedWeight
from fusedops.gemm.formats.hadamard import hadamard
from fusedops.gemm.formats.int4 import (
    MIN_FLOAT_SCALE,
    STEPS_IN_ABSMAX,
    QuantParams,
    quant_params,
    scaled_codes,
    times_groups,
)
from fusedops.gemm.formats.packing import MIN_ABSMAX, padded
from fusedops.norm.reference import rms_norm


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


def int4_gemm(
    x: PackedInput,
    w: PackedWeight,
    bias: Tensor | None,
    act_bits: int,
    dtype: torch.dtype,
    source: Tensor | None,
) -> Tensor:
    """`source`, the activations before quantization, is there only to receive the gradient."""
    y = F.linear(times_groups(x.values.float(), x.group_scales), scaled_codes(w)) * w.row_scales
    y *= x.row_scales[..., None]
    return (y if bias is None else y + bias).to(dtype)


def int4_linear(x: Tensor, w: PackedWeight, bias: Tensor | None, act_bits: int) -> Tensor:
    return int4_gemm(
        quantize_activation(x, quant_params(w, act_bits)), w, bias, act_bits, x.dtype, None
    )


def weight_only_linear(x: Tensor, w: PackedWeight, bias: Tensor | None) -> Tensor:
    y = F.linear(x.float(), w.dequantize())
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


def quantized_linear(x: Tensor, w: PackedWeight, bias: Tensor | None, act_bits: int) -> Tensor:
    if act_bits == 16:
        return weight_only_linear(x, w, bias)
    if w.mainloop == INT8_MMA:
        return int4_linear(x, w, bias, act_bits)
    packed = quantize_floats(x, w.format, w.group_size, w.input_scale)
    return float_gemm(packed, w, bias, x.dtype, None)


def input_grad(grad_y: Tensor, w: PackedWeight) -> Tensor:
    return grad_y @ w.dequantize().to(grad_y.dtype)
