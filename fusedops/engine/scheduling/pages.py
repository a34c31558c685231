"""The KV cache's page allocator, with refcounts and the prefix cache's index."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fusedops.engine.scheduling.layout import CacheLayout

# A prefix is known by a chained SHA-256 of its pages of tokens. So it can be found even after its
# first pages, which a sliding window no longer needs, have been evicted.
EMPTY_PREFIX = b""
_Key = tuple[int, bytes]  # a group, and the prefix that its page ends


@dataclass(slots=True)
class PageTables:
    """A sequence's page table for each group of layers. All are equally long."""

    tables: "list[array[int]]" = field(default_factory=list)
    # Entries before these are behind the group's window: their pages are not held, and never read.
    first_held: list[int] = field(default_factory=list)
    length: int = 0

    def __iter__(self) -> Iterator[int]:
        """The pages that it holds, the last first, so that a prefix is evicted from its end."""
        for number in reversed(range(min(self.first_held, default=0), self.length)):
            for table, first in zip(self.tables, self.first_held, strict=True):
                if number >= first:
                    yield table[number]


class PagePool:
    """Allocates pages. Each is in use, free, or evictable: unused but still in the prefix cache."""

    def __init__(self, num_pages: int, layout: CacheLayout) -> None:
        self.num_pages, self.layout, self.page_size = num_pages, layout, layout.page_size
        self.refcounts = [0] * num_pages
        # A stack, so that a lightly used cache keeps to memory that it has touched before.
        self._free = list(reversed(range(num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._index: dict[_Key, int] = {}
        self._key_of: dict[int, _Key] = {}

    @property
    def num_free(self) -> int:
        return len(self._free) + len(self._evictable)

    def grow(self, pages: PageTables, num_tokens: int) -> int:
        """Add pages for up to `num_tokens`, while any are free. Returns how many of those fit."""
        most = pages.length + self.num_free // len(pages.tables)
        while pages.length < min(-(-num_tokens // self.page_size), most):
            for table in pages.tables:
                table.append(self._allocate())
            pages.length += 1
        return min(num_tokens, pages.length * self.page_size)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self.refcounts[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.refcounts[page] -= 1
            if not self.refcounts[page]:
                if page in self._key_of:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def slide_windows(self, pages: PageTables, position: int) -> None:
        """Release the pages that no query from `position` on can see."""
        needed = self.layout.first_needed(position)
        for table, first, end in zip(pages.tables, pages.first_held, needed, strict=True):
            self.release(table[first:end])
        pages.first_held = needed

    def publish(self, pages: PageTables, number: int, prefix: bytes, tokens: list[int]) -> bytes:
        """Record that page `number` holds `tokens` after `prefix`. Returns the longer prefix."""
        prefix = _extended(prefix, tokens)
        for group, table in enumerate(pages.tables):
            if number >= pages.first_held[group] and (key := (group, prefix)) not in self._index:
                self._index[key], self._key_of[table[number]] = table[number], key
        return prefix

    def unpublish(self, pages: Iterable[int]) -> None:
        """Take pages that are in use out of the prefix cache."""
        for page in pages:
            if page in self._key_of:
                del self._index[self._key_of.pop(page)]

    def find(
        self, tokens: Sequence[int], is_usable: Callable[[bytes], bool] | None = None
    ) -> tuple[PageTables, bytes]:
        """Return the cached pages for the longest start of `tokens`, and that prefix.

        The last token is never among them: it must be computed, to give logits. `is_usable`
        can rule out prefixes.
        """
        size, windows = self.page_size, self.layout.windows
        tables = [array("i") for _ in windows]
        first_cached = [0] * len(windows)  # each group has every page from here on
        prefix = longest = EMPTY_PREFIX
        length = 0
        for end in range(size, len(tokens), size):
            prefix = _extended(prefix, tokens[end - size : end])
            for group, table in enumerate(tables):
                table.append(self._index.get((group, prefix), 0))
                if (group, prefix) not in self._index:
                    first_cached[group] = len(table)
            if any(first_cached):
                groups = zip(windows, first_cached, self.layout.first_needed(end), strict=True)
                missing = [window for window, cached, needed in groups if cached > needed]
                if None in missing:
                    break
                if missing:  # a window may yet slide past the gap
                    continue
            if is_usable is None or is_usable(prefix):
                length, longest = end // size, prefix
        first_held = self.layout.first_needed(length * size)
        return PageTables([table[:length] for table in tables], first_held, length), longest

    def _allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._index[self._key_of.pop(page)]
        self.refcounts[page] = 1
        return page


def _extended(prefix: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(prefix + array("i", tokens).tobytes()).digest()
