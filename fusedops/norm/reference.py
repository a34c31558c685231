"""RMSNorm in plain PyTorch."""

import torch
from torch import Tensor

from fusedops.runtime.precision import widen


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = widen(x)
    return (wide * _rstd(wide, eps) * weight).to(x.dtype).contiguous()


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    new_residual = (x + residual).contiguous()
    return rms_norm(new_residual, weight, eps).to(x.dtype), new_residual


def rms_norm_backward(
    grad_y: Tensor, grad_residual: Tensor | None, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    wide, grad_y = widen(x), widen(grad_y)
    rstd = _rstd(wide, eps)
    normed = wide * rstd
    grad_normed = grad_y * weight
    grad_x = (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True)) * rstd
    if grad_residual is not None:
        grad_x = grad_x + grad_residual
    grad_weight = (grad_y * normed).sum_to_size(weight.shape)
    return grad_x.to(x.dtype).contiguous(), grad_weight.to(weight.dtype).contiguous()


def _rstd(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + eps)
