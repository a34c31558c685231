"""Named tensors from a folder of safetensors files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from fusedops.engine.loading.source import blame, read_json

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, tuple[Path, Any]] = {}
        for path in _weight_files(folder):
            if not path.is_file():
                raise FileNotFoundError(f"{path} is missing, though the index lists it")
            with blame(f"{path} is truncated or not a safetensors file"):
                file = safe_open(path, framework="pt")
            self._files.update(dict.fromkeys(file.keys(), (path, file)))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def path_of(self, name: str) -> Path:
        return self._files[name][0] if name in self._files else self.folder

    def raw(self, name: str) -> Tensor:
        """It is backed by the file until it is copied."""
        return self._entry(name)[1].get_tensor(name)

    def read(self, name: str, *shape: int, types: tuple[str, ...] = _FLOAT_TYPES) -> Tensor:
        """A tensor that must have this shape, and one of these safetensors types.

        It maps the file, so only the parts that are then used are read.
        """
        path, file = self._entry(name)
        stored = file.get_slice(name)
        if stored.get_shape() != list(shape):
            raise ValueError(
                f"{path}: tensor {name} has shape {stored.get_shape()}, "
                f"and config.json implies {list(shape)}"
            )
        if stored.get_dtype() not in types:
            raise ValueError(
                f"{path}: tensor {name} has dtype {stored.get_dtype()}, "
                f"expected one of {', '.join(types)}"
            )
        return file.get_tensor(name)

    def _entry(self, name: str) -> tuple[Path, Any]:
        if name not in self._files:
            raise ValueError(f"{self.folder}: tensor {name} is missing from the checkpoint")
        return self._files[name]


def _weight_files(folder: Path) -> list[Path]:
    """As in transformers, a single file wins over an index that an earlier save left behind."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise FileNotFoundError(
            f"{folder} has no {single.name} or {index.name}; pickled weights are never loaded"
        )
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map")
    return [folder / name for name in sorted(set(map(str, weight_map.values())))]
