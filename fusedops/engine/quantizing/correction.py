"""Refits a float weight to undo the error of the quantized layers before it.

GPTQ keeps a layer's output for the inputs that it gets. Those inputs have drifted from the float
model's, and part of that drift is a linear function of them, which the weight can cancel. QEP and
Qronos are built on the same idea.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_TOKENS_AT_ONCE = 4096
_DAMPING = 0.01
_NEIGHBOURS = 9  # directions that share one estimate of how much of the fit is real
# Eigenvectors gather the signal into the fewest directions, but cost many times a Cholesky factor.
_MAX_EIGH_SIZE = 8192


def correction(inputs: Tensor, errors: Tensor, token_weights: Tensor) -> Tensor:
    """Return the fp32 matrix [N, K] that best predicts `errors` [T, N] from `inputs` [T, K].

    With a few tokens for each feature, least squares would mostly fit noise. So each half of the
    tokens is fitted alone, and a direction is kept as far as the two halves agree on it.
    """
    features = inputs.shape[1]
    hessian = inputs.new_zeros(features, features, dtype=torch.float32)
    halves = hessian.new_zeros(2, features, errors.shape[1])
    token_weights = token_weights / token_weights.median()
    for index, tokens in enumerate(torch.arange(len(inputs), device=inputs.device).chunk(2)):
        for rows in tokens.split(_TOKENS_AT_ONCE):
            x, error = (each[rows] * token_weights[rows, None] for each in (inputs, errors))
            hessian.addmm_(x.T, x)
            halves[index].addmm_(x.T, error)
    if not (hessian.isfinite().all() and halves.isfinite().all()):
        return halves.new_zeros(errors.shape[1], features)  # `quantize_weight` names the fault

    basis = _whitening_basis(hessian)
    first, second = basis.T @ halves  # [K, N] each
    both = first + second
    agreement = 4 * (first * second).sum(1) / both.square().sum(1).clamp(min=1e-30)
    pooling: dict[str, Any] = {"stride": 1, "padding": _NEIGHBOURS // 2, "count_include_pad": False}
    (kept,) = F.avg_pool1d(agreement[None].clamp(min=-1), _NEIGHBOURS, **pooling)
    return (basis @ (both * kept.clamp(0, 1)[:, None])).T


def _whitening_basis(hessian: Tensor) -> Tensor:
    """Return B such that B B^T inverts the damped Hessian, with like directions side by side."""
    power = hessian.diagonal()
    scales = (power + _DAMPING * power.median() + 1e-30).rsqrt()
    correlation = hessian * scales * scales[:, None]
    correlation.diagonal().add_(_DAMPING)
    if len(hessian) <= _MAX_EIGH_SIZE:
        eigenvalues, vectors = torch.linalg.eigh(correlation)
        return vectors * scales[:, None] * eigenvalues.clamp(min=_DAMPING).rsqrt()
    order = power.argsort(descending=True, stable=True)
    upper = torch.linalg.cholesky(correlation[order][:, order].double(), upper=True)
    inverse = torch.linalg.solve_triangular(
        upper, scales[order].double().diag(), upper=True, left=False
    )
    return inverse.float()[order.argsort()]
