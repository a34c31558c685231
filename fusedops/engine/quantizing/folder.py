"""Writes a quantized folder. docs/w4a4.md describes the format."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fusedops.checkpoints.folder import read_json, without_boms
from fusedops.checkpoints.schemes.native import FORMAT_VERSION, TRIPWIRES, NativeReader
from fusedops.engine.model.layer import DecoderLayer
from fusedops.engine.model.linear import DenseLinear, QuantizedLinear
from fusedops.runtime.files import write_json

_SHARD_BYTES = 2 * 2**30
_KEPT_FILES = (
    *("generation_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer*", "vocab.json", "merges.txt", "chat_template.*"),
    *("additional_chat_templates/*", "LICENSE*", "NOTICE*", "*processor_config.json"),
)


def write_settings(source: Path, folder: Path, changes: dict[str, Any]) -> None:
    """Copy the source's tokenizer, templates and licence, and write the new config.json."""
    with without_boms(source) as plain:
        for pattern in _KEPT_FILES:
            for path in filter(Path.is_file, plain.glob(pattern)):
                copy = folder / path.relative_to(plain)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
    write_json(folder / "config.json", read_json(source / "config.json") | changes)


def write_tensors(groups: Iterable[dict[str, Tensor]], folder: Path) -> None:
    """Write safetensors shards, named as on the Hub. Only one is held in memory."""
    drafts: list[tuple[Path, list[str]]] = []
    held: dict[str, Tensor] = {}

    def flush() -> None:
        drafts.append((folder / f"shard-{len(drafts)}", list(held)))
        try:
            save_file(held, drafts[-1][0], {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"can't write the model to {folder.parent}: {error}") from None
        held.clear()

    for group in groups:
        if sum(tensor.nbytes for tensor in held.values()) >= _SHARD_BYTES:
            flush()
        for name, tensor in group.items():
            # torch has no `isfinite` for FP8.
            if not (tensor.half() if tensor.itemsize == 1 else tensor).isfinite().all():
                raise ValueError(f"tensor {name} holds an infinity or a NaN")
            held[name] = tensor.to("cpu", copy=True).contiguous()
    flush()
    if len(drafts) == 1:
        drafts[0][0].rename(folder / "model.safetensors")
        return
    weight_map = {}
    for number, (path, names) in enumerate(drafts, 1):
        shard = path.rename(folder / f"model-{number:05}-of-{len(drafts):05}.safetensors")
        weight_map.update(dict.fromkeys(names, shard.name))
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


@dataclass
class Int4Layout:
    """The tensors and the `quantization_config` of a folder in our own format."""

    act_bits: int
    recipe: str

    def quantization_config(self) -> dict[str, Any]:
        scheme = {"quant_method": NativeReader.quant_method, "format_version": FORMAT_VERSION}
        return scheme | {"act_bits": self.act_bits, "recipe": self.recipe}

    def layer_tensors(self, layer: DecoderLayer) -> dict[str, Tensor]:
        tensors = {}
        for name, value in layer.named_weights().items():
            if isinstance(value, Tensor):
                tensors[name] = value
            else:
                assert isinstance(value, DenseLinear | QuantizedLinear)
                tensors |= {f"{name}.{key}": tensor for key, tensor in value.state_dict().items()}
            if name.endswith(TRIPWIRES):
                tensors[f"{name}.weight"] = torch.empty(0, dtype=torch.uint8)
        return tensors
