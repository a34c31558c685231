"""Tuned tables: for one card, the config to use for each kernel and shape class."""

import functools
import json
import os
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusedops.runtime.files import cache_folder, write_json

FORMAT = "fusedops tuned table"
VERSION = 2
MAX_BYTES = 16 * 2**20
SHIPPED = Path(__file__).with_name("tuned")

# Version 1 had names of its own for these kernels' shape classes and config fields. Version 2 has
# the code's.
_ATTENTION_NAMES = {
    **{"rows": "max_rows", "value_dim": "head_dim_v", "by_head": "head_major"},
    **{"block_rows": "block_m", "block_keys": "block_n"},
}
_MOE_NAMES = {
    **{"rows": "m", "columns": "n", "depth": "k", "band": "group_m"},
    **{"block_rows": "block_m", "block_columns": "block_n", "block_depth": "block_k"},
}
_RENAMED_IN_VERSION_2 = {
    **dict.fromkeys(("attention", "planned_attention", "attention_backward"), _ATTENTION_NAMES),
    **dict.fromkeys(("attention_query_grad", "attention_key_grad"), _ATTENTION_NAMES),
    **dict.fromkeys(("grouped_gemm", "moe_activation_grad", "moe_weight_grad"), _MOE_NAMES),
    "w4a4_gemm": {
        **{"tokens": "m", "channels": "n", "depth": "k", "splits": "split_k", "band": "group_m"},
        **{"block_tokens": "block_m", "block_channels": "block_n"},
    },
    "decode_chain": {"dependent_launch": "use_pdl"},
}

Entries = dict[str, dict[str, dict[str, Any]]]  # kernel -> shape class -> the config's fields


@dataclass
class Table:
    path: Path
    card: str
    entries: Entries = field(default_factory=dict)

    def save(self) -> None:
        content = {"format": FORMAT, "version": VERSION, "card": self.card, "entries": self.entries}
        write_json(self.path, content)


def file_stem(card: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", card.lower()).strip("-")


def user_table_path(card: str) -> Path:
    if chosen := os.environ.get("FUSEDOPS_TABLE"):
        return Path(chosen).expanduser()
    return cache_folder() / f"{file_stem(card)}.json"


def read_table(path: Path, card: str) -> Table:
    """Raises a ValueError that names the file, if it is corrupt or foreign."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return Table(path, card, _entries(json.loads(content), card))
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


def _entries(content: Any, card: str) -> Entries:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError("fusedops tune did not write it")
    if content.get("version") not in (1, VERSION):
        raise ValueError(f"it has version {content.get('version')!r}, expected 1 or {VERSION}")
    if content.get("card") != card:
        raise ValueError(f"it was tuned on {content.get('card')!r}, not on {card!r}")
    entries = content.get("entries")
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise ValueError("its entries are malformed")
    for kernel, by_shape in entries.items():
        for shape_class, fields in by_shape.items():
            if not isinstance(fields, dict):
                raise ValueError(f"it has an invalid entry for {kernel} {shape_class}")
    return _from_version_1(entries) if content["version"] == 1 else entries


def _from_version_1(entries: Entries) -> Entries:
    migrated: Entries = {kernel: {} for kernel in entries}
    for kernel, by_shape in entries.items():
        names = _RENAMED_IN_VERSION_2.get(kernel, {})
        for shape_class, fields in by_shape.items():
            sizes = (size.partition("=") for size in shape_class.split())
            key = " ".join(f"{names.get(name, name)}={value}" for name, _, value in sizes)
            migrated[kernel][key] = {names.get(name, name): value for name, value in fields.items()}
    return migrated
