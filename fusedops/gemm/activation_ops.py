"""Quantizing activations for a weight of any format: alone, or fused with the op before."""

import torch
from torch import Tensor

from fusedops.activation.ops import swiglu
from fusedops.gemm import float_ops, int4_ops
from fusedops.gemm.formats.base import INT8_MMA, PackedInput
from fusedops.gemm.formats.int4 import quant_params
from fusedops.gemm.formats.tensors import (
    QuantizedActivation,
    QuantizedWeight,
    format_of,
    unwrap_weight,
    wrap_input,
)
from fusedops.norm.ops import add_rms_norm, rms_norm
from fusedops.runtime.checks import FLOATS, check_choice, check_dtype, check_not_scalar
from fusedops.runtime.precision import autocast


def quantize_activation(
    x: Tensor, weight: QuantizedWeight, *, bits: int | None = None
) -> QuantizedActivation | Tensor:
    """Smooth, rotate and quantize activations once, for several weights.

    The result suits every weight that shares ``weight``'s grouping, rotation and smoothing. The
    gradients of their GEMMs go straight through to ``x``.

    Args:
        x: [..., K]. An infinity or a NaN spoils its own row only.
        bits: 4, in the weight's groups; or 8, with one scale per token. An NVFP4 weight
            takes 4, and an FP8 weight 8. ``None`` is what the weight was made for, and if that is
            16 bits, ``x`` itself comes back.
    """
    check_is_quantized(weight)
    if bits == 16:
        raise ValueError("bits is 16, which needs no quantizing: pass x itself to the linear layer")
    bits = weight.act_bits if bits is None else bits
    check_fit(x, weight, bits)
    return x if bits == 16 else quantize_checked(x, weight, bits)


def quantize_checked(x: Tensor, weight: QuantizedWeight, bits: int) -> QuantizedActivation:
    """`quantize_activation`, once `check_fit` has passed."""
    x, source = autocast(x), None
    if x.requires_grad:
        x, source = x.detach(), x if torch.is_grad_enabled() else None
    w = unwrap_weight(weight)
    if w.mainloop == INT8_MMA:
        packed = int4_ops.quantize_activation(x, quant_params(w, bits))
    else:
        packed = float_ops.quantize_floats(x, w.format, w.group_size, w.input_scale)
    return wrap_input(packed, weight, bits, x.dtype, source)


def norm_quantize(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: QuantizedWeight,
    bits: int,
) -> tuple[QuantizedActivation | Tensor, Tensor]:
    """Run `add_rms_norm` and `quantize_activation` in one launch, for the engine.

    With no residual nothing is added, and `x` comes back as the new residual. Where there is
    nothing to fuse, the norm's floats come back.
    """
    check_fit(x, weight, bits)
    w = unwrap_weight(weight)
    if bits != 16 and w.mainloop == INT8_MMA:
        params = quant_params(w, bits)
        *packed, summed = int4_ops.norm_quantize(x, residual, norm_weight, eps, params)
        quantized = wrap_input(PackedInput(*packed), weight, bits, x.dtype)
        return quantized, x if residual is None else summed
    if residual is None:
        return rms_norm(x, norm_weight, eps), x
    return add_rms_norm(x, residual, norm_weight, eps)


def swiglu_quantize(
    gate_up: Tensor, weight: QuantizedWeight, bits: int
) -> QuantizedActivation | Tensor:
    """Run `swiglu` and `quantize_activation` in one launch, for the engine; or `swiglu` alone."""
    check_fit(gate_up, weight, bits, copies=2)
    w = unwrap_weight(weight)
    if bits != 16 and w.mainloop == INT8_MMA:
        packed = int4_ops.swiglu_quantize(gate_up, quant_params(w, bits))
        return wrap_input(packed, weight, bits, gate_up.dtype)
    return swiglu(gate_up)


def check_is_quantized(weight: QuantizedWeight) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(
            f"weight is a {type(weight).__name__}, "
            "expected an Int4Weight or another QuantizedWeight"
        )


def check_fit(x: Tensor, weight: QuantizedWeight, bits: int, copies: int = 1) -> None:
    check_is_quantized(weight)
    check_choice("bits", bits, format_of(weight).act_bits)
    if not isinstance(x, Tensor):
        raise TypeError(f"x is of type {type(x).__name__}, expected a tensor")
    check_not_scalar("x", x)
    check_dtype("x", x, FLOATS)
    if x.shape[-1] != copies * weight.shape[-1]:
        raise ValueError(f"x has shape {list(x.shape)}, expected [..., K={weight.shape[-1]}]")
