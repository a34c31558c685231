# mypy: disable-error-code="valid-type"
"""Reads FP8 checkpoints with a scale for each block, as DeepSeek and Qwen publish them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusedops.checkpoints.schemes.base import SchemeReader
from fusedops.checkpoints.schemes.floats import FP8_K_UNIT, read_fp8
from fusedops.checkpoints.schemes.layer import SCALE_DTYPES, StoredLayer
from fusedops.checkpoints.sharding import Span, total_size
from fusedops.gemm.ops import QuantizedWeight
from fusedops.runtime.sizes import ceil_div


class Fp8BlockReader(SchemeReader):
    """`weight` [N, K], and `weight_scale_inv`, which despite its name multiplies it."""

    quant_method = "fp8"
    marker_keys = ("weight_scale_inv",)
    weight_format = "fp8"
    act_bits = 8
    k_unit = FP8_K_UNIT

    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        config = quantization_config
        self._require("fmt", config.get("fmt") or "e4m3", ["e4m3"])
        self._require("activation_scheme", config.get("activation_scheme", "dynamic"), ["dynamic"])
        self._block = self._require_block("weight_block_size", config.get("weight_block_size"))

    def shape_of(self, layer: StoredLayer) -> tuple[int, int]:
        return layer.matrix_shape("weight")

    def decode(self, layer: StoredLayer, n: Sequence[Span], k: Span) -> QuantizedWeight:
        shape = [ceil_div(total_size(n), self._block[0]), ceil_div(k.size, self._block[1])]
        scales = layer.scales("weight_scale_inv", shape, *SCALE_DTYPES, torch.float8_e8m0fnu)
        return read_fp8(layer, n, k, scales.float(), self._block)
