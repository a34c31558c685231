"""Quantizing activations: alone, or at the end of the op that makes them."""

from typing import Any

import torch
from torch import Tensor

from fusedops.gemm import reference
from fusedops.gemm.format import ROUNDING_SCHEMA, Rounding, empty_activation
from fusedops.gemm.tensors import Int4Weight, QuantizedActivation
from fusedops.norm.ops import check_norm
from fusedops.runtime.checks import FLOATS, check_choice, check_dtype, check_not_scalar
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import Op, register

_DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


def quantize_activation(x: Tensor, weight: Int4Weight, *, bits: int = 4) -> QuantizedActivation:
    """Smooth, rotate and round activations once, for every weight that shares ``weight``'s
    grouping, rotation and smoothing. Their products' gradients go straight through to ``x``.

    Args:
        x: [..., K]. An infinity or a NaN spoils its own row only.
        bits: 4, in the weight's groups; or 8, with one scale a token.
    """
    parts, dtype, source = quantized_parts(x, weight, bits)
    return _wrap(parts, weight, dtype, source)


def quantized_parts(
    x: Tensor, weight: Int4Weight, bits: int
) -> tuple[Any, torch.dtype, Tensor | None]:
    """The values with their scales, the products' dtype, and `x` if it wants a gradient."""
    _check_fit(x, weight, bits)
    x, source = autocast(x), None
    if x.requires_grad:
        x, source = x.detach(), x if torch.is_grad_enabled() else None
    return _quantize_activation(x, *weight._rounding(bits)), x.dtype, source


def norm_quantize(
    x: Tensor, residual: Tensor | None, gain: Tensor, eps: float, weight: Int4Weight, bits: int
) -> tuple[QuantizedActivation, Tensor]:
    """For the engine: `add_rms_norm` and `quantize_activation` in one launch. With no residual
    nothing is added, and `x` comes back as the new one.
    """
    _check_fit(x, weight, bits)
    *parts, total = _norm_quantize(x, residual, gain, eps, *weight._rounding(bits))
    return _wrap(parts, weight, x.dtype), x if residual is None else total


def swiglu_quantize(gate_up: Tensor, weight: Int4Weight, bits: int) -> QuantizedActivation:
    """For the engine: `swiglu` and `quantize_activation` in one launch."""
    _check_fit(gate_up, weight, bits, copies=2)
    return _wrap(_swiglu_quantize(gate_up, *weight._rounding(bits)), weight, gate_up.dtype)


def check_is_quantized(weight: Int4Weight) -> None:
    if not isinstance(weight, Int4Weight):
        raise TypeError(f"weight is a {type(weight).__name__}, expected an Int4Weight")


def _check_fit(x: Tensor, weight: Int4Weight, bits: int, copies: int = 1) -> None:
    check_is_quantized(weight)
    check_choice("bits", bits, (4, 8))
    if not isinstance(x, Tensor):
        raise TypeError(f"x is of type {type(x).__name__}, expected a tensor")
    check_not_scalar("x", x)
    check_dtype("x", x, FLOATS)
    if x.shape[-1] != copies * weight._features:
        raise ValueError(f"x has shape {list(x.shape)}, expected [..., K={weight._features}]")


def _wrap(
    parts: Any, weight: Int4Weight, dtype: torch.dtype, source: Tensor | None = None
) -> QuantizedActivation:
    values, row_scales, group_scales = parts
    return QuantizedActivation(
        row_scales, group_scales, weight._smoothing, weight._features, weight._group_size,
        weight._rotation, weight._float_scales, weight._smoothing_digest,
        values, _DTYPE_NAMES[dtype], source,
    )  # fmt: skip


def _fake_norm(
    x: Tensor, residual: Tensor | None, gain: Tensor, eps: float, *options: Any
) -> tuple[Tensor, ...]:
    total = x.new_empty(0) if residual is None else residual.new_empty(x.shape)
    return *empty_activation(x, x.shape[-1], Rounding(*options)), total


_quantize_activation = register(
    Op(
        f"_quantize_activation(Tensor x, {ROUNDING_SCHEMA}) -> (Tensor, Tensor, Tensor)",
        reference=reference.quantize_activation,
        kernel="fusedops.gemm.kernels.quantize:quantize_activation",
        fake=lambda x, *options: empty_activation(x, x.shape[-1], Rounding(*options)),
    )
)

_norm_quantize = register(
    Op(
        f"_norm_quantize(Tensor x, Tensor? residual, Tensor weight, float eps, {ROUNDING_SCHEMA})"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        reference=reference.norm_quantize,
        kernel="fusedops.gemm.kernels.norm_quantize:norm_quantize",
        fake=_fake_norm,
        check=lambda *args: check_norm(*args[:4]),
    )
)

_swiglu_quantize = register(
    Op(
        f"_swiglu_quantize(Tensor gate_up, {ROUNDING_SCHEMA}) -> (Tensor, Tensor, Tensor)",
        reference=reference.swiglu_quantize,
        kernel="fusedops.gemm.kernels.swiglu_quantize:swiglu_quantize",
        fake=lambda x, *options: empty_activation(x, x.shape[-1] // 2, Rounding(*options)),
    )
)
