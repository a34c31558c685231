"""A progress bar on stderr, where that is a terminal."""

import sys
from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    if sys.stderr is None or not sys.stderr.isatty():
        return items
    # Imported here, since `import fusedops` should stay quick.
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True))
