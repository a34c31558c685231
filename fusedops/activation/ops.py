"""The gated activation of a transformer's MLP."""

from typing import Any

from torch import Tensor

from fusedops.activation import reference
from fusedops.runtime.checks import FLOATS, check_dtype, check_not_scalar, check_same_shape
from fusedops.runtime.registry import Gradient, Op, register


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """``silu(gate) * up``, computed in fp32 and rounded once.

    Args:
        gate: [..., I]; or without ``up``, [..., 2I] holding the gate and then ``up``.
        up: [..., I], in ``gate``'s dtype.

    Returns:
        [..., I], in ``gate``'s dtype.
    """
    return _swiglu(gate, up)


def _check(gate: Tensor, up: Tensor | None) -> None:
    check_not_scalar("gate", gate)
    check_dtype("gate", gate, FLOATS)
    if up is not None:
        check_same_shape("up", up, "gate", gate)
        check_dtype("up", up, (gate.dtype,))
    elif gate.shape[-1] % 2:
        raise ValueError(f"gate has shape {list(gate.shape)}, expected [..., 2I] without up")


def _fake(gate: Tensor, up: Tensor | None) -> Tensor:
    return gate.new_empty(*gate.shape[:-1], gate.shape[-1] // (2 if up is None else 1))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    gate, up = ctx.saved_tensors
    grad_both = _swiglu_backward(grad_y, gate, up)
    return (grad_both, None) if up is None else reference.gate_and_up(grad_both, None)


_swiglu = register(
    Op(
        "swiglu(Tensor gate, Tensor? up) -> Tensor",
        reference=reference.swiglu,
        kernel="fusedops.activation.kernels.forward:swiglu",
        fake=_fake,
        check=_check,
        gradient=Gradient(_save, _backward),
    )
)

# Both gradients come side by side, as [..., 2I], which saves the packed form a concatenation.
_swiglu_backward = register(
    Op(
        "_swiglu_backward(Tensor grad_y, Tensor gate, Tensor? up) -> Tensor",
        reference=reference.swiglu_backward,
        kernel="fusedops.activation.kernels.backward:swiglu_backward",
        fake=lambda grad_y, gate, up: gate.new_empty(*grad_y.shape[:-1], 2 * grad_y.shape[-1]),
    )
)
