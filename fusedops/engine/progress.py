"""A progress bar on stderr, where that is a terminal."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield from items
        return
    # Imported here, since `import fusedops` should stay quick.
    from rich.console import Console
    from rich.progress import Progress

    # By default it would take over stdout, and send what is printed there to the terminal.
    with Progress(
        console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False
    ) as bar:
        yield from bar.track(items, total, description=description)
