"""Turns the upstream gradients into the few numbers per row that the logits' gradient needs.

With log_p = logit - lse, that gradient is exp(log_p) * (of_p + of_log_p * log_p) + uniform, and
`at_target` in the target's column.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusedops.loss.call import LossCall, Stats
from fusedops.loss.kernels.logits import LOWEST
from fusedops.loss.kernels.packing import Packed, per_token
from fusedops.runtime.launch import launch
from fusedops.runtime.tiles import load_vector

_BLOCK = 128


class Coefficients(NamedTuple):
    """[R] each, in fp32. They make the gradient of an ignored row zero."""

    lse: tl.tensor
    of_p: tl.tensor
    at_target: tl.tensor
    of_log_p: tl.tensor | None
    uniform: tl.tensor | None
    bound: tl.tensor | None  # [1], for fp16: the bits of a float above every gradient


@triton.jit
def fp16_scale(bound: tl.tensor | None, INVERSE: tl.constexpr = False) -> tl.tensor:
    """The power of two that takes the logits' gradient up to 2 ** 15 while it is held in fp16.

    Under a mean loss, most of it would otherwise be subnormal or zero.
    """
    if bound is None:
        return 1.0
    else:
        exponent = 14 - tl.maximum((tl.load(bound) >> 23) - 127, -100)
        return ((127 + (-exponent if INVERSE else exponent)) << 23).to(tl.float32, bitcast=True)


@triton.jit
def coefficients_kernel(
    stats: Stats, grads: Stats, token_of_row: tl.tensor, num_kept: tl.tensor, out: Coefficients,
    temperature: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(token_of_row + rows)
    is_kept = rows < tl.load(num_kept)
    logprob = load_vector(stats.logprobs, tokens, is_kept)
    grad_logprob = load_vector(grads.logprobs, tokens, is_kept) / temperature
    grad_lse = load_vector(grads.lse, tokens, is_kept) / temperature
    # The saved logprob is free of the lse's rounding, which would swamp 1 - p where p is near 1.
    p = tl.exp(logprob)
    of_p, at_target = grad_lse - grad_logprob, grad_logprob * (1.0 - p) + grad_lse * p
    bound = tl.abs(grad_logprob) + tl.abs(grad_lse)
    if out.of_log_p is not None:
        entropy = load_vector(stats.entropy, tokens, is_kept)
        grad_entropy = load_vector(grads.entropy, tokens, is_kept) / temperature
        of_p -= grad_entropy * entropy
        at_target -= grad_entropy * (p * (tl.maximum(logprob, LOWEST) + entropy))
        bound += tl.abs(grad_entropy) * (1.0 + entropy)
        tl.store(out.of_log_p + rows, -grad_entropy)
    if out.uniform is not None:
        uniform = load_vector(grads.mean_logit, tokens, is_kept) / (temperature * V)
        at_target += uniform
        bound += tl.abs(uniform)
        tl.store(out.uniform + rows, uniform)
    tl.store(out.lse + rows, tl.where(is_kept, load_vector(stats.lse, tokens, is_kept), -LOWEST))
    tl.store(out.of_p + rows, of_p)
    tl.store(out.at_target + rows, at_target)
    if out.bound is not None:
        # Positive floats order as their bits do. A NaN spoils only its own row.
        bound = tl.max(tl.where(bound <= -LOWEST, bound, 0.0))
        tl.atomic_max(out.bound, bound.to(tl.int32, bitcast=True), sem="relaxed")


def coefficients_of(
    packed: Packed, vocab_size: int, call: LossCall, stats: Stats, grads: Stats
) -> Coefficients:
    x = packed.x
    vectors = (
        x.new_empty(len(x), dtype=torch.float32) if is_wanted else None
        for is_wanted in (True, True, True, call.with_entropy, call.with_mean_logit)
    )
    bound = x.new_zeros(1, dtype=torch.int32) if x.dtype == torch.float16 else None
    out = Coefficients._make((*vectors, bound))
    launch(
        coefficients_kernel,
        (len(x) // _BLOCK,),
        Stats._make(map(per_token, stats)), Stats._make(map(per_token, grads)),
        packed.token_of_row, packed.num_kept, out, call.temperature, V=vocab_size, BLOCK=_BLOCK,
    )
    return out
