"""Attention's forward with no plan: a program takes a tile of queries and a span of its keys."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import AttentionCall
from fusedops.attention.configs import MIN_KEYS_PER_SPLIT, attention_config, num_splits, row_class
from fusedops.attention.kernels.keys import keys_of
from fusedops.attention.kernels.merge_splits import merge_splits
from fusedops.attention.kernels.operands import (
    Operands,
    Sizes,
    Spec,
    flat_rows,
    head_class,
    operands_of,
    spec_for,
    store_rows,
)
from fusedops.attention.kernels.sequences import count_tiles, find_query_tile, keys_of_tile, rows_of
from fusedops.attention.kernels.softmax import attend
from fusedops.runtime.launch import device_facts, launch, product_options
from fusedops.runtime.sizes import ceil_div

_MIN_KEYS_PER_SPLIT = tl.constexpr(MIN_KEYS_PER_SPLIT)


@triton.jit
def span_of_split(first: tl.tensor, end: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tl.tuple:
    """This program's part of the keys in [first, end), cut at whole tiles."""
    base = first // BLOCK_KEYS * BLOCK_KEYS
    length = tl.maximum(tl.cdiv(end - base, tl.num_programs(1)), _MIN_KEYS_PER_SPLIT)
    length = tl.cdiv(length, BLOCK_KEYS) * BLOCK_KEYS
    start = base + tl.program_id(1) * length
    return tl.maximum(start, first), tl.minimum(start + length, end)


@triton.jit(do_not_specialize=Sizes._fields)
def attention_kernel(
    out: tl.tensor, lse: tl.tensor, operands: Operands, spec: Spec,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, left: tl.tensor, right: tl.tensor,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, left, right)
    sequence, first_row, kv_head = find_query_tile(operands, sizes, spec)
    if first_row >= sequence.len_q * spec.GROUP:
        return
    rows = rows_of(sequence, first_row, kv_head, spec)
    first, end, first_common, end_common = keys_of_tile(sequence, first_row, sizes, spec)
    first, end = span_of_split(first, end, spec.BLOCK_KEYS)
    keys = keys_of(operands, sizes, sequence.number, sequence.k_start, kv_head, first, end)
    has_sink = (sequence.number < batch) & (tl.program_id(1) == 0)
    result, row_lse = attend(
        operands, sizes, rows, kv_head, keys, first_common, end_common, has_sink, spec
    )
    # [Tq, Hq, splits] and [Tq, Hq, splits, Dv]
    out_rows = flat_rows(rows, spec) * tl.num_programs(1) + tl.program_id(1)
    tl.store(lse + out_rows, row_lse, rows.is_real)
    store_rows(out, out_rows, rows.is_real, result, spec.VALUE_DIM)


def attention(*args: Any) -> tuple[Tensor, Tensor]:
    call = AttentionCall(*args)
    operands, sizes = operands_of(call)
    q, batch, facts = call.q, call.batch, device_facts(call.q)
    num_tokens, q_heads, _ = q.shape
    kv_heads, value_dim = call.v.shape[-2:]
    num_rows = num_tokens * (q_heads // kv_heads)

    # Tile sizes and splits set the order of the sums, so they mustn't depend on the batch.
    rows = 64 if call.batch_invariant else row_class(num_rows, batch)
    config = attention_config(rows, *head_class(call), facts)
    splits = 1
    if not call.batch_invariant:
        busy_tiles = max(ceil_div(num_rows, config.block_rows), min(batch, num_tokens))
        keys_seen = sizes.max_keys if call.left < 0 else min(sizes.max_keys, call.left + num_tokens)
        splits = num_splits(busy_tiles * kv_heads, keys_seen, config, facts)

    shape = (num_tokens, q_heads) if splits == 1 else (num_tokens, q_heads, splits)
    out = q.new_empty(*shape, value_dim, dtype=q.dtype if splits == 1 else torch.float32)
    lse = q.new_empty(shape, dtype=torch.float32)
    launch(
        attention_kernel,
        (count_tiles(num_rows, batch, config.block_rows) * kv_heads, splits),
        out, lse, operands, spec_for(call, config), *sizes, **product_options(config),
    )
    return (out, lse) if splits == 1 else merge_splits(out, lse, q.dtype)
