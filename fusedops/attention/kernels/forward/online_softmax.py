"""FlashAttention's inner loop, which every forward kernel shares."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.common.fp8_cache import even_and_odd, scale_to_fp16
from fusedops.attention.kernels.common.head_tiles import (
    dot_accumulate,
    dot_transposed,
    scale_tile,
    zero_tile,
)
from fusedops.attention.kernels.common.kv_tiles import (
    KvView,
    block_keys,
    load_by_tma,
    load_kv,
    load_page_ids,
    make_tma_descriptors,
    may_read,
)
from fusedops.attention.kernels.common.operands import (
    Operands,
    Rows,
    Sizes,
    Spec,
    apply_kv_scale,
    load_heads,
)
from fusedops.attention.kernels.common.scores import (
    NEG_INF,
    ScoreParams,
    compute_scores,
    load_score_params,
    scale_log2,
)
from fusedops.attention.kernels.common.varlen import block_ranges
from fusedops.runtime.tiles import load_vector


class Softmax(NamedTuple):
    """The online softmax over the keys so far, with P = exp(score - row_max)."""

    row_sum: tl.tensor  # [BLOCK_M], the sum of P
    row_max: tl.tensor  # [BLOCK_M]


@triton.jit
def rescale(
    old_max: tl.tensor, scores: tl.tensor, to_log2: tl.tensor, dtype: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Take in a tile of scores. Return the new max, P, and the factor for the sums so far."""
    row_max = tl.maximum(old_max, tl.max(scores, axis=1))  # [BLOCK_M]
    safe_max = row_max
    if MASKED:
        # A row that has seen no key yet would compute -inf - -inf.
        safe_max = tl.where(row_max == NEG_INF, 0.0, row_max)
    if dtype == tl.float32:
        p = tl.exp2((scores - safe_max[:, None]) * to_log2)  # [BLOCK_M, BLOCK_N]
    else:
        # One FMA per score. Its rounding error is far below 16-bit precision.
        p = tl.exp2(scores * to_log2 - (safe_max * to_log2)[:, None])
    return row_max, p, tl.exp2((old_max - safe_max) * to_log2)


@triton.jit
def load_sinks(operands: Operands, rows: Rows, has_sink: tl.tensor) -> tl.tensor:
    return tl.where(has_sink, load_vector(operands.sinks, rows.heads, rows.mask), NEG_INF)


@triton.jit
def finish_softmax(
    softmax: Softmax, sinks: tl.tensor | None, scale: tl.tensor, spec: Spec
) -> tl.tuple:
    """The factor that turns `acc` into the output, and the lse. With no key they are 0 and -inf."""
    row_sum, row_max = softmax
    if spec.FOLD_SCALE:
        row_max *= scale
    alpha = 1.0
    if sinks is not None:
        # A sink is one more score, which has no value.
        new_max = tl.maximum(row_max, sinks)
        new_max = tl.where(new_max == NEG_INF, 0.0, new_max)
        alpha = tl.exp(row_max - new_max)
        row_sum = row_sum * alpha + tl.exp(sinks - new_max)
        row_max = new_max
    return tl.where(row_sum == 0.0, 0.0, alpha / row_sum), row_max + tl.log(row_sum)


class Queries(NamedTuple):
    tile: tl.tuple  # [BLOCK_M, D]
    scale: tl.tensor  # [BLOCK_M, 1] or 1: Q is tile * scale


@triton.jit
def load_queries(operands: Operands, rows: Rows, spec: Spec) -> Queries:
    """Q, in the form that the GEMM with this cache takes."""
    q, scale = load_heads(operands.q, rows, spec.HEAD_DIM), 1.0
    if spec.ROPE_DIM:
        q += load_heads(operands.q_rope, rows, spec.ROPE_DIM)
    if operands.k[0].dtype.element_ty != q[0].dtype and q[0].dtype == tl.bfloat16:
        q, scale = scale_to_fp16(q)
    if spec.FP8_PAIRS != "":
        halves: tl.tuple = ()
        for i in tl.static_range(len(q)):
            halves += even_and_odd(q[i])
        q = halves
    return Queries(q, scale)


@triton.jit
def inner_loop(
    state: tl.tuple, q: Queries, operands: Operands, kv: KvView, descriptors: tl.tuple,
    params: ScoreParams, first_block: tl.tensor, end_block: tl.tensor, spec: Spec,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold the key blocks in [first_block, end_block) into `acc`, the sum of P @ V."""
    acc, softmax = state
    dtype: tl.constexpr = q.tile[0].dtype
    to_log2 = scale_log2(params, spec)
    # Page ids are fetched one block ahead. Fetched in step, they would cost a pipeline stage and
    # leave K and V single-buffered.
    page_ids = load_page_ids(kv, first_block, spec)
    # A page's unused slots may hold NaN, which a P of zero would not hide, and TMA has no mask.
    CLEARS_V: tl.constexpr = spec.TMA and MASKED and spec.PAGE_SIZE != 0
    for n_block in tl.range(first_block, end_block, num_stages=1 if CLEARS_V else None):
        if spec.TMA:
            k = load_by_tma(descriptors[0], kv, page_ids, n_block, spec, dtype)  # [BLOCK_N, D]
            v = load_by_tma(descriptors[1], kv, page_ids, n_block, spec, dtype)  # [BLOCK_N, Dv]
        else:
            k, v = load_kv(kv, page_ids, n_block, spec, dtype, MASKED)
        page_ids = load_page_ids(kv, n_block + 1, spec)
        qk = dot_transposed(q.tile, k, spec.PRECISION) * q.scale  # [BLOCK_M, BLOCK_N]
        keys = block_keys(n_block, spec)
        scores, _ = compute_scores(qk, operands, params, keys, spec, KEY_AXIS=1, MASKED=MASKED)
        row_max, p, alpha = rescale(softmax.row_max, scores, to_log2, dtype, MASKED)
        softmax = Softmax(softmax.row_sum * alpha + tl.sum(p, axis=1), row_max)
        if CLEARS_V:
            v = [tl.where(may_read(kv, keys, spec)[:, None], part, 0.0) for part in v]
        acc = dot_accumulate(scale_tile(acc, alpha[:, None]), p, v, spec.PRECISION)  # [BLOCK_M, Dv]
    return acc, softmax


@triton.jit
def attend(
    operands: Operands, sizes: Sizes, rows: Rows, kv_head: tl.tensor, kv: KvView,
    first_unmasked: tl.tensor, end_unmasked: tl.tensor, has_sink: tl.tensor, spec: Spec,
) -> tl.tuple:
    """Attention of a Q tile over `kv`: the output [BLOCK_M, Dv] and the lse [BLOCK_M].

    Every row sees the keys in [first_unmasked, end_unmasked), so those blocks skip the mask.
    """
    q = load_queries(operands, rows, spec)
    params = load_score_params(operands, sizes, rows, kv_head, kv.end, spec)
    tma: tl.tuple = ()
    if spec.TMA:
        tma = (
            make_tma_descriptors(kv.k, kv, spec, spec.HEAD_DIM),
            make_tma_descriptors(kv.v, kv, spec, spec.HEAD_DIM_V),
        )
    zeros = tl.zeros((spec.BLOCK_M,), tl.float32)
    acc = zero_tile(spec.BLOCK_M, spec.HEAD_DIM_V)
    if spec.FP8_PAIRS != "":
        acc = even_and_odd(acc[0])
    state = acc, Softmax(zeros, zeros + NEG_INF)
    first, first_full, end_full, end = block_ranges(
        kv.first, kv.end, first_unmasked, end_unmasked, spec.BLOCK_N, spec.SLIDING_WINDOW
    )
    # The window's left edge, the full blocks, and then the causal diagonal or the ragged end.
    if spec.SLIDING_WINDOW:
        state = inner_loop(state, q, operands, kv, tma, params, first, first_full, spec, True)
    state = inner_loop(state, q, operands, kv, tma, params, first_full, end_full, spec, False)
    acc, softmax = inner_loop(state, q, operands, kv, tma, params, end_full, end, spec, True)

    if spec.FP8_PAIRS != "":
        acc = (tl.interleave(acc[0], acc[1]),)
    sinks = None
    if operands.sinks is not None:
        sinks = load_sinks(operands, rows, has_sink)
    out_scale, lse = finish_softmax(softmax, sinks, params.scale, spec)
    return scale_tile(acc, apply_kv_scale(out_scale, operands.v_scale, kv_head)[:, None]), lse
