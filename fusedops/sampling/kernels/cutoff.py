"""Finds where top-k or top-p cuts each row, by radix select: a launch for every 4 bits of a logit.

Each slice of a row makes a histogram of that digit. The last to finish adds them up in a fixed
order, and narrows the search to the bin in which the sum from the top reaches its goal.
"""

import triton
import triton.language as tl

from fusedops.runtime.tiles import arrives_last, load_vector, pdl_wait
from fusedops.sampling.kernels.rows import (
    Row,
    Spec,
    is_kept,
    is_sampled,
    load_logits,
    load_row,
    ordinal_of,
    row_and_slice,
    value_at,
    weight_of,
)

# Each bin costs every token an add. Atomics wouldn't, but they add floats in no fixed order.
DIGIT_BITS = 4
_DIGIT_BITS, _BINS = tl.constexpr(DIGIT_BITS), tl.constexpr(2**DIGIT_BITS)
_TINY = tl.constexpr(1e-30)


@triton.jit
def slice_histogram(
    row: Row, part: tl.tensor, low: tl.tensor, shift: tl.tensor, spec: Spec, IS_TOP_P: tl.constexpr
) -> tl.tensor:
    """[BINS]: the kept tokens of a slice, in bins of 2 ** shift ordinals from `low` up.

    Top-p adds their weights, except for the last digit, where a bin's tokens all weigh the same.
    """
    bins = tl.arange(0, _BINS).to(tl.uint32)[:, None]
    sums = tl.zeros((_BINS,), tl.float32)
    for start in range(0, spec.SLICE, spec.BLOCK):
        tokens = part * spec.SLICE + start + tl.arange(0, spec.BLOCK)[None, :]
        values = load_logits(row.logits, tokens, spec)  # [1, BLOCK]
        ordinals = ordinal_of(values, row, spec)
        # As unsigned, an ordinal below `low` is past the last bin too.
        digits = (ordinals.to(tl.uint32) - low.to(tl.uint32)) >> shift.to(tl.uint32)
        weights = 1.0
        if IS_TOP_P:
            weights = tl.where(shift > 0, weight_of(values, row), 1.0)
            weights = tl.where(is_kept(ordinals, tokens, row), weights, 0.0)
        sums += tl.sum(tl.where(digits == bins, weights, 0.0), axis=1)
    return sums


@triton.jit
def find_tie(
    row: Row, ordinal: tl.tensor, rank: tl.tensor, counts: tl.tensor, spec: Spec
) -> tl.tensor:
    """The id of the `rank`-th token at `ordinal`, counting from 1. Each slice has `counts`."""
    is_before = tl.cumsum(counts, 0) < rank
    first = tl.sum(is_before.to(tl.int32)) * spec.SLICE
    rank -= tl.sum(tl.where(is_before, counts, 0.0))
    token = first
    for start in range(0, spec.SLICE, spec.BLOCK):
        values = load_logits(row.logits, first + start + tl.arange(0, spec.BLOCK), spec)
        is_tie = (ordinal_of(values, row, spec) == ordinal).to(tl.float32)
        token += tl.sum((tl.cumsum(is_tie, 0) < rank).to(tl.int32))
        rank -= tl.sum(is_tie)
    return token


@triton.jit(do_not_specialize=["shift"])
def cutoff_kernel(
    logits: tl.tuple, temperatures: tl.tuple, min_ps: tl.tuple, maxima: tl.tensor,
    cutoffs: tl.tensor, limits: tl.tuple, histograms: tl.tensor, lows: tl.tensor, goals: tl.tensor,
    counters: tl.tensor, shift: tl.tensor, spec: Spec, IS_TOP_P: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`limits` is each row's k or p. `lows` and `goals` carry a search on to its next digit."""
    pdl_wait(USE_PDL)
    index, part = row_and_slice(spec)
    row = load_row(logits, temperatures, min_ps, maxima, cutoffs, index, spec)
    limit = load_vector(limits, index, True)
    cuts = limit < 1.0 if IS_TOP_P else (limit > 0) & (limit < spec.VOCAB)
    if cuts & is_sampled(row):
        is_first = shift == spec.BITS - _DIGIT_BITS
        low = tl.load(lows + index, ~is_first, other=-(2 ** (spec.BITS - 1)))
        histograms += index * (spec.NUM_SLICES * _BINS)
        bins = tl.arange(0, _BINS)
        own = slice_histogram(row, part, low, shift, spec, IS_TOP_P)
        tl.store(histograms + part * _BINS + bins, own)
        if arrives_last(counters + index, spec.NUM_SLICES):
            parts = tl.arange(0, triton.next_power_of_2(spec.NUM_SLICES))[:, None]
            table = tl.load(histograms + parts * _BINS + bins, parts < spec.NUM_SLICES, other=0.0)
            sums = tl.sum(table, axis=0)  # [BINS]
            if IS_TOP_P:
                is_count = (shift == 0) & (sums > 0)
                sums *= tl.where(is_count, weight_of(value_at(low + bins, row, spec), row), 1.0)
                limit *= tl.sum(sums)
            goal = tl.maximum(tl.load(goals + index, ~is_first, other=limit), _TINY)
            above = tl.cumsum(sums, 0, reverse=True) - sums
            chosen = tl.min(tl.where((sums > 0) & (above < goal), bins, _BINS - 1))
            goal -= tl.sum(tl.where(bins == chosen, above, 0.0))
            low += chosen << shift
            tl.debug_barrier()  # every thread has read the old goal
            tl.store(lows + index, low)
            tl.store(goals + index, goal)
            if shift == 0:
                if IS_TOP_P:
                    goal /= tl.maximum(weight_of(value_at(low, row, spec), row), _TINY)
                counts = tl.sum(tl.where(bins == chosen, table, 0.0), axis=1)
                rank = tl.minimum(tl.maximum(tl.ceil(goal), 1.0), tl.sum(counts))
                tl.store(cutoffs + 2 * index, low)
                tl.store(cutoffs + 2 * index + 1, find_tie(row, low, rank, counts, spec))
