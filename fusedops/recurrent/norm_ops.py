"""The gated RMSNorm that follows linear attention."""

from torch import Tensor

from fusedops.attention.checks import check_heads
from fusedops.recurrent import reference
from fusedops.runtime.checks import (
    FLOATS,
    check_choice,
    check_dtype,
    check_not_scalar,
    check_range,
    check_same_shape,
)
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register

# A program holds whole rows in registers.
MAX_HIDDEN = 8192


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, *, activation: str = "silu"
) -> Tensor:
    """``rms_norm(x, weight, eps) * activation(gate)`` in one pass, computed in fp32.

    Args:
        x: [..., H], with H up to 8,192.
        gate: [..., H], in any float dtype.
        weight: [H], in any float dtype.
        activation: ``"silu"``, as in Qwen3.5, or ``"sigmoid"``, as in Kimi Linear.

    Returns:
        [..., H], in ``x``'s dtype.
    """
    return _norm(x, gate, weight, eps, activation)


def _check(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> None:
    check_not_scalar("x", x)
    check_dtype("x", x, FLOATS)
    check_range("x's last dimension", x.shape[-1], 0, MAX_HIDDEN)
    check_same_shape("gate", gate, "x", x)
    check_dtype("gate", gate, FLOATS)
    check_heads("weight", weight, H=x.shape[-1])
    check_range("eps", eps, 0)
    check_choice("activation", activation, ("silu", "sigmoid"))


def _backward(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    activation: str,
    grad_y: Tensor,
    needed: set[str],
) -> Grads:
    grad_x, grad_gate, grad_weight = _norm_backward(grad_y, x, gate, weight, eps, activation)
    return {"x": grad_x, "gate": grad_gate, "weight": grad_weight}


_norm = register(
    Op(
        "_gated_rms_norm",
        reference.gated_rms_norm,
        [Implementation("fusedops.recurrent.kernels.gated_norm:gated_rms_norm")],
        fake=lambda x, gate, weight, eps, activation: x.new_empty(x.shape),
        check=_check,
        gradient=Gradient(lambda y, *arguments: arguments, _backward),
    )
)

_norm_backward = register(
    Op(
        "_gated_rms_norm_backward",
        reference.gated_rms_norm_backward,
        [Implementation("fusedops.recurrent.kernels.gated_norm:gated_rms_norm_backward")],
        fake=lambda grad_y, x, gate, weight, eps, activation: (
            x.new_empty(x.shape),
            gate.new_empty(gate.shape),
            weight.new_empty(weight.shape),
        ),
        is_backward=True,
    )
)
