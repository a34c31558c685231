"""The gated activation of a transformer's MLP."""

from collections.abc import Callable

from torch import Tensor

from fusedops.activation import reference, sharding
from fusedops.runtime.checks import (
    FLOATS,
    check_choice,
    check_dtype,
    check_not_scalar,
    check_same_shape,
)
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register


def swiglu(gate: Tensor, up: Tensor | None = None, *, activation: str = "silu") -> Tensor:
    """``silu(gate) * up``, computed in fp32 and rounded once.

    Args:
        gate: [..., I]; or without ``up``, [..., 2I] holding the gate and then ``up``.
        up: [..., I], in ``gate``'s dtype.
        activation: ``"silu"``, ``"gelu"``, ``"gelu_tanh"`` or ``"gpt_oss"``, as in `fused_moe`.

    Returns:
        [..., I], in ``gate``'s dtype.
    """
    return _swiglu(gate, up) if activation == "silu" else _gated(gate, up, activation)


def _check(gate: Tensor, up: Tensor | None, activation: str = "silu") -> None:
    check_choice("activation", activation, reference.GATES)
    check_not_scalar("gate", gate)
    check_dtype("gate", gate, FLOATS)
    if up is not None:
        check_same_shape("up", up, "gate", gate)
        check_dtype("up", up, (gate.dtype,))
    elif gate.shape[-1] % 2:
        raise ValueError(f"gate has shape {list(gate.shape)}, expected [..., 2I] without up")


def _fake(gate: Tensor, up: Tensor | None, activation: str = "silu") -> Tensor:
    return gate.new_empty(*gate.shape[:-1], gate.shape[-1] // (2 if up is None else 1))


def _fake_backward(
    grad_y: Tensor, gate: Tensor, up: Tensor | None, activation: str = "silu"
) -> Tensor:
    return gate.new_empty(*grad_y.shape[:-1], 2 * grad_y.shape[-1])


def _save(
    y: Tensor, gate: Tensor, up: Tensor | None, activation: str = "silu"
) -> tuple[Tensor, Tensor | None, str]:
    return gate, up, activation


def _backward(
    gate: Tensor, up: Tensor | None, activation: str, grad_y: Tensor, needed: set[str]
) -> Grads:
    if activation == "silu":
        grad_both = _swiglu_backward(grad_y, gate, up)
    else:
        grad_both = _gated_backward(grad_y, gate, up, activation)
    if up is None:
        return {"gate": grad_both}
    grad_gate, grad_up = reference.gate_and_up(grad_both, None)
    return {"gate": grad_gate, "up": grad_up}


# The public op's schema has no `activation`, so the other activations have an op of their own.
_FORWARD = [Implementation("fusedops.activation.kernels.forward:swiglu")]
_BACKWARD = [Implementation("fusedops.activation.kernels.backward:swiglu_backward")]
_GRADIENT = Gradient(_save, _backward)

_swiglu: Callable[[Tensor, Tensor | None], Tensor] = register(
    Op(
        "swiglu",
        reference.swiglu,
        _FORWARD,
        _fake,
        _check,
        gradient=_GRADIENT,
        sharding=sharding.forward,
    )
)
_gated = register(
    Op(
        "_gated",
        reference.gated_activation,
        _FORWARD,
        _fake,
        _check,
        gradient=_GRADIENT,
        sharding=sharding.forward,
    )
)
_swiglu_backward: Callable[[Tensor, Tensor, Tensor | None], Tensor] = register(
    Op(
        "_swiglu_backward",
        reference.swiglu_backward,
        _BACKWARD,
        _fake_backward,
        is_backward=True,
        sharding=sharding.backward,
    )
)
_gated_backward = register(
    Op(
        "_gated_backward",
        reference.gated_activation_backward,
        _BACKWARD,
        _fake_backward,
        is_backward=True,
        sharding=sharding.backward,
    )
)
