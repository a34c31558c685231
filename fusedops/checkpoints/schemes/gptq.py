# mypy: disable-error-code="valid-type"
"""Reads 4-bit checkpoints from GPTQModel, AutoGPTQ and other writers of their format."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints.schemes.base import SchemeReader
from fusedops.checkpoints.schemes.integers import Groups, integer_weight, read_g_idx, unpack_words
from fusedops.checkpoints.schemes.layer import StoredLayer, take_rows
from fusedops.checkpoints.sharding import Span, total_size
from fusedops.gemm.ops import QuantizedWeight
from fusedops.runtime.sizes import ceil_div, count_groups

_ONE_IN_EACH_NIBBLE = 0x11111111
_SYMMETRIC_ZERO = 8


class GptqReader(SchemeReader):
    """`qweight` [K / 8, N], `qzeros` [G, N / 8], `scales` [G, N] and `g_idx` [K]."""

    quant_method = "gptq"
    marker_keys = ("qweight", "qzeros")

    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        config = quantization_config
        layout = config.get("checkpoint_format") or config.get("format") or "gptq"
        layout = self._require_name("checkpoint_format", layout, ("gptq", "gptq_v2"))
        self._require("pack_dtype", config.get("pack_dtype") or "int32", ["int32"])
        for extra in ("is_marlin_format", "rotation", "adapter"):
            self._require(extra, config.get(extra) or None, [None])
        # GPTQModel's `dynamic` overrides the settings for the modules that a pattern matches.
        overrides = self._require_object("dynamic", config.get("dynamic")).values()
        self._group_sizes, self._symmetries = [], set()
        for settings in (config, *(each for each in overrides if isinstance(each, Mapping))):
            self._require("bits", settings.get("bits", config.get("bits")), [4])
            size = settings.get("group_size", config.get("group_size"))
            self._group_sizes.append(self._require_group_size("group_size", size))
            self._symmetries.add(settings.get("sym", config.get("sym")) is not False)
        self._layout, self._states_symmetry = layout, "sym" in config
        self._is_from_gptqmodel = "pack_dtype" in config or "gptqmodel" in str(config.get("meta"))
        self._has_act_order = bool(config.get("desc_act"))
        self._may_be_plain = config.get("sym") is not False and not self._has_act_order
        self.weight_format = "int4" if self._may_be_plain else "uint4"

    def shape_of(self, layer: StoredLayer) -> tuple[int, int]:
        words, rows = layer.matrix_shape("qweight")
        features = layer.unchecked("g_idx").numel() if "g_idx" in layer else 8 * words
        return rows, features if ceil_div(features, 8) == words else 8 * words

    def decode(self, layer: StoredLayer, n: Sequence[Span], k: Span) -> QuantizedWeight:
        words = layer.read("qweight", [ceil_div(k.size, 8), total_size(n)], torch.int32)
        groups = self._groups(layer, total_size(n), k.size)
        columns = groups.columns_to_read(k)
        codes = unpack_words(take_rows(words[columns.as_slice(8)].T, n))[:, : columns.length]
        return integer_weight(codes, groups, n, k)

    def _groups(self, layer: StoredLayer, rows: int, features: int) -> Groups:
        stored, sizes = layer.matrix_shape("scales")[0], self._group_sizes
        size = next((each for each in sizes if count_groups(features, each) == stored), sizes[0])
        count = count_groups(features, size)
        scales = layer.scales("scales", [count, rows]).T
        zeros = self._zeros(layer, rows, count)
        has_g_idx = self._has_act_order or "g_idx" in layer
        g_idx = read_g_idx(layer, "g_idx", features, size) if has_g_idx else None
        is_plain = self._may_be_plain and (zeros == _SYMMETRIC_ZERO).all()
        return Groups(size, scales, None if is_plain else zeros, g_idx)

    def _zeros(self, layer: StoredLayer, rows: int, count: int) -> Tensor:
        """Return the zero points [N, G]. Version 1 stores each less one, and version 2 as it is."""
        words = layer.read("qzeros", [count, ceil_div(rows, 8)], torch.int32)
        if self._layout == "gptq_v2":
            zeros = unpack_words(words)
        elif self._is_from_gptqmodel:
            # It subtracts from whole words, so a zero point of 0 borrowed from the next nibble.
            zeros = unpack_words(words + _ONE_IN_EACH_NIBBLE)
        else:
            zeros = (unpack_words(words) + 1) & 15
        zeros = zeros[:, :rows].T
        # This is what a symmetric weight's zero points come out as under the other version's label.
        is_mislabelled = (zeros == _SYMMETRIC_ZERO + (1 if self._layout == "gptq" else -1)).all()
        if self._symmetries == {True}:
            if is_mislabelled:
                return torch.full_like(zeros, _SYMMETRIC_ZERO)
            if self._states_symmetry and (zeros != _SYMMETRIC_ZERO).any():
                layer.fail("qzeros", "has zero points other than 8, and the config has sym true")
        elif is_mislabelled and True in self._symmetries:
            # The asymmetric layers would be off by one too, and nothing would show it.
            layer.fail("qzeros", f"is not stored as checkpoint_format {self._layout!r} stores it")
        return zeros
