"""The arguments and results of the fused LM head."""

from typing import NamedTuple

import torch
from torch import Tensor


class LossCall(NamedTuple):
    """All the arguments but x and the weight."""

    targets: Tensor
    bias: Tensor | None
    softcap: float | None
    temperature: float
    ignore_index: int
    with_entropy: bool
    with_mean_logit: bool


class Stats(NamedTuple):
    """What a loss needs of each token's logits, in fp32 and 0 for an ignored token."""

    logprobs: Tensor  # of the targets
    lse: Tensor
    entropy: Tensor  # empty unless asked for, as is the next
    mean_logit: Tensor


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


def empty_stats(x: Tensor, weight: Tensor, call: LossCall) -> Stats:
    wanted = True, True, call.with_entropy, call.with_mean_logit
    shapes = (x.shape[:-1] if is_wanted else (0,) for is_wanted in wanted)
    return Stats(*(x.new_empty(shape, dtype=torch.float32) for shape in shapes))


def empty_grad(tensor: Tensor | None, is_needed: bool, x: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape) if is_needed and tensor is not None else x.new_empty(0)
