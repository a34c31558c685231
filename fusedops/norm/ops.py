"""RMSNorm, alone and after a residual add."""

import torch
from torch import Tensor

from fusedops.norm import reference, sharding
from fusedops.runtime.checks import (
    FLOATS,
    check_dtype,
    check_not_scalar,
    check_range,
    check_same_shape,
    check_shape,
)
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register

# A program holds whole rows in registers.
MAX_HIDDEN = 65536


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """``x / sqrt(mean(x ** 2) + eps) * weight`` over the last dimension, computed in fp32.

    Args:
        x: [..., H], with H up to 65,536.
        weight: [H], in ``x``'s dtype or fp32.

    Returns:
        [..., H], in ``x``'s dtype.
    """
    return _rms_norm(x, weight, eps)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """``new_residual = x + residual`` and its RMSNorm, in one pass. No input is changed.

    Args:
        x: [..., H], with H up to 65,536.
        residual: [..., H], in ``x``'s dtype or fp32.
        weight: [H], in ``x``'s dtype or fp32.

    Returns:
        ``y`` in ``x``'s dtype, and ``new_residual`` in ``residual``'s.
    """
    return _add_rms_norm(x, residual, weight, eps)


def check_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> None:
    check_not_scalar("x", x)
    check_dtype("x", x, FLOATS)
    check_range("x's last dimension", x.shape[-1], 0, MAX_HIDDEN)
    check_shape("weight", weight, H=x.shape[-1])
    check_dtype("weight", weight, (x.dtype, torch.float32))
    check_range("eps", eps, 0)
    if residual is not None:
        check_same_shape("residual", residual, "x", x)
        check_dtype("residual", residual, (x.dtype, torch.float32))


def _backward(x: Tensor, weight: Tensor, eps: float, grad_y: Tensor, needed: set[str]) -> Grads:
    grad_x, grad_weight = rms_norm_backward(grad_y, None, x, weight, eps)
    return {"x": grad_x, "weight": grad_weight}


def _save_add(
    result: tuple[Tensor, Tensor], x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, float]:
    _, new_residual = result
    return new_residual, weight, eps


def _backward_add(
    new_residual: Tensor,
    weight: Tensor,
    eps: float,
    grad_y: Tensor,
    grad_residual: Tensor,
    needed: set[str],
) -> Grads:
    grad_sum, grad_weight = rms_norm_backward(grad_y, grad_residual, new_residual, weight, eps)
    return {"x": grad_sum.to(grad_y.dtype), "residual": grad_sum, "weight": grad_weight}


_rms_norm = register(
    Op(
        "rms_norm",
        reference.rms_norm,
        [Implementation("fusedops.norm.kernels.forward:rms_norm")],
        fake=lambda x, weight, eps: x.new_empty(x.shape),
        check=lambda x, weight, eps: check_norm(x, None, weight, eps),
        gradient=Gradient(lambda y, x, weight, eps: (x, weight, eps), _backward),
        sharding=sharding.rms_norm,
    )
)

_add_rms_norm = register(
    Op(
        "add_rms_norm",
        reference.add_rms_norm,
        [Implementation("fusedops.norm.kernels.forward:add_rms_norm")],
        fake=lambda x, residual, weight, eps: (x.new_empty(x.shape), residual.new_empty(x.shape)),
        check=check_norm,
        gradient=Gradient(_save_add, _backward_add),
        sharding=sharding.add_rms_norm,
    )
)

rms_norm_backward = register(
    Op(
        "_rms_norm_backward",
        reference.rms_norm_backward,
        [Implementation("fusedops.norm.kernels.backward:rms_norm_backward")],
        fake=lambda grad_y, grad_residual, x, weight, eps: (
            x.new_empty(x.shape),
            weight.new_empty(weight.shape),
        ),
        is_backward=True,
        sharding=sharding.rms_norm_backward,
    )
)
