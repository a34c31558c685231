"""Device code that moves rows between ranks: a source publishes its tokens, and owners pull them.

An owner lays an expert's rows from all the sources side by side, so that its tiles are as full as
`fused_moe`'s, and an expert's weights are read once and not once per source.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.comm.configs import MAX_RANKS
from fusedops.comm.kernels.barrier import peer_pointers
from fusedops.moe.call import SortedAssignments
from fusedops.moe.kernels.operands import Spec
from fusedops.moe.kernels.schedule import Place, Schedule, schedule_of
from fusedops.moe.parallel.link import OFFSETS_PER_ROUND

RANKS = tl.constexpr(MAX_RANKS)
BLOCK_ROWS = tl.constexpr(256)  # that one task lists
_OFFSETS_PER_ROUND = tl.constexpr(OFFSETS_PER_ROUND)


class Sizes(NamedTuple):
    """The compile-time constants of the tasks that are no GEMMs."""

    HIDDEN: tl.constexpr
    TOP_K: tl.constexpr
    BLOCK_TOKENS: tl.constexpr
    BLOCK_HIDDEN: tl.constexpr
    BLOCK_PULL: tl.constexpr  # the columns that a pull moves at once


class Own(NamedTuple):
    """This rank's part of the `ExpertRegions`."""

    own_offsets: tl.tensor
    own_lists: tl.tensor
    own_tokens: tl.tensor
    own_results: tl.tensor


class Scratch(NamedTuple):
    """An owner's local memory. Its rows are the assignments of all ranks that chose its experts."""

    pulled: tl.tensor  # [W max_tokens, H], by source and token
    token_of_row: tl.tensor  # in `pulled`
    origin_of_row: tl.tensor  # the row at the source, times MAX_RANKS, plus the source
    hidden: tl.tensor  # [rows, I]


@triton.jit
def offsets_of_round(round: tl.tensor) -> tl.tensor:
    """Where this round's half of the offsets begins.

    A peer may send the next round's while a program here, that started late, has yet to read these.
    """
    return (round & 1) * _OFFSETS_PER_ROUND


@triton.jit
def count_token_tiles(num_tokens: tl.tensor, sizes: Sizes) -> tl.tensor:
    return tl.cdiv(num_tokens, sizes.BLOCK_TOKENS) * triton.cdiv(sizes.HIDDEN, sizes.BLOCK_HIDDEN)


@triton.jit
def token_tile(index: tl.tensor, sizes: Sizes) -> tl.tuple:
    """A column of tokens and a row of columns."""
    NUM_PID_N: tl.constexpr = (sizes.HIDDEN + sizes.BLOCK_HIDDEN - 1) // sizes.BLOCK_HIDDEN
    tokens = index // NUM_PID_N * sizes.BLOCK_TOKENS + tl.arange(0, sizes.BLOCK_TOKENS)
    columns = index % NUM_PID_N * sizes.BLOCK_HIDDEN + tl.arange(0, sizes.BLOCK_HIDDEN)
    return tokens[:, None].to(tl.int64), columns[None, :]


@triton.jit
def send_offsets(
    offsets: tl.tensor, tables: tl.tuple, table_start: tl.tensor, rank: tl.tensor, spec: Spec
) -> None:
    """Tell each owner where its experts lie in this rank's rows."""
    bounds = tl.arange(0, 2 * spec.BLOCK_EXPERTS)
    exists = bounds <= spec.EXPERTS
    for owner in tl.static_range(len(tables)):
        experts = owner * spec.EXPERTS + bounds - 1
        rows = tl.load(offsets + experts, exists & (experts >= 0), other=0)
        tl.store(tables[owner] + table_start + rank * (spec.EXPERTS + 1) + bounds, rows, exists)


@triton.jit
def publish_tile(
    index: tl.tensor, x: tl.tuple, own_tokens: tl.tensor, num_tokens: tl.tensor, sizes: Sizes
) -> None:
    """Copy a tile of x to where peers can read it."""
    pointer, row_stride = x
    tokens, columns = token_tile(index, sizes)
    mask = (tokens < num_tokens) & (columns < sizes.HIDDEN)
    values = tl.load(pointer + tokens * row_stride + columns, mask)  # [BLOCK_TOKENS, BLOCK_HIDDEN]
    tl.store(own_tokens + tokens * sizes.HIDDEN + columns, values, mask)


@triton.jit
def send_rows(
    index: tl.tensor, assignments: SortedAssignments, lists: tl.tuple, list_start: tl.tensor,
    spec: Spec, sizes: Sizes,
) -> None:
    """For a block of this rank's rows, tell each one's owner which token it is."""
    rows = index * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    owners = tl.zeros((BLOCK_ROWS,), tl.int32)
    for owner in tl.static_range(len(lists)):
        end_row = tl.load(assignments.offsets + (owner + 1) * spec.EXPERTS - 1)
        # LLVM would form a sum of the comparisons in local memory.
        owners = tl.where(rows >= end_row, owner + 1, owners)
    exists = owners < len(lists)  # the skipped assignments come last
    tokens = tl.load(assignments.assignment_of_row + rows, exists, other=0) // sizes.TOP_K
    tl.store(peer_pointers(lists, owners) + list_start + rows, tokens, exists)


@triton.jit
def merged_schedule(
    table: tl.tensor, is_healthy: tl.tensor, WORLD: tl.constexpr, spec: Spec
) -> Schedule:
    """This rank's experts' rows, from every source's offsets in `table` [W, E / W + 1]."""
    experts = tl.arange(0, spec.BLOCK_EXPERTS)
    exists = (experts < spec.EXPERTS) & is_healthy
    counts = tl.zeros((spec.BLOCK_EXPERTS,), tl.int32)
    for source in tl.static_range(WORLD):
        starts = table + source * (spec.EXPERTS + 1) + experts
        counts += tl.load(starts + 1, exists, other=0) - tl.load(starts, exists, other=0)
    ends = tl.cumsum(counts)
    return schedule_of(ends - counts, ends, spec)


@triton.jit
def find_origins(
    rows: tl.tensor, place: Place, table: tl.tensor, WORLD: tl.constexpr, spec: Spec
) -> tl.tuple:
    """For each of an expert's `rows`, the source and the row that it has there."""
    sources, source_rows = tl.zeros(rows.shape, tl.int32), tl.zeros(rows.shape, tl.int32)
    end = place.end_row
    for source in tl.static_range(WORLD - 1, -1, -1):
        bounds = table + source * (spec.EXPERTS + 1) + place.expert
        source_start, source_end = tl.load(bounds), tl.load(bounds + 1)
        sources = tl.where(rows < end, source, sources)
        source_rows = tl.where(rows < end, rows - end + source_end, source_rows)
        end -= source_end - source_start
    return sources, source_rows


@triton.jit
def pull_tile(
    place: Place, table: tl.tensor, lists: tl.tensor, tokens: tl.tuple, scratch: Scratch,
    max_tokens: tl.tensor, spec: Spec, sizes: Sizes,
) -> None:
    """Copy BLOCK_N columns of a row tile from its sources.

    A token with several experts here is stored to one place, with the same bytes each time.
    """
    rows = place.first_row + tl.arange(0, spec.BLOCK_M)
    row_mask = rows < place.end_row
    sources, source_rows = find_origins(rows, place, table, len(tokens), spec)  # [BLOCK_M]
    list_starts = sources * max_tokens * sizes.TOP_K
    source_tokens = tl.load(lists + list_starts + source_rows, row_mask, other=0)
    own_tokens = sources * max_tokens + source_tokens
    is_first = row_mask & (place.first_column == 0)
    tl.store(scratch.token_of_row + rows, own_tokens, is_first)
    tl.store(scratch.origin_of_row + rows, source_rows * RANKS + sources, is_first)

    remote = peer_pointers(tokens, sources) + source_tokens.to(tl.int64) * sizes.HIDDEN
    local = scratch.pulled + own_tokens.to(tl.int64) * sizes.HIDDEN
    width = tl.minimum(sizes.HIDDEN - place.first_column, spec.BLOCK_N)
    # From zero, since Triton forgets the alignment of any other start.
    for step in range(0, width, sizes.BLOCK_PULL):
        columns = place.first_column + step + tl.arange(0, sizes.BLOCK_PULL)[None, :]
        mask = row_mask[:, None] & (columns < sizes.HIDDEN)
        # [BLOCK_M, BLOCK_PULL]
        values = tl.load(remote[:, None] + columns, mask, cache_modifier=".cg")
        tl.store(local[:, None] + columns, values, mask)
