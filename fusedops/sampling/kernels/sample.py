"""A program draws one row's token. Greedy takes one pass over the row, and no filter two."""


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

_GREEDY_BELOW = tl.constexpr(GREEDY_BELOW)
_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)
_SPARE_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 15)) * _SECOND
    return bits ^ (bits >> 16)


@triton.jit
def waiting_times(tokens: tl.tensor, key: tl.tuple) -> tl.tensor:
    bits = mix(mix(tokens.to(tl.uint32) ^ key[0]) + key[1]) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1.0 - 2.0**-24)
    # The short times win, and 1 - u would round them away.
    series = u * (1.0 + u * (1.0 / 2.0 + u * (1.0 / 3.0 + u * (1.0 / 4.0))))
    return tl.where(u < 0.03, series, -tl.log(1.0 - u))


@triton.jit
def first_of_best(best: tl.tensor, tokens: tl.tensor, spec: Spec) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), tokens, spec.VOCAB))


@triton.jit
def race(row: Row, cutoff: Cutoff, key: tl.tuple, spec: Spec) -> tl.tensor:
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
        speeds = tl.exp(score_of(values, row)) / waiting_times(tokens, key)
        is_better = ((values > cutoff.value) | (is_tie > 0)) & (speeds > best)
        best, winners = tl.where(is_better, speeds, best), tl.where(is_better, tokens, winners)
    return first_of_best(best, winners, spec)


@triton.jit
def sample_kernel(
    drawn: tl.tensor, logits: tl.tuple, temperatures: tl.tuple, min_ps: tl.tuple, top_ks: tl.tuple,
    top_ps: tl.tuple, keys: tl.tuple, spec: Spec,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    own_logits = logits[0] + index * logits[1]
    peaks = tl.full((spec.BLOCK,), NEG_INF, tl.float32)
    likeliest = tl.zeros((spec.BLOCK,), tl.int32)
    for start in tl.range(0, spec.VOCAB, spec.BLOCK, num_stages=3):
        tokens = start + tl.arange(0, spec.BLOCK)
        values = load_logits(own_logits, tokens, spec)
        likeliest = tl.where(values > peaks, tokens, likeliest)
        peaks = tl.maximum(peaks, values)
    token, peak = first_of_best(peaks, likeliest, spec), tl.max(peaks)

    temperature = load_vector(temperatures, index, True)
    if (temperature >= _GREEDY_BELOW) & (-tl.abs(peak) > NEG_INF):
        row = Row(own_logits, peak, temperature, tl.log(load_vector(min_ps, index, True)))
        top_k, top_p = load_index(top_ks, index).to(tl.int32), load_vector(top_ps, index, True)
        key = keys[0] + index * keys[1]
        words = tl.load(key).to(tl.uint32), tl.load(key + keys[2]).to(tl.uint32)
        token = race(row, find_cutoff(row, tl.min(peaks), top_k, top_p, spec), words, spec)
    tl.store(drawn + index, token)


def sample(logits: Tensor, *settings: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    drawn = logits.new_empty(num_rows, dtype=torch.int32)
    block, num_warps = block_and_warps(vocab_size)
    launch(
        sample_kernel, (num_rows,), drawn, as_matrix(logits), *map(strided, settings),
        constants(Spec, vocab_size, block, _SPARE_BITS[logits.dtype]),
        num_warps=num_warps, maxnreg=255,
    )
    return drawn
