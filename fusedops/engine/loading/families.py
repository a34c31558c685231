"""The table of model families. Each entry turns a transformers config into per-layer specs.

A config keeps fields that its family's model code ignores, so an entry reads only those that
transformers reads.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from fusedops.checkpoints.errors import require
from fusedops.engine.loading.rope import head_dim_of, rope_spec
from fusedops.engine.model.attention import AttentionSpec
from fusedops.engine.model.config import (
    POST_NORM,
    SANDWICH_NORM,
    AnyAttentionSpec,
    LayerSpec,
    ModelConfig,
)
from fusedops.engine.model.latent_attention import LatentAttentionSpec
from fusedops.engine.model.linear_attention import LinearAttentionSpec
from fusedops.engine.model.mlp import MlpSpec
from fusedops.engine.model.moe import MoeSpec
from fusedops.engine.model.norm import NormSpec
from fusedops.engine.model.rope import RopeSpec
from fusedops.engine.model.router import GroupedRouting

# From transformers' name for an activation to `swiglu`'s.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# transformers' text model reads a multimodal checkpoint too, and saves under the names it read.
_QWEN3_5_MODULES: dict[str, Any] = {
    "roots": ("model", "model.language_model"),
    "vision_modules": ("model.visual",),
}


def llama(hf: PreTrainedConfig) -> ModelConfig:
    return _model(hf, _biased_attention(hf), replace(_mlp(hf), bias=hf.mlp_bias))


def mistral(hf: PreTrainedConfig) -> ModelConfig:
    return _model(hf, replace(_attention(hf), sliding_window=hf.sliding_window), _mlp(hf))


def ministral(hf: PreTrainedConfig) -> ModelConfig:
    return _model(hf, _by_layer_type(hf, _attention(hf)), _mlp(hf))


def mixtral(hf: PreTrainedConfig) -> ModelConfig:
    return _model(hf, replace(_attention(hf), sliding_window=hf.sliding_window), _moe(hf))


def qwen2(hf: PreTrainedConfig) -> ModelConfig:
    return _model(hf, _by_layer_type(hf, replace(_attention(hf), qkv_bias=True)), _mlp(hf))


def qwen3(hf: PreTrainedConfig) -> ModelConfig:
    attention = replace(_biased_attention(hf), qk_norm="per_head")
    return _model(hf, _by_layer_type(hf, attention), _mlp(hf))


def qwen3_moe(hf: PreTrainedConfig) -> ModelConfig:
    def mlp(index: int) -> MlpSpec | MoeSpec:
        is_dense = index in hf.mlp_only_layers or hf.num_experts < 1
        if is_dense or (index + 1) % hf.decoder_sparse_step:
            return _mlp(hf)
        size = hf.moe_intermediate_size
        return replace(_moe(hf), intermediate_size=size, renormalize=hf.norm_topk_prob)

    attention = replace(_biased_attention(hf), qk_norm="per_head", sliding_window=hf.sliding_window)
    return _model(hf, attention, [mlp(index) for index in range(hf.num_hidden_layers)])


def granitemoe(hf: PreTrainedConfig) -> ModelConfig:
    return replace(
        _model(hf, replace(_biased_attention(hf), scale=hf.attention_multiplier), _moe(hf)),
        embedding_scale=float(hf.embedding_multiplier),
        residual_scale=float(hf.residual_multiplier),
        logit_scale=1 / hf.logits_scaling,
    )


def gemma3_text(hf: PreTrainedConfig) -> ModelConfig:
    require("use_bidirectional_attention", bool(hf.use_bidirectional_attention), [False])
    # attn_logit_softcapping is left over from Gemma 2: transformers never applies it here.
    attention = [
        replace(
            _biased_attention(hf, rope_spec(hf, layer_type)),
            sliding_window=window,
            qk_norm="per_head",
            scale=hf.query_pre_attn_scalar**-0.5,
        )
        for layer_type, window in zip(hf.layer_types, _sliding_windows(hf), strict=True)
    ]
    mlp = MlpSpec(hf.hidden_size, hf.intermediate_size, _activation(hf.hidden_activation))
    return replace(
        _model(hf, attention, mlp),
        norm=NormSpec(hf.rms_norm_eps, weight_offset=1.0),
        norm_names=SANDWICH_NORM,
        embedding_scale=hf.hidden_size**0.5,
        rounds_embedding_scale=True,
        logit_softcap=hf.final_logit_softcapping,
    )


def phi3(hf: PreTrainedConfig) -> ModelConfig:
    attention = _attention(hf, rope_spec(hf, allows_partial=True))
    return _model(hf, replace(attention, sliding_window=hf.sliding_window), _mlp(hf))


def olmo2(hf: PreTrainedConfig) -> ModelConfig:
    attention = replace(_biased_attention(hf), qk_norm="across_heads")
    return replace(_model(hf, attention, _mlp(hf)), norm_names=POST_NORM)


def smollm3(hf: PreTrainedConfig) -> ModelConfig:
    # Despite its name, no_rope_layers has a 1 for each layer that uses RoPE.
    attention = [
        spec if hf.no_rope_layers[index] else replace(spec, rope=None)
        for index, spec in enumerate(_by_layer_type(hf, _biased_attention(hf)))
    ]
    return _model(hf, attention, replace(_mlp(hf), bias=hf.mlp_bias))


def gpt_oss(hf: PreTrainedConfig) -> ModelConfig:
    moe = MoeSpec(
        hf.hidden_size, hf.intermediate_size, hf.num_local_experts, hf.num_experts_per_tok,
        activation="gpt_oss", bias=True, interleaved=True, transposed=True,
    )  # fmt: skip
    return _model(hf, _by_layer_type(hf, replace(_biased_attention(hf), sinks=True)), moe)


def deepseek_v3(hf: PreTrainedConfig) -> ModelConfig:
    scale, rope = (hf.qk_nope_head_dim + hf.qk_rope_head_dim) ** -0.5, hf.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2  # YaRN's
    require("head_dim", head_dim_of(hf), [hf.qk_rope_head_dim])
    attention = LatentAttentionSpec(
        hf.hidden_size, hf.num_attention_heads, hf.q_lora_rank, hf.kv_lora_rank,
        hf.qk_nope_head_dim, hf.qk_rope_head_dim, hf.v_head_dim, rope_spec(hf),
        interleaved_rope=bool(hf.rope_interleave), scale=scale, bias=hf.attention_bias,
    )  # fmt: skip
    return _with_deepseek_experts(hf, attention)


def glm4_moe(hf: PreTrainedConfig) -> ModelConfig:
    attention = replace(
        _attention(hf, rope_spec(hf, allows_partial=True)),
        qkv_bias=hf.attention_bias,
        qk_norm="per_head" if hf.use_qk_norm else None,
    )
    return _with_deepseek_experts(hf, attention)


def qwen3_next(hf: PreTrainedConfig) -> ModelConfig:
    def mlp(index: int) -> MlpSpec | MoeSpec:
        is_dense = index in hf.mlp_only_layers or hf.num_experts < 1
        if is_dense or (index + 1) % hf.decoder_sparse_step:
            return _mlp(hf)
        return replace(_moe_with_gated_shared_expert(hf), renormalize=hf.norm_topk_prob)

    return _hybrid(hf, [mlp(index) for index in range(hf.num_hidden_layers)], interleaved=True)


def qwen3_5_text(hf: PreTrainedConfig) -> ModelConfig:
    return replace(_hybrid(hf, _mlp(hf)), **_QWEN3_5_MODULES)


def qwen3_5_moe_text(hf: PreTrainedConfig) -> ModelConfig:
    return replace(_hybrid(hf, _moe_with_gated_shared_expert(hf)), **_QWEN3_5_MODULES)


# Keyed by config.json's `model_type`.
FAMILIES: dict[str, Callable[[PreTrainedConfig], ModelConfig]] = {
    "llama": llama,
    "mistral": mistral,
    "ministral": ministral,
    "mixtral": mixtral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "granitemoe": granitemoe,
    "gemma3_text": gemma3_text,
    "phi3": phi3,
    "olmo2": olmo2,
    "smollm3": smollm3,
    "gpt_oss": gpt_oss,
    "deepseek_v3": deepseek_v3,
    "glm4_moe": glm4_moe,
    "qwen3_next": qwen3_next,
    "qwen3_5_text": qwen3_5_text,
    "qwen3_5_moe_text": qwen3_5_moe_text,
}
# The multimodal families whose text model runs alone. On text, their M-RoPE is plain RoPE.
MULTIMODAL_FAMILIES = ("qwen3_5", "qwen3_5_moe")


def _model(
    hf: PreTrainedConfig,
    attention: AnyAttentionSpec | Sequence[AnyAttentionSpec],
    mlp: MlpSpec | MoeSpec | Sequence[MlpSpec | MoeSpec],
) -> ModelConfig:
    """Build a pre-norm model, from one spec for all layers or one for each."""
    count = hf.num_hidden_layers
    attentions = attention if isinstance(attention, Sequence) else [attention] * count
    mlps = mlp if isinstance(mlp, Sequence) else [mlp] * count
    limits = [spec.rope.max_positions for spec in attentions if spec.rope]
    return ModelConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        max_positions=min(limits, default=hf.max_position_embeddings),
        tied_embeddings=hf.tie_word_embeddings,
        layers=tuple(LayerSpec(*blocks) for blocks in zip(attentions, mlps, strict=True)),
        norm=NormSpec(hf.rms_norm_eps),
    )


def _hybrid(
    hf: PreTrainedConfig,
    mlp: MlpSpec | MoeSpec | Sequence[MlpSpec | MoeSpec],
    interleaved: bool = False,
) -> ModelConfig:
    """Build a model of Qwen's Gated DeltaNet layers, with gated attention among them."""
    require("activation", hf.hidden_act, ("silu", "swish"))  # the convolution has it too
    full = _biased_attention(hf, rope_spec(hf, allows_partial=True))
    specs: dict[str, AnyAttentionSpec] = {
        "full_attention": replace(full, qk_norm="per_head", output_gate=True),
        "linear_attention": LinearAttentionSpec(
            hf.hidden_size, hf.linear_num_key_heads, hf.linear_num_value_heads,
            hf.linear_key_head_dim, hf.linear_value_head_dim, hf.linear_conv_kernel_dim,
            interleaved,
        ),
    }  # fmt: skip
    for layer_type in hf.layer_types:
        require("layer type", layer_type, specs)
    if "full_attention" not in hf.layer_types:
        raise ValueError("layer_types has no full_attention layer, which is not supported")
    return replace(
        _model(hf, [specs[layer_type] for layer_type in hf.layer_types], mlp),
        norm=NormSpec(hf.rms_norm_eps, weight_offset=1.0),
        draft_modules=("mtp",),
    )


def _moe_with_gated_shared_expert(hf: PreTrainedConfig) -> MoeSpec:
    size, activation = hf.shared_expert_intermediate_size, _activation(hf.hidden_act)
    return MoeSpec(
        hf.hidden_size, hf.moe_intermediate_size, hf.num_experts, hf.num_experts_per_tok,
        activation=activation, gates_shared=True,
        shared=MlpSpec(hf.hidden_size, size, activation, name="mlp.shared_expert"),
    )  # fmt: skip


def _with_deepseek_experts(
    hf: PreTrainedConfig, attention: AttentionSpec | LatentAttentionSpec
) -> ModelConfig:
    """Build a model whose first layers are dense, and whose others have shared experts."""
    size = hf.moe_intermediate_size
    shared = replace(
        _mlp(hf), intermediate_size=size * hf.n_shared_experts, name="mlp.shared_experts"
    )
    moe = replace(
        _moe(hf),
        intermediate_size=size,
        renormalize=bool(hf.norm_topk_prob),
        grouping=GroupedRouting(hf.n_group, hf.topk_group, float(hf.routed_scaling_factor)),
        shared=shared if hf.n_shared_experts else None,
    )
    layers = range(hf.num_hidden_layers)
    mlps = [_mlp(hf) if index < hf.first_k_dense_replace else moe for index in layers]
    return _model(hf, attention, mlps)


def _attention(hf: PreTrainedConfig, rope: RopeSpec | None = None) -> AttentionSpec:
    return AttentionSpec(
        hidden_size=hf.hidden_size,
        num_heads=hf.num_attention_heads,
        num_kv_heads=hf.num_key_value_heads,
        head_dim=head_dim_of(hf),
        rope=rope or rope_spec(hf),
    )


def _biased_attention(hf: PreTrainedConfig, rope: RopeSpec | None = None) -> AttentionSpec:
    """Build attention whose four projections have a bias if `attention_bias` is set."""
    return replace(_attention(hf, rope), qkv_bias=hf.attention_bias, o_bias=hf.attention_bias)


def _sliding_windows(hf: PreTrainedConfig) -> list[int | None]:
    for layer_type in hf.layer_types:
        require("layer type", layer_type, ("full_attention", "sliding_attention"))
    return [hf.sliding_window if each == "sliding_attention" else None for each in hf.layer_types]


def _by_layer_type(hf: PreTrainedConfig, attention: AttentionSpec) -> list[AttentionSpec]:
    """Give each layer the sliding window that `layer_types` asks for."""
    return [replace(attention, sliding_window=window) for window in _sliding_windows(hf)]


def _mlp(hf: PreTrainedConfig) -> MlpSpec:
    return MlpSpec(hf.hidden_size, hf.intermediate_size, _activation(hf.hidden_act))


def _moe(hf: PreTrainedConfig) -> MoeSpec:
    return MoeSpec(
        hf.hidden_size, hf.intermediate_size, hf.num_local_experts, hf.num_experts_per_tok,
        activation=_activation(hf.hidden_act),
    )  # fmt: skip


def _activation(name: str) -> str:
    require("activation", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]
