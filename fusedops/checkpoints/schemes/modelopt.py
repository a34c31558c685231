# mypy: disable-error-code="valid-type"
"""Reads NVFP4 checkpoints from NVIDIA's Model Optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusedops.checkpoints.schemes.base import SchemeReader
from fusedops.checkpoints.schemes.floats import NVFP4_GROUP, read_nvfp4
from fusedops.checkpoints.schemes.layer import StoredLayer
from fusedops.checkpoints.sharding import Span
from fusedops.gemm.ops import QuantizedWeight

_ACT_BITS = {"NVFP4": 4, "W4A16_NVFP4": 16}


class ModelOptReader(SchemeReader):
    """`weight` [N, K / 2], `weight_scale` [N, K / 16], `weight_scale_2` and `input_scale`."""

    quant_method = "modelopt"
    marker_keys = ("weight_scale", "weight_scale_2")
    weight_format = "nvfp4"
    k_unit = NVFP4_GROUP

    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        # hf_quant_config.json nests what config.json has at the top.
        nested = self._require_object("quantization", quantization_config.get("quantization"))
        config = nested or quantization_config
        self._require("quant_algo", config.get("quant_algo"), _ACT_BITS)
        self._require("group_size", config.get("group_size") or NVFP4_GROUP, [NVFP4_GROUP])
        self.act_bits = _ACT_BITS[config["quant_algo"]]

    def shape_of(self, layer: StoredLayer) -> tuple[int, int]:
        rows, pairs = layer.matrix_shape("weight")
        return rows, 2 * pairs

    def decode(self, layer: StoredLayer, n: Sequence[Span], k: Span) -> QuantizedWeight:
        if "pre_quant_scale" in layer:
            layer.fail("pre_quant_scale", "scales the inputs, which is not supported")
        is_calibrated = self.act_bits == 4 and "input_scale" in layer
        input_scale = layer.global_scale("input_scale") if is_calibrated else None
        return read_nvfp4(layer, "weight", n, k, layer.global_scale("weight_scale_2"), input_scale)
