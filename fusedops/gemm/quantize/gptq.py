"""GPTQ (Frantar et al.): round a weight so that each column makes up for the errors before it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.gemm.formats.hadamard import hadamard
from fusedops.gemm.quantize.smoothing import unit_rows

_DAMPING = 0.02
_BLOCK_COLUMNS = 64


class InverseHessian(NamedTuple):
    """The inputs' inverse Hessian, which says how a column's error moves those after it."""

    order: Tensor  # the columns, the most active first (act-order)
    factor: Tensor  # the upper Cholesky factor of the inverse Hessian, in that order


def nearest_code(values: Tensor) -> Tensor:
    return values.round().clamp(-8, 7)


def inverse_hessian(inputs: Tensor, smoothing: Tensor, rotation: int) -> InverseHessian:
    hessian = smoothing.new_zeros(len(smoothing), len(smoothing))
    for rows in unit_rows(inputs):
        rows = rows * smoothing
        hessian.addmm_(rows.T, rows)
    hessian = hadamard(hadamard(hessian, rotation).T, rotation)
    order = hessian.diagonal().argsort(descending=True, stable=True)
    hessian = hessian[order][:, order].double()
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean() + 1e-30)
    hessian /= hessian.diagonal().mean()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    return InverseHessian(order, torch.linalg.cholesky(inverse, upper=True).float())


def gptq_round(
    rotated: Tensor,
    steps: Tensor,
    h_inverse: InverseHessian,
    nearest: Callable[[Tensor], Tensor] = nearest_code,
) -> Tensor:
    """Round a column at a time, and make up for each error in the columns still to come."""
    order, factor = h_inverse
    # Transposed, so that a column is contiguous.
    remaining, steps = rotated.T[order], steps.T[order]
    codes = torch.empty_like(remaining)
    for start in range(0, len(order), _BLOCK_COLUMNS):
        end = min(start + _BLOCK_COLUMNS, len(order))
        errors = remaining.new_empty(end - start, remaining.shape[1])
        for done, column in enumerate(range(start, end)):
            values = torch.addmv(
                remaining[column], errors[:done].T, factor[start:column, column], alpha=-1
            )
            codes[column] = nearest(values / steps[column])
            errors[done] = (values - codes[column] * steps[column]) / factor[column, column]
        remaining[end:].addmm_(factor[start:end, end:].T, errors, alpha=-1)
    return codes[order.argsort()].T
