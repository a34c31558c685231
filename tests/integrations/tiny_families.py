"""Builds any of transformers' language model families at a tiny size, with random weights."""

import dataclasses

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCAB = 128
_MOST_PARAMETERS = 20_000_000
_AUTO_CLASSES = dict.fromkeys(
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    transformers.AutoModelForImageTextToText,
) | dict.fromkeys(
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM
)
# These are no language models on text alone: they need an image, audio or another model's states.
_NOT_TEXT_ONLY = """blip blip-2 diffusion_gemma evolla florence2 gemma4_assistant
gemma4_unified_assistant idefics instructblip instructblipvideo kosmos-2 musicgen musicgen_melody
pi0 pix2struct pp_formulanet t5gemma2 udop vision-encoder-decoder"""
# These multimodal families need timm or scipy, or don't build from the sizes below.
_NOT_BUILT = """chameleon deepseek_ocr2 fast_vlm gemma3n glm5_next granite4_vision
inkling_mm_model janus perception_lm"""
ALL_FAMILIES = sorted(set(_AUTO_CLASSES) - {*_NOT_TEXT_ONLY.split(), *_NOT_BUILT.split()})

# Each size, under all the names that configs give it.
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size hidden_size_global d_model n_embd n_embed embed_dim emb_dim embedding_dim dim"
    " embedding_size word_embed_proj_dim out_hidden_size lru_width mamba_d_ssm",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim n_inner"
    " shared_intermediate_size moe_shared_expert_intermediate_size intermediate_size_mlp d_ff dff"
    " decoder_ffn_dim encoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size d_inner mlp_dim"
    " prefix_dense_intermediate_size dense_intermediate_size",
    16: "head_dim global_head_dim swa_head_dim d_head kv_channels v_head_dim swa_v_head_dim"
    " kv_lora_rank q_lora_rank o_lora_rank linear_key_head_dim linear_value_head_dim"
    " linear_head_dim index_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state"
    " chunk_size mamba_chunk_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head"
    " n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"
    " num_key_value_heads swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads"
    " linear_num_value_heads linear_num_heads index_n_heads num_experts num_local_experts"
    " n_routed_experts moe_num_experts zero_expert_num sliding_window sliding_window_size"
    " encoder_layers mamba_n_heads",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group n_groups first_k_dense_replace depth",
    0: "pad_token_id num_kv_shared_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}

# What the sizes above get wrong, or what a family needs to have each of its kinds of layer.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [3, 3, 2],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "paddleocr_vl_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 2, 4]}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": VOCAB},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": VOCAB},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xlstm": {"qk_dim_factor": 1.0, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 0},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family, **overrides):
    return _shrink(transformers.CONFIG_MAPPING[family], overrides)


def _shrink(config_class, overrides):
    default = config_class()
    names = {field.name for field in dataclasses.fields(default)}
    settings = {}
    for name in names:
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrink(type(value), overrides.pop(name, {}))
        elif name in _SIZE_OF and not isinstance(value, list | tuple):
            settings[name] = _SIZE_OF[name]
    if "qk_rope_head_dim" in names and "head_dim" in names:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    rope = vars(default).get("rope_parameters") or {}
    if "mrope_section" in rope or "mrope_section" in (default.ignore_keys_at_rope_validation or ()):
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        section = [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]
        settings["rope_parameters"] = rope | {"mrope_section": section}
    if "is_decoder" in names:
        settings["is_decoder"] = True
    return config_class(**settings | _OVERRIDES.get(config_class.model_type, {}) | overrides)


def tiny_model(family, auto_class=None, **overrides):
    """An eager model on the CPU, whose weights are large enough for every layer to matter."""

    def build():
        config = tiny_config(family, **overrides)
        return (auto_class or _AUTO_CLASSES[family]).from_config(
            config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
        )

    with torch.device("meta"):
        model = build()
    if (
        count := sum(x.numel() for x in (*model.parameters(), *model.buffers()))
    ) > _MOST_PARAMETERS:
        raise MemoryError(f"{family} still has {count:,} parameters")
    model = build()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            is_norm = parameter.ndim == 1 and "norm" in name.lower()
            parameter.detach().normal_(mean=float(is_norm), std=0.1)
    return model.eval()
