"""Attention forward under a plan: one persistent launch for prefill and decode, then the merges.

schedule.py describes the tables. They are trusted to agree with one another, but not to fit the
call.
"""


import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import AttentionCall, PlanTables
from fusedops.attention.configs import AttentionConfig, planned_config
from fusedops.attention.kernels.common.head_tiles import store_rows, zero_tile
from fusedops.attention.kernels.common.kv_tiles import view_kv
from fusedops.attention.kernels.common.operands import (
    ForwardArguments,
    Operands,
    Sizes,
    Spec,
    flat_rows,
    forward_arguments,
)
from fusedops.attention.kernels.common.scores import NEG_INF
from fusedops.attention.kernels.common.varlen import visible_keys
from fusedops.attention.kernels.forward.merge_splits import merge_row
from fusedops.attention.kernels.forward.online_softmax import attend
from fusedops.attention.kernels.forward.plan_items import (
    Outputs,
    item_at,
    rows_of_item,
    unpack_outputs,
)
from fusedops.attention.schedule import Item, Merge, Totals, count_workers, num_columns
from fusedops.attention.tiling import head_class
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.tiles import pdl_wait, row_pointers, uniform

_PADDING_BLOCK = tl.constexpr(16)  # rows
_MERGE_COLUMNS, _TOTALS_COLUMNS = (tl.constexpr(num_columns(layout)) for layout in (Merge, Totals))


@triton.jit
def fill_padding(
    out: tl.tensor, lse: tl.tensor, first_row: tl.tensor, end_row: tl.tensor,
    HEAD_DIM_V: tl.constexpr,
) -> None:
    """Write 0 and -inf for the tokens after the last sequence."""
    start = first_row + tl.program_id(0) * _PADDING_BLOCK
    for first in range(start, end_row, tl.num_programs(0) * _PADDING_BLOCK):
        rows = first + tl.arange(0, _PADDING_BLOCK)
        store_rows(out, rows, rows < end_row, zero_tile(_PADDING_BLOCK, HEAD_DIM_V), HEAD_DIM_V)
        tl.store(lse + rows, NEG_INF, rows < end_row)


@triton.jit
def run_item(
    outputs: Outputs, item: Item, first_row: tl.tensor, entries: tl.tensor,
    operands: Operands, sizes: Sizes, spec: Spec,
) -> None:
    """Attend with BLOCK_M of an item's rows, from `first_row` on."""
    kv_head, seq_idx = tl.load(item.kv_head), tl.load(item.seq_idx)
    first_key, end_key = tl.load(item.first_key), tl.minimum(tl.load(item.end_key), sizes.max_keys)
    lanes = tl.arange(0, spec.BLOCK_M)
    rows, is_listed = rows_of_item(item, first_row, lanes, entries, sizes, spec)
    _, end_unmasked = visible_keys(uniform(tl.min(rows.positions)), end_key, sizes, spec)
    first_unmasked = first_key
    if spec.SLIDING_WINDOW:
        first_unmasked, _ = visible_keys(uniform(tl.max(rows.positions)), end_key, sizes, spec)
    kv = view_kv(operands, sizes, seq_idx, 0, kv_head, first_key, end_key)
    has_sink = tl.load(item.has_sink) != 0
    tile_out, tile_lse = attend(
        operands, sizes, rows, kv_head, kv, first_unmasked, end_unmasked, has_sink, spec
    )

    if spec.BLOCK_M == 128 or spec.ROPE_DIM != 0:
        # Read anew, as in `attention_kernel`, so that they hold no registers above.
        rows, is_listed = rows_of_item(item, uniform(first_row), lanes, entries, sizes, spec)
    partial_row, offs_m = tl.load(item.partial_row), first_row + lanes
    if partial_row < 0:
        tl.store(outputs.lse + flat_rows(rows, spec), tile_lse, rows.mask)
        store_rows(outputs.out, flat_rows(rows, spec), rows.mask, tile_out, spec.HEAD_DIM_V)
    else:
        tl.store(outputs.partial_lse + partial_row + offs_m, tile_lse, is_listed)
        store_rows(outputs.partial_out, partial_row + offs_m, is_listed, tile_out, spec.HEAD_DIM_V)


@triton.jit(do_not_specialize=[*Sizes._fields, "partial_rows"])
def attention_planned_kernel(
    buffers: tl.tuple, partial_rows: tl.tensor, workers: tl.tensor, items: tl.tensor,
    entries: tl.tensor, operands: Operands, spec: Spec, TILE_ROWS: tl.constexpr,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    outputs, worker = unpack_outputs(buffers, partial_rows, spec.HEAD_DIM_V), tl.program_id(0)
    for index in range(tl.load(workers + worker), tl.load(workers + worker + 1)):
        item = item_at(items, index)
        if spec.BLOCK_M >= TILE_ROWS:
            run_item(outputs, item, 0, entries, operands, sizes, spec)
        else:
            # fp32 and wide heads have tiles shorter than the plan's.
            for first_row in range(0, tl.load(item.num_entries) * spec.GQA_GROUP, spec.BLOCK_M):
                run_item(outputs, item, first_row, entries, operands, sizes, spec)


@triton.jit(do_not_specialize=["partial_rows", "num_workers", "num_tokens"])
def merge_planned_kernel(
    buffers: tl.tuple, partial_rows: tl.tensor, workers: tl.tensor, merges: tl.tensor,
    num_workers: tl.tensor, num_tokens: tl.tensor,
    Q_HEADS: tl.constexpr, GQA_GROUP: tl.constexpr, HEAD_DIM_V: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    out, lse, partial_out, partial_lse = unpack_outputs(buffers, partial_rows, HEAD_DIM_V)
    totals = Totals(*row_pointers(workers + num_workers, 0, _TOTALS_COLUMNS))
    num_merges = tl.load(totals.num_merges)
    for index in range(tl.program_id(0), num_merges * GQA_GROUP, tl.num_programs(0)):
        merge = Merge(*row_pointers(merges, index // GQA_GROUP, _MERGE_COLUMNS))
        token, head = tl.load(merge.token).to(tl.int64), index % GQA_GROUP
        own = (tl.load(merge.own_first) + head, tl.load(merge.own_stride), tl.load(merge.own_count))
        prefix = (
            tl.load(merge.prefix_first) + head,
            tl.load(merge.prefix_stride),
            tl.load(merge.prefix_count),
        )
        if token < num_tokens:
            row = token * Q_HEADS + tl.load(merge.kv_head) * GQA_GROUP + head
            merge_row(out, lse, row, partial_out, partial_lse, own, prefix, HEAD_DIM_V)
    fill_padding(out, lse, tl.load(totals.num_tokens) * Q_HEADS, num_tokens * Q_HEADS, HEAD_DIM_V)


def planned_attention(call: AttentionCall, plan: PlanTables) -> tuple[Tensor, Tensor]:
    config = planned_config(plan.tile_rows, *head_class(call), device_facts(call.q))
    return launch_planned(call, plan, forward_arguments(call, config), config)


def launch_planned(
    call: AttentionCall, plan: PlanTables, arguments: ForwardArguments, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    buffers, partial_rows = allocate_results(call, plan)
    operands, spec, sizes = arguments
    launch(
        attention_planned_kernel,
        (count_workers(plan.workers) if sizes.num_tokens else 0,),
        buffers, partial_rows, plan.workers, plan.items, plan.entries, operands, spec,
        plan.tile_rows, *sizes, **gemm_options(config), **pdl_options(call.q, sizes.num_tokens),
    )
    return merge_results(call, plan, buffers, partial_rows)


def allocate_results(call: AttentionCall, plan: PlanTables) -> tuple[tuple[Tensor, ...], int]:
    """The buffers that `unpack_outputs` takes, and the number of partial rows."""
    q = call.q
    num_tokens, q_heads, _ = q.shape
    kv_heads, head_dim_v = call.v.shape[-2:]
    # A merge has a first item of its own and one of its prefix; each cut adds one more item.
    partial_rows = 2 * plan.merges.shape[0] * (q_heads // kv_heads)
    partial_rows += count_workers(plan.workers) * plan.tile_rows
    out = q.new_empty(num_tokens, q_heads, head_dim_v)
    lse = q.new_empty(num_tokens, q_heads, dtype=torch.float32)
    partials = q.new_empty(partial_rows * (head_dim_v + 1), dtype=torch.float32)
    return (out, lse, partials), partial_rows


def merge_results(
    call: AttentionCall, plan: PlanTables, buffers: tuple[Tensor, ...], partial_rows: int
) -> tuple[Tensor, Tensor]:
    """Merge the partial results into the output, and fill its padding."""
    out, lse, _ = buffers
    num_tokens, q_heads, head_dim_v = out.shape
    gqa_group = q_heads // call.v.shape[-2]
    launch(
        merge_planned_kernel,
        (min(num_tokens * q_heads, 12 * device_facts(out).num_sms),),
        buffers, partial_rows, plan.workers, plan.merges, count_workers(plan.workers), num_tokens,
        Q_HEADS=q_heads, GQA_GROUP=gqa_group, HEAD_DIM_V=head_dim_v, **pdl_options(out, num_tokens),
    )
    return out, lse
