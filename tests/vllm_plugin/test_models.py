"""Float models give our engine's tokens and log-probabilities in vLLM."""

import pytest
from vllm.model_executor.layers.attention.mla_attention import MLAAttention

from fusedops.integrations.vllm import _latent_attention
from tests.engine.tiny import FAMILIES, assert_logprobs_match, random_prompts, save_tiny
from tests.vllm_plugin.serving import (
    OUR_EXPERTS,
    OUR_NORMS,
    add_lora,
    assert_same,
    engine_logprobs,
    running_kernels,
    save_for_vllm,
    start_vllm,
    vllm_logprobs,
)


@pytest.mark.parametrize(
    ("family", "options", "kernels"),
    [
        ("llama", OUR_NORMS, ["append_kv", "planned", "norm"]),
        ("mistral", {}, ["planned"]),
        ("ministral", {}, ["planned"]),
        ("ministral", {"disable_hybrid_kv_cache_manager": True}, ["planned"]),
        ("mixtral", OUR_EXPERTS, ["route", "gate_up"]),
        ("qwen3_moe", OUR_EXPERTS | OUR_NORMS, ["route", "gate_up", "norm"]),
        ("gpt_oss", OUR_EXPERTS, ["route", "gate_up"]),
        ("deepseek_v3", OUR_EXPERTS, ["planned", "route"]),
    ],
)
def test_the_kernels_give_the_engines_tokens(tmp_path, family, options, kernels):
    save_for_vllm(tmp_path, family)
    prompts = random_prompts(3, 37, 9)
    with start_vllm(tmp_path, **options) as llm, running_kernels(*kernels):
        results = vllm_logprobs(llm, prompts, 3)
    assert_same(results, engine_logprobs(tmp_path, prompts, 3))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("cache", ["fp8", "fp8_e5m2"])
def test_an_fp8_cache(tmp_path, family, cache):
    """Prompts of one token, since vLLM's MLA prefill sees its new keys before they are rounded."""
    save_for_vllm(tmp_path, family)
    prompts = random_prompts(1, 1)
    options = OUR_EXPERTS | {"kv_cache_dtype": cache}
    with start_vllm(tmp_path, **options) as llm, running_kernels("append_kv"):
        results = vllm_logprobs(llm, prompts, 4)
    assert_same(results, engine_logprobs(tmp_path, prompts, 4, kv_cache_dtype=cache))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 1.0, "sliding_window": 4}),
        ("bloom", {}),
    ],
    ids=["softcap", "alibi"],
)
def test_what_our_engine_lacks_matches_transformers(tmp_path, monkeypatch, family, settings):
    monkeypatch.setitem(FAMILIES, family, settings | {"attn_implementation": "eager"})
    model, prompts = save_tiny(tmp_path, family), random_prompts(3, 21)
    with start_vllm(tmp_path) as llm, running_kernels("planned"):
        results = vllm_logprobs(llm, prompts, 3)
    assert_logprobs_match(model, prompts, results)


@pytest.mark.parametrize("absorbs", [False, True])
def test_an_mla_context_is_absorbed_or_expanded_in_chunks(tmp_path, monkeypatch, absorbs):
    monkeypatch.setattr(MLAAttention, "chunked_prefill_workspace_size", 14)
    save_for_vllm(tmp_path, "deepseek_v3", first_k_dense_replace=2)
    prompts, choose, counts = random_prompts(45, 50, 30), _latent_attention.count_absorbed, []

    def choosing(new, cached, least, *dims):
        counts.append((least, choose(new, cached, least, *dims) if absorbs else least))
        return counts[-1][1]

    monkeypatch.setattr(_latent_attention, "count_absorbed", choosing)
    with (
        start_vllm(tmp_path, max_num_batched_tokens=32, long_prefill_token_threshold=11) as llm,
        running_kernels(*[] if absorbs else ["merge_pair"]),
    ):
        results = vllm_logprobs(llm, prompts, 2)
    assert any(count > least for least, count in counts) == absorbs
    assert_same(results, engine_logprobs(tmp_path, prompts, 2))


def test_a_lora_of_mlas_up_projection_reaches_prefill(tmp_path):
    model = save_for_vllm(tmp_path / "model", "deepseek_v3", first_k_dense_replace=2)
    adapter, prompts = add_lora(model, tmp_path / "adapter", ("kv_b_proj",)), random_prompts(3, 37)
    with start_vllm(tmp_path / "model", enable_lora=True) as llm, running_kernels("planned"):
        results = vllm_logprobs(llm, prompts, 2, lora_request=adapter)
    assert_logprobs_match(model, prompts, results)
