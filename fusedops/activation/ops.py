"""The gated activation of a transformer's MLP."""

from typing import Any

from torch import Tensor

from fusedops.activation import reference
from fusedops.runtime.checks import (
    FLOATS,
    check_choice,
    check_dtype,
    check_not_scalar,
    check_same_shape,
)
from fusedops.runtime.registry import Gradient, Op, register


def swiglu(gate: Tensor, up: Tensor | None = None, *, activation: str = "silu") -> Tensor:
    """``silu(gate) * up``, computed in fp32 and rounded once.

    Args:
        gate: [..., I]; or without ``up``, [..., 2I] holding the gate and then ``up``.
        up: [..., I], in ``gate``'s dtype.
        activation: in the place of SiLU, another of those that `fused_moe` has.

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


def _fake(gate: Tensor, up: Tensor | None, *_: str) -> Tensor:
    return gate.new_empty(*gate.shape[:-1], gate.shape[-1] // (2 if up is None else 1))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[2:]
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    gate, up = ctx.saved_tensors
    backward = _gated_backward if ctx.options else _swiglu_backward
    grad_both = backward(grad_y, gate, up, *ctx.options)
    grads = (grad_both, None) if up is None else reference.gate_and_up(grad_both, None)
    return (*grads, None)[: len(ctx.needs_input_grad)]


_swiglu, _gated = (
    register(
        Op(
            f"{signature} -> Tensor",
            reference=reference.swiglu,
            kernel="fusedops.activation.kernels.forward:swiglu",
            fake=_fake,
            check=_check,
            gradient=Gradient(_save, _backward),
        )
    )
    for signature in (
        "swiglu(Tensor gate, Tensor? up)",
        "_gated(Tensor gate, Tensor? up, str activation)",
    )
)

# Both gradients come side by side, as [..., 2I], which saves the packed form a concatenation.
_swiglu_backward, _gated_backward = (
    register(
        Op(
            f"{signature} -> Tensor",
            reference=reference.swiglu_backward,
            kernel="fusedops.activation.kernels.backward:swiglu_backward",
            fake=lambda grad_y, gate, *_: gate.new_empty(*grad_y.shape[:-1], 2 * grad_y.shape[-1]),
        )
    )
    for signature in (
        "_swiglu_backward(Tensor grad_y, Tensor gate, Tensor? up)",
        "_gated_backward(Tensor grad_y, Tensor gate, Tensor? up, str activation)",
    )
)
