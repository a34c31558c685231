"""Device code for the online softmax: the inner loop that every forward kernel shares."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.keys import (
    Keys,
    describe,
    load_described,
    load_tiles,
    look_up_pages,
    tile_spans,
)
from fusedops.attention.kernels.operands import Operands, Rows, Sizes, Spec, load_heads, times_scale
from fusedops.attention.kernels.scores import (
    NEG_INF,
    Scoring,
    score_to_log2,
    scores_of,
    scoring_of,
)
from fusedops.runtime.tiles import load_vector


class Softmax(NamedTuple):
    """`sums` and `total` are sums over the keys so far, weighted by exp(score - peak)."""

    sums: tl.tensor
    total: tl.tensor
    peak: tl.tensor


@triton.jit
def attend_to_tiles(
    state: Softmax, q: tl.tensor, operands: Operands, keys: Keys, scoring: Scoring,
    first_tile: tl.tensor, end_tile: tl.tensor, spec: Spec, MASKED: tl.constexpr,
) -> Softmax:
    sums, total, peak = state
    to_log2 = score_to_log2(scoring, spec)
    # Page ids are fetched one tile ahead. Fetched in step, they would cost a pipeline stage and
    # leave K and V single-buffered.
    pages = look_up_pages(keys, first_tile, spec)
    IS_DESCRIBED: tl.constexpr = spec.TMA and not MASKED
    if IS_DESCRIBED:
        k_tiles = describe(keys.k, keys, spec, spec.HEAD_DIM, spec.BLOCK_HEAD)
        v_tiles = describe(keys.v, keys, spec, spec.VALUE_DIM, spec.BLOCK_VALUE)
    for tile in range(first_tile, end_tile):
        if IS_DESCRIBED:
            k = load_described(k_tiles, pages, tile, spec).to(q.dtype)
            v = load_described(v_tiles, pages, tile, spec).to(q.dtype)
        else:
            k, v = load_tiles(keys, pages, tile, spec, q.dtype, MASKED)
        pages = look_up_pages(keys, tile + 1, spec)
        products = tl.dot(q, tl.trans(k), input_precision=spec.PRECISION)
        scores, _ = scores_of(products, operands, scoring, tile, spec, 1, MASKED)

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
        sums = tl.dot(weights.to(q.dtype), v, sums * decay[:, None], input_precision=spec.PRECISION)
        peak = new_peak
    return Softmax(sums, total, peak)


@triton.jit
def attend(
    operands: Operands, sizes: Sizes, rows: Rows, kv_head: tl.tensor, keys: Keys,
    first_common: tl.tensor, end_common: tl.tensor, has_sink: tl.tensor, spec: Spec,
) -> tl.tuple:
    """Each row's output and log-sum-exp over `keys`. A row that sees nothing gets 0 and -inf.

    Every row sees the keys in [first_common, end_common), so those need no mask.
    """
    q = load_heads(operands.q, rows, spec.HEAD_DIM, spec.BLOCK_HEAD)
    scoring = scoring_of(operands, sizes, rows, kv_head, keys.end, spec)
    state = Softmax(
        tl.zeros((spec.BLOCK_ROWS, spec.BLOCK_VALUE), tl.float32),
        tl.zeros((spec.BLOCK_ROWS,), tl.float32),
        tl.full((spec.BLOCK_ROWS,), NEG_INF, tl.float32),
    )
    first, first_whole, end_whole, end = tile_spans(
        keys.first, keys.end, first_common, end_common, spec.BLOCK_KEYS, spec.HAS_LEFT
    )
    if spec.HAS_LEFT:
        state = attend_to_tiles(state, q, operands, keys, scoring, first, first_whole, spec, True)
    state = attend_to_tiles(state, q, operands, keys, scoring, first_whole, end_whole, spec, False)
    state = attend_to_tiles(state, q, operands, keys, scoring, end_whole, end, spec, True)

    sums, total, peak = state
    if spec.RAW_SCORES:
        peak *= scoring.scale
    share = 1.0
    if operands.sinks is not None:
        sinks = tl.where(has_sink, load_vector(operands.sinks, rows.heads, rows.is_real), NEG_INF)
        shift = tl.maximum(peak, sinks)
        shift = tl.where(shift == NEG_INF, 0.0, shift)
        share = tl.exp(peak - shift)
        total = total * share + tl.exp(sinks - shift)
        peak = shift
    share = times_scale(tl.where(total == 0.0, 0.0, share / total), operands.v_scale, kv_head)
    return sums * share[:, None], peak + tl.log(total)
