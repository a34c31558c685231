"""First-come, first-served continuous batching, with chunked prefill and preemption."""

from collections import OrderedDict
from dataclasses import dataclass, field

from fusedops.engine.scheduling.pages import EMPTY_PREFIX, PagePool, PageTables
from fusedops.engine.scheduling.states import NO_SLOT, StatePool
from fusedops.engine.scheduling.token_counts import TokenCounts


@dataclass(eq=False, slots=True)
class Sequence:
    """The scheduler's state for one completion.

    Once the steps scheduled so far have run, `pages` holds the KV of `tokens[:num_computed]`, and
    at least one token is not computed. Prefill and decode differ only in how many.

    A token that the last step has yet to sample has a placeholder: -1 - its row in that step.
    """

    tokens: list[int]
    max_length: int  # it ends at this many tokens
    sampling_row: bytes = b""  # its packed sampling parameters
    min_length: int = 0  # until it has this many tokens, `stop_tokens` are never sampled
    stop_tokens: tuple[int, ...] = ()
    reads_prefix_cache: bool = True
    has_shared_pages: bool = False  # whether any of its KV came from the prefix cache
    num_computed: int = 0
    pages: PageTables = field(default_factory=PageTables)
    next_slide: int = 0  # the position at which to look for pages behind a window
    num_published: int = 0  # pages that are in the prefix cache
    prefix: bytes = EMPTY_PREFIX  # the prefix that those pages hold
    num_cached: int | None = None  # tokens that the prefix cache supplied when it first started
    # For `prompt_logprobs`: the positions before `num_to_score` each score the token after them.
    num_to_score: int = 0
    num_scored: int = 0
    num_top_logprobs: int = 0
    penalties: tuple[float, float, float] | None = None  # repetition, presence and frequency
    token_counts: TokenCounts | None = None  # if it has penalties
    state_slot: int = NO_SLOT  # while it runs, in a model with recurrent layers
    save_points: list[int] = field(default_factory=list)  # where its state is yet to be cached
    state_prefixes: tuple[bytes, ...] = ()  # those whose saved states it has read or written

    def restarted(self, tokens: list[int]) -> "Sequence":
        """Return a sequence with the same settings, these tokens, and no KV."""
        return Sequence(
            tokens, self.max_length, self.sampling_row, self.min_length, self.stop_tokens,
            self.reads_prefix_cache, num_cached=self.num_cached,
            num_to_score=self.num_to_score, num_top_logprobs=self.num_top_logprobs,
            penalties=self.penalties,
            token_counts=self.token_counts and TokenCounts(self.token_counts.prompt_length),
        )  # fmt: skip

    @property
    def tokens_to_look_up(self) -> list[int]:
        """What the prefix cache is searched for. It has KV, and no hidden states to score with."""
        if not self.reads_prefix_cache:
            return []
        is_scoring = self.num_scored < self.num_to_score
        return self.tokens[: self.num_scored + 1] if is_scoring else self.tokens


# A sequence, its tokens [start, end), and whether they are its last and so yield a token. It is a
# plain tuple because a named one would double the time that scheduling takes.
Chunk = tuple[Sequence, int, int, bool]


class Scheduler:
    """Decides which tokens each step computes."""

    def __init__(
        self,
        pool: PagePool,
        max_sequences: int,
        max_tokens: int,
        caches_prefixes: bool,
        states: StatePool | None = None,
    ) -> None:
        self.pool, self.states = pool, states
        self.max_sequences = max_sequences
        self.max_tokens = max_tokens
        self.caches_prefixes = caches_prefixes
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self._release(sequence)
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)

    def unpublish(self, sequence: Sequence) -> None:
        """Take all that a sequence has read or written out of the prefix cache."""
        self.pool.unpublish(sequence.pages)
        if self.states:
            self.states.forget(sequence.state_prefixes)

    def clear(self) -> None:
        self.pool = PagePool(self.pool.num_pages, self.pool.layout)
        self.states = self.states and StatePool(self.states.num_slots)
        self.waiting, self.running = OrderedDict(), []

    def schedule(self) -> list[Chunk]:
        """Choose the next step's chunks and allocate their pages. They then count as computed."""
        chunks: list[Chunk] = []
        pool, running, page_size = self.pool, self.running, self.pool.page_size
        budget, index, placeholder = self.max_tokens, 0, -1
        slides, states = any(pool.layout.windows), self.states
        if states:
            states.begin_step()
        while budget and (index < len(running) or self._admit()):
            sequence = running[index]
            start, end = sequence.num_computed, len(sequence.tokens)
            if end >= sequence.max_length:  # its last token is on its way
                index += 1
                continue
            if slides and start >= sequence.next_slide:
                self._slide_windows(sequence)
            if end - start > budget:
                end = start + budget
            if end > sequence.pages.length * page_size:
                # A prompt that is longer than the cache goes through its windows in smaller chunks.
                end = pool.grow(sequence.pages, end)
                if end == start:
                    self._preempt_youngest()
                    continue
            if states and not states.is_ready(sequence.state_slot):
                index += 1  # this step computes the state that it starts from
                continue
            if sequence.save_points:
                end = min(end, sequence.save_points[0])
            if end // page_size > sequence.num_published and self.caches_prefixes:
                self._publish(sequence, end)
            if is_last := end == len(sequence.tokens):
                sequence.tokens.append(placeholder)
                placeholder -= 1
            sequence.num_computed = end
            chunks.append((sequence, start, end, is_last))
            budget -= end - start
            index += 1
        return chunks

    def _slide_windows(self, sequence: Sequence) -> None:
        pool, pages = self.pool, sequence.pages
        pool.slide_windows(pages, sequence.num_computed)
        sequence.next_slide = min(
            (first + 1) * pool.page_size + window - 1
            for first, window in zip(pages.first_held, pool.layout.windows, strict=True)
            if window
        )

    def _publish(self, sequence: Sequence, end: int) -> None:
        """Enter full pages in the prefix cache before their step has run.

        Later chunks of the same step then share them too, since in every layer KV is cached before
        attention reads it.
        """
        size = self.pool.page_size
        known = end - (sequence.tokens[end - 1] < 0)
        for number in range(sequence.num_published, known // size):
            tokens = sequence.tokens[number * size : (number + 1) * size]
            sequence.prefix = self.pool.publish(sequence.pages, number, sequence.prefix, tokens)
        sequence.num_published = known // size
        if self.states and end in sequence.save_points:
            sequence.save_points.remove(end)
            self.states.save(sequence.state_slot, sequence.prefix)
            sequence.state_prefixes += (sequence.prefix,)

    def _admit(self) -> bool:
        """Start the next sequence if all of it fits, so that a prefill isn't begun in vain."""
        if not self.waiting or len(self.running) >= self.max_sequences:
            return False
        pool, states, sequence = self.pool, self.states, next(iter(self.waiting))
        if states and not states.num_free:
            return False
        pages, prefix = pool.find(sequence.tokens_to_look_up, states.knows if states else None)
        length, num_cached = len(sequence.tokens), pages.length * pool.page_size
        peak = pool.layout.peak_pages(length, min(length - num_cached, self.max_tokens))
        num_in_use = sum(pool.refcounts[page] > 0 for page in pages)
        if min(peak, pool.num_pages) > pool.num_free + num_in_use:
            return False
        pool.share(pages)
        sequence.pages, sequence.has_shared_pages = pages, num_cached > 0
        sequence.num_published, sequence.prefix = pages.length, prefix
        sequence.num_computed = num_cached
        if states:
            sequence.state_slot, sequence.state_prefixes = states.start(prefix), (prefix,)
            sequence.save_points = self._save_points(sequence) if self.caches_prefixes else []
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _save_points(self, sequence: Sequence) -> list[int]:
        """Choose where a starting sequence's state is worth caching. A chunk must end at each.

        One is where it parts from an earlier sequence, as after a system prompt. The other is its
        last full page, for its other completions and a chat's next turn.
        """
        size = self.pool.page_size
        shared, _ = self.pool.find(sequence.tokens_to_look_up)
        points = {shared.length * size, (len(sequence.tokens) - 1) // size * size}
        return sorted(point for point in points if point > sequence.num_computed)

    def _preempt_youngest(self) -> None:
        """Requeue the youngest sequence, which later recomputes whatever KV has been evicted."""
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.next_slide = PageTables(), 0
        if self.states and sequence.state_slot != NO_SLOT:
            self.states.release(sequence.state_slot)
            sequence.state_slot = NO_SLOT
