"""Quantizing activations for a weight of any format: alone, or fused with the op before."""

import torch
from torch import Tensor

from fusedops.gemm.tensors import (
    QuantizedActivation,
    QuantizedWeight,
    format_of,
    unwrap_weight,
    wrap_input,
)
from fusedops.runtime.checks import FLOATS, check_choice, check_dtype, check_not_scalar
from fusedops.runtime.precision import autocast


def quantize_activation(
    x: Tensor, weight: QuantizedWeight, *, bits: int = 4
) -> QuantizedActivation:
    """Smooth, rotate and quantize activations once, for several weights.

    The result suits every weight that shares ``weight``'s grouping, rotation and smoothing. The
    gradients of their GEMMs go straight through to ``x``.

    Args:
        x: [..., K]. An infinity or a NaN spoils its own row only.
        bits: 4, in the weight's groups; or 8, with one scale per token.
    """
    check_fit(x, weight, bits)
    x, source = autocast(x), None
    if x.requires_grad:
        x, source = x.detach(), x if torch.is_grad_enabled() else None
    packed = format_of(weight).quantize_input(x, unwrap_weight(weight), bits)
    return wrap_input(packed, weight, x.dtype, source)


def norm_quantize(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: QuantizedWeight,
    bits: int,
) -> tuple[QuantizedActivation, Tensor]:
    """Run `add_rms_norm` and `quantize_activation` in one launch, for the engine.

    With no residual nothing is added, and `x` comes back as the new residual.
    """
    check_fit(x, weight, bits)
    packed, new_residual = format_of(weight).norm_quantize(
        x, residual, norm_weight, eps, unwrap_weight(weight), bits
    )
    return wrap_input(packed, weight, x.dtype), new_residual


def swiglu_quantize(gate_up: Tensor, weight: QuantizedWeight, bits: int) -> QuantizedActivation:
    """Run `swiglu` and `quantize_activation` in one launch, for the engine."""
    check_fit(gate_up, weight, bits, copies=2)
    packed = format_of(weight).swiglu_quantize(gate_up, unwrap_weight(weight), bits)
    return wrap_input(packed, weight, gate_up.dtype)


def check_is_quantized(weight: QuantizedWeight) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"weight is a {type(weight).__name__}, expected an Int4Weight")


def check_fit(x: Tensor, weight: QuantizedWeight, bits: int, copies: int = 1) -> None:
    check_is_quantized(weight)
    check_choice("bits", bits, format_of(weight).act_bits)
    if not isinstance(x, Tensor):
        raise TypeError(f"x is of type {type(x).__name__}, expected a tensor")
    check_not_scalar("x", x)
    check_dtype("x", x, FLOATS)
    if x.shape[-1] != copies * weight.shape[-1]:
        raise ValueError(f"x has shape {list(x.shape)}, expected [..., K={weight.shape[-1]}]")
