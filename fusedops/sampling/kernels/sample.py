"""Samples a token from each row, in passes that each spread the row over up to 64 programs.

The first pass finds the maximum, and is all that a greedy row reads. Those of cutoff.py follow, and
the last takes the Gumbel-max of the tokens that remain.
"""

from itertools import product

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.arguments import as_matrix, constants, strided
from fusedops.runtime.counters import zeroed_counters
from fusedops.runtime.launch import launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import arrives_last, pdl_wait
from fusedops.sampling.configs import MULTIPLIERS, NUM_WARPS, block_and_slice
from fusedops.sampling.kernels.cutoff import DIGIT_BITS, cutoff_kernel
from fusedops.sampling.kernels.rows import (
    NEG_INF,
    Row,
    Spec,
    is_kept,
    is_sampled,
    load_logits,
    load_row,
    load_slices,
    ordinal_of,
    row_and_slice,
    weight_of,
)
from fusedops.sampling.reference import SamplingSettings

_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)
_BELOW_ALL = tl.constexpr(-(2**31))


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
def best_of_slices(
    scores: tl.tensor, winners: tl.tensor, index: tl.tensor, spec: Spec
) -> tl.tensor:
    tokens = load_slices(winners, index, spec.VOCAB, spec)
    return first_of_best(load_slices(scores, index, NEG_INF, spec), tokens, spec)


@triton.jit
def slice_max_kernel(
    logits: tl.tuple, maxima: tl.tensor, winners: tl.tensor, cutoffs: tl.tensor, spec: Spec,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    index, part = row_and_slice(spec)
    pointer, row_stride = logits
    lanes = part * spec.SLICE + tl.arange(0, spec.BLOCK)
    best, argmax = tl.full((spec.BLOCK,), NEG_INF, tl.float32), lanes
    for start in range(0, spec.SLICE, spec.BLOCK):
        values = load_logits(pointer + index * row_stride, start + lanes, spec)  # [BLOCK]
        best, argmax = tl.maximum(best, values), tl.where(values > best, start + lanes, argmax)
    tl.store(maxima + tl.program_id(0), tl.max(best))
    tl.store(winners + tl.program_id(0), first_of_best(best, argmax, spec))
    tl.store(cutoffs + 2 * index + tl.arange(0, 2), _BELOW_ALL, part == 0)


@triton.jit
def sample_slice(row: Row, part: tl.tensor, key: tl.tuple, spec: Spec) -> tl.tuple:
    """Gumbel-max over a slice's kept tokens: the largest probability / noise, and its token."""
    lanes = part * spec.SLICE + tl.arange(0, spec.BLOCK)
    best, winners = tl.zeros((spec.BLOCK,), tl.float32), lanes
    for start in range(0, spec.SLICE, spec.BLOCK):
        tokens = start + lanes
        values = load_logits(row.logits, tokens, spec)  # [BLOCK]
        perturbed = weight_of(values, row) / exponential_noise(tokens, key)
        is_better = is_kept(ordinal_of(values, row, spec), tokens, row) & (perturbed > best)
        best, winners = tl.where(is_better, perturbed, best), tl.where(is_better, tokens, winners)
    return tl.max(best), first_of_best(best, winners, spec)


@triton.jit
def sample_kernel(
    logits: tl.tuple, temperatures: tl.tuple, min_ps: tl.tuple, maxima: tl.tensor,
    cutoffs: tl.tensor, keys: tl.tuple, scores: tl.tensor, winners: tl.tensor, counters: tl.tensor,
    sampled: tl.tensor, spec: Spec, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    index, part = row_and_slice(spec)
    row = load_row(logits, temperatures, min_ps, maxima, cutoffs, index, spec)
    if is_sampled(row):
        keys_ptr, key_stride, word_stride = keys
        key = keys_ptr + index * key_stride
        words = tl.load(key).to(tl.uint32), tl.load(key + word_stride).to(tl.uint32)
        score, winner = sample_slice(row, part, words, spec)
        tl.store(scores + tl.program_id(0), score)
        tl.store(winners + tl.program_id(0), winner)
        if arrives_last(counters + index, spec.NUM_SLICES):
            tl.store(sampled + index, best_of_slices(scores, winners, index, spec))
    elif part == 0:
        tl.store(sampled + index, best_of_slices(maxima, winners, index, spec))


def sample(logits: Tensor, settings: SamplingSettings) -> Tensor:
    (num_rows, vocab_size), bits = logits.shape, 8 * logits.itemsize
    block, slice_size = block_and_slice(vocab_size)
    num_slices = ceil_div(vocab_size, slice_size)
    spec = constants(
        Spec, VOCAB=vocab_size, BLOCK=block, SLICE=slice_size, NUM_SLICES=num_slices, BITS=bits
    )
    grid = (num_rows * num_slices,)
    options = {"num_warps": NUM_WARPS, **pdl_options(logits, num_rows)}

    def floats(*shape: int) -> Tensor:
        return logits.new_empty(num_rows, *shape, dtype=torch.float32)

    def ints(*shape: int) -> Tensor:
        return logits.new_empty(num_rows, *shape, dtype=torch.int32)

    matrix, counters = as_matrix(logits), zeroed_counters(logits, num_rows)
    maxima, winners, cutoffs, sampled = floats(num_slices), ints(num_slices), ints(2), ints()
    launch(slice_max_kernel, grid, matrix, maxima, winners, cutoffs, spec, **options)
    rows = matrix, strided(settings.temperature), strided(settings.min_p), maxima, cutoffs
    if filters := [each for each in (settings.top_k, settings.top_p) if each is not None]:
        search = floats(num_slices, 2**DIGIT_BITS), ints(), floats(), counters
        for limits, shift in product(filters, reversed(range(0, bits, DIGIT_BITS))):
            launch(
                cutoff_kernel, grid, *rows, strided(limits), *search, shift, spec,
                IS_TOP_P=limits is settings.top_p, **options,
            )
    launch(
        sample_kernel, grid, *rows, strided(settings.keys), floats(num_slices), winners, counters,
        sampled, spec, **options,
    )
    return sampled
