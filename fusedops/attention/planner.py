"""Cuts a batch into items, and deals them to workers that finish together. It needs no torch.

The ideas are PackInfer's and FlashInfer's. A *tile* is some query tokens and the keys they see:
a run of one sequence's tokens, or tokens of several sequences and the prefix that they share. A
*unit* is a tile for one KV head. The units' costs are laid end to end and cut into equal spans, a
worker each, and an *item* is the part of a unit inside one span. So long requests are split, and
short ones packed. Where a token has more than one item, their partial results are merged.
"""

from typing import NamedTuple

import numpy as np

from fusedops.attention.configs import PLAN_KEYS
from fusedops.attention.prefixes import Group, shared_prefixes

# With more rows than this a sequence is bound by its products, and gains nothing by sharing reads.
_MOST_SHARING_ROWS = 64


class Problem(NamedTuple):
    """What stays the same from step to step."""

    group: int  # query heads to a KV head
    kv_heads: int
    page_size: int
    left: int
    right: int
    workers: int
    max_tokens: int


class Schedule(NamedTuple):
    """int32 tables. The kernels in kernels/planned.py read them column by column."""

    # [B + 1, 4]: cu_seqlens_q, seqlens_k, whose pages it shares, how many keys; to check a call.
    summary: np.ndarray
    # [workers + 3]: each worker's first item, the number of items, of merges, and of tokens.
    workers: np.ndarray
    # [items, 8]: first entry of `tokens`, entries, KV head, sequence, first key, end key, first
    # row of the partial results or -1 to write the output, and whether it counts the sink.
    items: np.ndarray
    # [entries, 4]: token, position, sequence, unused.
    tokens: np.ndarray
    # [merges, 8]: token, KV head, and two runs of partial rows as (first, stride, count).
    merges: np.ndarray


class Tiles(NamedTuple):
    first_entry: np.ndarray
    entries: np.ndarray
    sequence: np.ndarray
    first_key: np.ndarray
    end_key: np.ndarray


def most_shared_tokens(batch: int, max_tokens: int) -> int:
    """Bounds the memory for partial results."""
    return min(max_tokens, max(2 * batch, 512))


def find_groups(
    problem: Problem, table: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> list[Group]:
    if problem.left >= 0:
        return []
    queries = np.diff(starts)
    eligible = (queries > 0) & (queries * problem.group <= _MOST_SHARING_ROWS)
    eligible &= (queries * eligible).cumsum() <= most_shared_tokens(
        len(lengths), problem.max_tokens
    )
    return shared_prefixes(table, lengths, eligible, problem.page_size)


def tile_height(
    problem: Problem, starts: np.ndarray, lengths: np.ndarray, groups: list[Group]
) -> int:
    """The least that holds the tallest tile, with room for whatever else `max_tokens` admits."""
    queries = np.diff(starts)
    # Sequences that are empty now are taken for decoding ones to come.
    tallest = max(queries.max(initial=1), problem.max_tokens - np.maximum(queries, 1).sum())
    # Every tile pays for the height, so groups set it only when they save much. Else they are cut.
    if 4 * sum((len(group.members) - 1) * group.keys for group in groups) > lengths.sum():
        tallest = max(tallest, *(queries[group.members].sum() for group in groups))
    rows = tallest * problem.group
    return 16 if rows <= 16 else 64 if rows <= 64 else 128


def make_schedule(
    problem: Problem, starts: np.ndarray, lengths: np.ndarray, groups: list[Group], height: int
) -> Schedule:
    batch, total = len(lengths), int(starts[-1])
    summary = np.zeros((batch + 1, 4), np.int32)
    summary[:, 0], summary[:-1, 1], summary[:, 2] = starts, lengths, np.arange(batch + 1)
    members = np.concatenate([np.empty(0, np.int64), *(group.members for group in groups)])
    sizes = np.array([len(group.members) for group in groups], np.int64)
    summary[members, 2] = np.repeat(members[sizes.cumsum() - sizes], sizes)
    summary[members, 3] = np.repeat(np.array([group.keys for group in groups], np.int64), sizes)

    # Every token has an entry, and after them the tokens of each group have another.
    queries = np.diff(starts)
    listed = np.concatenate([np.arange(batch), members])
    place, within = _expand(queries[listed])
    tokens = np.zeros((len(place), 4), np.int32)
    tokens[:, 0] = starts[listed][place] + within
    tokens[:, 1] = (lengths - queries)[listed][place] + within
    tokens[:, 2] = listed[place]

    group_tokens = np.bincount(_expand(sizes)[0], queries[members], len(groups)).astype(np.int64)
    runs = np.concatenate([queries, group_tokens])
    tiles = _tiles(problem, runs, tokens, summary, height // problem.group)
    is_shared = summary[tiles.sequence, 3] > 0
    workers, items, pieces = _deal(problem, tiles, is_shared, total)
    merges = _merges(problem, tiles, tokens, items, pieces, total)
    return Schedule(summary, np.append(workers, [len(merges), total]), items, tokens, merges)


def work_of(workers: np.ndarray, items: np.ndarray) -> list[int]:
    """Each worker's cost: one for starting an item, and one for each `PLAN_KEYS` keys."""
    items = items[: workers[-3]]
    costs = 1 + _key_steps(items[:, 4], items[:, 5])
    return np.diff(np.append(0, costs.cumsum())[workers[:-2]]).tolist()


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 0, 1]: the owners [0, 0, 2], and the places [0, 1, 0] within them."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _key_steps(first_key: np.ndarray, end_key: np.ndarray) -> np.ndarray:
    return (end_key > first_key) * (-(-end_key // PLAN_KEYS) - first_key // PLAN_KEYS)


def _tiles(
    problem: Problem, runs: np.ndarray, tokens: np.ndarray, summary: np.ndarray, tile_tokens: int
) -> Tiles:
    """Cut each sequence's run of entries, and then each group's, into tiles."""
    run, within = _expand(-(-runs // tile_tokens))
    first_entry = (runs.cumsum() - runs)[run] + within * tile_tokens
    entries = np.minimum(runs[run] - within * tile_tokens, tile_tokens)
    _, top, sequence, _ = tokens[first_entry].astype(np.int64).T
    _, end_key, _, shared_keys = summary[sequence].T
    if problem.right >= 0:
        end_key = np.minimum(top + entries + problem.right, end_key)
    first_key = shared_keys if problem.left < 0 else np.maximum(top - problem.left, 0)
    is_prefix = run >= len(summary) - 1
    first_key = np.where(is_prefix, 0, first_key)
    end_key = np.where(is_prefix, shared_keys, np.maximum(end_key, first_key))
    return Tiles(first_entry, entries, sequence, first_key, end_key)


def _deal(
    problem: Problem, tiles: Tiles, is_shared: np.ndarray, total: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each worker's first item, the items, and each unit's number of items. Heads are outermost."""
    count, heads = len(tiles.entries), problem.kv_heads
    steps = _key_steps(tiles.first_key, tiles.end_key)
    costs = np.tile(1 + steps, heads)
    ends = costs.cumsum()
    begins = ends - costs
    cuts = np.arange(problem.workers + 1) * costs.sum() // problem.workers
    inside = cuts[: cuts.searchsorted(cuts[-1])]
    cut_units = ends.searchsorted(inside, "right")
    cut_steps = inside - begins[cut_units] - 1
    # A cut between a unit's start and its first keys moves back to the start.
    inside -= cut_steps == 0
    splits = (cut_steps > 0) & (np.diff(inside, prepend=-1) > 0)
    cut_units, cut_steps = cut_units[splits], cut_steps[splits]
    pieces = 1 + np.bincount(cut_units, minlength=len(costs))

    tile_rows = np.empty((count, 8), np.int32)
    columns: list[np.ndarray | int] = [tiles.first_entry, tiles.entries, 0, *tiles[2:]]
    columns += [is_shared - 1, tiles.first_entry < total]
    for index, column in enumerate(columns):
        tile_rows[:, index] = column
    units = np.tile(tile_rows, (heads, 1, 1))
    units[:, :, 2] = np.arange(heads)[:, None]
    items = units.reshape(-1, 8).take(np.arange(len(costs)).repeat(pieces), axis=0)
    # The n-th split has n items of earlier splits before it, and its unit's first.
    later = cut_units + np.arange(1, len(cut_units) + 1)
    split_keys = (items[later, 4] // PLAN_KEYS + cut_steps) * PLAN_KEYS
    items[later, 4] = items[later - 1, 5] = split_keys
    items[later, 6] = items[later - 1, 6] = items[later, 7] = 0
    (partial,) = (items[:, 6] == 0).nonzero()
    rows = items[partial, 1] * problem.group
    items[partial, 6] = rows.cumsum() - rows

    workers = begins.searchsorted(cuts) + inside[splits].searchsorted(cuts)
    return workers, items, pieces


def _merges(
    problem: Problem,
    tiles: Tiles,
    tokens: np.ndarray,
    items: np.ndarray,
    pieces: np.ndarray,
    total: int,
) -> np.ndarray:
    """One for each token and KV head whose own unit wrote partial results."""
    first_items = pieces.cumsum() - pieces

    def run_of(units: np.ndarray, within: np.ndarray) -> list[np.ndarray]:
        item = items.take(first_items[units], axis=0)
        return [item[:, 6] + within * problem.group, item[:, 1] * problem.group, pieces[units]]

    (units,) = (items[:, 6][first_items] >= 0).nonzero()
    units = units[items[first_items[units], 0] < total]
    owners, within = _expand(items[first_items[units], 1])
    units = units[owners]
    token, head = items[first_items[units], 0] + within, items[first_items[units], 2]
    merges = np.zeros((len(units), 8), np.int32)
    merges[:, :5] = np.array([token, head, *run_of(units, within)]).T

    if len(tokens) > total:
        second_entry = np.zeros(total, np.int64)
        second_entry[tokens[total:, 0]] = np.arange(total, len(tokens))
        (sharing,) = second_entry[token].nonzero()
        entry = second_entry[token[sharing]]
        tile = tiles.first_entry.searchsorted(entry, "right") - 1
        prefix_units = head[sharing] * len(tiles.entries) + tile
        merges[sharing, 5:] = np.array(run_of(prefix_units, entry - tiles.first_entry[tile])).T
    return merges
