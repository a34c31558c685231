"""Reads config.json as transformers does, and refuses by name what the engine can't honour."""

from pathlib import Path

from transformers import CONFIG_MAPPING, PreTrainedConfig

from fusedops.engine.loading.errors import blame, require
from fusedops.engine.loading.families import FAMILIES
from fusedops.engine.loading.source import read_json
from fusedops.engine.model.config import ModelConfig


def read_hf_config(folder: Path) -> PreTrainedConfig:
    """Parse config.json with transformers, which knows each field's default and old spellings."""
    path = folder / "config.json"
    settings = read_json(path)
    if settings.get("model_type") == "mistral" and "layer_types" in settings:
        settings["model_type"] = "ministral"  # as AutoConfig does
    with blame(str(path)):
        require("model type", settings.get("model_type"), FAMILIES)
    with blame(f"{path} is not a valid {settings['model_type']} config"):
        return CONFIG_MAPPING[settings["model_type"]].from_dict(settings)


def model_config(hf: PreTrainedConfig) -> ModelConfig:
    """Turn a transformers config into per-layer specs, through its family's table entry."""
    if hf.num_hidden_layers < 1:
        raise ValueError(f"num_hidden_layers is {hf.num_hidden_layers}, expected 1 or more")
    for architecture in hf.architectures or ():
        if not architecture.endswith("ForCausalLM"):
            raise ValueError(f"architecture {architecture!r} does not generate text")
    return FAMILIES[hf.model_type](hf)


def read_end_tokens(hf: PreTrainedConfig, folder: Path) -> frozenset[int]:
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    tokens: set[int] = set()
    for entry in (hf.eos_token_id, generation.get("eos_token_id")):
        tokens.update([entry] if isinstance(entry, int) else entry or ())
    return frozenset(tokens)
