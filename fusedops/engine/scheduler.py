"""Decides which tokens each step computes: first come, first served."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from fusedops.engine.pages import EMPTY_PREFIX, PagePool


@dataclass(eq=False, slots=True)
class Sequence:
    """Invariant: once the steps scheduled so far have run, `pages` holds the keys of
    `tokens[:num_computed]`, and at least one token is not computed. Prefill and decode differ only
    in how many.

    A token that the last step has yet to draw stands as -1 - its place among that step's draws.
    """

    tokens: list[int]
    limit: int  # it ends at this many tokens
    draw_settings: bytes = b""  # for the sampler
    num_computed: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    num_published: int = 0  # pages
    prefix: int = EMPTY_PREFIX  # that those pages make
    num_cached: int | None = None  # tokens that it found computed when it first started


# A sequence, its tokens [start, end), and whether they are its last and so yield a token. It is a
# plain tuple because a named one would double the time that scheduling takes.
Chunk = tuple[Sequence, int, int, bool]


class Scheduler:
    def __init__(
        self, pool: PagePool, max_sequences: int, max_tokens: int, shares_prefixes: bool
    ) -> None:
        self.pool = pool
        self.max_sequences = max_sequences
        self.max_tokens = max_tokens
        self.shares_prefixes = shares_prefixes
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)

    def clear(self) -> None:
        self.pool = PagePool(self.pool.num_pages, self.pool.page_size)
        self.waiting, self.running = OrderedDict(), []

    def schedule(self) -> list[Chunk]:
        """The next step's work, with pages for all of it. It then counts as computed."""
        chunks: list[Chunk] = []
        pool, running, page_size = self.pool, self.running, self.pool.page_size
        budget, index, next_draw = self.max_tokens, 0, -1
        while budget and (index < len(running) or self._admit()):
            sequence = running[index]
            start, end = sequence.num_computed, len(sequence.tokens)
            if end >= sequence.limit:  # its last token is on its way
                index += 1
                continue
            if not (is_last := end - start <= budget):
                end = start + budget
            if end > len(sequence.pages) * page_size:
                if pool.shortfall(sequence.pages, end) > pool.num_free:
                    self._preempt_youngest()
                    continue
                pool.grow(sequence.pages, end)
            if end // page_size > sequence.num_published and self.shares_prefixes:
                self._publish(sequence, end)
            if is_last:
                sequence.tokens.append(next_draw)
                next_draw -= 1
            sequence.num_computed = end
            chunks.append((sequence, start, end, is_last))
            budget -= end - start
            index += 1
        return chunks

    def _publish(self, sequence: Sequence, end: int) -> None:
        """Before the step has run, so that later chunks of the same step share the pages too: in
        every layer their keys are cached before attention reads them.
        """
        size = self.pool.page_size
        known = end - (sequence.tokens[end - 1] < 0)
        for number in range(sequence.num_published, known // size):
            tokens = sequence.tokens[number * size : (number + 1) * size]
            sequence.prefix = self.pool.publish(sequence.pages[number], sequence.prefix, tokens)
        sequence.num_published = known // size

    def _admit(self) -> bool:
        """Start the next sequence if all of it fits, so that a prefill isn't begun in vain."""
        if not self.waiting or len(self.running) >= self.max_sequences:
            return False
        pool, sequence = self.pool, next(iter(self.waiting))
        pages, prefix = pool.find(sequence.tokens)
        num_idle = sum(not pool.holders[page] for page in pages)
        if pool.shortfall(pages, len(sequence.tokens)) + num_idle > pool.num_free:
            return False
        pool.share(pages)
        sequence.pages.extend(pages)
        sequence.num_published, sequence.prefix = len(pages), prefix
        sequence.num_computed = len(pages) * pool.page_size
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _preempt_youngest(self) -> None:
        """When it resumes, it computes again whichever of its keys have been overwritten."""
        sequence = self.running.pop()
        self.pool.release(sequence.pages)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
