"""Device code that finds where top-k and top-p cut a row, with no sort.

Each pass over the row weighs what lies above eight pivots at once. Pivots are spaced evenly among
the values that the logits' dtype can hold, so the search ends on the very logit at the cut.
"""

from typing import NamedTuple

import triton
import triton.language as tl

NEG_INF = tl.constexpr(float("-inf"))
_PIVOTS = tl.constexpr(8)


class Row(NamedTuple):
    logits: tl.tensor
    row_max: tl.tensor
    temperature: tl.tensor
    min_score: tl.tensor  # log(min_p)


class Spec(NamedTuple):
    VOCAB: tl.constexpr
    BLOCK: tl.constexpr
    SPARE_BITS: tl.constexpr  # of an fp32, which the logits' dtype leaves zero


class Cutoff(NamedTuple):
    """Keeps the logits above `value`, and the first `kept` of the `ties` that equal it."""

    value: tl.tensor
    kept: tl.tensor
    ties: tl.tensor


@triton.jit
def load_logits(logits: tl.tensor, tokens: tl.tensor, spec: Spec) -> tl.tensor:
    values = tl.load(logits + tokens, tokens < spec.VOCAB, other=NEG_INF).to(tl.float32)
    return tl.where(values == values, values, NEG_INF)


@triton.jit
def score_of(values: tl.tensor, row: Row) -> tl.tensor:
    """The log of a token's unnormalised probability, which is 1 for the most likely token."""
    scores = (values - row.row_max) / row.temperature
    return tl.where(scores < row.min_score, NEG_INF, scores)


@triton.jit
def _ordinal_of(value: tl.tensor, spec: Spec) -> tl.tensor:
    """A value's position among the values of the logits' dtype, in ascending order."""
    size = (tl.abs(value).to(tl.int32, bitcast=True) >> spec.SPARE_BITS).to(tl.int64)
    return tl.where(value < 0, -size, size)


@triton.jit
def _value_at(ordinal: tl.tensor, spec: Spec) -> tl.tensor:
    size = (tl.abs(ordinal).to(tl.int32) << spec.SPARE_BITS).to(tl.float32, bitcast=True)
    return tl.where(ordinal < 0, -size, size)


@triton.jit
def search(
    row: Row, floor: tl.tensor, goal: tl.tensor, spec: Spec, BY_WEIGHT: tl.constexpr
) -> tl.tensor:
    """The largest value such that the tokens at or above it reach `goal`; those at `floor` do."""
    low, high = _ordinal_of(floor, spec), _ordinal_of(row.row_max, spec)
    # A thread's eight neighbours are summed at once, which spares it the registers for each.
    tokens = 8 * tl.arange(0, spec.BLOCK // 8)[None, :, None] + tl.arange(0, 8)[None, None, :]
    while low < high:
        ordinals = low + tl.cdiv((high - low) * (1 + tl.arange(0, _PIVOTS)), _PIVOTS)
        pivots = _value_at(ordinals, spec)[:, None, None]
        acc = tl.zeros((_PIVOTS, spec.BLOCK // 8), tl.float32)
        for start in tl.range(0, spec.VOCAB, spec.BLOCK, num_stages=3):
            values = load_logits(row.logits, start + tokens, spec)
            weights = tl.exp(score_of(values, row)) if BY_WEIGHT else 1.0
            acc += tl.sum(tl.where(values >= pivots, weights, 0.0), axis=2)
        is_enough = tl.sum(acc, axis=1) >= goal
        low = tl.max(tl.where(is_enough, ordinals, low))
        high = tl.min(tl.where(is_enough, high, ordinals - 1))
    return _value_at(low, spec)


@triton.jit
def count_around(row: Row, value: tl.tensor, spec: Spec) -> tl.tuple:
    """The weight above `value`, and how many tokens lie above it and at it."""
    weight = tl.zeros((spec.BLOCK,), tl.float32)
    above, ties = weight, weight
    for start in tl.range(0, spec.VOCAB, spec.BLOCK, num_stages=3):
        values = load_logits(row.logits, start + tl.arange(0, spec.BLOCK), spec)
        weight += tl.where(values > value, tl.exp(score_of(values, row)), 0.0)
        above += (values > value).to(tl.float32)
        ties += (values == value).to(tl.float32)
    return tl.sum(weight), tl.sum(above), tl.sum(ties)


@triton.jit
def find_cutoff(
    row: Row, lowest_lane_max: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, spec: Spec
) -> Cutoff:
    """Find the cut of top-k and then top-p.

    At least `spec.BLOCK` logits reach `lowest_lane_max`, which spares top-k most of its search.
    """
    value, kept, ties, total = NEG_INF, 0.0, 0.0, 0.0
    if (top_k > 0) & (top_k < spec.VOCAB):
        floor = tl.where(top_k <= spec.BLOCK, lowest_lane_max, NEG_INF)
        value = search(row, floor, top_k.to(tl.float32), spec, False)
        total, above, ties = count_around(row, value, spec)
        kept = top_k - above
        total += kept * tl.exp(score_of(value, row))
    elif top_p < 1.0:
        total, above, ties = count_around(row, value, spec)
    if top_p < 1.0:
        # All the tokens below this together weigh less than top-p leaves out.
        floor = row.row_max + row.temperature * (tl.log((1.0 - top_p) / spec.VOCAB) - 1.0)
        floor = _value_at(_ordinal_of(tl.maximum(floor, -3e38), spec) - 1, spec)
        nucleus = search(row, tl.maximum(floor, value), top_p * total, spec, True)
        weight, above, ties = count_around(row, nucleus, spec)
        needed = tl.maximum(top_p * total - weight, 0.0) / tl.maximum(
            tl.exp(score_of(nucleus, row)), 1e-30
        )
        kept = tl.minimum(tl.maximum(tl.ceil(needed), 1.0), tl.where(nucleus == value, kept, ties))
        value = nucleus
    return Cutoff(value, kept, ties)
