"""From a model's config.json to a `ModelConfig`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fusedops.engine.config import ExpertConfig, ModelConfig
from fusedops.engine.loading.schemes import read_quantization
from fusedops.engine.loading.source import blame, read_json

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "granitemoe")
# The others change their frequencies as a sequence grows, which cached keys can't follow.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_transformers_config(folder: Path) -> Any:
    """transformers knows each field's default, and its spellings in versions 4 and 5."""
    path = folder / "config.json"
    settings = read_json(path)
    _require(path, "model type", settings.get("model_type"), MODEL_TYPES)
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")
    if isinstance(rope, dict):
        _require(path, "RoPE type", rope.get("rope_type", rope.get("type", "default")), ROPE_TYPES)
    with blame(f"{path} is not a valid {settings['model_type']} config"):
        config = CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    _require(path, "activation", config.hidden_act, ("silu", "swish"))
    if config.num_hidden_layers < 1:
        raise ValueError(
            f"{path}: num_hidden_layers is {config.num_hidden_layers}, expected 1 or more"
        )
    for architecture in config.architectures or ():
        if not architecture.endswith("ForCausalLM"):
            raise ValueError(f"{path}: architecture {architecture!r} does not generate text")
    return config


def model_config(config: Any, folder: Path) -> ModelConfig:
    family = config.model_type
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    with blame(f"{folder / 'config.json'} has unusable RoPE parameters"):
        frequencies, rope_scale = _rope(config, head_dim)
    # A config keeps fields that its family ignores, so each is read only where it has a meaning.
    has_bias = family not in ("mistral", "mixtral", "qwen2") and config.attention_bias
    is_granite = family == "granitemoe"
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        windows=_windows(config),
        max_positions=_max_positions(config),
        rope_frequencies=frequencies,
        rope_scale=rope_scale,
        norm_eps=config.rms_norm_eps,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        qkv_bias=has_bias or family == "qwen2",
        out_bias=has_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        experts=_experts(config),
        attention_scale=config.attention_multiplier if is_granite else None,
        embedding_scale=config.embedding_multiplier if is_granite else 1.0,
        residual_scale=config.residual_multiplier if is_granite else 1.0,
        logits_divisor=config.logits_scaling if is_granite else 1.0,
        dtype=config.dtype if isinstance(config.dtype, torch.dtype) else None,
        end_tokens=_end_tokens(config, folder / "generation_config.json"),
        quantization=read_quantization(
            getattr(config, "quantization_config", None), folder / "config.json"
        ),
    )


def _require(path: Path, what: str, value: Any, supported: tuple[str, ...]) -> None:
    if value not in supported:
        raise ValueError(f"{path}: {what} {value!r} is not supported; use {', '.join(supported)}")


def _rope(config: Any, head_dim: int) -> tuple[Tensor, float]:
    parameters = config.rope_parameters
    if parameters["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return 1.0 / parameters["rope_theta"] ** exponents, 1.0
    # transformers' functions take a head_dim of None at face value.
    config.head_dim = head_dim
    frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    if 2 * len(frequencies) != head_dim:
        raise ValueError("a partial_rotary_factor is not supported")
    return frequencies, scale


def _max_positions(config: Any) -> int:
    """Qwen's recipe for YaRN leaves max_position_embeddings at the unextended length."""
    rope = config.rope_parameters
    if rope["rope_type"] != "yarn" or not rope.get("factor"):
        return config.max_position_embeddings
    extended = int(rope["original_max_position_embeddings"] * rope["factor"])
    return max(config.max_position_embeddings, extended)


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type in ("qwen2", "qwen3"):
        slides = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        slides = [config.model_type not in ("llama", "granitemoe")] * config.num_hidden_layers
    return tuple(config.sliding_window if layer_slides else None for layer_slides in slides)


def _experts(config: Any) -> ExpertConfig | None:
    layers = range(config.num_hidden_layers)
    if config.model_type in ("mixtral", "granitemoe"):
        count, width = config.num_local_experts, config.intermediate_size
        return ExpertConfig(count, config.num_experts_per_tok, width, True, frozenset(layers))
    if config.model_type == "qwen3_moe" and config.num_experts > 0:
        sparse = {i for i in layers if (i + 1) % config.decoder_sparse_step == 0}
        return ExpertConfig(
            config.num_experts,
            config.num_experts_per_tok,
            config.moe_intermediate_size,
            config.norm_topk_prob,
            frozenset(sparse - set(config.mlp_only_layers)),
        )
    return None


def _end_tokens(config: Any, generation_path: Path) -> frozenset[int]:
    generation = read_json(generation_path) if generation_path.exists() else {}
    tokens: set[int] = set()
    for entry in (config.eos_token_id, generation.get("eos_token_id")):
        tokens.update([entry] if isinstance(entry, int) else entry or ())
    return frozenset(tokens)
