"""Reads config.json as transformers does, and refuses by name what the engine can't honour."""

from dataclasses import replace
from pathlib import Path

from transformers import CONFIG_MAPPING, PreTrainedConfig

from fusedops.checkpoints.errors import blame, require
from fusedops.checkpoints.settings import read_settings, refuse_adapter
from fusedops.engine.loading.families import FAMILIES, MULTIMODAL_FAMILIES
from fusedops.engine.model.config import ModelConfig

# Settings that transformers honours in any family, each with the values that change nothing.
_UNSUPPORTED: dict[str, list[object]] = {
    "is_causal": [True],
    "per_layer_config": [{}],
    "configuration_files": [[]],
    "transformers_weights": ["model.safetensors"],
}


def read_hf_config(folder: Path) -> PreTrainedConfig:
    """Parse config.json with transformers, which knows each field's default and old spellings."""
    path = folder / "config.json"
    refuse_adapter(folder)
    settings = read_settings(folder)
    if settings.get("model_type") == "mistral" and "layer_types" in settings:
        settings["model_type"] = "ministral"  # as AutoConfig does
    with blame(str(path)):
        require("model type", settings.get("model_type"), [*FAMILIES, *MULTIMODAL_FAMILIES])
        for level in (settings, settings.get("text_config")):
            for name, neutral in _UNSUPPORTED.items():
                if isinstance(level, dict) and level.get(name) not in (None, *neutral):
                    raise ValueError(f"{name} {level[name]!r} is not supported")
    with blame(f"{path} is not a valid {settings['model_type']} config"):
        return CONFIG_MAPPING[settings["model_type"]].from_dict(settings)


def model_config(hf: PreTrainedConfig) -> ModelConfig:
    """Turn a transformers config into per-layer specs, through its family's table entry."""
    text = text_config(hf)
    if text.num_hidden_layers < 1:
        raise ValueError(f"num_hidden_layers is {text.num_hidden_layers}, expected 1 or more")
    heads = ("ForCausalLM",) if text is hf else ("ForCausalLM", "ForConditionalGeneration")
    for architecture in hf.architectures or ():
        if not architecture.endswith(heads):
            raise ValueError(f"architecture {architecture!r} does not generate text")
    require("model type", text.model_type, FAMILIES)
    config = FAMILIES[text.model_type](text)
    # The multimodal class reads the outer setting, and the text model's class its own.
    return replace(config, tied_embeddings=config.tied_embeddings or hf.tie_word_embeddings)


def text_config(hf: PreTrainedConfig) -> PreTrainedConfig:
    """The config of the model that the engine runs."""
    return hf.text_config if hf.model_type in MULTIMODAL_FAMILIES else hf
