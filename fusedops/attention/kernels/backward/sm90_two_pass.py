"""Hopper's deterministic backward: dK and dV in one kernel and dQ in another, with no atomics.

Unlike the portable kernels these take one query head at a time, so that TMA loads every tile. That
frees the registers for tiles twice as large. Their `spec` counts each query head as a KV head.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.backward_configs import TWO_PASS_TILES
from fusedops.attention.call import AttentionCall, AttentionGrads
from fusedops.attention.configs import AttentionConfig
from fusedops.attention.kernels.backward.key_grad import rows_that_see
from fusedops.attention.kernels.backward.launcher import sink_grad
from fusedops.attention.kernels.backward.sm90_tiles import prepare_row_tiles, row_tile_index
from fusedops.attention.kernels.common.head_tiles import store_rows
from fusedops.attention.kernels.common.kv_tiles import block_keys
from fusedops.attention.kernels.common.operands import (
    Operands,
    Sizes,
    Spec,
    flat_rows,
    operands_of,
    spec_for,
)
from fusedops.attention.kernels.common.scores import (
    NEG_INF,
    compute_scores,
    load_score_params,
    recompute_p,
)
from fusedops.attention.kernels.common.varlen import (
    block_ranges,
    count_tiles,
    describe_rows,
    find_query_tile,
    find_tile,
    keys_of_tile,
    load_sequence,
)
from fusedops.attention.tiling import head_splits_for, with_aligned_heads
from fusedops.runtime.arguments import constant
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.ragged_tma import load_ragged, triton_ragged_descriptor


class _Inputs(NamedTuple):
    call: AttentionCall
    grad_out: Tensor
    stats: Tensor


@triton.jit(do_not_specialize=Sizes._fields)
def attention_key_grad_tma_kernel(
    stats: tl.tensor, grads: tl.tuple,  # each [Tk, query heads / HEADS, D]: dK, dV or both
    q_desc: tl.tensor, do_desc: tl.tensor, k_desc: tl.tensor, v_desc: tl.tensor,
    operands: Operands, spec: Spec,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
    GQA_GROUP: tl.constexpr, HEADS: tl.constexpr,  # the query heads that one program sums over
    HAS_DK: tl.constexpr, HAS_DV: tl.constexpr,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    GRAD_HEADS: tl.constexpr = spec.KV_HEADS // HEADS
    index, grad_head = tl.program_id(0) // GRAD_HEADS, tl.program_id(0) % GRAD_HEADS
    seq_idx, start = find_tile(operands.key_lengths, batch, max_keys, index, 1, spec.BLOCK_N)
    seq = load_sequence(operands, sizes, seq_idx)
    if start >= seq.seqlen_k:
        return
    first_row, end_unmasked = rows_that_see(start, seq, sizes, spec)
    last_key = tl.minimum(start + spec.BLOCK_N, seq.seqlen_k) - 1
    first_unmasked, end_row = rows_that_see(last_key, seq, sizes, spec)
    first, first_full, end_full, end = block_ranges(
        first_row, tl.where(seq_idx < batch, end_row, 0), first_unmasked, end_unmasked,
        spec.BLOCK_M, True,
    )
    # Rows past the sequence need no mask: they read as zeros, and their lse is +inf.
    bounds = first, first_full, end_full if spec.SLIDING_WINDOW else end, end

    k_end, q_end = seq.k_start + seq.seqlen_k, seq.q_start + seq.seqlen_q
    kv_head, keys = grad_head * HEADS // GQA_GROUP, start + tl.arange(0, spec.BLOCK_N)
    k = load_ragged(k_desc, k_end, seq.seqlen_k - start, kv_head)  # [BLOCK_N, D]
    if HAS_DK:
        v = load_ragged(v_desc, k_end, seq.seqlen_k - start, kv_head)  # [BLOCK_N, D]
    dk = tl.zeros((spec.BLOCK_N, spec.HEAD_DIM), tl.float32)
    dv = tl.zeros((spec.BLOCK_N, spec.HEAD_DIM), tl.float32)
    lanes = tl.arange(0, spec.BLOCK_M)
    # In these cases wgmma descriptors that were hoisted out of the loop would spill.
    IS_CROWDED: tl.constexpr = spec.HEAD_DIM > 128 or not spec.FOLD_SCALE
    # The causal diagonal, the rows that see every key, and a window's edge.
    for part in tl.static_range(3 if spec.SLIDING_WINDOW else 2):
        # From the last row, where neighbouring programs start too, so that they share tiles in L2.
        for step in tl.range((bounds[part + 1] - bounds[part]) * HEADS, disable_licm=IS_CROWDED):
            m_block = bounds[part + 1] - 1 - (step.to(tl.uint32) // HEADS).to(tl.int32)
            head = grad_head * HEADS + (step.to(tl.uint32) % HEADS).to(tl.int32)
            rows_left = seq.seqlen_q - m_block * spec.BLOCK_M
            q = load_ragged(q_desc, q_end, rows_left, head)  # [BLOCK_M, D]
            do = load_ragged(do_desc, q_end, rows_left, head)  # [BLOCK_M, D]
            tile = row_tile_index(seq, m_block, head, spec.KV_HEADS, spec.BLOCK_M)
            pointers = stats + tile.to(tl.int64) * (2 * spec.BLOCK_M) + lanes
            lse, minus_delta = tl.load(pointers), tl.load(pointers + spec.BLOCK_M)  # [BLOCK_M]
            rows = describe_rows(seq, m_block * spec.BLOCK_M + lanes, head, spec)
            params = load_score_params(operands, sizes, rows, head, seq.seqlen_k, spec)

            kq = tl.dot(k, q.T)  # [BLOCK_N, BLOCK_M]
            if HAS_DK:
                dp = tl.dot(v, do.T)  # [BLOCK_N, BLOCK_M]
            scores, d_softcap = compute_scores(kq, operands, params, keys, spec, 0, False)
            if part != 1:
                # By key and not by row, which takes fewer registers: a thread has two keys.
                first_rows, end_rows = rows_that_see(keys[:, None], seq, sizes, spec)
                is_visible = lanes[None, :] >= first_rows - m_block * spec.BLOCK_M
                if spec.SLIDING_WINDOW:
                    is_visible &= lanes[None, :] < end_rows - m_block * spec.BLOCK_M
                scores = tl.where(is_visible, scores, NEG_INF)
            p = recompute_p(scores, lse[None, :], params, spec, k.dtype)
            if HAS_DV:
                dv = tl.dot(p.to(k.dtype), do, dv)
            if HAS_DK:
                dk = tl.dot((p * (dp + minus_delta[None, :]) * d_softcap).to(k.dtype), q, dk)

    grad_rows = (seq.k_start + keys).to(tl.int64) * GRAD_HEADS + grad_head
    if HAS_DK:
        store_rows(grads[0], grad_rows, keys < seq.seqlen_k, (dk * operands.scale,), spec.HEAD_DIM)
    if HAS_DV:
        store_rows(grads[HAS_DK], grad_rows, keys < seq.seqlen_k, (dv,), spec.HEAD_DIM)


@triton.jit(do_not_specialize=Sizes._fields)
def attention_query_grad_tma_kernel(
    stats: tl.tensor, grad_q: tl.tensor,
    q_desc: tl.tensor, do_desc: tl.tensor, k_desc: tl.tensor, v_desc: tl.tensor,
    operands: Operands, spec: Spec,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
    GQA_GROUP: tl.constexpr, STATS_ROWS: tl.constexpr,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    seq, first_row, head = find_query_tile(operands, sizes, spec)
    if first_row >= seq.seqlen_q:
        return
    k_end, q_end = seq.k_start + seq.seqlen_k, seq.q_start + seq.seqlen_q
    q = load_ragged(q_desc, q_end, seq.seqlen_q - first_row, head)  # [BLOCK_M, D]
    do = load_ragged(do_desc, q_end, seq.seqlen_q - first_row, head)  # [BLOCK_M, D]
    offs_m = first_row + tl.arange(0, spec.BLOCK_M)
    rows = describe_rows(seq, offs_m, head, spec)
    tiles = row_tile_index(seq, offs_m // STATS_ROWS, head, spec.KV_HEADS, STATS_ROWS)
    pointers = stats + tiles.to(tl.int64) * (2 * STATS_ROWS) + offs_m % STATS_ROWS
    lse = tl.load(pointers, rows.mask, other=float("inf"))
    minus_delta = tl.load(pointers + STATS_ROWS, rows.mask, other=0.0)

    first_key, end_key, first_unmasked, end_unmasked = keys_of_tile(seq, first_row, sizes, spec)
    params = load_score_params(operands, sizes, rows, head, end_key, spec)
    bounds = block_ranges(
        first_key, end_key, first_unmasked, end_unmasked, spec.BLOCK_N, spec.SLIDING_WINDOW
    )
    dq = tl.zeros((spec.BLOCK_M, spec.HEAD_DIM), tl.float32)
    # A window's edge, the keys that every row sees, and the causal diagonal or a ragged end.
    for part in tl.static_range(0 if spec.SLIDING_WINDOW else 1, 3):
        for n_block in tl.range(bounds[part], bounds[part + 1], disable_licm=spec.HEAD_DIM > 128):
            keys_left = seq.seqlen_k - n_block * spec.BLOCK_N
            k = load_ragged(k_desc, k_end, keys_left, head // GQA_GROUP)  # [BLOCK_N, D]
            v = load_ragged(v_desc, k_end, keys_left, head // GQA_GROUP)  # [BLOCK_N, D]
            qk, dp = tl.dot(q, k.T), tl.dot(do, v.T)  # [BLOCK_M, BLOCK_N]
            keys = block_keys(n_block, spec)
            scores, d_softcap = compute_scores(qk, operands, params, keys, spec, 1, part != 1)
            p = recompute_p(scores, lse[:, None], params, spec, k.dtype)
            dq = tl.dot((p * (dp + minus_delta[:, None]) * d_softcap).to(k.dtype), k, dq)
    store_rows(grad_q, flat_rows(rows, spec), rows.mask, (dq * operands.scale,), spec.HEAD_DIM)


def attention_backward(
    call: AttentionCall, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor,
    needs_kv: bool,
) -> AttentionGrads:
    # Copied if need be: a fallback would give a sequence other bits in another layout.
    q, k, v, grad_out = map(with_aligned_heads, (call.q, call.k, call.v, grad_out))
    call = call._replace(q=q, k=k, v=v)
    key_config, query_config = TWO_PASS_TILES[q.shape[2]]
    stats, sink_terms = prepare_row_tiles(call, key_config, out, lse, grad_out, grad_lse, None)
    inputs = _Inputs(call, grad_out, stats)
    grad_k, grad_v = _key_grads(inputs, key_config) if needs_kv else map(q.new_empty, (0, 0))
    grad_q = q.new_empty(q.shape)
    launch(
        attention_query_grad_tma_kernel,
        (count_tiles(len(q), call.batch, query_config.block_m) * q.shape[1],),
        stats, grad_q, *_arguments(inputs, query_config), GQA_GROUP=q.shape[1] // k.shape[1],
        STATS_ROWS=key_config.block_m, **gemm_options(query_config),
    )
    return AttentionGrads(grad_q, grad_k, grad_v, sink_grad(call, sink_terms))


def _key_grads(inputs: _Inputs, config: AttentionConfig) -> list[Tensor]:
    call = inputs.call
    num_keys, kv_heads, head_dim = call.k.shape
    group, splits = call.q.shape[1] // kv_heads, 1
    if not call.batch_invariant:  # which keeps the order of the sums the same in every batch
        splits = head_splits_for(call, config.block_n, device_facts(call.q))
    dtype = call.k.dtype if splits == 1 else torch.float32
    grads = [call.k.new_empty(num_keys, kv_heads * splits, head_dim, dtype=dtype) for _ in range(2)]
    # Both results of a wide head don't fit in registers, so each has a launch.
    for first, end in [(0, 2)] if head_dim <= 128 else [(0, 1), (1, 2)]:
        launch(
            attention_key_grad_tma_kernel,
            (count_tiles(num_keys, call.batch, config.block_n) * kv_heads * splits,),
            inputs.stats, tuple(grads[first:end]), *_arguments(inputs, config), GQA_GROUP=group,
            HEADS=group // splits, HAS_DK=int(first == 0), HAS_DV=int(end == 2),
            **gemm_options(config),
        )
    if splits == 1:
        return grads
    return [grad.unflatten(1, (kv_heads, splits)).sum(2).to(call.k.dtype) for grad in grads]


def _arguments(inputs: _Inputs, config: AttentionConfig) -> tuple[object, ...]:
    """Those that both kernels take, from the descriptors to the sizes."""
    call, grad_out, _ = inputs
    operands, sizes = operands_of(call)
    spec = spec_for(call, config)._replace(
        KV_HEADS=constant(call.q.shape[1]), GQA_GROUP=constant(1)
    )
    return (
        *(triton_ragged_descriptor(x, config.block_m) for x in (call.q, grad_out)),
        *(triton_ragged_descriptor(x, config.block_n) for x in (call.k, call.v)),
        operands, spec, *sizes,
    )
