"""dQ = dS @ K on its own, with no atomics: a program holds a tile of dQ while K and V stream past.

It runs when the dK/dV kernel doesn't add up dQ as well. delta.py defines dS.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.backward_configs import query_grad_config
from fusedops.attention.call import AttentionCall
from fusedops.attention.kernels.backward.delta import RowInputs
from fusedops.attention.kernels.common.head_tiles import (
    dot_accumulate,
    dot_transposed,
    scale_tile,
    store_rows,
    zero_tile,
)
from fusedops.attention.kernels.common.kv_tiles import (
    KvView,
    block_keys,
    load_kv,
    load_page_ids,
    view_kv,
)
from fusedops.attention.kernels.common.operands import (
    Operands,
    Rows,
    Sizes,
    Spec,
    apply_kv_scale,
    flat_rows,
    load_heads,
    operands_of,
    spec_for,
)
from fusedops.attention.kernels.common.scores import (
    ScoreParams,
    compute_scores,
    load_score_params,
    recompute_p,
)
from fusedops.attention.kernels.common.varlen import (
    block_ranges,
    count_tiles,
    describe_rows,
    find_query_tile,
    keys_of_tile,
)
from fusedops.attention.tiling import head_class
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.tiles import load_vector


class QueryTile(NamedTuple):
    """What stays on the SM while the keys stream past."""

    q: tl.tuple  # [BLOCK_M, D]
    do: tl.tuple  # [BLOCK_M, Dv]
    lse: tl.tensor  # [BLOCK_M]
    delta: tl.tensor  # [BLOCK_M]
    v_scale: tl.tensor


@triton.jit
def score_grads(
    tile: QueryTile, k: tl.tuple, v: tl.tuple, operands: Operands, params: ScoreParams,
    n_block: tl.tensor, spec: Spec, MASKED: tl.constexpr,
) -> tl.tuple:
    """The scores' gradient dS [BLOCK_M, BLOCK_N], and the softcap's derivative."""
    q, do, lse, delta, v_scale = tile
    qk = dot_transposed(q, k, spec.PRECISION)
    dp = dot_transposed(do, v, spec.PRECISION)
    keys = block_keys(n_block, spec)
    scores, d_softcap = compute_scores(qk, operands, params, keys, spec, 1, MASKED)
    p = recompute_p(scores, lse[:, None], params, spec, q[0].dtype)
    return p * (dp * v_scale - delta[:, None]), d_softcap


@triton.jit
def sink_score_grads(tile: QueryTile, rows: Rows, operands: Operands) -> tl.tensor:
    """The gradient [BLOCK_M] of an attention sink's score. A sink has no value, so its dP is 0."""
    return -tl.exp(load_vector(operands.sinks, rows.heads, rows.mask) - tile.lse) * tile.delta


@triton.jit
def refine_delta(
    tile: QueryTile, grad_lse: tl.tensor, rows: Rows, operands: Operands, kv: KvView,
    params: ScoreParams, first_block: tl.tensor, end_block: tl.tensor, spec: Spec,
) -> QueryTile:
    """Recompute the softmax backward's row term, delta, so that each row of dS sums to d_lse.

    Delta then rounds as dP does, so that the errors cancel where one key has most of the weight.
    """
    q, do, lse, delta, v_scale = tile
    sums = tl.zeros_like(delta)
    # Pipelined, this loop would make wide heads spill.
    for n_block in tl.range(first_block, end_block, num_stages=1):
        k, v = load_kv(kv, load_page_ids(kv, n_block, spec), n_block, spec, tl.float32, True)
        sums += tl.sum(score_grads(tile, k, v, operands, params, n_block, spec, True)[0], axis=1)
    if operands.sinks is not None:
        sums += sink_score_grads(tile, rows, operands)
    has_keys = lse != float("inf")
    delta += sums - tl.load(grad_lse + flat_rows(rows, spec), has_keys, other=0.0)
    return QueryTile(q, do, lse, delta, v_scale)


@triton.jit
def accumulate_dq(
    dq: tl.tuple, tile: QueryTile, operands: Operands, kv: KvView, params: ScoreParams,
    first_block: tl.tensor, end_block: tl.tensor, spec: Spec, MASKED: tl.constexpr,
) -> tl.tuple:
    dtype: tl.constexpr = tile.q[0].dtype
    page_ids = load_page_ids(kv, first_block, spec)
    for n_block in range(first_block, end_block):
        k, v = load_kv(kv, page_ids, n_block, spec, dtype, MASKED)
        page_ids = load_page_ids(kv, n_block + 1, spec)
        ds, d_softcap = score_grads(tile, k, v, operands, params, n_block, spec, MASKED)
        dq = dot_accumulate(dq, ds * d_softcap, k, spec.PRECISION)  # [BLOCK_M, D]
    return dq


@triton.jit(do_not_specialize=Sizes._fields)
def attention_query_grad_kernel(
    grad_q: tl.tensor, inputs: RowInputs, grad_lse: tl.tensor | None,
    refined_delta: tl.tensor | None, sink_terms: tl.tensor | None, operands: Operands, spec: Spec,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    seq, first_row, kv_head = find_query_tile(operands, sizes, spec)
    if first_row >= seq.seqlen_q * spec.GQA_GROUP:
        return
    rows = describe_rows(seq, first_row + tl.arange(0, spec.BLOCK_M), kv_head, spec)
    offs_m = flat_rows(rows, spec)
    tile = QueryTile(
        load_heads(operands.q, rows, spec.HEAD_DIM),
        load_heads(inputs.grad_out, rows, spec.HEAD_DIM_V),
        tl.load(inputs.lse + offs_m, rows.mask, other=float("inf")),
        tl.load(inputs.delta + offs_m, rows.mask, other=0.0),
        apply_kv_scale(1.0, operands.v_scale, kv_head),
    )
    first_key, end_key, first_unmasked, end_unmasked = keys_of_tile(seq, first_row, sizes, spec)
    kv = view_kv(operands, sizes, seq.idx, seq.k_start, kv_head, first_key, end_key)
    params = load_score_params(operands, sizes, rows, kv_head, end_key, spec)
    first, first_full, end_full, end = block_ranges(
        first_key, end_key, first_unmasked, end_unmasked, spec.BLOCK_N, spec.SLIDING_WINDOW
    )
    if refined_delta is not None:
        tile = refine_delta(tile, grad_lse, rows, operands, kv, params, first, end, spec)
    dq = zero_tile(spec.BLOCK_M, spec.HEAD_DIM)
    if spec.SLIDING_WINDOW:
        dq = accumulate_dq(dq, tile, operands, kv, params, first, first_full, spec, MASKED=True)
    dq = accumulate_dq(dq, tile, operands, kv, params, first_full, end_full, spec, MASKED=False)
    dq = accumulate_dq(dq, tile, operands, kv, params, end_full, end, spec, MASKED=True)
    store_rows(grad_q, offs_m, rows.mask, scale_tile(dq, params.scale), spec.HEAD_DIM)
    if refined_delta is not None:
        # These stores come last because, ahead of the loops, they make the widest heads spill.
        tl.store(refined_delta + offs_m, tile.delta, rows.mask)
        if operands.sinks is not None:
            terms = sink_score_grads(tile, rows, operands)
            tl.store(sink_terms + offs_m, terms, rows.mask)


def query_grad(
    call: AttentionCall, inputs: RowInputs, grad_lse: Tensor, sink_terms: Tensor
) -> tuple[Tensor, RowInputs]:
    """Launch the dQ kernel. Return dQ, and the row inputs for the dK/dV kernel.

    In fp32 without TF32, those have a refined delta, and `sink_terms` is overwritten to match.
    """
    operands, sizes = operands_of(call)
    q, kv_heads = call.q, call.k.shape[-2]
    grad_q = q.new_empty(q.shape)
    config = query_grad_config(*head_class(call), device_facts(q))
    num_rows = len(q) * (q.shape[1] // kv_heads)
    # With narrower operands, delta's rounding is not worth a second pass over the keys.
    refines = q.dtype == torch.float32 and dot_precision(q.dtype) == "ieee"
    delta = torch.empty_like(inputs.delta) if refines else inputs.delta
    refinement = (grad_lse.contiguous(), delta, sink_terms) if refines else (None, None, None)
    launch(
        attention_query_grad_kernel,
        (count_tiles(num_rows, call.batch, config.block_m) * kv_heads,),
        grad_q, inputs, *refinement, operands, spec_for(call, config), *sizes,
        **gemm_options(config),
    )
    return grad_q, inputs._replace(delta=delta)
