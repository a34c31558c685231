"""Sampling in plain PyTorch, with a sort."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.sampling.configs import GREEDY_BELOW, MULTIPLIERS

_ROWS_AT_ONCE = 16  # each takes some 50 bytes per token


class SamplingSettings(NamedTuple):
    """Each row's settings, as `ops.sample` describes them."""

    temperature: Tensor
    min_p: Tensor
    top_k: Tensor | None
    top_p: Tensor | None
    keys: Tensor


def sample(logits: Tensor, settings: SamplingSettings) -> Tensor:
    temperature, min_p, top_k, top_p, keys = settings
    top_k = keys.new_zeros(len(keys)) if top_k is None else top_k
    top_p = torch.ones_like(min_p) if top_p is None else top_p
    columns = logits, temperature, min_p, top_k, top_p, keys
    parts = zip(*(tensor.split(_ROWS_AT_ONCE) for tensor in columns), strict=True)
    return torch.cat([_sample(*part) for part in parts]).int()


def _sample(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, keys: Tensor
) -> Tensor:
    logits = logits.float().nan_to_num(-torch.inf, torch.inf, -torch.inf)
    row_max, argmax = logits.max(-1)
    is_greedy = (temperature < GREEDY_BELOW) | row_max.isinf()
    if logits.is_cpu and is_greedy.all():
        return argmax
    scores = (logits - row_max[:, None]) / temperature[:, None]
    scores = scores.masked_fill(scores < min_p.log()[:, None], -torch.inf)
    if not logits.is_cpu or ((top_k > 0) | (top_p < 1)).any():
        scores = scores.masked_fill(_is_cut(logits, scores, top_k, top_p), -torch.inf)
    sampled = (scores.exp() / _exponential_noise(keys, logits.shape[1])).argmax(-1)
    return torch.where(is_greedy, argmax, sampled)


def _is_cut(logits: Tensor, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    order = logits.argsort(dim=-1, descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    is_cut = (ranks >= top_k[:, None]) & (top_k[:, None] > 0)
    weights = scores.gather(1, order).exp().masked_fill(is_cut, 0)
    cumulative = weights.cumsum(-1)
    is_reached = cumulative - weights >= top_p[:, None] * cumulative[:, -1:]
    is_cut |= is_reached & (top_p[:, None] < 1) & (ranks > 0)
    return is_cut.scatter(1, order, is_cut)


def _exponential_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """[B, V] noise from Exp(1). The argmax of probability / noise is a sample."""
    tokens = torch.arange(vocab_size, dtype=torch.int32, device=keys.device)
    bits = _mix(_mix(tokens ^ keys[:, :1]) + keys[:, 1:]) & 0x7FFFFFFF
    return -torch.log1p(-((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24))


def _mix(bits: Tensor) -> Tensor:
    """An integer hash. int32 multiplies as uint32 would, and its shifts need a mask."""
    for shift, multiplier in zip((16, 15), MULTIPLIERS, strict=True):
        bits = bits ^ (bits >> shift) & (2 ** (32 - shift) - 1)
        bits = bits * (multiplier - (multiplier >> 31 << 32))
    return bits ^ (bits >> 16) & 0xFFFF
