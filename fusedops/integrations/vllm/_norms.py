"""`rms_norm` and `add_rms_norm` as providers of vLLM's two norm ops."""

import torch
from torch import Tensor
from vllm import ir

from fusedops.norm.ops import add_rms_norm, rms_norm

_PROVIDER = "fusedops"
_MAX_HIDDEN = 65536


def register() -> None:
    ir.ops.rms_norm.register_impl(_PROVIDER, supports_args=_supports_norm)(_norm)
    ir.ops.fused_add_rms_norm.register_impl(_PROVIDER, supports_args=_supports_add_norm)(_add_norm)


def _supports_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    """vLLM gives the other calls to the next provider in its list."""
    if weight is None or variance_size is not None:
        return False
    is_one_row = weight.shape == x.shape[-1:]
    return is_one_row and len(weight) <= _MAX_HIDDEN and weight.dtype in (x.dtype, torch.float32)


def _supports_add_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return x_residual.dtype == x.dtype and _supports_norm(x, weight, epsilon, variance_size)


def _norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    assert weight is not None
    return rms_norm(x, weight, epsilon)


def _add_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    assert weight is not None
    return add_rms_norm(x, x_residual, weight, epsilon)
