"""The KV cache's page allocator, with refcounts and the prefix cache's index."""

from collections import OrderedDict
from collections.abc import Iterable, MutableSequence, Sequence

# A prefix's id, and the page of tokens that follows it. Compared whole, so nothing collides.
_Key = tuple[int, tuple[int, ...]]
EMPTY_PREFIX = 0


class PagePool:
    """Allocates pages. Each is in use, free, or evictable: unused but still in the prefix cache."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.refcounts = [0] * num_pages
        # A stack, so that a lightly used cache keeps to memory that it has touched before.
        self._free = list(reversed(range(num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._index: dict[_Key, tuple[int, int]] = {}  # the page, and the prefix that it ends
        self._key_of: dict[int, _Key] = {}
        self._last_prefix = EMPTY_PREFIX

    @property
    def num_free(self) -> int:
        return len(self._free) + len(self._evictable)

    def shortfall(self, pages: Sequence[int], num_tokens: int) -> int:
        """Count the pages that must be added to `pages` to hold `num_tokens`."""
        return max(0, -(-num_tokens // self.page_size) - len(pages))

    def grow(self, pages: MutableSequence[int], num_tokens: int) -> None:
        for _ in range(self.shortfall(pages, num_tokens)):
            if self._free:
                page = self._free.pop()
            else:
                page, _ = self._evictable.popitem(last=False)
                del self._index[self._key_of.pop(page)]
            self.refcounts[page] = 1
            pages.append(page)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self.refcounts[page] += 1

    def release(self, pages: MutableSequence[int]) -> None:
        """Release the last page first, so that a prefix is evicted from its end."""
        while pages:
            page = pages.pop()
            self.refcounts[page] -= 1
            if not self.refcounts[page]:
                if page in self._key_of:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def publish(self, page: int, prefix: int, tokens: Sequence[int]) -> int:
        """Record that `page` holds `tokens` after `prefix`. Returns the longer prefix's id."""
        key = (prefix, tuple(tokens))
        if key not in self._index:
            self._last_prefix += 1
            self._index[key], self._key_of[page] = (page, self._last_prefix), key
        return self._index[key][1]

    def unpublish(self, pages: Iterable[int]) -> None:
        """Take pages that are in use out of the prefix cache."""
        for page in pages:
            if page in self._key_of:
                del self._index[self._key_of.pop(page)]

    def find(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """Return the cached pages that hold the start of `tokens`, and that prefix's id.

        The last token is never among them: it must be computed, to give logits.
        """
        pages, prefix, size = [], EMPTY_PREFIX, self.page_size
        for start in range(0, len(tokens) - size, size):
            found = self._index.get((prefix, tuple(tokens[start : start + size])))
            if found is None:
                break
            page, prefix = found
            pages.append(page)
        return pages, prefix
