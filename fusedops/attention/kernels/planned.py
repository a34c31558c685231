"""Attention's forward under a plan: one persistent launch for prefill and decode, then the merges.

`planner.Schedule` gives the tables' columns. They are trusted to agree with one another, but not
to fit the call.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import split_call
from fusedops.attention.configs import planned_config
from fusedops.attention.kernels.keys import keys_of
from fusedops.attention.kernels.merge_splits import merge_row
from fusedops.attention.kernels.operands import (
    Operands,
    Rows,
    Sizes,
    Spec,
    flat_rows,
    head_class,
    operands_of,
    spec_for,
    store_rows,
)
from fusedops.attention.kernels.scores import NEG_INF
from fusedops.attention.kernels.sequences import visible_keys
from fusedops.attention.kernels.softmax import attend
from fusedops.runtime.chaining import chain_options
from fusedops.runtime.launch import device_facts, launch, product_options
from fusedops.runtime.tiles import join_chain, uniform

_PADDING_AT_ONCE = tl.constexpr(16)


@triton.jit
def fill_padding(
    out: tl.tensor, lse: tl.tensor, first_token: tl.tensor, end_token: tl.tensor, spec: Spec
) -> None:
    HEADS: tl.constexpr = spec.KV_HEADS * spec.GROUP
    start, end = first_token * HEADS + tl.program_id(0) * _PADDING_AT_ONCE, end_token * HEADS
    for first in range(start, end, tl.num_programs(0) * _PADDING_AT_ONCE):
        rows = first + tl.arange(0, _PADDING_AT_ONCE)
        zeros = tl.zeros((_PADDING_AT_ONCE, spec.BLOCK_VALUE), out.dtype.element_ty)
        store_rows(out, rows, rows < end, zeros, spec.VALUE_DIM)
        tl.store(lse + rows, NEG_INF, rows < end)


@triton.jit
def run_item(
    outputs: tl.tuple, item: tl.tensor, first_row: tl.tensor, tokens: tl.tensor,
    operands: Operands, sizes: Sizes, spec: Spec,
) -> None:
    out, lse, partial_out, partial_lse = outputs
    kv_head, number = tl.load(item + 2), tl.load(item + 3)
    first_key, end_key = tl.load(item + 4), tl.minimum(tl.load(item + 5), sizes.max_keys)
    lanes = first_row + tl.arange(0, spec.BLOCK_ROWS)
    is_listed = lanes < tl.load(item + 1) * spec.GROUP
    # Spare rows repeat the first token, so that they widen no span of keys.
    entries = tokens + 4 * (tl.load(item) + tl.where(is_listed, lanes, first_row) // spec.GROUP)
    row_tokens = tl.load(entries)
    rows = Rows(
        row_tokens,
        kv_head * spec.GROUP + lanes % spec.GROUP,
        tl.load(entries + 1),
        tl.load(entries + 2),
        is_listed & (row_tokens < sizes.num_tokens),
    )
    _, end_common = visible_keys(uniform(tl.min(rows.positions)), end_key, sizes, spec)
    first_common = first_key
    if spec.HAS_LEFT:
        first_common, _ = visible_keys(uniform(tl.max(rows.positions)), end_key, sizes, spec)
    keys = keys_of(operands, sizes, number, 0, kv_head, first_key, end_key)
    result, row_lse = attend(
        operands, sizes, rows, kv_head, keys, first_common, end_common, tl.load(item + 7) != 0, spec
    )

    first_partial = tl.load(item + 6)
    if first_partial < 0:
        tl.store(lse + flat_rows(rows, spec), row_lse, rows.is_real)
        store_rows(out, flat_rows(rows, spec), rows.is_real, result, spec.VALUE_DIM)
    else:
        tl.store(partial_lse + first_partial + lanes, row_lse, is_listed)
        store_rows(partial_out, first_partial + lanes, is_listed, result, spec.VALUE_DIM)


@triton.jit
def split_partials(outputs: tl.tuple, partial_rows: tl.tensor, VALUE_DIM: tl.constexpr) -> tl.tuple:
    """The partial outputs and their lse share one allocation, which saves the host the other."""
    out, lse, partials = outputs
    return out, lse, partials, partials + partial_rows.to(tl.int64) * VALUE_DIM


@triton.jit(do_not_specialize=[*Sizes._fields, "partial_rows"])
def attention_planned_kernel(
    tensors: tl.tuple, partial_rows: tl.tensor, workers: tl.tensor, items: tl.tensor,
    tokens: tl.tensor, operands: Operands, spec: Spec, HEIGHT: tl.constexpr,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, left: tl.tensor, right: tl.tensor, CHAINED: tl.constexpr,
) -> None:
    join_chain(CHAINED)
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, left, right)
    outputs, worker = split_partials(tensors, partial_rows, spec.VALUE_DIM), tl.program_id(0)
    for index in range(tl.load(workers + worker), tl.load(workers + worker + 1)):
        item = items + 8 * index
        if spec.BLOCK_ROWS >= HEIGHT:
            run_item(outputs, item, 0, tokens, operands, sizes, spec)
        else:
            # fp32 and wide heads have tiles shorter than the plan's.
            for first_row in range(0, tl.load(item + 1) * spec.GROUP, spec.BLOCK_ROWS):
                run_item(outputs, item, first_row, tokens, operands, sizes, spec)
    planned_tokens = tl.load(workers + tl.num_programs(0) + 2)
    fill_padding(outputs[0], outputs[1], planned_tokens, num_tokens, spec)


@triton.jit(do_not_specialize=["partial_rows", "num_workers", "num_tokens"])
def merge_planned_kernel(
    tensors: tl.tuple, partial_rows: tl.tensor, workers: tl.tensor, merges: tl.tensor,
    num_workers: tl.tensor, num_tokens: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_DIM: tl.constexpr, CHAINED: tl.constexpr,
) -> None:
    join_chain(CHAINED)
    out, lse, partial_out, partial_lse = split_partials(tensors, partial_rows, VALUE_DIM)
    num_merges = tl.load(workers + num_workers + 1)
    for index in range(tl.program_id(0), num_merges * GROUP, tl.num_programs(0)):
        merge, head = merges + 8 * (index // GROUP), index % GROUP
        token = tl.load(merge).to(tl.int64)
        own = (tl.load(merge + 2) + head, tl.load(merge + 3), tl.load(merge + 4))
        prefix = (tl.load(merge + 5) + head, tl.load(merge + 6), tl.load(merge + 7))
        if token < num_tokens:
            row = token * HEADS + tl.load(merge + 1) * GROUP + head
            merge_row(out, lse, row, partial_out, partial_lse, own, prefix, VALUE_DIM)


def planned_attention(*args: Any) -> tuple[Tensor, Tensor]:
    call, (_, workers, items, tokens, merges, height) = split_call(args)
    operands, sizes = operands_of(call)
    q, facts = call.q, device_facts(call.q)
    num_tokens, q_heads, _ = q.shape
    kv_heads, value_dim = call.v.shape[-2:]
    group, num_workers = q_heads // kv_heads, len(workers) - 3
    # A merge has a first item of its own and one of its prefix; each cut adds one more item.
    partial_rows = 2 * len(merges) * group + num_workers * height
    outputs = (
        q.new_empty(num_tokens, q_heads, value_dim),
        q.new_empty(num_tokens, q_heads, dtype=torch.float32),
        q.new_empty(partial_rows * (value_dim + 1), dtype=torch.float32),
    )
    config = planned_config(height, *head_class(call), facts)
    chain = chain_options(q, num_tokens)
    launch(
        attention_planned_kernel,
        (num_workers if num_tokens else 0,),
        outputs, partial_rows, workers, items, tokens, operands, spec_for(call, config), height,
        *sizes, **product_options(config), **chain,
    )
    launch(
        merge_planned_kernel,
        (min(len(merges) * group, num_tokens * q_heads, 12 * facts.num_sms),),
        outputs, partial_rows, workers, merges, num_workers, num_tokens,
        HEADS=q_heads, GROUP=group, VALUE_DIM=value_dim, **chain,
    )
    return outputs[:2]
