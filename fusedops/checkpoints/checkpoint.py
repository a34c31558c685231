"""A model's named tensors, with checked reads and an account of those that were never read."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Old checkpoints store RoPE's tables and attention's causal mask, which follow from config.json.
_DERIVED = (
    *("rotary_emb.inv_freq", "rotary_emb.original_inv_freq"),
    *("rotary_emb.cos_cached", "rotary_emb.sin_cached", ".masked_bias", "attn.causal_mask"),
)
_MASKS_NAMED_BIAS = ("attn.bias", "attention.bias")
# These say how to round a KV cache or activations, and change nothing where none are rounded.
_CALIBRATION = {
    *("q_scale", "k_scale", "v_scale", "kv_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
    *("input_scale", "input_global_scale", "input_zero_point"),
}
_CACHE_CALIBRATION = ("q_proj.output_scale", "k_proj.output_scale", "v_proj.output_scale")
# AutoGPTQ gives every layer a bias, and compressed-tensors gave symmetric weights zero points.
_HARMLESS_IF_ZERO = ("bias", "weight_zero_point")
_PACKED_ZEROS = 0x88888888 - 2**32  # eight zero points in an int32, where 0 is stored as 8
_MAX_NAMED = 8


class Checkpoint:
    """Tensors by name. Errors name the tensor, and its file if it is in `paths`."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        paths: Mapping[str, Path] | None = None,
        folder: Path | None = None,
    ) -> None:
        self._tensors, self._paths, self.folder = tensors, paths or {}, folder
        self._modules = {name.rpartition(".")[0] for name in tensors}
        self.unused = set(tensors)  # the names that nothing has read or passed over yet

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def has_module(self, name: str) -> bool:
        """Whether any tensor is a direct child of `name`."""
        return name in self._modules

    def error(self, name: str, message: str) -> ValueError:
        """Return an error that starts with the file of the tensor `name`."""
        place = self._paths.get(name, self.folder)
        return ValueError(f"{place}: {message}" if place else message)

    def fail(self, name: str, fault: str) -> NoReturn:
        raise self.error(name, f"tensor {name} {fault}")

    def read_unchecked(self, name: str) -> Tensor:
        """Return a tensor of whatever shape and dtype it is stored with."""
        if name not in self:
            self.fail(name, "is missing from the checkpoint")
        if not isinstance(tensor := self._tensors[name], Tensor):
            raise TypeError(f"tensors[{name!r}] is a {type(tensor).__name__}, expected a tensor")
        self.unused.discard(name)
        return tensor.detach()

    def read(self, name: str, *shape: int, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> Tensor:
        """Return a tensor that must have this shape and one of these dtypes."""
        tensor = self.read_unchecked(name)
        if tensor.shape != shape:
            wanted = "and config.json implies" if self.folder else "expected"
            self.fail(name, f"has shape {list(tensor.shape)}, {wanted} {list(shape)}")
        if tensor.dtype not in dtypes:
            self.fail(name, f"has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}")
        return tensor

    def skip(self, *modules: str) -> None:
        """Pass over the tensors under these modules, which this model or rank doesn't run."""
        prefixes = tuple(f"{module}." for module in modules)
        self.unused -= {name for name in self.unused if name.startswith(prefixes)}

    def check_all_used(self) -> None:
        """Refuse the unread tensors, except those that are known not to change the result."""
        if names := [name for name in sorted(self.unused) if not self._is_harmless(name)]:
            more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
            raise self.error(
                names[0],
                "the model that config.json describes has no place for these tensors: "
                f"{', '.join(names[:_MAX_NAMED])}{more}. Correct config.json, or remove them",
            )

    def _is_harmless(self, name: str) -> bool:
        key = name.rpartition(".")[2]
        if key in _HARMLESS_IF_ZERO:
            tensor = self._tensors[name]
            if tensor.dtype == torch.int32:
                return key != "bias" and bool((tensor == _PACKED_ZEROS).all())
            if name.endswith(_MASKS_NAMED_BIAS) and tensor.ndim == 4:
                return not tensor.triu(1).any() and torch.equal(tensor, tensor.bool().to(tensor))
            return not tensor.float().any()
        return key in _CALIBRATION or name.endswith(_DERIVED + _CACHE_CALIBRATION)
