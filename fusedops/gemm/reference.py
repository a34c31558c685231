"""Quantization and the W4A4 product in plain PyTorch.

Rounding is discontinuous, so the kernel does these fp32 operations in this order, to the bit.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.gemm.format import (
    MAX_MULTIPLIER,
    SMALLEST_PEAK,
    STEPS_IN_PEAK,
    Basis,
    padded,
    unpack,
)


def hadamard(x: Tensor, block: int) -> Tensor:
    """Sylvester's transform of each block of features. Divided by sqrt(block), it is orthogonal
    and its own inverse.
    """
    for stage in range(block.bit_length() - 1):
        first, second = x.unflatten(-1, (x.shape[-1] // (2 << stage), 2, 1 << stage)).unbind(-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return x


def round_to_nearest(x: Tensor, basis: Basis, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [..., padded K], multipliers [..., groups] and row scales [...], all fp32.

    A row with an infinity or a NaN gets a scale that isn't finite, and zero codes.
    """
    rotated = hadamard(x.float(), basis.rotation)
    rotated = F.pad(rotated, (0, padded(basis.features) - basis.features))
    is_grouped = bits == 4 and basis.group_size is not None
    groups = rotated.unflatten(-1, (-1, basis.group_size) if is_grouped else (1, -1))
    peaks = groups.abs().amax(-1, keepdim=True)
    row_peak = peaks.amax(-2, keepdim=True).clamp(min=SMALLEST_PEAK)

    largest = MAX_MULTIPLIER if is_grouped else 1
    inverse_unit = (row_peak * (1 / largest)).reciprocal()
    multipliers = (peaks * inverse_unit).ceil().nan_to_num(1).clamp(1, largest)
    inverse_steps = inverse_unit * STEPS_IN_PEAK[bits] / multipliers
    top = 2 ** (bits - 1)
    codes = (groups * inverse_steps).clamp(-top, top - 1).round()
    codes = torch.where(row_peak.isfinite(), codes, 0)
    row_scales = row_peak * (basis.rotation**-0.5 / STEPS_IN_PEAK[bits] / largest)
    return codes.flatten(-2), multipliers[..., 0], row_scales[..., 0, 0]


def dequantize(values: Tensor, row_scales: Tensor, basis: Basis) -> Tensor:
    """From multiplier times code to fp32 in the original basis."""
    unrotated = hadamard(values[..., : basis.features].float(), basis.rotation)
    return unrotated * (row_scales * basis.rotation**-0.5)[..., None]


def quantize_activation(
    x: Tensor, group_size: int | None, rotation: int, bits: int
) -> tuple[Tensor, Tensor]:
    codes, multipliers, row_scales = round_to_nearest(
        x, Basis(x.shape[-1], group_size, rotation), bits
    )
    values = codes.unflatten(-1, (multipliers.shape[-1], -1)) * multipliers[..., None]
    return values.flatten(-2).to(torch.int8).contiguous(), row_scales.contiguous()


def w4a4_gemm(
    x_values: Tensor,
    x_scales: Tensor,
    codes: Tensor,
    multipliers: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    group_size: int | None,
    dtype: torch.dtype,
) -> Tensor:
    sums = F.linear(x_values.float(), unpack(codes, multipliers).float())
    y = sums * w_scales * x_scales[..., None]
    return (y if bias is None else y + bias).to(dtype)
