"""Choosing each token's experts."""

from typing import Any

import torch
from torch import Tensor

from fusedops.moe import reference
from fusedops.moe.configs import MAX_EXPERTS
from fusedops.runtime.checks import (
    FLOATS,
    check_choice,
    check_dtype,
    check_range,
    check_shape,
)
from fusedops.runtime.registry import Gradient, Op, register


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts, best first. Ties go to the lower id.

    Args:
        logits: [T, E], with E up to 1,024.
        scoring: ``"softmax"`` or ``"sigmoid"``, which turns logits into scores.
        renormalize: make the chosen scores sum to 1.
        bias: [E], added to the scores to choose. It never enters the weights, so its
            gradient is zero.
        num_groups, top_groups: cut the experts into equal runs, rank each by the sum of its two
            best biased scores, and choose only from the best ``top_groups``.
        scale: multiplies the weights, last.

    Returns:
        ``weights`` [T, top_k] in fp32, and ``ids`` [T, top_k] in int32.
    """
    return _route(logits, top_k, scoring, renormalize, bias, num_groups, top_groups, scale)


def _check_route(
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None,
    num_groups: int,
    top_groups: int,
    scale: float,
) -> None:
    check_shape("logits", logits, T=None, E=None)
    check_dtype("logits", logits, FLOATS)
    num_experts = logits.shape[1]
    check_range("logits' number of experts", num_experts, 1, MAX_EXPERTS)
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    if bias is not None:
        check_shape("bias", bias, E=num_experts)
        check_dtype("bias", bias, FLOATS)
    if num_groups < 1 or num_experts % num_groups:
        raise ValueError(f"num_groups is {num_groups}, expected a divisor of E={num_experts}")
    check_range("top_groups", top_groups, 1, num_groups)
    check_range("top_k", top_k, 1, num_experts // num_groups * top_groups)


def _fake_route(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, scoring, renormalize, bias, _, _, scale = inputs
    ctx.options = scoring, renormalize, scale
    ctx.save_for_backward(logits, output[1], bias)


def _backward(ctx: Any, grad_weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, ids, bias = ctx.saved_tensors
    grad_logits = _route_backward(logits, ids, grad_weights, *ctx.options)
    grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[4] else None
    return grad_logits, None, None, None, grad_bias, None, None, None


_route = register(
    Op(
        "route(Tensor logits, int top_k, str scoring, bool renormalize, Tensor? bias,"
        " int num_groups, int top_groups, float scale) -> (Tensor, Tensor)",
        reference=reference.route,
        kernel="fusedops.moe.kernels.route:route",
        fake=_fake_route,
        check=_check_route,
        gradient=Gradient(_save, _backward),
    )
)

_route_backward = register(
    Op(
        "_route_backward(Tensor logits, Tensor ids, Tensor grad_weights, str scoring,"
        " bool renormalize, float scale) -> Tensor",
        reference=reference.route_backward,
        kernel="fusedops.moe.kernels.route_backward:route_backward",
        fake=lambda logits, *_: logits.new_empty(logits.shape),
    )
)
