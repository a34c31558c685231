"""Quantizing a weight."""

from typing import Literal, overload

import torch
from torch import Tensor

from fusedops.gemm.formats.int4 import Int4Weight, pack_int4
from fusedops.gemm.formats.packing import K_BLOCK, MAX_FEATURES
from fusedops.gemm.formats.scaled import check_finite
from fusedops.gemm.formats.tensors import QuantizedWeight
from fusedops.gemm.quantize.int4_rounding import round_weight
from fusedops.gemm.quantize.scaled_rounding import ROUNDERS
from fusedops.runtime.checks import (
    FLOATS,
    check_choice,
    check_dtype,
    check_range,
    check_shape,
    check_types,
)

_INT4_GROUP_SIZES = (64, 32, 128, None)  # the first is the default


@overload
def quantize_weight(
    w: Tensor,
    *,
    format: Literal["int4"] = ...,
    group_size: int | Literal["auto"] | None = ...,
    scales: str = ...,
    rotate: bool = ...,
    inputs: Tensor | None = ...,
) -> Int4Weight: ...
@overload
def quantize_weight(
    w: Tensor,
    *,
    format: str,
    group_size: int | Literal["auto"] | None = ...,
    scales: str = ...,
    rotate: bool = ...,
    inputs: Tensor | None = ...,
) -> QuantizedWeight: ...
def quantize_weight(
    w: Tensor,
    *,
    format: str = "int4",
    group_size: int | Literal["auto"] | None = "auto",
    scales: str = "integer",
    rotate: bool = True,
    inputs: Tensor | None = None,
) -> QuantizedWeight:
    """Round a weight to 4-bit or 8-bit codes. The result is frozen: it takes no gradient.

    Args:
        w: [N, K], or [E, N, K] for experts. K is at most 65,536.
        format: ``"int4"``, which gives an `Int4Weight`; ``"nvfp4"``; ``"fp8"``; or, for 16-bit
            activations only, ``"uint4"``, which has zero points, or ``"mxfp4"``.
        group_size: how many features share a scale: 32, 64, 128, or ``None`` for one scale per
            output channel, and one per token. ``"auto"`` is 64 for int4, and 128 for uint4 and
            FP8. NVFP4's is always 16, and MXFP4's 32.
        scales: for int4: ``"integer"``, a float per row times an integer from 1 to 16 per group;
            or ``"float"``.
        rotate: for int4: apply a Hadamard transform to both operands, which spreads outliers. Its
            blocks are the largest power of two that divides K, up to the group size.
        inputs: [n, K], sample activations. With them the weight is rounded by GPTQ, which needs
            several K by K matrices; without them, to nearest. They also give int4 its smoothing,
            and NVFP4 its activations' global scale.
    """
    check_types({"w": "Tensor", "inputs": "Tensor?"}, (w, inputs))
    if w.ndim not in (2, 3):
        raise ValueError(f"w has shape {list(w.shape)}, expected [N, K] or [E, N, K]")
    check_dtype("w", w, FLOATS)
    check_choice("format", format, ("int4", *ROUNDERS))
    group_sizes = _INT4_GROUP_SIZES if format == "int4" else ROUNDERS[format].group_sizes
    check_choice("group_size", group_size, ("auto", *group_sizes))
    check_choice("scales", scales, ("integer", "float"))
    features = w.shape[-1]
    check_range("w's last dimension", features, 1, MAX_FEATURES)
    if inputs is not None:
        check_shape("inputs", inputs, n=None, K=features)
        check_dtype("inputs", inputs, FLOATS)
        check_range("the number of inputs", len(inputs), 1)
        inputs = inputs.to(w.device)
        check_finite("inputs", inputs)
    check_finite("w", w)

    group = group_sizes[0] if group_size == "auto" else group_size and int(group_size)
    rotation = min(features & -features, group or K_BLOCK) if rotate else 1
    float_scales = scales == "float" and group is not None
    with torch.no_grad(), torch.autocast("cuda" if w.is_cuda else "cpu", enabled=False):
        if format != "int4":
            return ROUNDERS[format].round(w, group, inputs)
        return pack_int4(round_weight(w, group, float_scales, rotation, inputs))
