"""Reads the files in a model's folder, each within its size limit."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.errors import blame

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
# The text files that we or transformers read, and the most MiB that each may hold.
_MAX_MIB = {
    **dict.fromkeys((INDEX_FILE, "tokenizer.json", "tekken.json", "vocab.json", "merges.txt"), 64),
    **dict.fromkeys(("*config.json", "special_tokens_map.json", "added_tokens.json"), 16),
    **dict.fromkeys(("chat_template.j*", "additional_chat_templates/*.jinja"), 1),
}
_BINARY_MAX_MIB = {"tokenizer.model": 64}


def check_file_sizes(folder: Path) -> None:
    """Refuse a settings, index, tokenizer or template file that is past its limit."""
    for pattern, limit in (_MAX_MIB | _BINARY_MAX_MIB).items():
        for path in folder.glob(pattern):
            if path.is_file() and path.stat().st_size > limit << 20:
                raise ValueError(f"{path} is larger than its limit of {limit} MiB")


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    check_file_sizes(path.parent)
    with blame(f"{path} is not valid JSON"):
        settings = json.loads(path.read_bytes())
    if not isinstance(settings, dict):
        raise ValueError(f"{path} holds a {type(settings).__name__}, expected a JSON object")
    return settings


def files_with_bom(folder: Path) -> dict[Path, str]:
    """Return the text files that start with a byte order mark, each with its encoding."""
    encodings = {}
    for path in (path for pattern in _MAX_MIB for path in folder.glob(pattern) if path.is_file()):
        with path.open("rb") as file:
            encodings[path] = json.detect_encoding(file.read(4))
    return {path: encoding for path, encoding in encodings.items() if encoding != "utf-8"}


@contextlib.contextmanager
def without_boms(folder: Path) -> Iterator[Path]:
    """Yield the folder, or a temporary likeness of it whose text files are plain UTF-8.

    transformers would fail on a byte order mark, ignore its file, or put it in every prompt.
    """
    if not (marked := files_with_bom(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        for path in filter(Path.is_file, [*folder.glob("*"), *folder.glob("*/*")]):
            copy = temporary / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            if path in marked:
                with blame(str(path)):
                    copy.write_bytes(path.read_bytes().decode(marked[path]).encode())
            else:
                copy.symlink_to(path.absolute())
        yield Path(temporary)


def shard_names(folder: Path) -> list[str]:
    """List the files that the folder's index names, or none if it has no index."""
    if not (index := folder / INDEX_FILE).exists():
        return []
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or not name.endswith("safetensors"):
            raise ValueError(f"{index} lists {name}, expected a safetensors file in its folder")
    return names


def weight_files(folder: Path) -> list[Path]:
    """List the weight files. As in transformers, a single file wins over a leftover index."""
    names = [SINGLE_FILE] if (folder / SINGLE_FILE).exists() else shard_names(folder)
    if not names:
        raise FileNotFoundError(
            f"{folder} has no {SINGLE_FILE} or {INDEX_FILE}; pickled weights are never loaded"
        )
    return [folder / name for name in names]


class _MappedTensors(Mapping[str, Tensor]):
    """Tensors that map their files, so that only the slices that are used get read."""

    def __init__(self) -> None:
        self.files: dict[str, safe_open] = {}

    def __getitem__(self, name: str) -> Tensor:
        return self.files[name].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def open_checkpoint(folder: Path, files: list[Path] | None = None) -> Checkpoint:
    """Open the folder's weight files, or these ones."""
    tensors, paths = _MappedTensors(), dict[str, Path]()
    for path in files or weight_files(folder):
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing, though the index lists it")
        with blame(f"{path} is truncated or not a safetensors file"):
            file = safe_open(path, framework="pt")
        names = file.keys()
        for name in names:
            if name in paths and not _are_identical(tensors[name], file.get_tensor(name)):
                raise ValueError(f"{path}: tensor {name} differs from its copy in {paths[name]}")
            tensors.files[name], paths[name] = file, path
    return Checkpoint(tensors, paths, folder)


def _are_identical(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return is_alike and torch.equal(*(x.flatten().view(torch.uint8) for x in (first, second)))
