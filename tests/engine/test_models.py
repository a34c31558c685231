"""Logits against transformers, for every family and every way that it saves one."""

import pytest
import torch

import fusedops
from fusedops import LLM
from tests.engine.tiny import (
    FAMILIES,
    all_logprobs,
    assert_same_logits,
    edit_json,
    edit_tensors,
    greedy,
    random_prompts,
    save_tiny,
    tokens_of,
)
from tests.support import counted

ROPES = {
    "linear": {"factor": 4.0},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 16,
    },
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32},
}


# These use no kernel that the others leave out.
SLOW_IN_KERNELS = ("ministral", "mixtral", "olmo2", "smollm3", "glm4_moe")
SLOW_IN_KERNELS += ("qwen3_next", "qwen3_5_moe_text")


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(tmp_path, family):
    with fusedops.backend("reference"):
        assert_same_logits(tmp_path, save_tiny(tmp_path, family), page_size=4)


@pytest.mark.parametrize(
    "family",
    [pytest.param(each, marks=[pytest.mark.slow] * (each in SLOW_IN_KERNELS)) for each in FAMILIES],
)
def test_logits_through_the_kernels(tmp_path, kernels, family):
    assert_same_logits(tmp_path, save_tiny(tmp_path, family), steps=2, page_size=4)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_saved_fused_and_in_shards(tmp_path, family):
    options = {"save_original_format": False, "max_shard_size": "100KB"}
    assert_same_logits(tmp_path, save_tiny(tmp_path, family, options, norm_topk_prob=True))


@pytest.mark.parametrize("kind", ROPES)
def test_scaled_rope_as_transformers_5_and_4_write_it(tmp_path, kind):
    parameters = {"rope_type": kind, "rope_theta": 500.0, **ROPES[kind]}
    model = save_tiny(tmp_path, "mistral", rope_parameters=parameters, sliding_window=None)
    assert_same_logits(tmp_path, model, lengths=(60,))
    old_names = {"rope_scaling": {"type": kind, **ROPES[kind]}, "rope_theta": 500.0}
    edit_json(
        tmp_path / "config.json",
        rope_parameters=None,
        dtype=None,
        torch_dtype="float32",
        **old_names,
    )
    assert_same_logits(tmp_path, model, lengths=(60,))


def test_fields_that_a_family_ignores(tmp_path):
    model = save_tiny(tmp_path)
    edit_json(
        tmp_path / "config.json", sliding_window=2, residual_multiplier=9.0, num_local_experts=2
    )
    assert_same_logits(tmp_path, model)


def test_a_config_saved_by_a_windows_editor(tmp_path):
    model, path = save_tiny(tmp_path), tmp_path / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_logits(tmp_path, model)


def test_a_tied_table_kept_under_the_heads_name(tmp_path):
    model = save_tiny(tmp_path, "qwen2")
    edit_tensors(
        tmp_path, {"model.embed_tokens.weight": None, "lm_head.weight": model.lm_head.weight}
    )
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_close(tmp_path, backend, dtype):
    model, (prompt,) = save_tiny(tmp_path, "qwen3"), random_prompts(9)
    (result,) = LLM(tmp_path, dtype=dtype).generate([prompt], greedy(1, logprobs=5))
    exact = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    for token, entry in result.outputs[0].logprobs[0].items():
        assert entry.logprob == pytest.approx(
            exact[token].item(), abs=32 * torch.finfo(getattr(torch, dtype)).eps
        )


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["untied", "tied"])
def test_a_quantized_head_gives_the_logits_of_its_rounded_weight(tmp_path, backend, family):
    model, prompts = save_tiny(tmp_path, family, num_hidden_layers=1), random_prompts(3)
    llm = LLM(tmp_path, dtype="float32", quantize_lm_head=True)
    weight = fusedops.quantize_weight(model.lm_head.weight)
    assert llm._engine.model.lm_head.nbytes == weight.nbytes
    ((_, logprobs),) = all_logprobs(llm, prompts, 1)
    hidden = model.model(torch.tensor(prompts)).last_hidden_state[:, -1]
    expected = fusedops.w4a4_linear(hidden, weight, act_bits=8).log_softmax(-1)
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("quantization", ["w4a4", "w4a8"])
def test_quantized_backends_agree_and_every_op_runs_as_a_kernel(tmp_path, kernels, quantization):
    save_tiny(tmp_path, "qwen3_moe")
    llm = LLM(tmp_path, device="cpu", quantization=quantization)
    prompts = random_prompts(6)
    with counted() as launches:
        tokens = tokens_of(llm.generate(prompts, greedy(2)))
    with fusedops.backend("reference"):
        assert tokens == tokens_of(llm.generate(prompts, greedy(2)))
    assert {launch.kernel.removesuffix("_kernel") for launch in launches} == {
        *("rms_norm", "norm_rope_append", "attention_planned", "merge_planned"),
        *("norm_quantize", "swiglu_quantize", "quantize_activation", "slice_max", "sample"),
        *("w4a4_gemm", "route", "gate_up_decode", "down_decode"),
    }
