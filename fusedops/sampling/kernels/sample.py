"""Samples one row per program. Greedy takes one pass over the row, and unfiltered sampling two."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.arguments import as_matrix, constants, strided
from fusedops.runtime.launch import launch
from fusedops.runtime.tiles import load_index, load_vector
from fusedops.sampling.configs import GREEDY_BELOW, MULTIPLIERS, block_and_warps
from fusedops.sampling.kernels.cutoff import (
    NEG_INF,
    Cutoff,
    Row,
    Spec,
    find_cutoff,
    load_logits,
    score_of,
)
from fusedops.sampling.reference import SamplingSettings

_GREEDY_BELOW = tl.constexpr(GREEDY_BELOW)
_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)
_SPARE_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 15)) * _SECOND
    return bits ^ (bits >> 16)


@triton.jit
def exponential_noise(tokens: tl.tensor, key: tl.tuple) -> tl.tensor:
    bits = mix(mix(tokens.to(tl.uint32) ^ key[0]) + key[1]) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1.0 - 2.0**-24)
    # The smallest noise wins, and 1 - u would round it away.
    series = u * (1.0 + u * (1.0 / 2.0 + u * (1.0 / 3.0 + u * (1.0 / 4.0))))
    return tl.where(u < 0.03, series, -tl.log(1.0 - u))


@triton.jit
def first_of_best(best: tl.tensor, tokens: tl.tensor, spec: Spec) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), tokens, spec.VOCAB))


@triton.jit
def sample_kept(row: Row, cutoff: Cutoff, key: tl.tuple, spec: Spec) -> tl.tensor:
    """Gumbel-max over the tokens that `cutoff` keeps: the argmax of probability / noise."""
    best = tl.zeros((spec.BLOCK,), tl.float32)
    winners = tl.zeros((spec.BLOCK,), tl.int32)
    ties_left = cutoff.kept
    for start in tl.range(0, spec.VOCAB, spec.BLOCK, num_stages=3):
        tokens = start + tl.arange(0, spec.BLOCK)
        values = load_logits(row.logits, tokens, spec)
        is_tie = (values == cutoff.value).to(tl.float32)
        if cutoff.kept < cutoff.ties:
            counts = tl.cumsum(is_tie, 0)
            is_tie = tl.where(counts <= ties_left, is_tie, 0.0)
            ties_left -= tl.max(counts)
        perturbed = tl.exp(score_of(values, row)) / exponential_noise(tokens, key)
        is_better = ((values > cutoff.value) | (is_tie > 0)) & (perturbed > best)
        best, winners = tl.where(is_better, perturbed, best), tl.where(is_better, tokens, winners)
    return first_of_best(best, winners, spec)


@triton.jit
def sample_kernel(
    sampled: tl.tensor, logits: tl.tuple, temperatures: tl.tuple, min_ps: tl.tuple,
    top_ks: tl.tuple, top_ps: tl.tuple, keys: tl.tuple, spec: Spec,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    logits_ptr, row_stride = logits
    own_logits = logits_ptr + index * row_stride
    lane_max = tl.full((spec.BLOCK,), NEG_INF, tl.float32)
    argmax = tl.zeros((spec.BLOCK,), tl.int32)
    for start in tl.range(0, spec.VOCAB, spec.BLOCK, num_stages=3):
        tokens = start + tl.arange(0, spec.BLOCK)
        values = load_logits(own_logits, tokens, spec)  # [BLOCK]
        argmax = tl.where(values > lane_max, tokens, argmax)
        lane_max = tl.maximum(lane_max, values)
    token, row_max = first_of_best(lane_max, argmax, spec), tl.max(lane_max)

    temperature = load_vector(temperatures, index, True)
    if (temperature >= _GREEDY_BELOW) & (-tl.abs(row_max) > NEG_INF):
        row = Row(own_logits, row_max, temperature, tl.log(load_vector(min_ps, index, True)))
        top_k, top_p = load_index(top_ks, index).to(tl.int32), load_vector(top_ps, index, True)
        keys_ptr, key_stride, word_stride = keys
        key = keys_ptr + index * key_stride
        words = tl.load(key).to(tl.uint32), tl.load(key + word_stride).to(tl.uint32)
        cutoff = find_cutoff(row, tl.min(lane_max), top_k, top_p, spec)
        token = sample_kept(row, cutoff, words, spec)
    tl.store(sampled + index, token)


def sample(logits: Tensor, settings: SamplingSettings) -> Tensor:
    num_rows, vocab_size = logits.shape
    sampled = logits.new_empty(num_rows, dtype=torch.int32)
    block, num_warps = block_and_warps(vocab_size)
    launch(
        sample_kernel, (num_rows,), sampled, as_matrix(logits), *map(strided, settings),
        constants(Spec, VOCAB=vocab_size, BLOCK=block, SPARE_BITS=_SPARE_BITS[logits.dtype]),
        num_warps=num_warps, maxnreg=255,
    )
    return sampled
