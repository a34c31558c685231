"""SmoothQuant's idea (Xiao et al.): move the activations' outliers into the weight."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

# The work is on fp32 copies, so a large matrix goes a slice at a time.
VALUES_PER_SLICE = 2**24
_MAX_SMOOTHING = 32.0


def unit_rows(inputs: Tensor) -> Iterator[Tensor]:
    """Normalised slices of the inputs. Each token has its own scale, so each should count alike."""
    slices = inputs.split(VALUES_PER_SLICE // inputs.shape[1])
    return (F.normalize(rows.float(), dim=1) for rows in slices)


def smoothing_scales(weight_slices: tuple[Tensor, ...], inputs: Tensor) -> Tensor:
    """The factors s [K] that multiply the activations and divide the weight.

    After a rotation the error goes as |x * s| |w / s|, which is least when each feature has the
    same size in both.
    """
    weight_power = torch.stack([rows.float().square().sum(0) for rows in weight_slices]).sum(0)
    input_power = torch.stack([rows.square().sum(0) for rows in unit_rows(inputs)]).sum(0)
    logs = (_floored(weight_power).log() - _floored(input_power).log()) / 4
    return (logs - logs.median()).exp().clamp(1 / _MAX_SMOOTHING, _MAX_SMOOTHING)


def _floored(power: Tensor) -> Tensor:
    """Add a floor, since a feature that is silent in the samples may be active in other text."""
    usual = power.where(power > 0, torch.nan).nanmedian().nan_to_num()
    return power + usual / 100 + 1e-30
