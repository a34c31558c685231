"""Tuned tables: for one card, the config to use for each kernel and shape class."""

import functools
import json
import os
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusedops.runtime.files import write_json

FORMAT = "fusedops tuned table"
VERSION = 1
MAX_BYTES = 16 * 2**20
SHIPPED = Path(__file__).with_name("tuned")


@dataclass
class Table:
    path: Path
    card: str
    # kernel -> shape class -> the config's fields
    entries: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)

    def save(self) -> None:
        content = {"format": FORMAT, "version": VERSION, "card": self.card, "entries": self.entries}
        write_json(self.path, content)


def file_stem(card: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", card.lower()).strip("-")


def user_table_path(card: str) -> Path:
    if chosen := os.environ.get("FUSEDOPS_TABLE"):
        return Path(chosen).expanduser()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.expanduser(cache / "fusedops" / f"{file_stem(card)}.json"))


def read_table(path: Path, card: str) -> Table:
    """Raises a ValueError that names the file, if it is corrupt or foreign."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return Table(path, card, _entries(json.loads(path.read_bytes()), card))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a usable tuned table: {error}") from error


@functools.cache
def tables_for(card: str) -> tuple[Table, ...]:
    """The user's table and then the shipped one, where they exist and are sound."""
    tables = []
    for path in (user_table_path(card), SHIPPED / f"{file_stem(card)}.json"):
        if os.path.exists(path):
            try:
                tables.append(read_table(path, card))
            except ValueError as error:
                warnings.warn(f"{error}; ignoring it", stacklevel=2)
    return tuple(tables)


def _entries(content: Any, card: str) -> dict[str, Any]:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError("fusedops tune did not write it")
    if content.get("version") != VERSION:
        raise ValueError(f"it has version {content.get('version')!r}, expected {VERSION}")
    if content.get("card") != card:
        raise ValueError(f"it was tuned on {content.get('card')!r}, not on {card!r}")
    entries = content.get("entries")
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise ValueError("its entries are malformed")
    return entries
