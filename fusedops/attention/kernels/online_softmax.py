"""FlashAttention's inner loop, which every forward kernel shares."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.kv_tiles import (
    KvView,
    load_by_tma,
    load_kv,
    load_page_ids,
    make_tma_descriptor,
)
from fusedops.attention.kernels.operands import (
    Operands,
    Rows,
    Sizes,
    Spec,
    apply_kv_scale,
    load_heads,
)
from fusedops.attention.kernels.scores import (
    NEG_INF,
    ScoreParams,
    compute_scores,
    load_score_params,
    scale_log2,
)
from fusedops.attention.kernels.varlen import block_ranges
from fusedops.runtime.tiles import load_vector


class SoftmaxState(NamedTuple):
    """The online softmax over the keys so far, with P = exp(score - row_max)."""

    acc: tl.tensor  # [BLOCK_M, BLOCK_DV], the sum of P @ V
    row_sum: tl.tensor  # [BLOCK_M], the sum of P
    row_max: tl.tensor  # [BLOCK_M]


@triton.jit
def inner_loop(
    state: SoftmaxState, q: tl.tensor, operands: Operands, kv: KvView, params: ScoreParams,
    first_block: tl.tensor, end_block: tl.tensor, spec: Spec, MASKED: tl.constexpr,
) -> SoftmaxState:
    """Fold the key blocks in [first_block, end_block) into the softmax."""
    acc, row_sum, row_max = state
    to_log2 = scale_log2(params, spec)
    # Page ids are fetched one block ahead. Fetched in step, they would cost a pipeline stage and
    # leave K and V single-buffered.
    page_ids = load_page_ids(kv, first_block, spec)
    USE_TMA: tl.constexpr = spec.TMA and not MASKED
    if USE_TMA:
        k_desc = make_tma_descriptor(kv.k, kv, spec, spec.HEAD_DIM, spec.BLOCK_D)
        v_desc = make_tma_descriptor(kv.v, kv, spec, spec.HEAD_DIM_V, spec.BLOCK_DV)
    for n_block in range(first_block, end_block):
        if USE_TMA:
            k = load_by_tma(k_desc, page_ids, n_block, spec).to(q.dtype)  # [BLOCK_N, BLOCK_D]
            v = load_by_tma(v_desc, page_ids, n_block, spec).to(q.dtype)  # [BLOCK_N, BLOCK_DV]
        else:
            k, v = load_kv(kv, page_ids, n_block, spec, q.dtype, MASKED)
        page_ids = load_page_ids(kv, n_block + 1, spec)
        qk = tl.dot(q, tl.trans(k), input_precision=spec.PRECISION)  # [BLOCK_M, BLOCK_N]
        scores, _ = compute_scores(qk, operands, params, n_block, spec, KEY_AXIS=1, MASKED=MASKED)

        new_max = tl.maximum(row_max, tl.max(scores, axis=1))  # [BLOCK_M]
        safe_max = new_max
        if MASKED:
            # A row that has seen no key yet would compute -inf - -inf.
            safe_max = tl.where(new_max == NEG_INF, 0.0, new_max)
        if q.dtype == tl.float32:
            p = tl.exp2((scores - safe_max[:, None]) * to_log2)  # [BLOCK_M, BLOCK_N]
        else:
            # One FMA per score. Its rounding error is far below 16-bit precision.
            p = tl.exp2(scores * to_log2 - (safe_max * to_log2)[:, None])
        alpha = tl.exp2((row_max - safe_max) * to_log2)  # rescales what is already summed
        row_sum = row_sum * alpha + tl.sum(p, axis=1)
        acc = tl.dot(p.to(q.dtype), v, acc * alpha[:, None], input_precision=spec.PRECISION)
        row_max = new_max
    return SoftmaxState(acc, row_sum, row_max)


@triton.jit
def attend(
    operands: Operands, sizes: Sizes, rows: Rows, kv_head: tl.tensor, kv: KvView,
    first_unmasked: tl.tensor, end_unmasked: tl.tensor, has_sink: tl.tensor, spec: Spec,
) -> tl.tuple:
    """Attention of a Q tile over `kv`: the output [BLOCK_M, BLOCK_DV] and the lse [BLOCK_M].

    Every row sees the keys in [first_unmasked, end_unmasked), so those blocks skip the mask. A row
    that sees no key gets 0 and -inf.
    """
    q = load_heads(operands.q, rows, spec.HEAD_DIM, spec.BLOCK_D)  # [BLOCK_M, BLOCK_D]
    params = load_score_params(operands, sizes, rows, kv_head, kv.end, spec)
    state = SoftmaxState(
        tl.zeros((spec.BLOCK_M, spec.BLOCK_DV), tl.float32),
        tl.zeros((spec.BLOCK_M,), tl.float32),
        tl.full((spec.BLOCK_M,), NEG_INF, tl.float32),
    )
    first, first_full, end_full, end = block_ranges(
        kv.first, kv.end, first_unmasked, end_unmasked, spec.BLOCK_N, spec.SLIDING_WINDOW
    )
    # The window's left edge, the full blocks, and then the causal diagonal or the ragged end.
    if spec.SLIDING_WINDOW:
        state = inner_loop(state, q, operands, kv, params, first, first_full, spec, MASKED=True)
    state = inner_loop(state, q, operands, kv, params, first_full, end_full, spec, MASKED=False)
    state = inner_loop(state, q, operands, kv, params, end_full, end, spec, MASKED=True)

    acc, row_sum, row_max = state
    if spec.FOLD_SCALE:
        row_max *= params.scale
    alpha = 1.0
    if operands.sinks is not None:
        # A sink is one more score, which has no value.
        sinks = tl.where(has_sink, load_vector(operands.sinks, rows.heads, rows.mask), NEG_INF)
        new_max = tl.maximum(row_max, sinks)
        new_max = tl.where(new_max == NEG_INF, 0.0, new_max)
        alpha = tl.exp(row_max - new_max)
        row_sum = row_sum * alpha + tl.exp(sinks - new_max)
        row_max = new_max
    out_scale = tl.where(row_sum == 0.0, 0.0, alpha / row_sum)
    out_scale = apply_kv_scale(out_scale, operands.v_scale, kv_head)
    return acc * out_scale[:, None], row_max + tl.log(row_sum)
