"""Attention's forward. A program takes one tile of queries, one KV head and one span of keys.

A tile's rows are (token, query head) pairs, so a KV head is read once for its whole group.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import AttentionCall
from fusedops.attention.configs import (
    MIN_KEYS_PER_SPLIT,
    attention_config,
    num_splits,
    padded_head_dim,
    row_class,
)
from fusedops.attention.kernels.heads import per_head, token_heads
from fusedops.attention.kernels.keys import Keys, head_of_cache
from fusedops.attention.kernels.merge_splits import merge_splits
from fusedops.attention.kernels.softmax import NEG_INF, Scoring, attend, finish
from fusedops.attention.kernels.spec import Spec, spec_for
from fusedops.runtime.launch import device_facts, launch, product_options, strided, strided_or_none
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_clamped, load_vector

_MIN_KEYS_PER_SPLIT = tl.constexpr(MIN_KEYS_PER_SPLIT)
_SEQUENCES_AT_ONCE = tl.constexpr(512)
_MAX_KEYS = 2**30


@triton.jit
def find_tile(
    cu_seqlens: tl.tuple, batch: tl.tensor, num_tokens: tl.tensor, tile: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> tl.tuple:
    """A tile's sequence, that sequence's first token and length, and the tile's first row in it.

    Sequence b starts at tile (its first row // BLOCK_ROWS) + b. That leaves each one room for a
    ragged last tile, with no prefix sum and no longest length. The padding is sequence `batch`.
    """
    sequence = -1
    for chunk in range(0, batch + 1, _SEQUENCES_AT_ONCE):
        index = chunk + tl.arange(0, _SEQUENCES_AT_ONCE)
        starts = load_clamped(cu_seqlens, index, index <= batch, 0, num_tokens)
        has_begun = (starts * ROWS_PER_TOKEN // BLOCK_ROWS + index <= tile) & (index <= batch)
        sequence += tl.sum(has_begun.to(tl.int32))
    sequence = tl.maximum(sequence, 0)
    start = load_clamped(cu_seqlens, sequence, sequence > 0, 0, num_tokens)
    end = load_clamped(cu_seqlens, sequence + 1, sequence < batch, start, num_tokens)
    end = tl.where(sequence < batch, end, num_tokens)
    first_row = (tile - start * ROWS_PER_TOKEN // BLOCK_ROWS - sequence) * BLOCK_ROWS
    return sequence, start, end - start, first_row


@triton.jit
def visible_keys(
    position: tl.tensor, len_k: tl.tensor, left: tl.tensor, right: tl.tensor, spec: Spec
) -> tl.tuple:
    """The first key that a query sees, and the one after its last."""
    first = tl.zeros_like(position)
    if spec.HAS_LEFT:
        first = tl.maximum(position - left, 0)
    end = tl.where(right < 0, len_k, tl.minimum(position + right + 1, len_k))
    return first, tl.maximum(end, 0)


@triton.jit
def span_of_split(first: tl.tensor, end: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tl.tuple:
    """This program's part of the keys in [first, end), cut at whole tiles."""
    base = first // BLOCK_KEYS * BLOCK_KEYS
    length = tl.maximum(tl.cdiv(end - base, tl.num_programs(1)), _MIN_KEYS_PER_SPLIT)
    length = tl.cdiv(length, BLOCK_KEYS) * BLOCK_KEYS
    start = base + tl.program_id(1) * length
    return tl.maximum(start, first), tl.minimum(start + length, end)


@triton.jit(
    do_not_specialize=[
        "table_stride", "batch", "num_tokens", "num_pages", "max_keys", "left", "right",
    ]
)
def attention_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tensor, lse: tl.tensor,
    cu_seqlens_q: tl.tuple, seqlens_k: tl.tuple, page_table: tl.tuple, table_stride: tl.tensor,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    left: tl.tensor, right: tl.tensor, scale: tl.tensor, softcap: tl.tensor | None,
    k_scale: tl.tuple | None, v_scale: tl.tuple | None,
    sinks: tl.tuple | None, alibi_slopes: tl.tuple | None,
    spec: Spec,
) -> None:
    # Last tile first: under a causal mask it is the heaviest, and light ones then fill the tail.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % spec.KV_HEADS
    sequence, q_start, len_q, first_row = find_tile(
        cu_seqlens_q, batch, num_tokens, program // spec.KV_HEADS, spec.GROUP, spec.BLOCK_ROWS
    )
    if (first_row < 0) | (first_row >= len_q * spec.GROUP):
        return

    rows = first_row + tl.arange(0, spec.BLOCK_ROWS)
    is_row = rows < len_q * spec.GROUP
    tokens = (q_start + rows // spec.GROUP).to(tl.int64)
    heads = kv_head * spec.GROUP + rows % spec.GROUP
    q_pointer, token_stride, head_stride = q
    features = tl.arange(0, spec.BLOCK_HEAD)[None, :]
    q_rows = q_pointer + (tokens * token_stride + heads.to(tl.int64) * head_stride)[:, None]
    queries = tl.load(q_rows + features, is_row[:, None] & (features < spec.HEAD_DIM), other=0.0)

    len_k = load_clamped(seqlens_k, sequence, sequence < batch, 0, max_keys)
    positions = rows // spec.GROUP + len_k - len_q
    top = first_row // spec.GROUP + len_k - len_q
    bottom = tl.minimum((first_row + spec.BLOCK_ROWS - 1) // spec.GROUP + len_k - len_q, len_k - 1)
    first_key, end_common = visible_keys(top, len_k, left, right, spec)
    first_common, end_key = visible_keys(bottom, len_k, left, right, spec)
    first_key, end_key = span_of_split(first_key, end_key, spec.BLOCK_KEYS)
    table_pointer, page_stride = page_table
    keys = Keys(
        head_of_cache(k, kv_head),
        head_of_cache(v, kv_head),
        (table_pointer + sequence.to(tl.int64) * table_stride, page_stride),
        (num_pages - 1).to(tl.uint32),
        first_key,
        end_key,
    )

    if k_scale is not None:
        scale *= load_vector(k_scale, kv_head, True)
    slopes = None
    if alibi_slopes is not None:
        slopes = load_vector(alibi_slopes, heads, is_row)
    row_first, row_end = visible_keys(positions, len_k, left, right, spec)
    scoring = Scoring(positions, row_first, tl.minimum(row_end, end_key), scale, softcap, slopes)
    state = attend(queries, keys, scoring, first_common, end_common, spec)

    sink_logits = None
    if sinks is not None:
        has_sink = is_row & (sequence < batch) & (tl.program_id(1) == 0)
        sink_logits = tl.where(has_sink, load_vector(sinks, heads, is_row), NEG_INF)
    result, row_lse = finish(state, scoring, sink_logits, spec)
    if v_scale is not None:
        result *= load_vector(v_scale, kv_head, True)

    # [Tq, Hq, splits] and [Tq, Hq, splits, Dv]
    out_rows = (tokens * (spec.KV_HEADS * spec.GROUP) + heads) * tl.num_programs(1) + tl.program_id(
        1
    )
    tl.store(lse + out_rows, row_lse, is_row)
    value_features = tl.arange(0, spec.BLOCK_VALUE)[None, :]
    out_mask = is_row[:, None] & (value_features < spec.VALUE_DIM)
    tl.store(out + out_rows[:, None] * spec.VALUE_DIM + value_features, result, out_mask)


def attention(*args: Any) -> tuple[Tensor, Tensor]:
    call = AttentionCall(*args)
    q, table = call.q, call.page_table
    num_tokens, q_heads, head_dim = q.shape
    num_pages, page_size, kv_heads, value_dim = call.v.shape
    batch, max_pages = table.shape
    max_keys = min(max_pages * page_size, _MAX_KEYS) if num_pages else 0
    num_rows = num_tokens * (q_heads // kv_heads)

    facts = device_facts(q)
    facts.check_supports("k_cache", call.k.dtype)
    # Tile sizes and splits set the order of the sums, so they mustn't depend on the batch.
    rows = 64 if call.batch_invariant else row_class(num_rows, batch)
    dims = padded_head_dim(head_dim), padded_head_dim(value_dim)
    config = attention_config(rows, *dims, q.element_size(), facts)
    splits = 1
    if not call.batch_invariant:
        busy_tiles = max(ceil_div(num_rows, config.block_rows), min(batch, num_tokens))
        keys_seen = max_keys if call.left < 0 else min(max_keys, call.left + num_tokens)
        splits = num_splits(busy_tiles * kv_heads, keys_seen, config, facts)

    shape = (num_tokens, q_heads) if splits == 1 else (num_tokens, q_heads, splits)
    out = q.new_empty(*shape, value_dim, dtype=q.dtype if splits == 1 else torch.float32)
    lse = q.new_empty(shape, dtype=torch.float32)
    num_tiles = num_rows // config.block_rows + batch + 1 if num_tokens else 0
    launch(
        attention_kernel,
        (num_tiles * kv_heads, splits),
        token_heads(q), strided(call.k), strided(call.v), out, lse,
        strided(call.cu_seqlens_q), strided(call.seqlens_k), (table, table.stride(1)),
        table.stride(0), batch, num_tokens, num_pages, max_keys,
        call.left, call.right, call.softmax_scale, call.softcap,
        per_head(call.k_scale), per_head(call.v_scale),
        strided_or_none(call.sinks), strided_or_none(call.alibi_slopes),
        spec_for(call, config),
        **product_options(config),
    )
    return (out, lse) if splits == 1 else merge_splits(out, lse, q.dtype)
