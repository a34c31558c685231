"""Log-probabilities and cross-entropy from the LM head's input, without its logits."""

import math
from typing import Literal, overload

import torch
from torch import Tensor

from fusedops.loss import reference, sharding
from fusedops.loss.call import (
    LossAndGrads,
    LossCall,
    LossTerms,
    Needs,
    Scores,
    Stats,
    empty_head_grads,
    empty_loss_and_grads,
    empty_scores,
    gradient_scale,
    token_losses,
)
from fusedops.loss.configs import fits_one_chunk
from fusedops.runtime.checks import (
    FLOATS,
    INDICES,
    check_choice,
    check_dtype,
    check_not_scalar,
    check_range,
    check_shape,
    check_types,
    check_values_in_range,
    host_values,
)
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import register

# Kernels number tokens and the vocabulary in 32 bits. Their product has no limit.
MAX_SIZE = 2**30


@overload
def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = ...,
    temperature: float = ...,
    softcap: float | None = ...,
    ignore_index: int = ...,
    return_entropy: Literal[False] = ...,
) -> Tensor: ...
@overload
def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = ...,
    temperature: float = ...,
    softcap: float | None = ...,
    ignore_index: int = ...,
    return_entropy: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each target's log-probability under ``softmax(x @ weight.T + bias)``, with no logits stored.

    Args:
        x: [..., H], the LM head's input.
        weight: [V, H], in ``x``'s dtype and with any strides.
        targets: [...], each from 0 to V - 1 or ``ignore_index``. Nothing is shifted.
        bias: [V], in ``x``'s dtype or fp32.
        temperature: divides the logits, after the softcap.
        softcap: a logit becomes ``softcap * tanh(logit / softcap)``.
        ignore_index: a token with this target gives 0, gets no gradient and costs no GEMM.
        return_entropy: also return the entropy of each token's distribution, in nats.

    Returns:
        [...] in fp32, or that and the entropy. Both are differentiable.
    """
    call = LossCall(targets, bias, softcap, temperature, ignore_index, return_entropy, False)
    scores = linear_scores(x, weight, call)
    logprobs = _writable(scores.logprobs)
    return (logprobs, _writable(scores.entropy)) if return_entropy else logprobs


def linear_scores(x: Tensor, weight: Tensor, call: LossCall) -> Scores:
    """`linear_logprobs` with all that the kernels find out about a token, for trainers' metrics."""
    return _linear_log_softmax(*_autocast_operands(x, weight, call))


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    temperature: float = 1.0,
) -> Tensor:
    """``F.cross_entropy(x @ weight.T + bias, targets)``, in memory that doesn't grow with T x V.

    Where a scalar loss needs gradients, they are computed with it, and backward only scales them.
    Call it under ``torch.no_grad()`` if no backward will follow.

    Args:
        x: [..., H], the LM head's input.
        weight: [V, H], in ``x``'s dtype and with any strides.
        targets: [...], each from 0 to V - 1 or ``ignore_index``. Nothing is shifted.
        bias: [V], in ``x``'s dtype or fp32.
        softcap: a logit becomes ``softcap * tanh(logit / softcap)``.
        ignore_index: a token with this target gives 0, gets no gradient and costs no GEMM.
        reduction: ``"sum"``, ``"none"``, or ``"mean"`` over the tokens that aren't ignored, which
            is 0 if there are none.
        label_smoothing: the share of each target that is spread evenly over the vocabulary.
        z_loss: adds ``z_loss * logsumexp(logits) ** 2`` for each token.
        temperature: divides the logits, after the softcap.

    Returns:
        An fp32 scalar, or [...] under ``"none"``.
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_types({"label_smoothing": "float", "z_loss": "float"}, (label_smoothing, z_loss))
    check_range("label_smoothing", label_smoothing, 0, 1)
    check_range("z_loss", z_loss, 0)
    terms, is_smoothed = LossTerms(label_smoothing, z_loss), bool(label_smoothing > 0)
    call = LossCall(targets, bias, softcap, temperature, ignore_index, False, is_smoothed)
    x, weight, call = _autocast_operands(x, weight, call)
    needs = Needs(_needs_gradient(x), _needs_gradient(weight), _needs_gradient(call.bias))
    if reduction == "none":
        return token_losses(_linear_log_softmax(x, weight, call), terms)
    if any(needs):
        total = _linear_cross_entropy(x, weight, call, terms, needs, _defers_weight(x, needs)).loss
    else:
        total = token_losses(_linear_log_softmax(x, weight, call), terms).sum()
    if reduction == "sum":
        return _writable(total)
    return total / (targets != ignore_index).sum().clamp(min=1)


def _writable(result: Tensor) -> Tensor:
    """Backward keeps the op's results, and callers change theirs in place, as in ``loss /= n``."""
    return result.clone() if result.requires_grad else result


def _autocast_operands(
    x: Tensor, weight: Tensor, call: LossCall
) -> tuple[Tensor, Tensor, LossCall]:
    bias = None if call.bias is None else autocast(call.bias)
    return autocast(x), autocast(weight), call._replace(bias=bias)


def _needs_gradient(tensor: Tensor | None) -> bool:
    return torch.is_grad_enabled() and isinstance(tensor, Tensor) and tensor.requires_grad


def _defers_weight(x: Tensor, needs: Needs) -> bool:
    """Whether the weight's GEMM waits for backward. Its padded operands have no DTensor form."""
    if not needs.needs_weight or type(x).__name__ == "DTensor":
        return False
    if not isinstance(x, Tensor) or x.ndim == 0:
        return False  # for the op to refuse
    return bool(fits_one_chunk(math.prod(x.shape[:-1]), x.shape[-1]))


def _check_head(x: Tensor, weight: Tensor) -> None:
    check_not_scalar("x", x)
    check_dtype("x", x, FLOATS)
    check_shape("weight", weight, V=None, H=x.shape[-1])
    check_dtype("weight", weight, (x.dtype,))
    check_range("the number of tokens", math.prod(x.shape[:-1]), 0, MAX_SIZE)
    check_range("the vocabulary's size", weight.shape[0], 0, MAX_SIZE)


def _check(x: Tensor, weight: Tensor, call: LossCall) -> None:
    _check_head(x, weight)
    if call.targets.shape != x.shape[:-1]:
        raise ValueError(
            f"targets has shape {list(call.targets.shape)}, "
            f"expected x's leading dimensions {list(x.shape[:-1])}"
        )
    check_dtype("targets", call.targets, INDICES)
    if call.bias is not None:
        check_shape("bias", call.bias, V=weight.shape[0])
        check_dtype("bias", call.bias, (x.dtype, torch.float32))
    for name, value in (("temperature", call.temperature), ("softcap", call.softcap)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}, expected a finite number above 0")


def _check_targets(x: Tensor, weight: Tensor, call: LossCall) -> None:
    targets = host_values(call.targets).ravel()
    check_values_in_range("targets", targets[targets != call.ignore_index], 0, len(weight) - 1)


def _check_logits(x: Tensor, weight: Tensor) -> None:
    check_shape("x", x, T=None, H=None)
    _check_head(x, weight)


def _gemm_flops(x: Tensor, weight: Tensor) -> int:
    return 2 * x.numel() * weight.shape[0]


def _backward(
    x: Tensor,
    weight: Tensor,
    call: LossCall,
    stats: Stats,
    grad_logprobs: Tensor,
    grad_lse: Tensor,
    grad_entropy: Tensor,
    grad_mean_logit: Tensor,
    needed: set[str],
) -> Grads:
    grads = Stats(grad_logprobs, grad_lse, grad_entropy, grad_mean_logit)
    return _linear_log_softmax_backward(x, weight, call, stats, grads, _needs_of(needed))._asdict()


def _scale_gradients(
    x: Tensor,
    weight: Tensor,
    call: LossCall,
    computed: Needs,
    saved: LossAndGrads,
    grad_loss: Tensor,
    needed: set[str],
) -> Grads:
    needs = _needs_of(needed)
    if any(is_needed > is_there for is_needed, is_there in zip(needs, computed, strict=True)):
        raise RuntimeError(
            "linear_cross_entropy was traced for fewer gradients than it is now asked for: "
            "trace it again with the inputs that require them"
        )
    factor = grad_loss / gradient_scale(x.dtype, call.temperature)
    return _linear_cross_entropy_backward(x, weight, call.bias, saved, factor, needs)._asdict()


def _needs_of(needed: set[str]) -> Needs:
    return Needs("x" in needed, "weight" in needed, "bias" in needed)


_linear_log_softmax = register(
    Op(
        "_linear_log_softmax_scores",
        reference.linear_log_softmax,
        [Implementation("fusedops.loss.kernels.forward:linear_log_softmax")],
        fake=empty_scores,
        check=_check,
        check_values=_check_targets,
        flops=lambda x, weight, call: _gemm_flops(x, weight),
        gradient=Gradient(
            lambda scores, x, weight, call: (x, weight, call, Stats._make(scores[:4])),
            _backward,
            num_outputs=4,
        ),
        sharding=sharding.linear_log_softmax,
    )
)

_linear_log_softmax_backward = register(
    Op(
        "_linear_log_softmax_scores_backward",
        reference.linear_log_softmax_backward,
        [Implementation("fusedops.loss.kernels.backward:linear_log_softmax_backward")],
        fake=lambda x, weight, call, stats, grads, needs: empty_head_grads(
            x, weight, call.bias, needs
        ),
        # The logits are computed again.
        flops=lambda x, weight, call, stats, grads, needs: (
            _gemm_flops(x, weight) * (1 + needs.needs_x + needs.needs_weight)
        ),
        is_backward=True,
        sharding=sharding.linear_log_softmax_backward,
    )
)

_linear_cross_entropy = register(
    Op(
        "_linear_cross_entropy",
        reference.linear_cross_entropy,
        [Implementation("fusedops.loss.kernels.summed_loss:linear_cross_entropy")],
        fake=empty_loss_and_grads,
        check=lambda x, weight, call, *_: _check(x, weight, call),
        check_values=lambda x, weight, call, *_: _check_targets(x, weight, call),
        flops=lambda x, weight, call, terms, needs, defers_weight: (
            _gemm_flops(x, weight) * (1 + needs.needs_x + needs.needs_weight - defers_weight)
        ),
        gradient=Gradient(
            lambda saved, x, weight, call, terms, needs, _: (x, weight, call, needs, saved),
            _scale_gradients,
            num_outputs=1,
        ),
        sharding=sharding.linear_cross_entropy,
    )
)

_linear_cross_entropy_backward = register(
    Op(
        "_linear_cross_entropy_backward",
        reference.linear_cross_entropy_backward,
        [Implementation("fusedops.loss.kernels.summed_loss:linear_cross_entropy_backward")],
        fake=lambda x, weight, bias, saved, factor, needs: empty_head_grads(x, weight, bias, needs),
        flops=lambda x, weight, bias, saved, factor, needs: (
            _gemm_flops(x, weight) * (needs.needs_weight and saved.rows.numel() > 0)
        ),
        is_backward=True,
        sharding=sharding.linear_cross_entropy_backward,
    )
)

# x [T, H] @ weight.T in fp32, for the engine, which ranks the logits of a few rows at a time.
linear_logits = register(
    Op(
        "_linear_logits",
        reference.linear_logits,
        [Implementation("fusedops.loss.kernels.logits:linear_logits")],
        fake=lambda x, weight: x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32),
        check=_check_logits,
        flops=_gemm_flops,
    )
)
