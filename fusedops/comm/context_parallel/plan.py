"""Turns the schedule into one rank's index tensors: what it sends, receives and attends over."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops.comm.context_parallel.exchange import Route, Selection
from fusedops.comm.context_parallel.schedule import Batch, Task, schedule, visible_keys

Span = tuple[int, int]  # a start and a stop, as offsets into the whole batch


class Keys(NamedTuple):
    """The keys of one call of `packed_attention`."""

    rows: Selection  # among those received; tasks of one sequence repeat some
    cu_seqlens: Tensor


class Plan(NamedTuple):
    """A rank's queries arrive in the order of its tasks, with any padding last."""

    queries_out: Selection  # the rank's own tokens, in the order of the ranks that compute them
    queries: Route
    results_in: Selection  # the inverse of `queries_out`
    keys_out: Selection
    keys: Route
    cu_seqlens_q: Tensor
    sequences: Tensor  # of the tasks
    earlier_keys: Keys  # all the keys, unless there are `later_keys`
    later_keys: Keys | None  # after each task's first query, last first
    reversed_queries: Selection  # reverses each task's queries, for `later_keys`


# A model's layers share a batch, and backward may run them again for a few earlier batches.
@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)  # a later call may save these tensors for backward
def plan_for(batch: Batch, is_two_sided: bool, rank: int, device: torch.device) -> Plan:
    """With `is_two_sided`, the keys before and after a query go to separate calls."""
    tasks, size = schedule(batch), batch.tokens_per_rank
    query_spans = [[(task.start, task.stop) for task in each] for each in tasks]
    for holder, spans in enumerate(query_spans):
        spans.append((max(batch.cu_seqlens[-1], holder * size), (holder + 1) * size))  # padding
    key_spans = [[visible_keys(batch, task) for task in each] for each in tasks]
    sent_queries, query_route = _route(query_spans, rank, size)
    sent_keys, key_route = _route(key_spans, rank, size)
    received_keys = _offsets(_union(key_spans[rank]))

    def selection(rows: np.ndarray, num_sources: int) -> Selection:
        is_identity = np.array_equal(rows, np.arange(num_sources))
        indices = None if is_identity else torch.from_numpy(rows).to(device)
        return Selection(indices, has_repeats=bool(np.bincount(rows).max(initial=0) > 1))

    def cu_seqlens_of(spans: Iterable[Span]) -> Tensor:
        bounds = np.cumsum([0, *(stop - start for start, stop in spans)])
        return torch.tensor(bounds, dtype=torch.int32, device=device)

    def keys(spans: list[Span], step: int = 1) -> Keys:
        rows = np.searchsorted(received_keys, _offsets(spans, step))
        return Keys(selection(rows, len(received_keys)), cu_seqlens_of(spans))

    own: list[tuple[Task, Span]] = list(zip(tasks[rank], key_spans[rank], strict=True))
    earlier, later, reversal = key_spans[rank], None, Selection(None, False)
    if is_two_sided:
        earlier = [(start, task.stop) for task, (start, _) in own]
        later = keys([(task.start + 1, stop) for task, (_, stop) in own], step=-1)
        queries = _offsets(query_spans[rank])
        reversal = selection(queries.searchsorted(_offsets(query_spans[rank], -1)), len(queries))
    return Plan(
        selection(sent_queries, size),
        query_route,
        selection(np.argsort(sent_queries), size),
        selection(sent_keys, size),
        key_route,
        cu_seqlens_of(query_spans[rank][:-1]),
        torch.tensor([task.sequence for task in tasks[rank]], dtype=torch.int64, device=device),
        keys(earlier),
        later,
        reversal,
    )


def _route(wanted: list[list[Span]], rank: int, size: int) -> tuple[np.ndarray, Route]:
    """This rank's rows to send, so that each rank gets the tokens that it wants once, in order."""
    unions = [_union(spans) for spans in wanted]

    def held_by(holder: int, spans: list[Span]) -> list[Span]:
        first = holder * size
        return [(max(start - first, 0), min(stop - first, size)) for start, stop in spans]

    sent = [_offsets(held_by(rank, spans)) for spans in unions]
    received = [
        sum(max(stop - start, 0) for start, stop in held_by(holder, unions[rank]))
        for holder in range(len(wanted))
    ]
    is_local = all(
        holder * size <= start and stop <= (holder + 1) * size
        for holder, spans in enumerate(unions)
        for start, stop in spans
    )
    return np.concatenate(sent), Route([len(rows) for rows in sent], received, is_local)


def _union(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged


def _offsets(spans: list[Span], step: int = 1) -> np.ndarray:
    return np.concatenate([np.arange(0), *(np.arange(*span)[::step] for span in spans)])
