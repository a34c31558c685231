"""Balances a batch's attention over persistent workers, with split-KV. It needs no torch.

The ideas are PackInfer's and FlashInfer's. A *tile* is some query tokens and the keys they see:
a run of one sequence's tokens, or tokens of several sequences and the prefix that they share. A
*unit* is a tile for one KV head. Prefill's units are dealt out whole, in rounds, so that workers
read the same keys at the same time and find them in L2. The other units' costs are laid end to end
and cut into spans that bring every worker to the same total, and an *item* is the part of a unit
inside one span. So long requests are split, and short ones packed. Where a token has more than one
item, their partial results are merged.
"""

from typing import NamedTuple

import numpy as np

from fusedops.attention.configs import PLAN_KEYS
from fusedops.attention.prefixes import PrefixGroup, shared_prefixes
from fusedops.attention.schedule import (
    Entry,
    Item,
    Merge,
    Schedule,
    Summary,
    Totals,
    columns_of,
    count_workers,
    new_table,
)

# With more rows than this a sequence is compute-bound, and gains nothing by sharing reads.
_MAX_SHARING_ROWS = 64


class Problem(NamedTuple):
    """What stays the same from step to step."""

    gqa_group: int  # query heads per KV head
    kv_heads: int
    page_size: int
    window_left: int
    window_right: int
    num_workers: int
    max_tokens: int


class Tiles(NamedTuple):
    first_entry: np.ndarray
    num_entries: np.ndarray
    seq_idx: np.ndarray
    first_key: np.ndarray
    end_key: np.ndarray


def max_shared_tokens(batch: int, max_tokens: int) -> int:
    """How many tokens may share prefixes, which bounds the memory for partial results."""
    return min(max_tokens, max(2 * batch, 512))


def find_groups(
    problem: Problem, page_table: np.ndarray, cu_seqlens_q: np.ndarray, seqlens_k: np.ndarray
) -> list[PrefixGroup]:
    if problem.window_left >= 0:
        return []
    seqlens_q = np.diff(cu_seqlens_q)
    eligible = (seqlens_q > 0) & (seqlens_q * problem.gqa_group <= _MAX_SHARING_ROWS)
    limit = max_shared_tokens(len(seqlens_k), problem.max_tokens)
    eligible &= (seqlens_q * eligible).cumsum() <= limit
    return shared_prefixes(page_table, seqlens_k, eligible, problem.page_size)


def choose_tile_rows(
    problem: Problem, cu_seqlens_q: np.ndarray, seqlens_k: np.ndarray, groups: list[PrefixGroup]
) -> int:
    """The least BLOCK_M that holds the tallest tile, and whatever else `max_tokens` admits."""
    seqlens_q = np.diff(cu_seqlens_q)
    # Sequences that are empty now are taken for decoding ones to come.
    tallest = max(seqlens_q.max(initial=1), problem.max_tokens - np.maximum(seqlens_q, 1).sum())
    # Every tile pays for the height, so groups set it only when they save much. Else they are cut.
    if 4 * sum((len(group.members) - 1) * group.keys for group in groups) > seqlens_k.sum():
        tallest = max(tallest, *(seqlens_q[group.members].sum() for group in groups))
    rows = tallest * problem.gqa_group
    return 16 if rows <= 16 else 64 if rows <= 64 else 128


def make_schedule(
    problem: Problem,
    cu_seqlens_q: np.ndarray,
    seqlens_k: np.ndarray,
    groups: list[PrefixGroup],
    tile_rows: int,
) -> Schedule:
    batch, num_tokens = len(seqlens_k), int(cu_seqlens_q[-1])
    members = np.concatenate([np.empty(0, np.int64), *(group.members for group in groups)])
    sizes = np.array([len(group.members) for group in groups], np.int64)
    summary_table = new_table(Summary, batch + 1)
    summary = columns_of(summary_table, Summary)
    summary.cu_seqlens_q[:], summary.seqlens_k[:-1] = cu_seqlens_q, seqlens_k
    summary.prefix_owner[:] = np.arange(batch + 1)
    summary.prefix_owner[members] = np.repeat(members[sizes.cumsum() - sizes], sizes)
    summary.prefix_keys[members] = np.repeat(np.array([g.keys for g in groups], np.int64), sizes)

    # Every token has an entry, and after them the tokens of each group have another.
    seqlens_q = np.diff(cu_seqlens_q)
    listed = np.concatenate([np.arange(batch), members])
    owners, within = _expand(seqlens_q[listed])
    entry_table = new_table(Entry, len(owners))
    entries = columns_of(entry_table, Entry)
    entries.token[:] = cu_seqlens_q[listed][owners] + within
    entries.position[:] = (seqlens_k - seqlens_q)[listed][owners] + within
    entries.seq_idx[:] = listed[owners]

    group_tokens = np.bincount(_expand(sizes)[0], seqlens_q[members], len(groups)).astype(np.int64)
    runs = np.concatenate([seqlens_q, group_tokens])
    tiles = _cut_tiles(problem, runs, entries, summary, tile_rows // problem.gqa_group)
    is_shared = summary.prefix_keys[tiles.seq_idx] > 0
    costs = np.tile(1 + _key_steps(tiles.first_key, tiles.end_key), problem.kv_heads)
    is_prefill = (seqlens_q[tiles.seq_idx] * problem.gqa_group > tile_rows) & ~is_shared
    rounds = _deal_prefill(problem, costs, is_prefill)
    first_items, items, splits = _cut_spans(problem, tiles, costs, rounds, is_shared, num_tokens)
    merges = _list_merges(problem, tiles, entries, columns_of(items, Item), splits, num_tokens)
    if len(rounds):
        first_items, items = _put_dealt_first(first_items, items, splits.cumsum()[rounds] - 1)
    workers = np.append(first_items, Totals(len(items), len(merges), num_tokens))
    return Schedule(summary_table, workers, items, entry_table, merges)


def work_of(workers: np.ndarray, item_table: np.ndarray) -> list[int]:
    """Each worker's cost: one for starting an item, and one for each `PLAN_KEYS` keys."""
    bounds = workers[: count_workers(workers) + 1]
    items = columns_of(item_table[: bounds[-1]], Item)
    costs = 1 + _key_steps(items.first_key, items.end_key)
    return np.diff(np.append(0, costs.cumsum())[bounds]).tolist()


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 0, 1]: the owners [0, 0, 2], and the indices [0, 1, 0] within them."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _key_steps(first_key: np.ndarray, end_key: np.ndarray) -> np.ndarray:
    return (end_key > first_key) * (-(-end_key // PLAN_KEYS) - first_key // PLAN_KEYS)


def _cut_tiles(
    problem: Problem, runs: np.ndarray, entries: Entry, summary: Summary, tile_tokens: int
) -> Tiles:
    """Cut each sequence's run of entries, and then each group's, into tiles."""
    run, within = _expand(-(-runs // tile_tokens))
    first_entry = (runs.cumsum() - runs)[run] + within * tile_tokens
    num_entries = np.minimum(runs[run] - within * tile_tokens, tile_tokens)
    top, seq_idx = entries.position[first_entry].astype(np.int64), entries.seq_idx[first_entry]
    first_key = prefix_keys = summary.prefix_keys[seq_idx]
    end_key = summary.seqlens_k[seq_idx]
    if problem.window_right >= 0:
        end_key = np.minimum(top + num_entries + problem.window_right, end_key)
    if problem.window_left >= 0:
        first_key = np.maximum(top - problem.window_left, 0)
    is_prefix = run >= len(summary.seqlens_k) - 1
    first_key = np.where(is_prefix, 0, first_key)
    end_key = np.where(is_prefix, prefix_keys, np.maximum(end_key, first_key))
    return Tiles(first_entry, num_entries, seq_idx, first_key, end_key)


def _deal_prefill(problem: Problem, costs: np.ndarray, is_prefill: np.ndarray) -> np.ndarray:
    """[rounds, workers] of whole units, for as long as no worker gets more than its share.

    The order is the unplanned kernel's: a sequence's heaviest tile first, for every head.
    """
    num_workers, (tiles,) = problem.num_workers, is_prefill.nonzero()
    units = (tiles[::-1, None] + len(is_prefill) * np.arange(problem.kv_heads)).ravel()
    rounds = units[: len(units) // num_workers * num_workers].reshape(-1, num_workers)
    loads, share = np.zeros(num_workers, np.int64), costs.sum() // num_workers
    for index, dealt in enumerate(rounds):
        # The heaviest unit goes to the worker that has least.
        dealt[loads.argsort(kind="stable")] = dealt[(-costs[dealt]).argsort(kind="stable")]
        loads += costs[dealt]
        if loads.max() > share:
            return rounds[:index]
    return rounds


def _put_dealt_first(
    first_items: np.ndarray, item_table: np.ndarray, dealt_items: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Move each dealt item, of [rounds, workers], ahead of its worker's span."""
    num_rounds, num_workers = dealt_items.shape
    workers = first_items.searchsorted(np.arange(len(item_table)), "right") - 1
    places = np.full(len(item_table), num_rounds)
    workers[dealt_items] = np.arange(num_workers)
    places[dealt_items] = np.arange(num_rounds)[:, None]
    order = np.lexsort((places, workers))
    return workers[order].searchsorted(np.arange(num_workers)), item_table[order]


def _cut_spans(
    problem: Problem,
    tiles: Tiles,
    costs: np.ndarray,
    rounds: np.ndarray,
    is_shared: np.ndarray,
    num_tokens: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each span's first item, the items, and each unit's number of items. Heads are outermost.

    A unit that `rounds` has dealt takes no room in a span, and shortens its worker's.
    """
    num_tiles, loads = len(tiles.num_entries), costs[rounds].sum(axis=0)
    cuts = np.arange(problem.num_workers) * costs.sum() // problem.num_workers
    cuts -= loads.cumsum() - loads
    costs = costs.copy()
    costs[rounds] = 0
    ends = costs.cumsum()
    begins = ends - costs
    inside = cuts[: cuts.searchsorted(costs.sum())]
    cut_units = ends.searchsorted(inside, "right")
    cut_steps = inside - begins[cut_units] - 1
    # A cut between a unit's start and its first keys moves back to the start.
    inside -= cut_steps == 0
    is_split = (cut_steps > 0) & (np.diff(inside, prepend=-1) > 0)
    cut_units, cut_steps = cut_units[is_split], cut_steps[is_split]
    splits = 1 + np.bincount(cut_units, minlength=len(costs))

    tile_table = new_table(Item, num_tiles)
    whole = columns_of(tile_table, Item)
    for name, column in tiles._asdict().items():
        getattr(whole, name)[:] = column
    whole.partial_row[:] = is_shared - 1  # for now, 0 marks an item with partial results
    whole.has_sink[:] = tiles.first_entry < num_tokens
    unit_table = np.tile(tile_table, (problem.kv_heads, 1))
    columns_of(unit_table, Item).kv_head[:] = np.arange(problem.kv_heads).repeat(num_tiles)
    item_table = unit_table.take(np.arange(len(costs)).repeat(splits), axis=0)
    items = columns_of(item_table, Item)

    # The n-th split has n items of earlier splits before it, and its unit's first.
    later = cut_units + np.arange(1, len(cut_units) + 1)
    split_keys = (items.first_key[later] // PLAN_KEYS + cut_steps) * PLAN_KEYS
    items.first_key[later] = items.end_key[later - 1] = split_keys
    items.partial_row[later] = items.partial_row[later - 1] = items.has_sink[later] = 0
    (partial,) = (items.partial_row == 0).nonzero()
    rows = items.num_entries[partial] * problem.gqa_group
    items.partial_row[partial] = rows.cumsum() - rows

    first_items = begins.searchsorted(cuts) + inside[is_split].searchsorted(cuts)
    return first_items, item_table, splits


def _list_merges(
    problem: Problem, tiles: Tiles, entries: Entry, items: Item, splits: np.ndarray, num_tokens: int
) -> np.ndarray:
    """One merge for each token and KV head whose own unit wrote partial results."""
    first_items = splits.cumsum() - splits

    def partial_rows(units: np.ndarray, within: np.ndarray) -> tuple[np.ndarray, ...]:
        """The first row, the stride and the count, for the token `within` each unit."""
        item, group = first_items[units], problem.gqa_group
        first = items.partial_row[item] + within * group
        return first, items.num_entries[item] * group, splits[units]

    (units,) = (items.partial_row[first_items] >= 0).nonzero()
    units = units[items.first_entry[first_items[units]] < num_tokens]
    owners, within = _expand(items.num_entries[first_items[units]])
    units = units[owners]
    table = new_table(Merge, len(units))
    merges = columns_of(table, Merge)
    merges.token[:] = items.first_entry[first_items[units]] + within
    merges.kv_head[:] = items.kv_head[first_items[units]]
    merges.own_first[:], merges.own_stride[:], merges.own_count[:] = partial_rows(units, within)

    if len(entries.token) > num_tokens:
        second_entry = np.zeros(num_tokens, np.int64)
        second_entry[entries.token[num_tokens:]] = np.arange(num_tokens, len(entries.token))
        (sharing,) = second_entry[merges.token].nonzero()
        entry = second_entry[merges.token[sharing]]
        tile = tiles.first_entry.searchsorted(entry, "right") - 1
        prefix_units = merges.kv_head[sharing] * len(tiles.num_entries) + tile
        first, stride, count = partial_rows(prefix_units, entry - tiles.first_entry[tile])
        merges.prefix_first[sharing], merges.prefix_stride[sharing] = first, stride
        merges.prefix_count[sharing] = count
    return table
