"""Reads a folder's settings."""

from pathlib import Path

from transformers import PreTrainedConfig

from fusedops.checkpoints.source import read_json

# Older tools leave config.json alone, and describe their scheme in a file of their own.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}


def find_quantization_config(folder: Path, hf: PreTrainedConfig) -> tuple[Path, object]:
    """Return the settings of a quantized checkpoint, and their file. Floats have None."""
    scheme = getattr(hf, "quantization_config", None)
    for name, method in SIDE_FILES.items():
        if not scheme and (folder / name).is_file():
            return folder / name, {"quant_method": method} | read_json(folder / name)
    return folder / "config.json", scheme
