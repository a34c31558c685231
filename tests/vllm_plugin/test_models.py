"""Float models give our engine's tokens and log-probabilities in vLLM."""

import pytest

from tests.engine.tiny import random_prompts, save_tiny
from tests.vllm_plugin.serving import (
    OUR_NORMS,
    assert_same,
    engine_logprobs,
    start_vllm,
    vllm_logprobs,
)

OUR_EXPERTS = {"quantization": "fusedops_experts"}


@pytest.mark.parametrize(
    ("family", "options", "kernels"),
    [
        ("llama", OUR_NORMS, ["append_kv", "planned", "norm"]),
        ("mistral", {}, ["planned"]),
        ("ministral", {}, ["planned"]),
        ("ministral", {"disable_hybrid_kv_cache_manager": True}, ["planned"]),
        ("mixtral", OUR_EXPERTS, ["route", "gemm"]),
        ("qwen3_moe", OUR_EXPERTS | OUR_NORMS, ["route", "gemm", "norm"]),
        ("gpt_oss", OUR_EXPERTS, ["route", "gemm"]),
        ("deepseek_v3", OUR_EXPERTS, ["mla", "merge", "route"]),
    ],
)
def test_the_kernels_give_the_engines_tokens(tmp_path, launched, family, options, kernels):
    save_tiny(tmp_path, family, **OVERRIDES.get(family, {}))
    prompts = random_prompts(3, 37, 9)
    with launched() as names, start_vllm(tmp_path, **options) as llm:
        results = vllm_logprobs(llm, prompts, 3)
    assert_same(results, engine_logprobs(tmp_path, prompts, 3))
    assert all(any(kernel in name for name in names) for kernel in kernels), names


OVERRIDES = {"deepseek_v3": {"attention_bias": False}}  # vLLM's DeepSeek has no such bias
