"""Quantizing a weight."""

from typing import Literal

import torch
from torch import Tensor

from fusedops.gemm.int4 import Int4Weight, pack_int4
from fusedops.gemm.int4_layout import GROUP_SIZES, MAX_FEATURES, RUN
from fusedops.gemm.int4_rounding import round_weight
from fusedops.runtime.checks import (
    FLOATS,
    check_choice,
    check_dtype,
    check_range,
    check_shape,
    check_types,
)

_AUTO_GROUP_SIZE = 64


def quantize_weight(
    w: Tensor,
    *,
    group_size: int | Literal["auto"] | None = "auto",
    scales: str = "integer",
    rotate: bool = True,
    inputs: Tensor | None = None,
) -> Int4Weight:
    """Round a weight to 4-bit codes. The result is frozen: it takes no gradient.

    Args:
        w: [N, K], or [E, N, K] for experts. K is at most 65,536.
        group_size: how many features share a scale: 32, 64, 128, ``"auto"`` (64), or ``None``
            for one scale per output channel, and one per token.
        scales: ``"integer"``, a float per row times an integer from 1 to 16 per group; or
            ``"float"``.
        rotate: apply a Hadamard transform to both operands, which spreads outliers. Its blocks
            are the largest power of two that divides K, up to the group size.
        inputs: [n, K], sample activations. With them the weight is smoothed and rounded by GPTQ,
            which needs several K by K matrices; without them, to nearest.
    """
    check_types({"w": "Tensor", "inputs": "Tensor?"}, (w, inputs))
    if w.ndim not in (2, 3):
        raise ValueError(f"w has shape {list(w.shape)}, expected [N, K] or [E, N, K]")
    check_dtype("w", w, FLOATS)
    check_choice("group_size", group_size, ("auto", *GROUP_SIZES, None))
    check_choice("scales", scales, ("integer", "float"))
    features = w.shape[-1]
    check_range("w's last dimension", features, 1, MAX_FEATURES)
    if inputs is not None:
        check_shape("inputs", inputs, n=None, K=features)
        check_dtype("inputs", inputs, FLOATS)
        check_range("the number of inputs", len(inputs), 1)
        inputs = inputs.to(w.device)
    for name, tensor in (("w", w), ("inputs", inputs)):
        if tensor is not None and not tensor.is_meta and not tensor.isfinite().all():
            raise ValueError(f"{name} holds an infinity or a NaN, expected finite values")

    group = _AUTO_GROUP_SIZE if group_size == "auto" else group_size and int(group_size)
    rotation = min(features & -features, group or RUN) if rotate else 1
    float_scales = scales == "float" and group is not None
    with torch.no_grad(), torch.autocast("cuda" if w.is_cuda else "cpu", enabled=False):
        return pack_int4(round_weight(w, group, float_scales, rotation, inputs))
