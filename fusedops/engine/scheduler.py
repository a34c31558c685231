"""Decides which tokens each step computes: first come, first served."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from fusedops.engine.pages import PagePool


@dataclass(eq=False, slots=True)
class Sequence:
    """Invariant: `pages` holds the keys of `tokens[:num_computed]`, and between steps at least
    one token is not yet computed. Prefill and decode differ only in how many.
    """

    tokens: list[int]
    num_computed: int = 0
    pages: list[int] = field(default_factory=list)


class Chunk(NamedTuple):
    """The tokens [start, end) of a sequence."""

    sequence: Sequence
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        """Whether computing it yields the sequence's next token."""
        return self.end == len(self.sequence.tokens)


class Scheduler:
    def __init__(self, pool: PagePool, max_sequences: int, max_tokens: int) -> None:
        self.pool = pool
        self.max_sequences = max_sequences
        self.max_tokens = max_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step's work, with pages for all of it."""
        chunks: list[Chunk] = []
        budget = self.max_tokens
        while budget and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            start = sequence.num_computed
            end = min(len(sequence.tokens), start + budget)
            if self.pool.shortfall(sequence.pages, end) > self.pool.num_free:
                self._preempt_youngest()
                continue
            self.pool.grow(sequence.pages, end)
            chunks.append(Chunk(sequence, start, end))
            budget -= end - start
        return chunks

    def _admit(self) -> bool:
        """Start the next sequence if all of it fits, so that a prefill isn't begun in vain."""
        if not self.waiting or len(self.running) >= self.max_sequences:
            return False
        sequence = self.waiting[0]
        if self.pool.shortfall(sequence.pages, len(sequence.tokens)) > self.pool.num_free:
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _preempt_youngest(self) -> None:
        """Its keys are dropped, and computed again when it resumes."""
        sequence = self.running.pop()
        self.pool.release(sequence.pages)
        sequence.num_computed = 0
        self.waiting.appendleft(sequence)
