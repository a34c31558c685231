"""A stable counting sort of the assignments, the (token, choice) pairs, by expert.

Each program owns a span of the assignments. One launch counts each span's experts, and a second
gives each assignment its row. A batch that fits in one block needs only the second.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.call import SortedAssignments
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
    ids: tl.tensor, assignments: tl.tensor, num_assignments: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Each assignment's expert in int32. It is EXPERTS for one that is skipped or past the end."""
    experts = tl.load(ids + assignments, assignments < num_assignments, other=-1)
    return tl.where((experts >= 0) & (experts < EXPERTS), experts, EXPERTS).to(tl.int32)


@triton.jit
def count_experts(experts: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr) -> tl.tensor:
    """How many assignments each expert has."""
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


@triton.jit(do_not_specialize=["num_assignments", "blocks_per_span"])
def count_assignments_kernel(
    ids: tl.tensor, span_counts: tl.tensor, num_assignments: tl.tensor, blocks_per_span: tl.tensor,
    EXPERTS: tl.constexpr, BINS: tl.constexpr,
) -> None:
    span = tl.program_id(0)
    counts = tl.zeros((BINS,), tl.int32)
    for block in range(span * blocks_per_span, (span + 1) * blocks_per_span):
        assignments = block * _BLOCK + tl.arange(0, _BLOCK)
        experts = load_experts(ids, assignments, num_assignments, EXPERTS)
        counts += count_experts(experts, EXPERTS, BINS)
    tl.store(span_counts + span * BINS + tl.arange(0, BINS), counts)


@triton.jit
def sum_spans(span_counts: tl.tensor, BINS: tl.constexpr) -> tl.tuple:
    """Each expert's assignments in all the spans, and in those before this program's."""
    SPANS: tl.constexpr = _COUNTS_PER_LOAD // BINS
    total, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(0, tl.num_programs(0), SPANS):
        spans = first + tl.arange(0, SPANS)[:, None]
        pointers = span_counts + spans * BINS + tl.arange(0, BINS)[None, :]
        counts = tl.load(pointers, spans < tl.num_programs(0), other=0)  # [SPANS, BINS]
        total += tl.sum(counts, axis=0)
        earlier += tl.sum(tl.where(spans < tl.program_id(0), counts, 0), axis=0)
    return total, earlier


@triton.jit(do_not_specialize=["num_assignments", "blocks_per_span"])
def sort_assignments_kernel(
    ids: tl.tensor, span_counts: tl.tensor | None, offsets: tl.tensor, assignment_of_row: tl.tensor,
    row_of_assignment: tl.tensor, num_assignments: tl.tensor, blocks_per_span: tl.tensor,
    EXPERTS: tl.constexpr, BINS: tl.constexpr,
) -> None:
    span, lanes, bins = tl.program_id(0), tl.arange(0, _BLOCK), tl.arange(0, BINS)
    if span_counts is None:
        total = count_experts(load_experts(ids, lanes, num_assignments, EXPERTS), EXPERTS, BINS)
        earlier = 0
    else:
        total, earlier = sum_spans(span_counts, BINS)
    ends = tl.cumsum(total)
    tl.store(offsets + bins, ends, (bins < EXPERTS) & (span == 0))

    next_rows = ends - total + earlier  # [BINS]
    for block in range(span * blocks_per_span, (span + 1) * blocks_per_span):
        experts = load_experts(ids, block * _BLOCK + lanes, num_assignments, EXPERTS)  # [BLOCK]
        counts = total if span_counts is None else count_experts(experts, EXPERTS, BINS)
        keys = bitonic_sort(experts * _BLOCK + lanes)
        experts, assignments = keys >> _LOG_BLOCK, block * _BLOCK + (keys & (_BLOCK - 1))
        # Sorted, an expert's assignments are neighbouring lanes, which all move to its next rows.
        shifts = next_rows - (tl.cumsum(counts) - counts)
        rows = lanes + tl.gather(shifts, tl.minimum(experts, BINS - 1), axis=0)
        tl.store(assignment_of_row + rows, assignments, experts < EXPERTS)
        rows = tl.where(experts < EXPERTS, rows, -1)
        tl.store(row_of_assignment + assignments, rows, assignments < num_assignments)
        next_rows += counts


def empty_assignments(ids: Tensor, num_experts: int) -> SortedAssignments:
    sizes = num_experts, ids.numel(), ids.numel()
    return SortedAssignments(*(ids.new_empty(size, dtype=torch.int32) for size in sizes))


def sort_assignments(ids: Tensor, num_experts: int) -> SortedAssignments:
    ids, assignments = ids.contiguous(), empty_assignments(ids, num_experts)
    num_blocks = max(ceil_div(ids.numel(), _BLOCK.value), 1)
    blocks_per_span = ceil_div(num_blocks, _MAX_SPANS)
    num_spans, bins = ceil_div(num_blocks, blocks_per_span), choose_block_experts(num_experts)
    sizes = ids.numel(), blocks_per_span
    options = {"EXPERTS": num_experts, "BINS": bins, "num_warps": 8}
    span_counts = None
    if num_blocks > 1:
        span_counts = ids.new_empty(num_spans, bins, dtype=torch.int32)
        launch(count_assignments_kernel, (num_spans,), ids, span_counts, *sizes, **options)
    launch(sort_assignments_kernel, (num_spans,), ids, span_counts, *assignments, *sizes, **options)
    return assignments
