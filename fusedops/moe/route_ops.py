"""The router's top-k."""

import torch
from torch import Tensor

from fusedops.moe import reference, sharding
from fusedops.moe.call import Router
from fusedops.moe.configs import MAX_EXPERTS
from fusedops.runtime.checks import (
    FLOATS,
    check_choice,
    check_dtype,
    check_range,
    check_shape,
)
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register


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
        num_groups, top_groups: cut the experts into equal groups, rank each by the sum of its
            two best biased scores, and choose only from the best ``top_groups``.
        scale: multiplies the weights, last.

    Returns:
        ``weights`` [T, top_k] in fp32, and ``ids`` [T, top_k] in int32.
    """
    return _route(logits, Router(top_k, scoring, renormalize, bias, num_groups, top_groups, scale))


def _check(logits: Tensor, router: Router) -> None:
    top_k, scoring, _, bias, num_groups, top_groups, _ = router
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


def _fake(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], router.top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _save(
    result: tuple[Tensor, Tensor], logits: Tensor, router: Router
) -> tuple[Tensor, Tensor, Router]:
    _, ids = result
    return logits, ids, router


def _backward(
    logits: Tensor, ids: Tensor, router: Router, grad_weights: Tensor, needed: set[str]
) -> Grads:
    grad_logits = _route_backward(
        logits, ids, grad_weights, router.scoring, router.renormalize, router.scale
    )
    grad_bias = None if router.bias is None else torch.zeros_like(router.bias)
    return {"logits": grad_logits, "bias": grad_bias}


_route = register(
    Op(
        "route",
        reference.route,
        [Implementation("fusedops.moe.kernels.route:route")],
        fake=_fake,
        check=_check,
        gradient=Gradient(_save, _backward, num_outputs=1),
        sharding=sharding.route,
    )
)

_route_backward = register(
    Op(
        "_route_backward",
        reference.route_backward,
        [Implementation("fusedops.moe.kernels.route_backward:route_backward")],
        fake=lambda logits, ids, grad_weights, scoring, renormalize, scale: logits.new_empty(
            logits.shape
        ),
        is_backward=True,
        sharding=sharding.route_backward,
    )
)
