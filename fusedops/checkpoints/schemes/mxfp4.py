# mypy: disable-error-code="valid-type"
"""Reads GPT-OSS's checkpoints, whose experts are MXFP4."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.schemes.base import SchemeReader
from fusedops.checkpoints.schemes.floats import MXFP4_GROUP, read_mxfp4
from fusedops.checkpoints.schemes.layer import StoredLayer
from fusedops.checkpoints.sharding import Span, total_size
from fusedops.gemm.ops import QuantizedWeight
from fusedops.runtime.sizes import ceil_div


class Mxfp4Reader(SchemeReader):
    """`*_blocks` [E, N, K / 32, 16] and `*_scales` [E, N, K / 32]."""

    quant_method = "mxfp4"
    marker_keys = ("blocks", "scales")
    weight_format = "mxfp4"

    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        """The scheme has no settings."""

    def layer(self, checkpoint: Checkpoint, module: str) -> StoredLayer:
        return StoredLayer(checkpoint, f"{module}_")

    def shape_of(self, layer: StoredLayer) -> tuple[int, ...]:
        shape = layer.unchecked("blocks").shape
        if len(shape) not in (3, 4) or 0 in shape:
            layer.fail("blocks", f"has shape {list(shape)}, expected [E, N, K / 32, 16]")
        return *shape[:-2], shape[-2] * MXFP4_GROUP

    def decode(self, layer: StoredLayer, n: Sequence[Span], k: Span) -> QuantizedWeight:
        return _read(layer, [], n, k)

    def decode_stacked(
        self, layer: StoredLayer, num_experts: int, n: Sequence[Span], k: Span
    ) -> QuantizedWeight:
        return _read(layer, [num_experts], n, k)


def _read(layer: StoredLayer, experts: list[int], n: Sequence[Span], k: Span) -> QuantizedWeight:
    shape = [*experts, total_size(n), ceil_div(k.size, MXFP4_GROUP), MXFP4_GROUP // 2]
    return read_mxfp4(layer, layer.read("blocks", shape, torch.uint8).flatten(-2), "scales", n, k)
