# mypy: disable-error-code="valid-type"
"""Reads 4-bit checkpoints in AutoAWQ's "gemm" layout."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints.schemes.base import SchemeReader
from fusedops.checkpoints.schemes.integers import Groups, integer_weight, unpack_words
from fusedops.checkpoints.schemes.layer import StoredLayer, take_rows
from fusedops.checkpoints.sharding import Span, total_size
from fusedops.gemm.ops import QuantizedWeight
from fusedops.runtime.sizes import ceil_div, count_groups


class AwqReader(SchemeReader):
    """`qweight` [K, N / 8], `qzeros` [G, N / 8] and `scales` [G, N]."""

    quant_method = "awq"
    marker_keys = ("qweight", "qzeros")
    weight_format = "uint4"

    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        config = quantization_config
        self._require("bits", config.get("bits", config.get("w_bit")), [4])
        for key in ("version", "format", "checkpoint_format"):  # its name in three libraries
            self._require_name(key, config.get(key) or "gemm", ["gemm"])
        if config.get("backend") == "llm-awq":  # which interleaves in another way
            self._require("backend", config["backend"], ["autoawq"])
        size = config.get("group_size", config.get("q_group_size"))
        self._group_size = self._require_group_size("group_size", size)
        self._has_zeros = config.get("zero_point", True)

    def shape_of(self, layer: StoredLayer) -> tuple[int, int]:
        features, words = layer.matrix_shape("qweight")
        return 8 * words, features

    def decode(self, layer: StoredLayer, n: Sequence[Span], k: Span) -> QuantizedWeight:
        rows, count = total_size(n), count_groups(k.size, self._group_size)
        words = layer.read("qweight", [k.size, ceil_div(rows, 8)], torch.int32)
        zeros = None
        if self._has_zeros or "qzeros" in layer:
            zeros = _unpack(layer.read("qzeros", [count, ceil_div(rows, 8)], torch.int32))[:rows]
        groups = Groups(self._group_size, layer.scales("scales", [count, rows]).T, zeros)
        codes = _unpack(words[groups.columns_to_read(k).as_slice()])[:rows]
        return integer_weight(take_rows(codes, n), groups, n, k)


def _unpack(words: Tensor) -> Tensor:
    """Unpack [X, N / 8] into [N, X]. A word's nibbles hold outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    return unpack_words(words).unflatten(1, (-1, 2, 4)).mT.flatten(1).T
