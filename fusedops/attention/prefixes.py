"""Finds the sequences that begin with the same pages."""

from typing import NamedTuple

import numpy as np

from fusedops.attention.configs import PLAN_KEYS

# A shorter prefix saves less than merging its result costs.
_MIN_SHARED_KEYS = 2 * PLAN_KEYS


class PrefixGroup(NamedTuple):
    members: np.ndarray
    keys: int  # that all of them begin with


def shared_prefixes(
    table: np.ndarray, lengths: np.ndarray, eligible: np.ndarray, page_size: int
) -> list[PrefixGroup]:
    """Disjoint groups that together save the most reads. Only full pages count."""
    (sequences,) = (eligible & (lengths >= max(_MIN_SHARED_KEYS, page_size))).nonzero()
    first_pages = np.sort(table[sequences, :1], axis=None)
    repeated = first_pages[1:][first_pages[1:] == first_pages[:-1]]
    if not len(repeated):
        return []
    places = repeated.searchsorted(table[sequences, 0]).clip(max=len(repeated) - 1)
    sequences = sequences[repeated[places] == table[sequences, 0]]

    # Sorted as byte strings, rows with a common beginning become neighbours.
    full_pages = lengths[sequences] // page_size
    rows = np.zeros((len(sequences), full_pages.max() + 1), np.int32)
    rows[:, :-1] = table[sequences, : rows.shape[1] - 1]
    rows[np.arange(len(rows)), full_pages] = -1 - np.arange(len(rows))  # ends every match
    order = rows.view(f"V{4 * rows.shape[1]}").ravel().argsort()
    rows, sequences = rows[order], sequences[order]
    common = (rows[1:] != rows[:-1]).argmax(1) * page_size // PLAN_KEYS * PLAN_KEYS
    common[common < _MIN_SHARED_KEYS] = 0
    return [
        PrefixGroup(sequences[first:end], keys) for first, end, keys in _best_runs(common.tolist())
    ]


def _best_runs(common: list[int]) -> list[tuple[int, int, int]]:
    """(first, end, keys) of runs of rows, where rows i and i + 1 begin with `common[i]` keys alike.

    The runs nest like a tree. Each node either shares its own prefix among all its rows, or leaves
    its children to share their longer ones, whichever saves more.
    """
    # Each open node: its keys, its first row, what its children save, and their runs.
    stack: list[tuple[int, int, int, list[tuple[int, int, int]]]] = [(0, 0, 0, [])]
    for row, keys in enumerate([*common, 0]):
        if keys == stack[-1][0]:
            continue
        first, saved, runs = row, 0, list[tuple[int, int, int]]()
        while stack[-1][0] > keys:
            node_keys, first, children_saved, children_runs = stack.pop()
            saved, runs = saved + children_saved, children_runs + runs
            if (row - first) * node_keys >= saved:
                saved, runs = (row - first) * node_keys, [(first, row + 1, node_keys)]
        if stack[-1][0] < keys:
            stack.append((keys, first, saved, runs))
        elif runs:
            node_keys, node_first, children_saved, children_runs = stack[-1]
            stack[-1] = (node_keys, node_first, children_saved + saved, children_runs + runs)
    return stack[0][3]
