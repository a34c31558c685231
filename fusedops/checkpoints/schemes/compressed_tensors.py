# mypy: disable-error-code="valid-type"
"""Reads int4, FP8, NVFP4 and MXFP4 checkpoints in the compressed-tensors format."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checkpoints.errors import blame
from fusedops.checkpoints.schemes.base import SchemeReader
from fusedops.checkpoints.schemes.floats import (
    FP8_K_UNIT,
    MXFP4_GROUP,
    NVFP4_GROUP,
    read_fp8,
    read_mxfp4,
    read_nvfp4,
)
from fusedops.checkpoints.schemes.integers import Groups, integer_weight, read_g_idx, unpack_words
from fusedops.checkpoints.schemes.layer import StoredLayer, take_rows
from fusedops.checkpoints.sharding import Span, total_size
from fusedops.gemm.ops import QuantizedWeight
from fusedops.runtime.sizes import ceil_div, count_groups

# For each weight format, the `format`s that store it.
_LAYOUTS = {
    "int4": ("pack-quantized", "int-quantized"),
    "fp8": ("float-quantized", "naive-quantized"),
    "nvfp4": ("nvfp4-pack-quantized",),
    "mxfp4": ("mxfp4-pack-quantized",),
}
_STRATEGIES = {
    "int4": ("group", "channel"),
    "fp8": ("tensor", "channel", "block"),
    "nvfp4": ("tensor_group",),
    "mxfp4": ("group",),
}
_ACT_BITS = {"int4": (4, 8), "fp8": (8,), "nvfp4": (4,), "mxfp4": (4, 8)}


class _Scheme(NamedTuple):
    """One of the `config_groups`."""

    targets: list[re.Pattern[str]]
    weight_format: str
    strategy: str
    group_size: int | None
    block: tuple[int, int] | None
    is_symmetric: bool
    has_g_idx: bool
    act_bits: int
    has_input_scale: bool

    def scales_shape(self, rows: int, features: int) -> list[int]:
        if self.block:
            return [ceil_div(rows, self.block[0]), ceil_div(features, self.block[1])]
        return [rows, count_groups(features, self.group_size)]


class CompressedTensorsReader(SchemeReader):
    """`weight_packed` or `weight`, with `weight_scale`. Layers may have different schemes."""

    quant_method = "compressed-tensors"
    marker_keys = ("weight_scale", "weight_packed")

    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        config = quantization_config
        self._require("transform_config", config.get("transform_config") or None, [None])
        if cache := self._require_object("kv_cache_scheme", config.get("kv_cache_scheme")):
            if (cache.get("type"), cache.get("num_bits")) != ("float", 8):
                raise ValueError(
                    f"{self.quant_method} kv_cache_scheme {cache!r} is not supported; use FP8"
                )
            self.has_cache_scales = not cache.get("dynamic")
        sparsity = self._require_object("sparsity_config", config.get("sparsity_config"))
        self._require("sparsity", sparsity.get("format"), (None, "dense"))
        groups = self._require_object("config_groups", config.get("config_groups")) or {"": {}}
        self._schemes = [
            self._parse(self._require_object(name, group), config.get("format"))
            for name, group in groups.items()
        ]
        self.weight_format, self.act_bits = (
            self._schemes[0].weight_format,
            self._schemes[0].act_bits,
        )
        self.k_unit = max(
            FP8_K_UNIT if each.block else NVFP4_GROUP if each.weight_format == "nvfp4" else 1
            for each in self._schemes
        )

    def shape_of(self, layer: StoredLayer) -> tuple[int, int]:
        if "weight_packed" not in layer and "weight" in layer:
            return layer.matrix_shape("weight")
        rows, columns = layer.matrix_shape("weight_packed")
        if "weight_shape" in layer:
            rows, features = layer.read("weight_shape", [2], torch.int64, torch.int32).tolist()
            return rows, features
        return rows, columns * 2 * layer.unchecked("weight_packed").itemsize

    def decode(self, layer: StoredLayer, n: Sequence[Span], k: Span) -> QuantizedWeight:
        shape = [total_size(n), k.size]
        if "weight_shape" in layer:
            stored = layer.read("weight_shape", [2], torch.int64, torch.int32).tolist()
            if stored != shape:
                layer.fail("weight_shape", f"is {stored}, expected {shape}")
        scheme = self._scheme_of(layer, *shape)
        return _DECODERS[scheme.weight_format](layer, scheme, n, k)

    def _parse(self, group: Mapping[str, Any], default_layout: object) -> _Scheme:
        weights, inputs, outputs = (
            self._require_object(key, group.get(key))
            for key in ("weights", "input_activations", "output_activations")
        )
        self._require("output_activations", outputs or None, [None])

        def weights_have(field: str, supported: Sequence[object]) -> Any:
            self._require(f"weights with {field}", weights.get(field), supported)
            return weights.get(field)

        kind = weights_have("type", ("int", "float"))
        if kind == "int":
            weights_have("num_bits", [4])
            weight_format = "int4"
        elif weights_have("num_bits", (4, 8)) == 8:
            weight_format = "fp8"
        else:
            is_nvfp4 = weights_have("group_size", (NVFP4_GROUP, MXFP4_GROUP)) == NVFP4_GROUP
            weight_format = "nvfp4" if is_nvfp4 else "mxfp4"
        self._require("format", group.get("format") or default_layout, _LAYOUTS[weight_format])
        strategy, group_size, block = (
            weights_have("strategy", _STRATEGIES[weight_format]),
            None,
            None,
        )
        if strategy == "block":
            block = self._require_block(
                "weights with block_structure", weights.get("block_structure")
            )
        elif strategy.endswith("group"):
            group_size = self._require_group_size(
                "weights with group_size", weights.get("group_size")
            )
        is_symmetric = weights_have("symmetric", (True, False) if kind == "int" else [True])
        with_g_idx = (True, "group", "dynamic") if kind == "int" else ()
        actorder = weights_have("actorder", (None, False, "weight", "static", *with_g_idx))

        act_bits, has_input_scale = 16, False
        if inputs:
            self._require("activations with type", inputs.get("type", "int"), [kind])
            act_bits = inputs.get("num_bits", 8)
            self._require("activations with num_bits", act_bits, _ACT_BITS[weight_format])
            has_input_scale = inputs.get("dynamic") is not True
            if weight_format == "fp8" and has_input_scale:
                self._require(
                    "static activations with strategy", inputs.get("strategy"), ["tensor"]
                )
        with blame(f"{self.quant_method} targets"):
            targets = [
                re.compile(name[3:] if name.startswith("re:") else f"{re.escape(name)}$")
                for name in group.get("targets") or ()
            ]
        return _Scheme(
            targets, weight_format, strategy, group_size, block, is_symmetric,
            actorder in with_g_idx, 16 if weight_format == "mxfp4" else act_bits, has_input_scale,
        )  # fmt: skip

    def _scheme_of(self, layer: StoredLayer, rows: int, features: int) -> _Scheme:
        """Find a layer's scheme by its tensors, since a layer read alone has no name."""
        schemes, name = self._schemes, layer.prefix.removesuffix(".")
        if len(schemes) == 1:
            return schemes[0]
        scales, weight_format = layer.unchecked("weight_scale"), _stored_format(layer)
        tests: list[Callable[[_Scheme], bool]] = [
            lambda each: each.weight_format == weight_format,
            lambda each: (each.strategy == "tensor") == (scales.ndim < 2),
            lambda each: each.scales_shape(rows, features) == list(scales.shape),
            lambda each: each.is_symmetric != ("weight_zero_point" in layer),
            lambda each: each.has_g_idx == ("weight_g_idx" in layer),
            lambda each: any(target.match(name) for target in each.targets),
            # A layer that no target names belongs to a scheme for its class.
            lambda each: any(target.match("Linear") for target in each.targets),
        ]
        for test in tests:
            schemes = list(filter(test, schemes)) or schemes
        return schemes[0]


def _stored_format(layer: StoredLayer) -> str:
    dtype = layer.unchecked("weight_packed" if "weight_packed" in layer else "weight").dtype
    if dtype == torch.uint8:
        return "nvfp4" if "weight_global_scale" in layer else "mxfp4"
    return "fp8" if dtype.is_floating_point else "int4"


def _int4(layer: StoredLayer, scheme: _Scheme, n: Sequence[Span], k: Span) -> QuantizedWeight:
    rows, size = total_size(n), scheme.group_size
    shape, g_idx = scheme.scales_shape(rows, k.size), None
    if scheme.has_g_idx or "weight_g_idx" in layer:
        g_idx = read_g_idx(layer, "weight_g_idx", k.size, size)
    if "weight" in layer:
        stored = layer.read("weight", [rows, k.size], torch.int8)
    else:
        stored = layer.read("weight_packed", [rows, ceil_div(k.size, 8)], torch.int32)
    scales = layer.scales("weight_scale", shape)
    groups = Groups(size, scales, None if scheme.is_symmetric else _zeros(layer, *shape), g_idx)
    columns = groups.columns_to_read(k)
    if stored.dtype == torch.int8:
        codes = _unsigned(layer, "weight", take_rows(stored[:, columns.as_slice()], n))
    else:
        codes = unpack_words(take_rows(stored[:, columns.as_slice(8)], n))[:, : columns.length]
    return integer_weight(codes, groups, n, k, scheme.act_bits)


def _zeros(layer: StoredLayer, rows: int, count: int) -> Tensor:
    key = "weight_zero_point"
    if layer.unchecked(key).dtype == torch.int8:
        return _unsigned(layer, key, layer.read(key, [rows, count], torch.int8))
    return unpack_words(layer.read(key, [ceil_div(rows, 8), count], torch.int32).T).T[:rows]


def _unsigned(layer: StoredLayer, key: str, values: Tensor) -> Tensor:
    if values.min() < -8 or values.max() > 7:
        layer.fail(key, "has values beyond 4 bits")
    return (values + 8).view(torch.uint8)


def _fp8(layer: StoredLayer, scheme: _Scheme, n: Sequence[Span], k: Span) -> QuantizedWeight:
    if scheme.strategy == "tensor":
        scales = layer.global_scale("weight_scale")
    else:
        scales = layer.scales("weight_scale", scheme.scales_shape(total_size(n), k.size))
        scales = scales if scheme.block else scales[:, 0]
    input_scale = layer.global_scale("input_scale") if scheme.has_input_scale else None
    return read_fp8(layer, n, k, scales, scheme.block, input_scale, scheme.act_bits)


def _nvfp4(layer: StoredLayer, scheme: _Scheme, n: Sequence[Span], k: Span) -> QuantizedWeight:
    is_calibrated = scheme.act_bits == 4 and "input_global_scale" in layer
    input_scale = layer.global_scale("input_global_scale", inverted=True) if is_calibrated else None
    global_scale = layer.global_scale("weight_global_scale", inverted=True)
    return read_nvfp4(layer, "weight_packed", n, k, global_scale, input_scale)


def _mxfp4(layer: StoredLayer, scheme: _Scheme, n: Sequence[Span], k: Span) -> QuantizedWeight:
    pairs = layer.read("weight_packed", [total_size(n), ceil_div(k.size, 2)], torch.uint8)
    return read_mxfp4(layer, pairs, "weight_scale", n, k)


_DECODERS = {"int4": _int4, "fp8": _fp8, "nvfp4": _nvfp4, "mxfp4": _mxfp4}
