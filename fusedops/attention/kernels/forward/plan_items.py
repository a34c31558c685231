"""Device code that reads a plan's items, and the buffers that their results go to."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.common.operands import Rows, Sizes, Spec
from fusedops.attention.schedule import Entry, Item, num_columns
from fusedops.runtime.tiles import row_pointers

_ITEM_COLUMNS, _ENTRY_COLUMNS = (tl.constexpr(num_columns(layout)) for layout in (Item, Entry))


class Outputs(NamedTuple):
    out: tl.tensor  # [Tq, Hq, Dv]
    lse: tl.tensor  # [Tq, Hq]
    partial_out: tl.tensor  # [partial_rows, Dv]
    partial_lse: tl.tensor  # [partial_rows]


@triton.jit
def unpack_outputs(buffers: tl.tuple, partial_rows: tl.tensor, HEAD_DIM_V: tl.constexpr) -> Outputs:
    """The partial outputs and their lse share one allocation, which saves the host the other."""
    out, lse, partials = buffers
    return Outputs(out, lse, partials, partials + partial_rows.to(tl.int64) * HEAD_DIM_V)


@triton.jit
def item_at(items: tl.tensor, index: tl.tensor) -> Item:
    return Item(*row_pointers(items, index, _ITEM_COLUMNS))


@triton.jit
def rows_of_item(
    item: Item, first_row: tl.tensor, lanes: tl.tensor, entries: tl.tensor, sizes: Sizes, spec: Spec
) -> tl.tuple:
    """An item's rows `first_row + lanes`, and whether the item lists each."""
    offs_m = first_row + lanes
    is_listed = offs_m < tl.load(item.num_entries) * spec.GQA_GROUP
    # Spare rows repeat the first token, so that they widen no range of keys.
    index = tl.load(item.first_entry) + tl.where(is_listed, offs_m, first_row) // spec.GQA_GROUP
    entry = Entry(*row_pointers(entries, index, _ENTRY_COLUMNS))
    tokens = tl.load(entry.token)
    rows = Rows(
        tokens,
        tl.load(item.kv_head) * spec.GQA_GROUP + offs_m % spec.GQA_GROUP,
        tl.load(entry.position),
        tl.load(entry.seq_idx),
        is_listed & (tokens < sizes.num_tokens),
    )
    return rows, is_listed
