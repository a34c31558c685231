"""One-line errors that name the faulty file and setting."""

import contextlib
from collections.abc import Collection, Iterator


def require(what: str, value: object, supported: Collection[object]) -> None:
    """Refuse a checkpoint's setting by name, unless it has one of the supported values."""
    if value not in list(supported):  # a list, since the value may be unhashable
        choices = ", ".join(map(str, supported))
        raise ValueError(f"{what} {value!r} is not supported; use {choices}")


@contextlib.contextmanager
def blame(cause: str) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into one line that names the file."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{cause}: {one_line(error)}") from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
