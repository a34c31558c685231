"""Quantizing to 4 bits, and the product of 4-bit weights and activations."""

from typing import Any, Literal

import torch
from torch import Tensor

from fusedops.gemm import reference
from fusedops.gemm.format import (
    GROUP_SIZES,
    MAX_FEATURES,
    RUN,
    Basis,
    pack_codes,
    pack_multipliers,
    padded,
)
from fusedops.gemm.tensors import Int4Weight, QuantizedActivation
from fusedops.runtime.checks import (
    FLOATS,
    check_choice,
    check_dtype,
    check_not_scalar,
    check_range,
    check_shape,
)
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import Op, register

__all__ = [
    "Int4Weight",
    "QuantizedActivation",
    "quantize_activation",
    "quantize_weight",
    "w4a4_linear",
]

_AUTO_GROUP_SIZE = 64
_DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
# Quantizing works on fp32 copies, so a large weight goes a slice at a time.
_VALUES_AT_ONCE = 2**22


def quantize_weight(
    w: Tensor,
    *,
    group_size: int | Literal["auto"] | None = "auto",
    scales: str = "integer",
    rotate: bool = True,
) -> Int4Weight:
    """Round a weight to the nearest 4-bit codes. The result is frozen: it takes no gradient.

    Args:
        w: [N, K], or [E, N, K] for experts. K is at most 65,536.
        group_size: how many features share a scale: 32, 64, 128, ``"auto"`` (64), or ``None``
            for one scale a channel, and one a token.
        scales: ``"integer"``, a float a row times an integer from 1 to 16 a group.
        rotate: apply a Hadamard transform to both operands, which spreads outliers. Its blocks
            are the largest power of two that divides K, up to the group size.
    """
    if w.ndim not in (2, 3):
        raise ValueError(f"w has shape {list(w.shape)}, expected [N, K] or [E, N, K]")
    check_dtype("w", w, FLOATS)
    check_choice("group_size", group_size, ("auto", *GROUP_SIZES, None))
    check_choice("scales", scales, ("integer",))
    features = w.shape[-1]
    check_range("w's last dimension", features, 1, MAX_FEATURES)
    group = _AUTO_GROUP_SIZE if group_size == "auto" else group_size
    basis = Basis(features, group, min(features & -features, group or RUN) if rotate else 1)

    slices = w.detach().flatten(0, -2).split(_VALUES_AT_ONCE // features)
    pieces = zip(*(_quantize_rows(rows, basis) for rows in slices), strict=True)
    codes, multipliers, row_scales = (torch.cat(p).unflatten(0, w.shape[:-1]) for p in pieces)
    if not w.is_meta and not row_scales.isfinite().all():
        raise ValueError("w holds an infinity or a NaN, expected finite values")
    return Int4Weight(row_scales, *basis, codes, pack_multipliers(multipliers, group or RUN))


def quantize_activation(x: Tensor, weight: Int4Weight, *, bits: int = 4) -> QuantizedActivation:
    """Rotate and round activations once, for every weight with ``weight``'s group and rotation.

    Args:
        x: [..., K]. An infinity or a NaN spoils its own row only.
        bits: 4, in the weight's groups; or 8, with one scale a token.
    """
    _check_is_quantized(weight)
    check_choice("bits", bits, (4, 8))
    check_not_scalar("x", x)
    features, group_size, rotation = weight._basis
    if x.shape[-1] != features:
        raise ValueError(f"x has shape {list(x.shape)}, expected [..., K={features}]")
    x = autocast(x)
    values, row_scales = _quantize_activation(x, group_size, rotation, bits)
    return QuantizedActivation(row_scales, *weight._basis, values, _DTYPE_NAMES[x.dtype])


def w4a4_linear(
    x: Tensor | QuantizedActivation,
    weight: Int4Weight,
    bias: Tensor | None = None,
    *,
    act_bits: int = 4,
) -> Tensor:
    """``quantize_activation(x, weight).dequantize() @ weight.dequantize().T + bias``, on int8
    tensor cores.

    Args:
        x: [..., K], or a `QuantizedActivation`, whose own bits override ``act_bits``.
        weight: [N, K].
        bias: [N].
        act_bits: 4 or 8.

    Returns:
        [..., N], in ``x``'s dtype.
    """
    _check_is_quantized(weight)
    check_choice("act_bits", act_bits, (4, 8))
    if len(weight.shape) != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}, expected [N, K]")
    if not isinstance(x, QuantizedActivation):
        x = quantize_activation(x, weight, bits=act_bits)
    elif x._basis != weight._basis:
        raise ValueError(f"x was quantized for {x._basis}, expected weight's {weight._basis}")
    return _w4a4_gemm(
        x._values, x._row_scales, weight._codes, weight._multipliers, weight._row_scales,
        bias, weight.group_size, x.dtype,
    )  # fmt: skip


def _quantize_rows(rows: Tensor, basis: Basis) -> tuple[Tensor, Tensor, Tensor]:
    codes, multipliers, row_scales = reference.round_to_nearest(rows, basis, bits=4)
    multipliers = multipliers.expand(-1, padded(basis.features) // (basis.group_size or RUN))
    return pack_codes(codes.to(torch.int8)), multipliers.to(torch.uint8), row_scales


def _check_is_quantized(weight: Int4Weight) -> None:
    if not isinstance(weight, Int4Weight):
        raise TypeError(f"weight is a {type(weight).__name__}, expected an Int4Weight")


def _fake_quantize(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return (
        x.new_empty(*x.shape[:-1], padded(x.shape[-1]), dtype=torch.int8),
        x.new_empty(x.shape[:-1], dtype=torch.float32),
    )


def _check_gemm(
    x: Tensor, x_scales: Tensor, weight: Tensor, multipliers: Tensor, w_scales: Tensor,
    bias: Tensor | None, *_: Any,
) -> None:  # fmt: skip
    if bias is not None:
        check_shape("bias", bias, N=weight.shape[0])
        check_dtype("bias", bias, FLOATS)


_quantize_activation = register(
    Op(
        "_quantize_activation(Tensor x, int? group_size, int rotation, int bits)"
        " -> (Tensor, Tensor)",
        reference=reference.quantize_activation,
        kernel="fusedops.gemm.kernels.quantize:quantize_activation",
        fake=_fake_quantize,
        check=lambda x, *_: check_dtype("x", x, FLOATS),
    )
)

_w4a4_gemm = register(
    Op(
        "_w4a4_gemm(Tensor x, Tensor x_scales, Tensor weight, Tensor multipliers, Tensor w_scales,"
        " Tensor? bias, int? group_size, ScalarType dtype) -> Tensor",
        reference=reference.w4a4_gemm,
        kernel="fusedops.gemm.kernels.gemm:w4a4_gemm",
        fake=lambda x, _, weight, *rest: x.new_empty(*x.shape[:-1], len(weight), dtype=rest[-1]),
        check=_check_gemm,
    )
)
