"""Decides which rank computes which queries, so that all have about the same work.

Attention has no weights, so any rank can compute any queries (DistCA's observation). Sequences stay
with the ranks that hold them unless one of those has too much work. That rank gives up its largest
sequences, which have the most work for each byte that moves, and they are dealt out in parts.
Every rank computes the same schedule, with no communication.
"""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# A rank may have this share more than the mean, which is cheaper than moving it.
_TOLERANCE = 0.03


class Batch(NamedTuple):
    """All that a schedule depends on."""

    cu_seqlens: tuple[int, ...]
    tokens_per_rank: int
    num_ranks: int
    window_left: int  # how far a query sees from its own position; -1 is unbounded
    window_right: int
    keeps_sequences_whole: bool = False


class Task(NamedTuple):
    """Neighbouring queries of one sequence, as offsets into the whole batch."""

    start: int
    stop: int
    sequence: int


class _Item(NamedTuple):
    """Queries that stay where they are, or are given up, together."""

    task: Task
    # Under a causal mask, parts are taken from both ends at once. Each then has the same work for
    # each query, and needs about one sequence's worth of keys.
    is_folded: bool

    @property
    def size(self) -> int:
        length = self.task.stop - self.task.start
        return (length + 1) // 2 if self.is_folded else length

    def part(self, first: int, last: int) -> list[Task]:
        """The tasks for steps `first` to `last` of the item's `size`."""
        start, stop, sequence = self.task
        if not self.is_folded:
            return [Task(start + first, start + last, sequence)]
        if last == self.size:
            return [Task(start + first, stop - first, sequence)]
        return [
            Task(start + first, start + last, sequence),
            Task(stop - last, stop - first, sequence),
        ]


def visible_keys(batch: Batch, task: Task) -> tuple[int, int]:
    """The start and stop of the keys that any of the task's queries sees."""
    start, stop = batch.cu_seqlens[task.sequence : task.sequence + 2]
    if batch.window_left >= 0:
        start = max(start, task.start - batch.window_left)
    if batch.window_right >= 0:
        stop = min(stop, task.stop + batch.window_right)
    return start, stop


def schedule(batch: Batch) -> list[list[Task]]:
    """Each rank's tasks, in the order of their tokens."""
    balancer = _Balancer(batch)
    staying, given_up = balancer.give_up_excess(_items(batch))
    for item in staying:
        for rank, task in _by_holder(batch, item.task):
            balancer.tasks[rank].append(task)
    for item in given_up:
        balancer.deal(item)
    return [sorted(tasks) for tasks in balancer.tasks]


class _Balancer:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.pairs_before = batch, _pairs_before(batch)
        self.mean = self.pairs_before[-1] / batch.num_ranks
        self.limit = self.mean * (1 + _TOLERANCE)
        self.loads = [0] * batch.num_ranks
        self.tasks: list[list[Task]] = [[] for _ in range(batch.num_ranks)]

    def work(self, *tasks: Task) -> int:
        return sum(int(self.pairs_before[t.stop] - self.pairs_before[t.start]) for t in tasks)

    def give_up_excess(self, items: list[_Item]) -> tuple[list[_Item], list[_Item]]:
        """Return the items that stay, and those to deal out, largest first."""
        for item in items:
            for rank, task in _by_holder(self.batch, item.task):
                self.loads[rank] += self.work(task)
        staying, given_up = [], []
        for item in sorted(items, key=lambda item: -self.work(item.task)):
            held = _by_holder(self.batch, item.task)
            is_cut = self.batch.keeps_sequences_whole and len(held) > 1
            if is_cut or any(self.loads[rank] > self.limit for rank, _ in held):
                given_up.append(item)
                for rank, task in held:
                    self.loads[rank] -= self.work(task)
            else:
                staying.append(item)
        return staying, given_up

    def deal(self, item: _Item) -> None:
        """Fill one rank after another up to the mean, starting with the item's own."""
        home, first = item.task.start // self.batch.tokens_per_rank, 0
        while first < item.size:
            rest, last = self.work(*item.part(first, item.size)), item.size
            fits_home = self.loads[home] + rest <= self.limit
            may_cut = not self.batch.keeps_sequences_whole
            has_room = self.loads[home] < self.mean * (1 - _TOLERANCE)
            rank = home if fits_home or (may_cut and has_room) else int(np.argmin(self.loads))
            if may_cut and self.loads[rank] + rest > self.limit:
                last = self._end_of_part(item, first, self.mean - self.loads[rank])
            tasks = item.part(first, last)
            self.tasks[rank] += tasks
            self.loads[rank] += self.work(*tasks)
            first = last

    def _end_of_part(self, item: _Item, first: int, work: float) -> int:
        """The end of the shortest part from step `first` that has this much work, if any has."""
        ends = range(first + 1, item.size)
        return ends.start + bisect_left(ends, work, key=lambda e: self.work(*item.part(first, e)))


def _pairs_before(batch: Batch) -> np.ndarray:
    """For each offset, the query-key pairs that the mask shows to all the queries before it."""
    bounds = np.array(batch.cu_seqlens, dtype=np.int64)
    lengths, tokens = np.diff(bounds), np.arange(bounds[-1])
    left, right = tokens - bounds[:-1].repeat(lengths), bounds[1:].repeat(lengths) - 1 - tokens
    if batch.window_left >= 0:
        left = np.minimum(left, batch.window_left)
    if batch.window_right >= 0:
        right = np.minimum(right, batch.window_right)
    return np.concatenate([[0], np.cumsum(left + 1 + right)])


def _items(batch: Batch) -> list[_Item]:
    items = []
    for sequence, (start, stop) in enumerate(pairwise(batch.cu_seqlens)):
        if start == stop:
            continue
        whole = Task(start, stop, sequence)
        is_triangle = batch.window_right >= 0 and not 0 <= batch.window_left < stop - start
        if is_triangle or batch.keeps_sequences_whole:
            items.append(_Item(whole, is_triangle))
        else:
            items += [_Item(task, False) for _, task in _by_holder(batch, whole)]
    return items


def _by_holder(batch: Batch, task: Task) -> list[tuple[int, Task]]:
    """A task's parts, each with the rank that holds its tokens."""
    size = batch.tokens_per_rank
    return [
        (rank, Task(max(task.start, rank * size), min(task.stop, (rank + 1) * size), task.sequence))
        for rank in range(task.start // size, (task.stop - 1) // size + 1)
    ]
