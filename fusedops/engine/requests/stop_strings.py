"""Collects a completion's text, and ends it at a stop string."""

from collections.abc import Sequence


class StoppableText:
    """Text that grows in pieces. Each piece is searched once, so the time is linear."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._overlap = max(map(len, stops), default=1) - 1
        self._pieces: list[str] = []
        self._tail = ""  # the last `_overlap` characters, where a stop string may have begun

    def append(self, piece: str, may_stop: bool) -> str | None:
        """Add a piece. If that completes a stop string, cut the text before it and return it."""
        if not piece:
            return None
        window, matches = self._tail + piece, []
        for stop in self._stops if may_stop else ():
            # Only a match that ends in the new piece counts.
            if (start := window.find(stop, max(len(self._tail) - len(stop) + 1, 0))) >= 0:
                matches.append((start, len(stop), stop))
        start, _, found = min(matches) if matches else (len(window), 0, None)
        window = window[:start]
        split = max(len(window) - self._overlap, 0)
        self._pieces.append(window[:split])
        self._tail = window[split:]
        return found

    def whole(self) -> str:
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0] + self._tail

    def settled(self) -> str:
        """Return the text, less any end of it that may yet turn out to begin a stop string."""
        text, tail = self.whole(), self._tail
        for start in range(len(tail)):
            if any(stop.startswith(tail[start:]) for stop in self._stops):
                return text[: len(text) - len(tail) + start]
        return text
