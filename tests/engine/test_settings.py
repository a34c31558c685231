"""A checkpoint's settings are honoured as transformers honours them, or refused by name."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import save_file

from fusedops import LLM, SamplingParams
from fusedops.engine.loading.families import FAMILIES as SUPPORTED
from tests.engine.tiny import (
    FAMILIES,
    HYBRIDS,
    assert_same_logits,
    edit_json,
    greedy,
    random_prompts,
    save_tiny,
    tokens_of,
)

FULL, SLIDING = "full_attention", "sliding_attention"
ACTIVATIONS = ["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new"]
SHORT = {"original_max_position_embeddings": 16}
# Every family gets every field, so that reading one that transformers ignores fails too.
FIELDS = {
    "head_dim": [8, 16, 32],
    "num_key_value_heads": [1, 2, 4],
    "rms_norm_eps": [1e-6, 0.1],
    "hidden_act": ACTIVATIONS,
    "hidden_activation": ACTIVATIONS,
    **{
        name: [False, True]
        for name in (
            *("tie_word_embeddings", "attention_bias", "mlp_bias"),
            *("use_sliding_window", "norm_topk_prob", "rope_interleave", "use_qk_norm"),
        )
    },
    "sliding_window": [1, 3, 7],
    "max_window_layers": [0, 1, 2],
    "sliding_window_pattern": [1, 2],
    "layer_types": [[FULL, SLIDING, FULL], [SLIDING, SLIDING, FULL], [FULL] * 3],
    "no_rope_layers": [[0, 1, 0], [1, 1, 0]],
    "no_rope_layer_interval": [1, 2],
    "rope_theta": [50.0, 1e6],
    "rope_local_base_freq": [20.0],
    "partial_rotary_factor": [0.5, 1.0],
    "rope_scaling": [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0, **SHORT},
        {"rope_type": "yarn", "factor": 8.0, "beta_fast": 2, "truncate": False, **SHORT},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, **SHORT},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.7, **SHORT},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4} | SHORT,
    ],
    "num_experts_per_tok": [1, 3],
    "q_lora_rank": [None, 12],
    "n_shared_experts": [1, 3],
    "first_k_dense_replace": [0, 2],
    "routed_scaling_factor": [0.5],
    "topk_group": [1],
    "decoder_sparse_step": [1, 2],
    "mlp_only_layers": [[0], [1, 2]],
    "query_pre_attn_scalar": [9, 64],
    **{
        name: [0.5, 2.0]
        for name in (
            *("embedding_multiplier", "residual_multiplier", "attention_multiplier"),
            *("logits_scaling", "final_logit_softcapping", "attn_logit_softcapping"),
            "swiglu_limit",
        )
    },
    "linear_num_key_heads": [1, 4],
    "linear_key_head_dim": [4, 12],
    "linear_conv_kernel_dim": [2, 5],
    "full_attention_interval": [1, 3],
    "attention_dropout": [0.5],
    "router_jitter_noise": [0.5],
    "pad_token_id": [3],
}
SIZES = {
    **{"vocab_size": 96, "hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 8},
    **{"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 64},
    **{"n_routed_experts": 4, "n_group": 2, "topk_group": 2, "first_k_dense_replace": 1},
    **{"q_lora_rank": 8, "kv_lora_rank": 12, "qk_nope_head_dim": 4, "qk_rope_head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 6, "shared_expert_intermediate_size": 8},
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}


def random_model(folder, family, rng):
    """Write a random config.json and weights for it, until transformers itself can run them."""
    while True:
        chosen = {name: rng.choice(values) for name, values in FIELDS.items() if rng.random() < 0.5}
        if family in ("deepseek_v3", "glm4_moe"):
            # Refused: more experts than the chosen groups hold, and a bias on one fused part alone.
            if chosen.get("topk_group") and chosen.get("num_experts_per_tok") == 3:
                continue
            if chosen.get("attention_bias") and chosen.get("q_lora_rank", 8) is None:
                continue
        if family in HYBRIDS:
            # Refused: another activation than SiLU. `layer_types` would leave no linear layer.
            chosen = {k: v for k, v in chosen.items() if k not in ("hidden_act", "layer_types")}
            chosen["num_experts"] = 4
        # Refused: a partial RoPE that SmolLM3 can't apply, even where no layer applies it.
        is_partial = chosen.get("partial_rotary_factor", 1) < 1 and "rope_scaling" in chosen
        if family == "smollm3" and is_partial:
            continue
        (folder / "config.json").write_text(json.dumps({"model_type": family} | SIZES | chosen))
        try:
            config = transformers.AutoConfig.from_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_config(config).eval()
            model.requires_grad_(False)(torch.tensor([[1, 2]]), use_cache=False)
        except Exception:
            continue
        for name, parameter in model.named_parameters():
            # Some norms scale by 1 + weight. Gains of 2 would amplify rounding past the tolerance.
            parameter.normal_(mean=parameter.mean().item() if "norm" in name else 0.0, std=0.2)
        biases = {name: x for name, x in model.named_buffers() if name.endswith("correction_bias")}
        save_file(dict(model.named_parameters()) | biases, folder / "model.safetensors")
        return model


def test_the_tests_cover_every_family():
    assert set(FAMILIES) == set(SUPPORTED)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_configs_give_transformers_logits(tmp_path, family, seeds):
    for seed in seeds:
        model = random_model(tmp_path, family, random.Random(f"{family} {seed}"))
        assert_same_logits(tmp_path, model, lengths=(20,), steps=2, device="cpu")


def reloaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def test_mistral_with_layer_types_slides_only_those_layers(tmp_path):
    save_tiny(tmp_path, "mistral", sliding_window=4)
    edit_json(tmp_path / "config.json", layer_types=[FULL, SLIDING])
    assert_same_logits(tmp_path, reloaded(tmp_path), lengths=(12,))


def test_linear_rope_extends_the_length(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0}
    model = save_tiny(tmp_path, rope_parameters=rope, max_position_embeddings=8)
    assert_same_logits(tmp_path, model, lengths=(29,), max_model_len=32)


def test_longrope_runs_up_to_its_original_length(tmp_path):
    factors = {"short_factor": [1.0, 1.5, 2.0] * 2, "long_factor": [4.0] * 6}
    rope = {"rope_type": "longrope", **factors}
    model = save_tiny(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    assert_same_logits(tmp_path, model, lengths=(29,))
    with pytest.raises(ValueError, match="expected 1 to 32: longrope's long_factor"):
        LLM(tmp_path, max_model_len=33)


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path)
    return tmp_path


def test_a_revision_of_a_folder_is_reported(folder):
    with pytest.warns(UserWarning, match="revision has no effect"):
        LLM(folder, revision="v2")


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"do_sample": False}, {"top_p": 1e-6}])
def test_requests_without_parameters_use_the_models_defaults(folder, settings):
    edit_json(folder / "generation_config.json", max_new_tokens=6.0, **settings)
    llm, prompts = LLM(folder), random_prompts(5)
    expected = tokens_of(llm.generate(prompts, greedy(6)))
    assert tokens_of(llm.generate(prompts)) == expected
    assert tokens_of(llm.generate(prompts, SamplingParams(max_tokens=6))) != expected
    llm.add_request("a", prompts[0])
    assert tokens_of([llm.step() for _ in range(6)][-1]) == expected


def test_an_end_token_written_as_a_float(folder):
    ((token,),) = tokens_of(LLM(folder).generate([[1]], greedy(1)))
    edit_json(folder / "generation_config.json", eos_token_id=float(token))
    assert tokens_of(LLM(folder).generate([[1]], greedy(4))) == [[token]]


def test_min_tokens_masks_end_tokens_as_transformers_does(tmp_path):
    model, prompts = save_tiny(tmp_path), random_prompts(4, 6)
    ends = list(range(0, 96, 2))
    edit_json(tmp_path / "generation_config.json", eos_token_id=ends)
    results = LLM(tmp_path).generate(prompts, [greedy(12, min_tokens=n) for n in (5, 2)])
    for prompt, count, tokens in zip(prompts, (5, 2), tokens_of(results), strict=True):
        expected = model.generate(
            torch.tensor([prompt]), min_new_tokens=count, max_new_tokens=12, eos_token_id=ends
        )
        assert prompt + tokens == expected[0].tolist()
