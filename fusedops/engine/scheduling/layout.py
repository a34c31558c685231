"""How layers share the KV cache's pages, so that those behind a sliding window can be freed.

As in vLLM's hybrid KV cache, layers with the same window form groups of one size. A sequence has a
page table for each group, and a page holds one group's layers, so any group can use any page.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_MAX_GROUPS = 8  # the host builds a page table for each, in every step

Window = int | None  # how many keys a query sees, its own included; None is all


class CacheLayout(NamedTuple):
    page_size: int
    windows: tuple[Window, ...]  # of each group
    places: tuple[tuple[int, int], ...]  # each layer's group, and its index in the group

    @property
    def layers_per_page(self) -> int:
        return 1 + max(index for _, index in self.places)

    def first_needed(self, position: int) -> list[int]:
        """For each group, the number of the first page that queries from `position` on can see."""
        size = self.page_size
        return [0 if w is None else max(position - w + 1, 0) // size for w in self.windows]

    def peak_pages(self, length: int, chunk: int = 1) -> int:
        """The most pages that a sequence holds on its way to `length`, `chunk` tokens at a time."""
        size, every = self.page_size, -(-length // self.page_size)
        # The keys of a step can start anywhere in a page.
        spans = (every if w is None else -(-(w + chunk - 2) // size) + 1 for w in self.windows)
        return sum(min(span, every) for span in spans)

    def capacity(self, num_pages: int) -> int:
        """The most tokens that one sequence can reach with this many pages."""
        return bisect_right(range(2**31), num_pages, key=self.peak_pages) - 1


def group_layers(layer_windows: Sequence[Window], page_size: int) -> CacheLayout:
    """Choose the group size that wastes least, first on the layers whose KV grows without end."""
    counts = Counter(layer_windows)

    def cost(size: int) -> tuple[int, ...]:
        num_groups = sum(-(-count // size) for count in counts.values())
        return max(num_groups, _MAX_GROUPS), -counts[None] % size, num_groups * size, num_groups

    size = min(range(1, max(counts.values()) + 1), key=cost)
    groups: dict[tuple[Window, int], int] = {}
    places, seen = [], Counter[Window]()
    for window in layer_windows:
        number, index = divmod(seen[window], size)
        places.append((groups.setdefault((window, number), len(groups)), index))
        seen[window] += 1
    return CacheLayout(page_size, tuple(window for window, _ in groups), tuple(places))
