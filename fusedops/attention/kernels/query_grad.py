"""The queries' gradient, and the two numbers a row that the keys' gradient needs."""

import triton
import triton.language as tl

from fusedops.attention.kernels.keys import Keys, keys_of, load_tiles, look_up_pages, tile_spans
from fusedops.attention.kernels.operands import (
    Operands,
    Sizes,
    Spec,
    flat_rows,
    load_heads,
    store_rows,
    times_scale,
)
from fusedops.attention.kernels.scores import (
    NEG_INF,
    Scoring,
    recomputed_weights,
    scores_of,
    scoring_of,
    shift_of,
)
from fusedops.attention.kernels.sequences import find_query_tile, keys_of_tile, rows_of
from fusedops.runtime.tiles import load_vector


@triton.jit
def add_tiles(
    sums: tl.tensor, row_data: tl.tuple, operands: Operands, keys: Keys, scoring: Scoring,
    first_tile: tl.tensor, end_tile: tl.tensor, spec: Spec,
    MASKED: tl.constexpr,
) -> tl.tensor:
    q, grad_out, shift, baseline, value_scale = row_data
    pages = look_up_pages(keys, first_tile, spec)
    for tile in range(first_tile, end_tile):
        k, v = load_tiles(keys, pages, tile, spec, q.dtype, MASKED)
        pages = look_up_pages(keys, tile + 1, spec)
        products = tl.dot(q, tl.trans(k), input_precision=spec.PRECISION)
        grad_weights = tl.dot(grad_out, tl.trans(v), input_precision=spec.PRECISION)
        scores, derivative = scores_of(products, operands, scoring, tile, spec, 1, MASKED)
        weights = recomputed_weights(scores, shift[:, None], scoring, spec, q.dtype)
        grad_scores = weights * (grad_weights * value_scale - baseline[:, None]) * derivative
        sums = tl.dot(grad_scores.to(q.dtype), k, sums, input_precision=spec.PRECISION)
    return sums


@triton.jit(do_not_specialize=Sizes._fields)
def attention_query_grad_kernel(
    grad_q: tl.tensor, shifts: tl.tensor, baselines: tl.tensor, sink_terms: tl.tensor,
    out: tl.tuple, lse: tl.tensor, grad_out: tl.tuple, grad_lse: tl.tensor,
    operands: Operands, spec: Spec,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, left: tl.tensor, right: tl.tensor,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, left, right)
    sequence, first_row, kv_head = find_query_tile(operands, sizes, spec)
    if first_row >= sequence.len_q * spec.GROUP:
        return
    rows = rows_of(sequence, first_row, kv_head, spec)
    places = flat_rows(rows, spec)
    grads = load_heads(grad_out, rows, spec.VALUE_DIM, spec.BLOCK_VALUE)
    outputs = load_heads(out, rows, spec.VALUE_DIM, spec.BLOCK_VALUE)
    row_lse = tl.load(lse + places, rows.is_real, other=NEG_INF)

    # A weight is exp(score - lse), and a score's gradient is its weight times (the weight's
    # gradient - baseline). An empty row's shift makes every weight zero.
    is_empty = row_lse == NEG_INF
    shift = tl.where(is_empty, float("inf"), shift_of(row_lse, operands.q[0].dtype.element_ty))
    baseline = tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), axis=1)
    baseline = tl.where(is_empty, 0.0, baseline - tl.load(grad_lse + places, rows.is_real, other=0))
    tl.store(shifts + places, shift, rows.is_real)
    tl.store(baselines + places, baseline, rows.is_real)
    if operands.sinks is not None:
        sink_weights = tl.exp(load_vector(operands.sinks, rows.heads, rows.is_real) - row_lse)
        terms = tl.where(is_empty, 0.0, -sink_weights * baseline)
        tl.store(sink_terms + places, terms, rows.is_real)

    first_key, end_key, first_common, end_common = keys_of_tile(sequence, first_row, sizes, spec)
    keys = keys_of(operands, sizes, sequence.number, sequence.k_start, kv_head, first_key, end_key)
    scoring = scoring_of(operands, sizes, rows, kv_head, end_key, spec)
    q = load_heads(operands.q, rows, spec.HEAD_DIM, spec.BLOCK_HEAD)
    data = (q, grads, shift, baseline, times_scale(1.0, operands.v_scale, kv_head))
    first, first_whole, end_whole, end = tile_spans(
        first_key, end_key, first_common, end_common, spec.BLOCK_KEYS, spec.HAS_LEFT
    )
    sums = tl.zeros((spec.BLOCK_ROWS, spec.BLOCK_HEAD), tl.float32)
    if spec.HAS_LEFT:
        sums = add_tiles(sums, data, operands, keys, scoring, first, first_whole, spec, True)
    sums = add_tiles(sums, data, operands, keys, scoring, first_whole, end_whole, spec, False)
    sums = add_tiles(sums, data, operands, keys, scoring, end_whole, end, spec, True)
    store_rows(grad_q, places, rows.is_real, sums * scoring.scale, spec.HEAD_DIM)
