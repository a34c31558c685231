"""Device code for scores and the online softmax: the inner loop of attention."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.keys import Keys, load_tile, look_up_pages
from fusedops.attention.kernels.spec import Spec

LOG2_E = tl.constexpr(1.4426950408889634)
NEG_INF = tl.constexpr(float("-inf"))


class Scoring(NamedTuple):
    """How a tile's rows score keys. Each row sees the keys in [first_key, end_key)."""

    position: tl.tensor
    first_key: tl.tensor
    end_key: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor | None
    slopes: tl.tensor | None


class Softmax(NamedTuple):
    """`sums` and `total` are sums over the keys so far, weighted by exp(score - peak)."""

    sums: tl.tensor
    total: tl.tensor
    peak: tl.tensor


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the form with exp cancels, and the Taylor series takes over."""
    square = x * x
    series = -17.0 / 315.0 + square * (62.0 / 2835.0 - square * (1382.0 / 155925.0))
    series = x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0 + square * series))
    return tl.where(square < 0.16, series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0))


@triton.jit
def score_to_log2(scoring: Scoring, spec: Spec) -> tl.tensor:
    """What multiplies a score inside exp2. Raw scores leave their scale to this one product."""
    if spec.RAW_SCORES:
        factor = scoring.scale * LOG2_E
    else:
        factor = LOG2_E
    return factor


@triton.jit
def tile_scores(
    q: tl.tensor, k: tl.tensor, scoring: Scoring, tile: tl.tensor, spec: Spec, MASKED: tl.constexpr
) -> tl.tensor:
    scores = tl.dot(q, tl.trans(k), input_precision=spec.PRECISION)
    index = (tile * spec.BLOCK_KEYS + tl.arange(0, spec.BLOCK_KEYS))[None, :]
    if scoring.softcap is not None:
        scores = scoring.softcap * tanh(scores * (scoring.scale / scoring.softcap))
    elif not spec.RAW_SCORES:
        scores *= scoring.scale
    if scoring.slopes is not None:
        scores -= scoring.slopes[:, None] * tl.abs(scoring.position[:, None] - index)
    if MASKED:
        is_visible = index < scoring.end_key[:, None]
        if spec.HAS_LEFT:
            is_visible &= index >= scoring.first_key[:, None]
        scores = tl.where(is_visible, scores, NEG_INF)
    return scores


@triton.jit
def attend_to_tiles(
    state: Softmax, q: tl.tensor, keys: Keys, scoring: Scoring,
    first_tile: tl.tensor, end_tile: tl.tensor, spec: Spec, MASKED: tl.constexpr,
) -> Softmax:
    sums, total, peak = state
    to_log2 = score_to_log2(scoring, spec)
    # Page ids are fetched one tile ahead. Fetched in step, they would cost a pipeline stage and
    # leave K and V single-buffered.
    pages = look_up_pages(keys, first_tile, spec)
    for tile in range(first_tile, end_tile):
        k = load_tile(keys.k, keys, pages, tile, spec, spec.HEAD_DIM, spec.BLOCK_HEAD, MASKED)
        v = load_tile(keys.v, keys, pages, tile, spec, spec.VALUE_DIM, spec.BLOCK_VALUE, MASKED)
        pages = look_up_pages(keys, tile + 1, spec)
        scores = tile_scores(q, k.to(q.dtype), scoring, tile, spec, MASKED)

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        shift = new_peak
        if MASKED:
            shift = tl.where(new_peak == NEG_INF, 0.0, new_peak)
        if q.dtype == tl.float32:
            weights = tl.exp2((scores - shift[:, None]) * to_log2)
        else:
            # One FMA a score. Its rounding error is far below 16-bit precision.
            weights = tl.exp2(scores * to_log2 - (shift * to_log2)[:, None])
        decay = tl.exp2((peak - shift) * to_log2)
        total = total * decay + tl.sum(weights, axis=1)
        sums = tl.dot(
            weights.to(q.dtype), v.to(q.dtype), sums * decay[:, None],
            input_precision=spec.PRECISION,
        )
        peak = new_peak
    return Softmax(sums, total, peak)


@triton.jit
def attend(
    q: tl.tensor, keys: Keys, scoring: Scoring, first_common: tl.tensor, end_common: tl.tensor,
    spec: Spec,
) -> Softmax:
    """Attend to `keys`. Every row sees those in [first_common, end_common): they need no mask."""
    state = Softmax(
        tl.zeros((spec.BLOCK_ROWS, spec.BLOCK_VALUE), tl.float32),
        tl.zeros((spec.BLOCK_ROWS,), tl.float32),
        tl.full((spec.BLOCK_ROWS,), NEG_INF, tl.float32),
    )
    first_tile = keys.first // spec.BLOCK_KEYS
    end_tile = tl.where(keys.first < keys.end, tl.cdiv(keys.end, spec.BLOCK_KEYS), first_tile)
    first_whole = first_tile
    if spec.HAS_LEFT:
        first_whole = tl.cdiv(tl.maximum(first_common, keys.first), spec.BLOCK_KEYS)
        first_whole = tl.minimum(first_whole, end_tile)
        state = attend_to_tiles(state, q, keys, scoring, first_tile, first_whole, spec, True)
    end_whole = tl.maximum(tl.minimum(end_common, keys.end) // spec.BLOCK_KEYS, first_whole)
    state = attend_to_tiles(state, q, keys, scoring, first_whole, end_whole, spec, False)
    return attend_to_tiles(state, q, keys, scoring, end_whole, end_tile, spec, True)


@triton.jit
def finish(state: Softmax, scoring: Scoring, sinks: tl.tensor | None, spec: Spec) -> tl.tuple:
    """Each row's output and log-sum-exp. A row that saw nothing gets 0 and -inf."""
    peak = state.peak
    if spec.RAW_SCORES:
        peak *= scoring.scale
    total = state.total
    share = 1.0
    if sinks is not None:
        shift = tl.maximum(peak, sinks)
        shift = tl.where(shift == NEG_INF, 0.0, shift)
        share = tl.exp(peak - shift)
        total = total * share + tl.exp(sinks - shift)
        peak = shift
    out = state.sums * tl.where(total == 0.0, 0.0, share / total)[:, None]
    return out, peak + tl.log(total)
