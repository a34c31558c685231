# mypy: disable-error-code="valid-type"
"""Readers of quantized checkpoints: one class for each scheme, and only they know its layout."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.errors import require
from fusedops.checkpoints.schemes.awq import AwqReader
from fusedops.checkpoints.schemes.base import SchemeReader
from fusedops.checkpoints.schemes.compressed_tensors import CompressedTensorsReader
from fusedops.checkpoints.schemes.fp8_blocks import Fp8BlockReader
from fusedops.checkpoints.schemes.gptq import GptqReader
from fusedops.checkpoints.schemes.layer import StoredLayer
from fusedops.checkpoints.schemes.modelopt import ModelOptReader
from fusedops.checkpoints.schemes.mxfp4 import Mxfp4Reader
from fusedops.checkpoints.schemes.native import NativeReader
from fusedops.gemm.ops import QuantizedWeight

READERS = {
    reader.quant_method: reader
    for reader in (
        NativeReader,
        GptqReader,
        AwqReader,
        CompressedTensorsReader,
        ModelOptReader,
        Fp8BlockReader,
        Mxfp4Reader,
    )
}


def reader_for(quantization_config: object) -> SchemeReader | None:
    """Return the reader for that entry of config.json, or None if the weights are floats."""
    if not quantization_config:
        return None
    if not isinstance(quantization_config, Mapping):
        raise ValueError(f"quantization_config is {quantization_config!r}, expected an object")
    method: Any = quantization_config.get("quant_method")
    is_modelopt = "quant_algo" in quantization_config or "quantization" in quantization_config
    if method in (None, "modelopt_fp4") and is_modelopt:  # its older releases name no method
        method = "modelopt"
    require("quantization method", method, READERS)
    if quantization_config.get("kv_cache_scheme") and not quantization_config.get("config_groups"):
        return None  # compressed-tensors calibrated the KV cache alone
    return READERS[method](quantization_config)


def load_quantized_weight(
    tensors: Mapping[str, Tensor], quantization_config: Mapping[str, Any]
) -> QuantizedWeight:
    """Read one layer of a quantized checkpoint. The weight stays packed, and keeps its values.

    It reads GPTQ, AWQ, compressed-tensors, ModelOpt's NVFP4, FP8 in blocks, GPT-OSS's MXFP4 and
    our own folders. Any other scheme, and a tensor that is faulty or that the scheme has no
    use for, raises a ValueError that names it. A bias is passed over.

    Args:
        tensors: the layer's tensors, by the last part of their names, such as ``"qweight"`` or
            ``"weight_scale"``. For GPT-OSS, give one projection's ``*_blocks`` and ``*_scales``.
        quantization_config: that entry of config.json.

    Returns:
        A weight [N, K] on the tensors' device, or [E, N, K] if they stack experts.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}, expected a mapping")
    if (reader := reader_for(quantization_config)) is None:
        raise ValueError(f"quantization_config is {quantization_config!r}, expected a scheme")
    prefixes = [name.removesuffix("blocks") for name in tensors if name.endswith("_blocks")]
    if len(prefixes) > 1:
        raise ValueError(f"tensors has {'blocks and '.join(prefixes)}blocks, expected one weight")
    checkpoint = Checkpoint(tensors)
    weight = reader.read_alone(StoredLayer(checkpoint, "".join(prefixes)))
    # A bias is the caller's to add, and so are a block's other projections.
    own = {name for name in tensors if name.startswith("".join(prefixes))}
    checkpoint.unused &= {name for name in own if not name.endswith("bias")}
    checkpoint.check_all_used()
    return weight
