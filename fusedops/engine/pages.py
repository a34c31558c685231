"""Who holds which page of the cache."""


class PagePool:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        # A stack, so that a lightly used cache keeps to memory that it has touched before.
        self._free = list(reversed(range(num_pages)))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def shortfall(self, pages: list[int], num_tokens: int) -> int:
        """How many pages `pages` lacks to hold `num_tokens`."""
        return max(0, -(-num_tokens // self.page_size) - len(pages))

    def grow(self, pages: list[int], num_tokens: int) -> None:
        for _ in range(self.shortfall(pages, num_tokens)):
            pages.append(self._free.pop())

    def release(self, pages: list[int]) -> None:
        while pages:
            self._free.append(pages.pop())
