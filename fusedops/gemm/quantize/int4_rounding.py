"""Chooses an int4 weight's scales and codes. It runs once, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.gemm.formats.hadamard import hadamard
from fusedops.gemm.formats.int4 import MAX_GROUP_SCALE, MIN_FLOAT_SCALE, STEPS_IN_ABSMAX
from fusedops.gemm.formats.int4_stored import Parts
from fusedops.gemm.formats.packing import MIN_ABSMAX
from fusedops.gemm.quantize.gptq import gptq_round, inverse_hessian, nearest_code
from fusedops.gemm.quantize.smoothing import VALUES_PER_SLICE, smoothing_scales

# Steps to try, as multiples of the usual one. With no groups, far more clipping pays.
_GROUP_CLIPS = (1.0, 0.82, 0.91, 1.09)
_CHANNEL_CLIPS = (1.0, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1)


def round_weight(
    w: Tensor, group_size: int | None, float_scales: bool, rotation: int, inputs: Tensor | None
) -> Parts:
    features = w.shape[-1]
    slices = w.flatten(0, -2).split(VALUES_PER_SLICE // features)
    smoothing = h_inverse = None
    if inputs is not None:
        smoothing = smoothing_scales(slices, inputs)
        h_inverse = inverse_hessian(inputs, smoothing, rotation)

    pieces = []
    for rows in slices:
        smoothed = rows.float() if smoothing is None else rows / smoothing
        rotated = hadamard(smoothed, rotation) * rotation**-0.5
        row_scales, group_scales = _scales(rotated, group_size, float_scales)
        steps = (row_scales[:, None] * group_scales).repeat_interleave(group_size or features, 1)
        steps = steps[:, :features]
        codes = (
            nearest_code(rotated / steps)
            if h_inverse is None
            else gptq_round(rotated, steps, h_inverse)
        )
        stored_scales = group_scales if float_scales else group_scales.to(torch.uint8)
        pieces.append((codes.to(torch.int8), stored_scales, row_scales))
    codes, group_scales, row_scales = (
        torch.cat(each).unflatten(0, w.shape[:-1]) for each in zip(*pieces, strict=True)
    )
    return Parts(codes, group_scales, row_scales, smoothing, group_size, rotation)


def _scales(rotated: Tensor, group_size: int | None, float_scales: bool) -> tuple[Tensor, Tensor]:
    """Each row's scale, and for each group the clipping that loses least."""
    size = group_size or rotated.shape[1]
    groups = F.pad(rotated, (0, -rotated.shape[1] % size)).unflatten(1, (-1, size))
    usual = groups.abs().amax(-1).clamp(min=MIN_ABSMAX) / STEPS_IN_ABSMAX[4]
    clips = _GROUP_CLIPS if group_size else _CHANNEL_CLIPS
    unit = usual.amax(1, keepdim=True) / MAX_GROUP_SCALE

    def admissible(steps: Tensor) -> Tensor:
        if float_scales or not group_size:
            return torch.maximum(steps, unit * MIN_FLOAT_SCALE)
        return (steps / unit).round().clamp(1, MAX_GROUP_SCALE) * unit

    tried = [admissible(usual * clip) for clip in clips]
    # Rounded to an integer scale, a small group's other steps may all clip too much.
    tried.append(admissible((usual / unit).ceil() * unit))
    errors = []
    for steps in tried:
        scaled = groups / steps[..., None]
        errors.append(torch.linalg.vector_norm(scaled - nearest_code(scaled), dim=-1) * steps)
    best = torch.stack(tried, -1).gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True))[
        ..., 0
    ]
    if not group_size:
        return best[:, 0], torch.ones_like(best)
    return unit[:, 0], best / unit if float_scales else (best / unit).round()
