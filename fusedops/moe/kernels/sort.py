"""A stable counting sort of the (token, choice) slots by expert.

Each program owns a span of the slots. One launch counts each span's experts, and a second gives
each slot its row. A batch that fits in one block needs only the second.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.call import SortedSlots
from fusedops.moe.configs import choose_block_experts
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div

_LOG_BLOCK = tl.constexpr(10)
_BLOCK = tl.constexpr(1 << _LOG_BLOCK.value)
# Every program reads every span's counts, so there are only enough spans to fill a card.
_MAX_SPANS = 128
_COUNTS_PER_LOAD = tl.constexpr(8192)


@triton.jit
def load_experts(
    ids: tl.tensor, slots: tl.tensor, num_slots: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Each slot's expert in int32. It is EXPERTS for a slot that is skipped or past the end."""
    experts = tl.load(ids + slots, slots < num_slots, other=-1)
    return tl.where((experts >= 0) & (experts < EXPERTS), experts, EXPERTS).to(tl.int32)


@triton.jit
def count_experts(experts: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr) -> tl.tensor:
    """How many slots each expert has."""
    return tl.histogram(experts, BINS, experts < EXPERTS)


@triton.jit
def bitonic_sort(keys: tl.tensor) -> tl.tensor:
    """Sort a block of int32 keys below 2 ** 30. `tl.sort` would take the interpreter seconds."""
    lanes = tl.arange(0, _BLOCK)
    for stage in tl.static_range(1, _LOG_BLOCK + 1):
        for bit in tl.static_range(stage - 1, -1, -1):
            pairs = tl.reshape(keys, (_BLOCK >> (bit + 1), 2, 1 << bit))
            partners = tl.reshape(tl.sum(pairs, axis=1, keep_dims=True) - pairs, (_BLOCK,))
            keeps_larger = ((lanes >> bit) ^ (lanes >> stage)) & 1 == 1
            keys = tl.where(keeps_larger, tl.maximum(keys, partners), tl.minimum(keys, partners))
    return keys


@triton.jit(do_not_specialize=["num_slots", "blocks_per_span"])
def count_slots_kernel(
    ids: tl.tensor, span_counts: tl.tensor, num_slots: tl.tensor, blocks_per_span: tl.tensor,
    EXPERTS: tl.constexpr, BINS: tl.constexpr,
) -> None:
    span = tl.program_id(0)
    counts = tl.zeros((BINS,), tl.int32)
    for block in range(span * blocks_per_span, (span + 1) * blocks_per_span):
        slots = block * _BLOCK + tl.arange(0, _BLOCK)
        counts += count_experts(load_experts(ids, slots, num_slots, EXPERTS), EXPERTS, BINS)
    tl.store(span_counts + span * BINS + tl.arange(0, BINS), counts)


@triton.jit
def sum_spans(span_counts: tl.tensor, BINS: tl.constexpr) -> tl.tuple:
    """Each expert's slots in all the spans, and in those before this program's."""
    SPANS: tl.constexpr = _COUNTS_PER_LOAD // BINS
    total, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(0, tl.num_programs(0), SPANS):
        spans = first + tl.arange(0, SPANS)[:, None]
        pointers = span_counts + spans * BINS + tl.arange(0, BINS)[None, :]
        counts = tl.load(pointers, spans < tl.num_programs(0), other=0)  # [SPANS, BINS]
        total += tl.sum(counts, axis=0)
        earlier += tl.sum(tl.where(spans < tl.program_id(0), counts, 0), axis=0)
    return total, earlier


@triton.jit(do_not_specialize=["num_slots", "blocks_per_span"])
def sort_slots_kernel(
    ids: tl.tensor, span_counts: tl.tensor | None, offsets: tl.tensor, slot_of_row: tl.tensor,
    row_of_slot: tl.tensor, num_slots: tl.tensor, blocks_per_span: tl.tensor,
    EXPERTS: tl.constexpr, BINS: tl.constexpr,
) -> None:
    span, lanes, bins = tl.program_id(0), tl.arange(0, _BLOCK), tl.arange(0, BINS)
    if span_counts is None:
        total = count_experts(load_experts(ids, lanes, num_slots, EXPERTS), EXPERTS, BINS)
        earlier = 0
    else:
        total, earlier = sum_spans(span_counts, BINS)
    ends = tl.cumsum(total)
    tl.store(offsets + bins, ends, (bins < EXPERTS) & (span == 0))

    next_rows = ends - total + earlier  # [BINS]
    for block in range(span * blocks_per_span, (span + 1) * blocks_per_span):
        experts = load_experts(ids, block * _BLOCK + lanes, num_slots, EXPERTS)  # [BLOCK]
        counts = total if span_counts is None else count_experts(experts, EXPERTS, BINS)
        keys = bitonic_sort(experts * _BLOCK + lanes)
        experts, slots = keys >> _LOG_BLOCK, block * _BLOCK + (keys & (_BLOCK - 1))
        # Sorted, an expert's slots are a run of lanes, which moves to its next rows as a whole.
        shifts = next_rows - (tl.cumsum(counts) - counts)
        rows = lanes + tl.gather(shifts, tl.minimum(experts, BINS - 1), axis=0)
        tl.store(slot_of_row + rows, slots, experts < EXPERTS)
        tl.store(row_of_slot + slots, tl.where(experts < EXPERTS, rows, -1), slots < num_slots)
        next_rows += counts


def empty_slots(ids: Tensor, num_experts: int) -> SortedSlots:
    sizes = num_experts, ids.numel(), ids.numel()
    return SortedSlots(*(ids.new_empty(size, dtype=torch.int32) for size in sizes))


def sort_slots(ids: Tensor, num_experts: int) -> SortedSlots:
    ids, slots = ids.contiguous(), empty_slots(ids, num_experts)
    num_blocks = max(ceil_div(ids.numel(), _BLOCK.value), 1)
    blocks_per_span = ceil_div(num_blocks, _MAX_SPANS)
    num_spans, bins = ceil_div(num_blocks, blocks_per_span), choose_block_experts(num_experts)
    sizes = ids.numel(), blocks_per_span
    options = {"EXPERTS": num_experts, "BINS": bins, "num_warps": 8}
    span_counts = None
    if num_blocks > 1:
        span_counts = ids.new_empty(num_spans, bins, dtype=torch.int32)
        launch(count_slots_kernel, (num_spans,), ids, span_counts, *sizes, **options)
    launch(sort_slots_kernel, (num_spans,), ids, span_counts, *slots, *sizes, **options)
    return slots
