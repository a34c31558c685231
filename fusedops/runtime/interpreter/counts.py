"""Bytes and FLOPs of interpreted launches."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Work:
    """Bytes are keyed by the kernel's parameter, or its field. Masked-off lanes don't count."""

    loaded: Counter[str] = field(default_factory=Counter)
    stored: Counter[str] = field(default_factory=Counter)
    prefetched: Counter[str] = field(default_factory=Counter)
    flops: int = 0  # of `tl.dot` alone, padding included


@dataclass
class Launch:
    kernel: str
    programs: dict[tuple[int, ...], Work] = field(default_factory=dict)

    @property
    def total(self) -> Work:
        total = Work()
        for work in self.programs.values():
            total.loaded.update(work.loaded)
            total.stored.update(work.stored)
            total.prefetched.update(work.prefetched)
            total.flops += work.flops
        return total


_logs: list[list[Launch]] = []


@contextlib.contextmanager
def count_launches() -> Iterator[list[Launch]]:
    """Collect the launches that are interpreted inside the block."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


def record(launch: Launch) -> None:
    for log in _logs:
        log.append(launch)
