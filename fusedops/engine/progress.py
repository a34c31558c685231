"""A progress bar on stderr, where that is a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    stderr = Console(stderr=True)
    return track(items, description, total, console=stderr, disable=not stderr.is_terminal)
