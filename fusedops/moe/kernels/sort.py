"""A deterministic sort of the (token, choice) slots by expert, in one launch with no atomics.

Each expert's program scans all the ids, which are small enough to stay in L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.call import SortedSlots
from fusedops.runtime.launch import launch


@triton.jit(do_not_specialize=["num_slots"])
def sort_slots_kernel(
    ids: tl.tensor, offsets: tl.tensor, slot_of_row: tl.tensor, row_of_slot: tl.tensor,
    num_slots: tl.tensor, BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    mine = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_slots, BLOCK):
        chosen = tl.load(ids + first + lanes, first + lanes < num_slots, other=-1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
        mine += (chosen == expert).to(tl.int32)

    # Each lane fills rows of its own, so that the loops hold no scan.
    rows = tl.sum(earlier) + tl.cumsum(mine) - mine
    tl.store(offsets + expert, tl.sum(earlier + mine))
    for first in range(0, num_slots, BLOCK):
        slots = first + lanes
        chosen = tl.load(ids + slots, slots < num_slots, other=-1)
        is_mine = chosen == expert
        tl.store(slot_of_row + rows, slots, is_mine)
        is_skipped = (chosen < 0) | (chosen >= tl.num_programs(0))
        marks_skipped = is_skipped & (expert == 0) & (slots < num_slots)
        tl.store(row_of_slot + slots, tl.where(is_mine, rows, -1), is_mine | marks_skipped)
        rows += is_mine.to(tl.int32)


def sort_slots(ids: Tensor, num_experts: int) -> SortedSlots:
    num_slots = ids.numel()
    result = SortedSlots(
        *(ids.new_empty(size, dtype=torch.int32) for size in (num_experts, num_slots, num_slots))
    )
    if num_experts == 0:
        result.row_of_slot.fill_(-1)
    block, warps = (512, 4) if num_slots <= 1024 else (4096, 16)
    launch(
        sort_slots_kernel,
        (num_experts,),
        ids.contiguous(), *result, num_slots,
        BLOCK=block, num_warps=warps,
    )
    return result
