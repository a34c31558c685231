# mypy: disable-error-code="valid-type,attr-defined"
"""Reads the int4 folders that `fusedops quantize` writes. docs/w4a4.md describes the format."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.errors import require
from fusedops.checkpoints.schemes.base import SchemeReader
from fusedops.checkpoints.schemes.layer import StoredLayer, take_rows
from fusedops.checkpoints.sharding import Span, total_size
from fusedops.gemm.ops import (
    STATE_KEYS,
    QuantizedWeight,
    from_state,
    pack_int4,
    read_layout,
    with_act_bits,
)
from fusedops.runtime.sizes import ceil_div

FORMAT_VERSION = 1
# transformers skips a quantization method that it doesn't know, and would give every layer random
# weights. It does stop at a tensor of the wrong shape, so a folder holds an empty `weight` here.
TRIPWIRES = (".layers.0.self_attn.o_proj", ".layers.0.linear_attn.out_proj")


class NativeReader(SchemeReader):
    """Int4 weights with rotation and smoothing, already fused as the blocks use them."""

    quant_method = "fusedops"
    marker_keys = STATE_KEYS
    weight_format = "int4"

    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        require("format_version", quantization_config.get("format_version"), [FORMAT_VERSION])
        require("act_bits", quantization_config.get("act_bits"), (4, 8, 16))
        self.act_bits = quantization_config["act_bits"]

    def shape_of(self, layer: StoredLayer) -> tuple[int, ...]:
        if len(rows := layer.unchecked("row_scales").shape) not in (1, 2):
            layer.fail("row_scales", "is neither [N] nor [E, N]")
        return *rows, _layout(layer)[0]

    def decode(self, layer: StoredLayer, n: Sequence[Span], k: Span) -> QuantizedWeight:
        return with_act_bits(_read(layer, (total_size(n), k.size), n, k), self.act_bits)

    def decode_stacked(
        self, layer: StoredLayer, num_experts: int, n: Sequence[Span], k: Span
    ) -> QuantizedWeight:
        shape = (num_experts, total_size(n), k.size)
        return with_act_bits(_read(layer, shape, n, k), self.act_bits)

    def k_groups(self, checkpoint: Checkpoint, sizes: Collection[int]) -> set[tuple[int, int]]:
        row_parallel = ("o_proj.layout", "out_proj.layout", "down_proj.layout")
        names = (name for name in checkpoint if name.endswith(row_parallel))
        layouts = (_layout(StoredLayer(checkpoint, name.removesuffix("layout"))) for name in names)
        # Two codes share a byte.
        return {
            (k, max(group_size, rotation, 2)) for k, group_size, rotation in layouts if k in sizes
        }

    def choose_act_bits(
        self, weight: QuantizedWeight, device: torch.device, requested: int | None
    ) -> int:
        """Our own folders run as they were made on every device."""
        return super().choose_act_bits(weight, device, requested or self.act_bits)


def _read(
    layer: StoredLayer, shape: tuple[int, ...], n: Sequence[Span], k: Span
) -> QuantizedWeight:
    if "weight" in layer:
        layer.read("weight", [0], torch.uint8)  # the tripwire
    is_sharded = any(span.length < span.size for span in (*n, k))
    if is_sharded:
        state = _sharded_state(layer, shape, n, k)
    else:
        state = {key: layer.unchecked(key) for key in STATE_KEYS if key in layer}
    with _naming_the_file(layer, "codes"):
        parts = from_state(state, layer.prefix)
    if not is_sharded and parts.codes.shape != shape:
        layer.fail(
            "codes",
            f"holds a weight of shape {list(parts.codes.shape)}, "
            f"and config.json implies {list(shape)}",
        )
    return pack_int4(parts)


@contextlib.contextmanager
def _naming_the_file(layer: StoredLayer, key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise layer.checkpoint.error(layer.prefix + key, str(error)) from None


def _layout(layer: StoredLayer) -> tuple[int, int, int]:
    """Return K, the group size (0 for none) and the Hadamard block size."""
    layout = layer.unchecked("layout")
    with _naming_the_file(layer, "layout"):
        return read_layout({"layout": layout}, layer.prefix)


def _sharded_state(
    layer: StoredLayer, shape: tuple[int, ...], n: Sequence[Span], k: Span
) -> dict[str, Tensor]:
    """Slice the stored tensors before any value is read, so that a rank reads only its own."""
    features, group_size, _ = _layout(layer)
    if features != k.size:
        layer.fail("layout", f"has K={features}, and config.json implies {k.size}")

    def read(key: str, k_per_column: int, *dtypes: torch.dtype) -> Tensor:
        tensor = layer.read(key, [*shape[:-1], ceil_div(k.size, k_per_column)], *dtypes)
        return take_rows(tensor[..., k.as_slice(k_per_column)], n)

    layout = layer.unchecked("layout").clone()
    layout[1] = k.length
    return {
        "layout": layout,
        "codes": read("codes", 2, torch.uint8),
        "group_scales": read("group_scales", group_size or k.size, torch.uint8, torch.float32),
        "row_scales": take_rows(layer.read("row_scales", shape[:-1], torch.float32), n, -1),
        "smoothing": layer.read("smoothing", [k.size], torch.float32)[k.as_slice()],
    }
