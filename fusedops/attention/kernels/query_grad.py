"""Attention backward's first kernel: dQ, and each row's lse and delta for the dK/dV kernel.

With P = exp(S - lse) and delta = rowsum(O * dO) - d_lse, the scores' gradient is
dS = P * (dP - delta), where dP = dO @ V^T. Then dQ = dS @ K.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.kv_tiles import KvView, load_kv, load_page_ids, view_kv
from fusedops.attention.kernels.operands import (
    Operands,
    Sizes,
    Spec,
    apply_kv_scale,
    flat_rows,
    load_heads,
    store_rows,
)
from fusedops.attention.kernels.scores import (
    NEG_INF,
    ScoreParams,
    compute_scores,
    load_score_params,
    lse_for_backward,
    recompute_p,
)
from fusedops.attention.kernels.varlen import (
    block_ranges,
    find_query_tile,
    keys_of_tile,
    rows_of_tile,
)
from fusedops.runtime.tiles import load_vector


class QueryTile(NamedTuple):
    """What stays in registers while the keys stream past."""

    q: tl.tensor  # [BLOCK_M, BLOCK_D]
    do: tl.tensor  # [BLOCK_M, BLOCK_DV]
    lse: tl.tensor  # [BLOCK_M]
    delta: tl.tensor  # [BLOCK_M]
    v_scale: tl.tensor


@triton.jit
def accumulate_dq(
    dq: tl.tensor, tile: QueryTile, operands: Operands, kv: KvView, params: ScoreParams,
    first_block: tl.tensor, end_block: tl.tensor, spec: Spec, MASKED: tl.constexpr,
) -> tl.tensor:
    q, do, lse, delta, v_scale = tile
    page_ids = load_page_ids(kv, first_block, spec)
    for n_block in range(first_block, end_block):
        k, v = load_kv(kv, page_ids, n_block, spec, q.dtype, MASKED)
        page_ids = load_page_ids(kv, n_block + 1, spec)
        qk = tl.dot(q, tl.trans(k), input_precision=spec.PRECISION)  # [BLOCK_M, BLOCK_N]
        dp = tl.dot(do, tl.trans(v), input_precision=spec.PRECISION)  # [BLOCK_M, BLOCK_N]
        scores, d_softcap = compute_scores(qk, operands, params, n_block, spec, 1, MASKED)
        p = recompute_p(scores, lse[:, None], params, spec, q.dtype)
        ds = p * (dp * v_scale - delta[:, None]) * d_softcap
        dq = tl.dot(ds.to(q.dtype), k, dq, input_precision=spec.PRECISION)  # [BLOCK_M, BLOCK_D]
    return dq


@triton.jit
def row_dot(do: tl.tensor, o: tl.tensor, spec: Spec) -> tl.tensor:
    """rowsum(dO * O) in fp32."""
    if o.dtype == tl.float32:
        # By the same GEMM as dP, so that their rounding cancels where one key has all the weight.
        all_pairs = tl.dot(do, tl.trans(o), input_precision=spec.PRECISION)  # [BLOCK_M, BLOCK_M]
        offs_m = tl.arange(0, spec.BLOCK_M)
        terms = tl.where(offs_m[:, None] == offs_m[None, :], all_pairs, 0.0)
    else:
        terms = o.to(tl.float32) * do.to(tl.float32)
    return tl.sum(terms, axis=1)


@triton.jit(do_not_specialize=Sizes._fields)
def attention_query_grad_kernel(
    grad_q: tl.tensor, saved_lse: tl.tensor, saved_delta: tl.tensor, sink_terms: tl.tensor,
    out: tl.tuple, lse: tl.tensor, grad_out: tl.tuple, grad_lse: tl.tensor,
    operands: Operands, spec: Spec,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    seq, first_row, kv_head = find_query_tile(operands, sizes, spec)
    if first_row >= seq.seqlen_q * spec.GQA_GROUP:
        return
    rows = rows_of_tile(seq, first_row, kv_head, spec)
    offs_m = flat_rows(rows, spec)
    do = load_heads(grad_out, rows, spec.HEAD_DIM_V, spec.BLOCK_DV)  # [BLOCK_M, BLOCK_DV]
    o = load_heads(out, rows, spec.HEAD_DIM_V, spec.BLOCK_DV)
    row_lse = tl.load(lse + offs_m, rows.mask, other=NEG_INF)  # [BLOCK_M]

    # An lse of +inf makes P zero in a row that sees no key.
    is_empty = row_lse == NEG_INF
    safe_lse = tl.where(is_empty, float("inf"), lse_for_backward(row_lse, o.dtype))
    delta = row_dot(do, o, spec)
    delta = tl.where(is_empty, 0.0, delta - tl.load(grad_lse + offs_m, rows.mask, other=0))
    tl.store(saved_lse + offs_m, safe_lse, rows.mask)
    tl.store(saved_delta + offs_m, delta, rows.mask)
    if operands.sinks is not None:
        p_sink = tl.exp(load_vector(operands.sinks, rows.heads, rows.mask) - row_lse)
        terms = tl.where(is_empty, 0.0, -p_sink * delta)
        tl.store(sink_terms + offs_m, terms, rows.mask)

    first_key, end_key, first_unmasked, end_unmasked = keys_of_tile(seq, first_row, sizes, spec)
    kv = view_kv(operands, sizes, seq.idx, seq.k_start, kv_head, first_key, end_key)
    params = load_score_params(operands, sizes, rows, kv_head, end_key, spec)
    q = load_heads(operands.q, rows, spec.HEAD_DIM, spec.BLOCK_D)
    tile = QueryTile(q, do, safe_lse, delta, apply_kv_scale(1.0, operands.v_scale, kv_head))
    first, first_full, end_full, end = block_ranges(
        first_key, end_key, first_unmasked, end_unmasked, spec.BLOCK_N, spec.SLIDING_WINDOW
    )
    dq = tl.zeros((spec.BLOCK_M, spec.BLOCK_D), tl.float32)
    if spec.SLIDING_WINDOW:
        dq = accumulate_dq(dq, tile, operands, kv, params, first, first_full, spec, MASKED=True)
    dq = accumulate_dq(dq, tile, operands, kv, params, first_full, end_full, spec, MASKED=False)
    dq = accumulate_dq(dq, tile, operands, kv, params, end_full, end, spec, MASKED=True)
    store_rows(grad_q, offs_m, rows.mask, dq * params.scale, spec.HEAD_DIM)
