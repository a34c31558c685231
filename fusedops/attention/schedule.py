"""The int32 tables of an attention plan, which planner.py writes and the planned kernels read.

Each class below lists one table's columns in order. On the host its fields are views of the
columns, from `columns_of`. In a kernel they are pointers into one row.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np

Column = Any
Table = TypeVar("Table")


class Summary(NamedTuple):
    """A row per sequence and one more, to check that a call is the one that was planned."""

    cu_seqlens_q: Column
    seqlens_k: Column
    prefix_owner: Column  # the sequence whose leading pages this one shares
    prefix_keys: Column  # how many keys it shares


class Item(NamedTuple):
    """One tile of queries against a range of keys, for one KV head."""

    first_entry: Column
    num_entries: Column
    kv_head: Column
    seq_idx: Column  # whose page table gives the keys
    first_key: Column
    end_key: Column
    partial_row: Column  # where its partial results go, or -1 to write the output itself
    has_sink: Column


class Entry(NamedTuple):
    """A query token in a tile. A token that shares a prefix has a second entry for that."""

    token: Column
    position: Column
    seq_idx: Column
    padding: Column


class Merge(NamedTuple):
    """A token's partial rows for one KV head: those of its own keys, and of its shared prefix."""

    token: Column
    kv_head: Column
    own_first: Column
    own_stride: Column
    own_count: Column
    prefix_first: Column
    prefix_stride: Column
    prefix_count: Column


class Totals(NamedTuple):
    """The end of `Schedule.workers`."""

    num_items: Column
    num_merges: Column
    num_tokens: Column


class Schedule(NamedTuple):
    summary: np.ndarray  # [B + 1] of `Summary`
    workers: np.ndarray  # each worker's first item, and then the `Totals`
    items: np.ndarray  # of `Item`
    entries: np.ndarray  # of `Entry`
    merges: np.ndarray  # of `Merge`


def num_columns(layout: Any) -> int:
    return len(layout._fields)


def new_table(layout: Any, num_rows: int) -> np.ndarray:
    return np.zeros((num_rows, num_columns(layout)), np.int32)


def columns_of(table: np.ndarray, layout: type[Table]) -> Table:
    return layout(*table.T)


def count_workers(workers: Any) -> int:
    return len(workers) - num_columns(Totals)
