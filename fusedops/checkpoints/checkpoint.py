"""Named tensors from a folder of safetensors files."""

import warnings
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from fusedops.checkpoints.errors import blame
from fusedops.checkpoints.source import read_json

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
# Old checkpoints store RoPE's tables, and compressed-tensors each weight's shape. Both follow from
# config.json.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", "weight_shape")
# Calibrated for a quantized KV cache, or for static activations where ours are dynamic.
_UNNEEDED = ("_proj.k_scale", "_proj.v_scale", ".input_scale", ".input_zero_point")
_MAX_NAMED = 16


class Checkpoint:
    """A model's tensors. They map their files, so only the slices that are used get read."""

    def __init__(self, folder: Path, files: list[Path] | None = None) -> None:
        self.folder = folder
        self._files: dict[str, tuple[Path, safe_open]] = {}
        for path in files or _weight_files(folder):
            if not path.is_file():
                raise FileNotFoundError(f"{path} is missing, though the index lists it")
            with blame(f"{path} is truncated or not a safetensors file"):
                file = safe_open(path, framework="pt")
            self._files.update(dict.fromkeys(file.keys(), (path, file)))
        self._modules = {name.rpartition(".")[0] for name in self._files}
        self._unused = {name for name in self._files if not name.endswith(_DERIVED + _UNNEEDED)}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    @property
    def unused(self) -> set[str]:
        """The names of the tensors that nothing has read yet."""
        return self._unused

    def has_module(self, name: str) -> bool:
        """Whether any tensor is a direct child of `name`."""
        return name in self._modules

    def path_of(self, name: str) -> Path:
        return self._files[name][0] if name in self._files else self.folder

    def read_unchecked(self, name: str) -> Tensor:
        """Return a tensor of whatever shape and dtype the file gives it."""
        return self._entry(name)[1].get_tensor(name)

    def read(self, name: str, *shape: int, types: tuple[str, ...] = _FLOAT_TYPES) -> Tensor:
        """Return a tensor that must have this shape, and one of these safetensors dtypes."""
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

    def skip(self, *modules: str) -> None:
        """Give no warning for the tensors under these modules."""
        prefixes = tuple(f"{module}." for module in modules)
        self._unused -= {name for name in self._unused if name.startswith(prefixes)}

    def warn_of_unused(self) -> None:
        """Name the tensors that nothing has read, since config.json may describe another model."""
        # AutoGPTQ gives a bias of zeros to layers that have none.
        names = sorted(self._unused)
        if names := [n for n in names if not n.endswith(".bias") or self.read_unchecked(n).any()]:
            more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
            warnings.warn(
                f"{self.folder}: the model that config.json describes leaves these tensors unused: "
                f"{', '.join(names[:_MAX_NAMED])}{more}",
                stacklevel=4,
            )

    def _entry(self, name: str) -> tuple[Path, safe_open]:
        if name not in self._files:
            raise ValueError(f"{self.folder}: tensor {name} is missing from the checkpoint")
        self._unused.discard(name)
        return self._files[name]


def _weight_files(folder: Path) -> list[Path]:
    """List the weight files. As in transformers, a single file wins over a leftover index."""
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
