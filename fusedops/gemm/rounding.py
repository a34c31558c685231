"""Chooses a weight's smoothing, scales and codes. It runs once, in plain PyTorch.

Smoothing is SmoothQuant's idea (Xiao et al.), and the error feedback is GPTQ (Frantar et al.).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.gemm.format import MAX_GROUP_SCALE, SMALLEST_FLOAT_SCALE, SMALLEST_PEAK, STEPS_IN_PEAK
from fusedops.gemm.reference import hadamard
from fusedops.gemm.stored import Parts

# The work is on fp32 copies, so a large weight goes a slice at a time.
_VALUES_AT_ONCE = 2**24
# Steps to try, as multiples of the usual one. With no groups, far more clipping pays.
_GROUP_CLIPS = (1.0, 0.82, 0.91, 1.09)
_CHANNEL_CLIPS = (1.0, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1)
_DAMPING = 0.02
_COLUMNS_AT_ONCE = 64
_MOST_SMOOTHING = 32.0


class Feedback(NamedTuple):
    """How the error in each column is passed on to those after it."""

    order: Tensor  # the columns, the most active first
    factor: Tensor  # the upper Cholesky factor of the inverse Hessian, in that order


def round_weight(
    w: Tensor, group_size: int | None, float_scales: bool, rotation: int, inputs: Tensor | None
) -> Parts:
    features = w.shape[-1]
    slices = w.flatten(0, -2).split(_VALUES_AT_ONCE // features)
    smoothing = feedback = None
    if inputs is not None:
        smoothing = _smoothing(slices, inputs)
        feedback = _feedback(inputs, smoothing, rotation)

    pieces = []
    for rows in slices:
        smoothed = rows.float() if smoothing is None else rows / smoothing
        rotated = hadamard(smoothed, rotation) * rotation**-0.5
        row_scales, group_scales = _scales(rotated, group_size, float_scales)
        steps = (row_scales[:, None] * group_scales).repeat_interleave(group_size or features, 1)
        steps = steps[:, :features]
        codes = _nearest(rotated / steps) if feedback is None else _gptq(rotated, steps, feedback)
        stored_scales = group_scales if float_scales else group_scales.to(torch.uint8)
        pieces.append((codes.to(torch.int8), stored_scales, row_scales))
    codes, group_scales, row_scales = (
        torch.cat(each).unflatten(0, w.shape[:-1]) for each in zip(*pieces, strict=True)
    )
    return Parts(codes, group_scales, row_scales, smoothing, group_size, rotation)


def _nearest(values: Tensor) -> Tensor:
    return values.round().clamp(-8, 7)


def _unit_rows(inputs: Tensor) -> Iterator[Tensor]:
    """Each token is scaled by itself, so each should count alike, however large its outliers."""
    slices = inputs.split(_VALUES_AT_ONCE // inputs.shape[1])
    return (F.normalize(rows.float(), dim=1) for rows in slices)


def _smoothing(weight_slices: tuple[Tensor, ...], inputs: Tensor) -> Tensor:
    """After a rotation the error goes as |x * s| |w / s|, which is least when each feature has
    the same size in both.
    """
    weight_power = torch.stack([rows.float().square().sum(0) for rows in weight_slices]).sum(0)
    input_power = torch.stack([rows.square().sum(0) for rows in _unit_rows(inputs)]).sum(0)
    logs = (_floored(weight_power).log() - _floored(input_power).log()) / 4
    return (logs - logs.median()).exp().clamp(1 / _MOST_SMOOTHING, _MOST_SMOOTHING)


def _floored(power: Tensor) -> Tensor:
    """A feature that the samples never light may still be lit by other text."""
    usual = power.where(power > 0, torch.nan).nanmedian().nan_to_num()
    return power + usual / 100 + 1e-30


def _feedback(inputs: Tensor, smoothing: Tensor, rotation: int) -> Feedback:
    hessian = smoothing.new_zeros(len(smoothing), len(smoothing))
    for rows in _unit_rows(inputs):
        rows = rows * smoothing
        hessian.addmm_(rows.T, rows)
    hessian = hadamard(hadamard(hessian, rotation).T, rotation)
    order = hessian.diagonal().argsort(descending=True, stable=True)
    hessian = hessian[order][:, order].double()
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean() + 1e-30)
    hessian /= hessian.diagonal().mean()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    return Feedback(order, torch.linalg.cholesky(inverse, upper=True).float())


def _scales(rotated: Tensor, group_size: int | None, float_scales: bool) -> tuple[Tensor, Tensor]:
    """Each row's scale, and for each group the clipping that loses least."""
    size = group_size or rotated.shape[1]
    groups = F.pad(rotated, (0, -rotated.shape[1] % size)).unflatten(1, (-1, size))
    usual = groups.abs().amax(-1).clamp(min=SMALLEST_PEAK) / STEPS_IN_PEAK[4]
    clips = _GROUP_CLIPS if group_size else _CHANNEL_CLIPS
    unit = usual.amax(1, keepdim=True) / MAX_GROUP_SCALE

    def admissible(steps: Tensor) -> Tensor:
        if float_scales or not group_size:
            return torch.maximum(steps, unit * SMALLEST_FLOAT_SCALE)
        return (steps / unit).round().clamp(1, MAX_GROUP_SCALE) * unit

    tried = [admissible(usual * clip) for clip in clips]
    # Rounded to an integer scale, a small group's other steps may all clip too much.
    tried.append(admissible((usual / unit).ceil() * unit))
    errors = []
    for steps in tried:
        scaled = groups / steps[..., None]
        errors.append(torch.linalg.vector_norm(scaled - _nearest(scaled), dim=-1) * steps)
    best = torch.stack(tried, -1).gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True))[
        ..., 0
    ]
    if not group_size:
        return best[:, 0], torch.ones_like(best)
    return unit[:, 0], best / unit if float_scales else (best / unit).round()


def _gptq(rotated: Tensor, steps: Tensor, feedback: Feedback) -> Tensor:
    """Round a column at a time, and make up for each error in the columns still to come."""
    order, factor = feedback
    # Transposed, so that a column is contiguous.
    remaining, steps = rotated.T[order], steps.T[order]
    codes = torch.empty_like(remaining)
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(order))
        errors = remaining.new_empty(end - start, remaining.shape[1])
        for done, column in enumerate(range(start, end)):
            values = torch.addmv(
                remaining[column], errors[:done].T, factor[start:column, column], alpha=-1
            )
            codes[column] = _nearest(values / steps[column])
            errors[done] = (values - codes[column] * steps[column]) / factor[column, column]
        remaining[end:].addmm_(factor[start:end, end:].T, errors, alpha=-1)
    return codes[order.argsort()].T
