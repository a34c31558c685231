"""The fused LM head in plain PyTorch. Logits exist for one strip or one chunk at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fusedops.loss.call import (
    HeadGrads,
    LossAndGrads,
    LossCall,
    LossTerms,
    Needs,
    Scores,
    Stats,
    empty_grad,
    empty_head_grads,
    empty_loss_and_grads,
    logits_grad_scale,
    token_losses,
)
from fusedops.runtime.precision import widen
from fusedops.runtime.sizes import clamp

_LOGITS_AT_ONCE, _TOKENS_AT_ONCE = 2**21, 128
_LOWEST = torch.finfo(torch.float32).min  # stands for -inf wherever that would give NaN


def linear_log_softmax(x: Tensor, weight: Tensor, call: LossCall) -> Scores:
    tokens, rows, targets = _kept_tokens(x, call)
    row_max = rows.new_full((len(rows),), _LOWEST)
    # `moment` is the sum of exp(logit - row_max) * (logit - row_max).
    row_sum, moment, logit_sum = rows.new_zeros(3, len(rows))
    target_logit = torch.full_like(row_max, torch.nan)
    best = torch.full_like(targets, -1)
    for strip in _strips(rows, weight):
        logits, _ = _logits(rows, weight, call, strip)
        at_targets = _targets_in(strip, targets)
        target_logit[at_targets[0]] = logits[at_targets]
        if call.with_mean_logit:
            logit_sum += logits.sum(1)
        if call.with_top1:
            largest, columns = logits.max(1)
            best = torch.where(largest > row_max, strip.start + columns, best)
        new_max = torch.maximum(row_max, logits.amax(1))
        shift, shifted = row_max - new_max, logits.sub_(new_max[:, None])
        p = shifted.exp()
        if call.with_entropy:
            moment = shift.exp() * (moment + shift * row_sum)
            moment += shifted.clamp_(min=_LOWEST).mul_(p).sum(1)
        row_max, row_sum = new_max, shift.exp() * row_sum + p.sum(1)

    def for_every_token(values: Tensor, is_wanted: bool = True) -> Tensor:
        if not is_wanted:
            return values.new_zeros(0)
        result = values.new_zeros(call.targets.shape)
        result.view(-1)[tokens] = values
        return result

    log_sum = row_sum.log()
    return Scores(
        for_every_token(target_logit - row_max - log_sum),
        for_every_token(row_max + log_sum),
        for_every_token(log_sum - moment / row_sum, call.with_entropy),
        for_every_token(logit_sum / len(weight), call.with_mean_logit),
        for_every_token(best == targets, call.with_top1),
    )


def linear_log_softmax_backward(
    x: Tensor, weight: Tensor, call: LossCall, stats: Stats, grads: Stats, needs: Needs
) -> HeadGrads:
    tokens, rows, targets = _kept_tokens(x, call)
    stats, grads = (
        Stats(*(each.take(tokens)[:, None] if each.numel() else each for each in group))
        for group in (stats, grads)
    )
    grad_rows = torch.zeros_like(rows) if needs.needs_x else None
    grad_weight = empty_grad(weight, needs.needs_weight, x).zero_()
    grad_bias = empty_grad(call.bias, needs.needs_bias, x).zero_()
    for strip in _strips(rows, weight):
        grad_logits = _grad_logits(rows, weight, targets, call, stats, grads, strip)
        if grad_rows is not None:
            grad_rows += grad_logits @ widen(weight[strip])
        if needs.needs_weight:
            grad_weight[strip] = grad_logits.T @ rows
        if needs.needs_bias:
            grad_bias[strip] = grad_logits.sum(0)
    grad_x = empty_grad(x, needs.needs_x, x).zero_()
    if grad_rows is not None:
        grad_x.view(call.targets.numel(), x.shape[-1])[tokens] = grad_rows.to(x.dtype)
    return HeadGrads(grad_x, grad_weight, grad_bias)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, call: LossCall, terms: LossTerms, needs: Needs, defers_weight: bool
) -> LossAndGrads:
    out = empty_loss_and_grads(x, weight, call, terms, needs, defers_weight)
    for tensor in out:
        tensor.zero_()
    tokens, rows, targets = _kept_tokens(x, call)
    out.num_kept.fill_(len(rows))
    losses, wide_weight = rows.new_zeros(call.targets.shape), widen(weight)
    for start in range(0, len(rows), _TOKENS_AT_ONCE):
        chunk = slice(start, min(start + _TOKENS_AT_ONCE, len(rows)))
        own, grad = _losses_and_grad(rows[chunk], wide_weight, targets[chunk], call, terms)
        losses.view(-1)[tokens[chunk]] = own
        grad *= logits_grad_scale(x.dtype)
        if needs.needs_x:
            out.x_sums.view(losses.numel(), x.shape[-1])[tokens[chunk]] = grad @ wide_weight
        if needs.needs_bias:
            out.bias_sums.add_(grad.sum(0))
        if defers_weight:
            # What would overflow fp16 moves to the other factor.
            excess = (grad.abs().amax(1, keepdim=True) / 2**15).clamp_(min=1)
            out.grad_logits[chunk, : len(weight)] = grad.div_(excess)
            out.rows[chunk, : x.shape[-1]] = rows[chunk] * excess
        elif needs.needs_weight:
            out.weight_sums.addmm_(grad.T, rows[chunk])
    return out._replace(loss=losses.sum())


def linear_cross_entropy_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    saved: LossAndGrads,
    factor: Tensor,
    needs: Needs,
) -> HeadGrads:
    grads = empty_head_grads(x, weight, bias, needs)
    if needs.needs_x:
        torch.mul(saved.x_sums, factor, out=grads.x)
    if needs.needs_bias:
        torch.mul(saved.bias_sums, factor, out=grads.bias)
    if needs.needs_weight and saved.rows.numel():
        rows = widen(saved.rows[: int(saved.num_kept), : x.shape[-1]])
        grads.weight.zero_()
        for strip in _strips(rows, weight):
            grads.weight[strip] = widen(saved.grad_logits[: len(rows), strip]).T @ rows * factor
    elif needs.needs_weight:
        torch.mul(saved.weight_sums, factor, out=grads.weight)
    return grads


def linear_logits(x: Tensor, weight: Tensor) -> Tensor:
    rows = widen(x)
    logits = rows.new_empty(len(x), len(weight))
    for strip in _strips(rows, weight):
        logits[:, strip] = rows @ widen(weight[strip]).T
    return logits


def _kept_tokens(x: Tensor, call: LossCall) -> tuple[Tensor, Tensor, Tensor]:
    """The flat indices of the tokens that aren't ignored, their rows of x, and their targets."""
    targets = call.targets.flatten().long()
    (tokens,) = (targets != call.ignore_index).nonzero(as_tuple=True)
    return tokens, widen(x.reshape(len(targets), x.shape[-1])[tokens]), targets[tokens]


def _strips(rows: Tensor, weight: Tensor) -> Iterator[slice]:
    if len(rows):
        width = clamp(_LOGITS_AT_ONCE // len(rows), 256, 2048)
        for start in range(0, len(weight), width):
            yield slice(start, min(start + width, len(weight)))


def _targets_in(strip: slice, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The rows whose target is in the strip, and its column there."""
    (rows,) = ((targets >= strip.start) & (targets < strip.stop)).nonzero(as_tuple=True)
    return rows, targets[rows] - strip.start


def _logits(
    rows: Tensor, weight: Tensor, call: LossCall, strip: slice
) -> tuple[Tensor, Tensor | None]:
    """A strip's logits, and the softcap's tanh for its derivative."""
    logits, capped = rows @ widen(weight[strip]).T, None
    if call.bias is not None:
        logits += call.bias[strip]
    if call.softcap is not None:
        capped = logits.div_(call.softcap).tanh_()
        logits = call.softcap * capped
    return logits if call.temperature == 1 else logits.div_(call.temperature), capped


def _losses_and_grad(
    rows: Tensor, weight: Tensor, targets: Tensor, call: LossCall, terms: LossTerms
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient of x @ weight.T + bias times the temperature."""
    whole, smoothing = slice(0, len(weight)), terms.label_smoothing
    logits, capped = _logits(rows, weight, call, whole)
    at_targets, unused = _targets_in(whole, targets), logits.new_empty(0)
    mean_logit = logits.mean(1) if call.with_mean_logit else unused
    row_max = logits.amax(1)
    logprobs = torch.full_like(row_max, torch.nan)
    logprobs[at_targets[0]] = logits.sub_(row_max[:, None])[at_targets]
    row_sum = logits.exp_().sum(1)
    logprobs, lse = logprobs - row_sum.log(), row_max + row_sum.log()

    of_lse = smoothing + 2 * terms.z_loss * lse
    grad = logits.mul_(((1 - smoothing + of_lse) / row_sum)[:, None])
    at_target = of_lse * logprobs.exp() + (1 - smoothing) * logprobs.expm1()
    grad[at_targets] = at_target[at_targets[0]]
    if smoothing > 0:
        grad -= smoothing / len(weight)
    if capped is not None:
        grad *= 1 - capped.square_()
    return token_losses(Scores(logprobs, lse, unused, mean_logit, unused), terms), grad


def _grad_logits(
    rows: Tensor,
    weight: Tensor,
    targets: Tensor,
    call: LossCall,
    stats: Stats,
    grads: Stats,
    strip: slice,
) -> Tensor:
    """The gradient of a strip of x @ weight.T + bias."""
    logits, capped = _logits(rows, weight, call, strip)
    log_p, (hits, columns) = logits.sub_(stats.lse), _targets_in(strip, targets)
    # Free of the rounding of the lse, which would swamp 1 - p where p is near 1.
    log_p[hits, columns] = stats.logprobs[hits, 0]
    p = log_p.exp()
    grad = p * -grads.logprobs
    grad[hits, columns] = -(grads.logprobs * stats.logprobs.expm1())[hits, 0]
    grad.addcmul_(p, grads.lse)
    if call.with_entropy:
        grad -= log_p.clamp_(min=_LOWEST).add_(stats.entropy).mul_(p).mul_(grads.entropy)
    if call.with_mean_logit:
        grad += grads.mean_logit / len(weight)
    if capped is not None:
        grad *= 1 - capped.square_()
    return grad if call.temperature == 1 else grad.div_(call.temperature)
