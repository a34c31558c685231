"""The arguments and results of the fused LM head."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.loss.configs import padded_sizes


class LossCall(NamedTuple):
    """All the arguments but x and the weight."""

    targets: Tensor
    bias: Tensor | None
    softcap: float | None
    temperature: float
    ignore_index: int
    with_entropy: bool
    with_mean_logit: bool
    with_top1: bool = False


class Stats(NamedTuple):
    """What a loss needs of each token's logits, in fp32 and 0 for an ignored token."""

    logprobs: Tensor  # of the targets
    lse: Tensor
    entropy: Tensor  # empty unless asked for, as is the next
    mean_logit: Tensor


class Scores(NamedTuple):
    """`Stats`, and one more result that has no gradient."""

    logprobs: Tensor
    lse: Tensor
    entropy: Tensor
    mean_logit: Tensor
    is_top1: Tensor  # whether the target is the logits' argmax; empty unless asked for


class LossTerms(NamedTuple):
    """What cross-entropy adds to the target's negative log-probability."""

    label_smoothing: float
    z_loss: float


class LossAndGrads(NamedTuple):
    """The sum of the tokens' losses, and its gradients before the upstream gradient is known.

    The gradients are multiplied by `gradient_scale`, and those that aren't needed are empty. The
    weight's is either `weight_sums`, or left for backward as `grad_logits.T @ rows`.
    """

    loss: Tensor
    x_sums: Tensor  # in fp32, as are the next two
    weight_sums: Tensor
    bias_sums: Tensor
    grad_logits: Tensor  # [R, V] in x's dtype and padded, with R as in `padded_sizes`
    rows: Tensor  # [R, H]
    num_kept: Tensor  # [1]: rows past the tile that holds the last kept token are undefined


class HeadGrads(NamedTuple):
    """A gradient that isn't needed is empty."""

    x: Tensor
    weight: Tensor
    bias: Tensor


class Needs(NamedTuple):
    """Which gradients backward must compute."""

    needs_x: bool
    needs_weight: bool
    needs_bias: bool


def token_losses(scores: Scores, terms: LossTerms) -> Tensor:
    losses, smoothing = -scores.logprobs, terms.label_smoothing
    if smoothing > 0:
        losses = (1 - smoothing) * losses + smoothing * (scores.lse - scores.mean_logit)
    if terms.z_loss > 0:
        losses = losses + terms.z_loss * scores.lse.square()
    return losses


def logits_grad_scale(dtype: torch.dtype) -> float:
    """Multiplies the logits' gradient, whose small values would otherwise underflow in fp16."""
    return 4096.0 if dtype == torch.float16 else 1.0


def gradient_scale(dtype: torch.dtype, temperature: float) -> float:
    return logits_grad_scale(dtype) * temperature


def empty_scores(x: Tensor, weight: Tensor, call: LossCall) -> Scores:
    wanted = True, True, call.with_entropy, call.with_mean_logit
    shapes = (x.shape[:-1] if is_wanted else (0,) for is_wanted in wanted)
    stats = (x.new_empty(shape, dtype=torch.float32) for shape in shapes)
    flags = torch.empty(x.shape[:-1] if call.with_top1 else (0,), dtype=torch.bool, device=x.device)
    return Scores._make((*stats, flags))


def empty_loss_and_grads(
    x: Tensor, weight: Tensor, call: LossCall, terms: LossTerms, needs: Needs, defers_weight: bool
) -> LossAndGrads:
    rows, hidden, vocab_size = padded_sizes(call.targets.numel(), x.shape[-1], weight.shape[0])

    def empty(is_wanted: bool, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return x.new_empty(shape if is_wanted else (0,), dtype=dtype)

    return LossAndGrads(
        empty(True),
        empty(needs.needs_x, *x.shape),
        empty(needs.needs_weight and not defers_weight, *weight.shape),
        empty(needs.needs_bias, weight.shape[0]),
        empty(defers_weight, rows, vocab_size, dtype=x.dtype),
        empty(defers_weight, rows, hidden, dtype=x.dtype),
        empty(defers_weight, 1, dtype=torch.int32),
    )


def empty_grad(tensor: Tensor | None, is_needed: bool, x: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape) if is_needed and tensor is not None else x.new_empty(0)


def empty_head_grads(x: Tensor, weight: Tensor, bias: Tensor | None, needs: Needs) -> HeadGrads:
    return HeadGrads(*map(empty_grad, (x, weight, bias), needs, (x, x, x)))
