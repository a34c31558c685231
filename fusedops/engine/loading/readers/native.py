# mypy: disable-error-code="valid-type"
"""Reads the folders that `fusedops quantize` writes. docs/w4a4.md describes the format."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.engine.loading.checkpoint import Checkpoint
from fusedops.engine.loading.errors import blame, require
from fusedops.engine.loading.readers.base import SchemeReader
from fusedops.engine.model.weights import Modules
from fusedops.engine.parallel.sharding import Span, take_spans, total_size
from fusedops.gemm.ops import STATE_KEYS, QuantizedWeight, from_state, pack_int4, read_layout
from fusedops.runtime.sizes import ceil_div

FORMAT_VERSION = 1


class NativeReader(SchemeReader):
    """Int4 weights with rotation and smoothing, already fused as the blocks use them."""

    quant_method = "fusedops"

    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        require("format_version", quantization_config.get("format_version"), [FORMAT_VERSION])
        require("act_bits", quantization_config.get("act_bits"), (4, 8))
        self.act_bits = quantization_config["act_bits"]

    def is_quantized(self, checkpoint: Checkpoint, module: str) -> bool:
        return any(f"{module}.{key}" in checkpoint for key in STATE_KEYS)

    def read(
        self, checkpoint: Checkpoint, modules: Modules, k: Span, num_experts: int | None = None
    ) -> QuantizedWeight | None:
        if len(modules) > 1 or num_experts is not None:
            return None  # each module has its own smoothing
        ((module, n),) = modules.items()
        return _read(checkpoint, module, (total_size(n), k.size), n, k)

    def read_stacked(
        self, checkpoint: Checkpoint, module: str, num_experts: int, n: Sequence[Span], k: Span
    ) -> QuantizedWeight:
        return _read(checkpoint, module, (num_experts, total_size(n), k.size), n, k)

    def k_groups(self, checkpoint: Checkpoint, sizes: Collection[int]) -> set[tuple[int, int]]:
        names = (n for n in checkpoint if n.endswith(("o_proj.layout", "down_proj.layout")))
        layouts = (_layout(checkpoint, name.removesuffix(".layout")) for name in names)
        # Two codes share a byte.
        return {(k, max(group_size, rotation, 2)) for k, group_size, rotation in layouts}


def _read(
    checkpoint: Checkpoint, module: str, shape: tuple[int, ...], n: Sequence[Span], k: Span
) -> QuantizedWeight:
    is_sharded = any(span.length < span.size for span in (*n, k))
    if is_sharded:
        state = _sharded_state(checkpoint, module, shape, n, k)
    else:
        keys = (key for key in STATE_KEYS if f"{module}.{key}" in checkpoint)
        state = {key: checkpoint.read_unchecked(f"{module}.{key}") for key in keys}
    path = checkpoint.path_of(f"{module}.codes")
    with blame(str(path)):
        parts = from_state(state, f"{module}.")
    if not is_sharded and parts.codes.shape != shape:
        raise ValueError(
            f"{path}: tensor {module}.codes holds a weight of shape {list(parts.codes.shape)}, "
            f"and config.json implies {list(shape)}"
        )
    return pack_int4(parts)


def _layout(checkpoint: Checkpoint, module: str) -> tuple[int, int, int]:
    """Return K, the group size (0 for none) and the Hadamard block size."""
    layout = checkpoint.read_unchecked(f"{module}.layout")
    with blame(str(checkpoint.path_of(f"{module}.layout"))):
        return read_layout({"layout": layout}, f"{module}.")


def _sharded_state(
    checkpoint: Checkpoint, module: str, shape: tuple[int, ...], n: Sequence[Span], k: Span
) -> dict[str, Tensor]:
    """Slice the stored tensors before any value is read, so that a rank reads only its own."""
    _, group_size, _ = _layout(checkpoint, module)

    def read(key: str, k_per_column: int, types: tuple[str, ...]) -> Tensor:
        columns = ceil_div(k.size, k_per_column)
        tensor = checkpoint.read(f"{module}.{key}", *shape[:-1], columns, types=types)
        return torch.cat(take_spans(tensor[..., k.as_slice(k_per_column)], n, -2), dim=-2)

    layout = checkpoint.read_unchecked(f"{module}.layout").clone()
    layout[1] = k.length
    row_scales = checkpoint.read(f"{module}.row_scales", *shape[:-1], types=("F32",))
    return {
        "layout": layout,
        "codes": read("codes", 2, ("U8",)),
        "group_scales": read("group_scales", group_size or k.size, ("U8", "F32")),
        "row_scales": torch.cat(take_spans(row_scales, n, -1), dim=-1),
        "smoothing": checkpoint.read(f"{module}.smoothing", k.size)[k.as_slice()],
    }
