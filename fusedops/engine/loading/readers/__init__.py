"""Readers of quantized checkpoints: one class for each scheme, and only they know its layout."""

from fusedops.engine.loading.errors import require
from fusedops.engine.loading.readers.base import SchemeReader
from fusedops.engine.loading.readers.compressed_tensors import CompressedTensorsReader
from fusedops.engine.loading.readers.native import NativeReader

READERS = {reader.quant_method: reader for reader in (NativeReader, CompressedTensorsReader)}


def reader_for(quantization_config: object) -> SchemeReader | None:
    """Return the reader for that entry of config.json, or None if the weights are floats."""
    if not quantization_config:
        return None
    if not isinstance(quantization_config, dict):
        raise ValueError(f"quantization_config is {quantization_config!r}, expected an object")
    require("quantization method", quantization_config.get("quant_method"), READERS)
    return READERS[quantization_config["quant_method"]](quantization_config)
