"""Refits a float weight to undo the error of the quantized layers before it.

GPTQ keeps a layer's output for the inputs that it gets. Those inputs have drifted from the float
model's, and part of that drift is a linear function of them, which the weight can cancel. QEP and
Qronos are built on the same idea.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_TOKENS_AT_ONCE = 4096
_DAMPING = 0.01
_NEIGHBOURS = 9  # eigenvectors that share one estimate of how much of the fit is real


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

    power = hessian.diagonal()
    scales = (power + _DAMPING * power.median() + 1e-30).rsqrt()
    eigenvalues, basis = torch.linalg.eigh(hessian * scales * scales[:, None])
    basis = basis * scales[:, None]
    first, second = basis.T @ halves  # [K, N] each
    both = first + second
    agreement = 4 * (first * second).sum(1) / both.square().sum(1).clamp(min=1e-30)
    kept = F.avg_pool1d(
        agreement[None].clamp(min=-1), _NEIGHBOURS, 1, _NEIGHBOURS // 2, count_include_pad=False
    )[0]
    return (basis @ (both * (kept.clamp(0, 1) / (eigenvalues + _DAMPING))[:, None])).T
