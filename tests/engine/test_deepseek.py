"""DeepSeek-V3 and GLM-4-MoE: a latent cache, shared experts, and whole experts for each rank."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fusedops import LLM
from fusedops.engine.llm import engine_of
from fusedops.engine.model import latent_attention
from fusedops.engine.running import inputs
from tests.engine.tiny import (
    all_logprobs,
    assert_logprobs_match,
    assert_same_logits,
    edit_tensors,
    greedy,
    random_prompts,
    save_tiny,
    tokens_of,
)
from tests.ranks import run_ranks

ON_CPU = {"dtype": "float32", "device": "cpu"}


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_greedy_tokens_are_transformers(tmp_path, family):
    model, (prompt,) = save_tiny(tmp_path, family), random_prompts(70)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    ours = LLM(tmp_path, dtype="float32").generate([prompt], greedy(12))
    assert tokens_of(ours) == expected[:, 70:].tolist()


def test_the_cache_holds_c_plus_r_values_per_token_and_layer(tmp_path):
    save_tiny(tmp_path, "deepseek_v3")
    cache = engine_of(LLM(tmp_path, num_pages=5, page_size=4)).runner.cache
    assert [[x.shape for x in layer.tensors] for layer in cache] == [[(5, 4, 32 + 8)]] * 2


@pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=pytest.mark.slow)], indirect=True
)
def test_long_chunks_are_expanded_beside_decodes_and_cached_prefixes(
    tmp_path, backend, monkeypatch
):
    monkeypatch.setattr(inputs, "_MIN_EXPANDED_QUERIES", 6)
    monkeypatch.setattr(inputs, "_PAIRS_PER_EXPANDED_KEY", 6)
    monkeypatch.setattr(inputs, "MAX_EXPANDED_KEYS", 40)
    monkeypatch.setattr(latent_attention, "_EXPANDED_AT_ONCE", 70)
    shapes, attend = [], latent_attention.packed_attention
    monkeypatch.setattr(
        latent_attention,
        "packed_attention",
        lambda q, k, *rest, **options: shapes.append(k.shape) or attend(q, k, *rest, **options),
    )
    model, prompts = save_tiny(tmp_path, "deepseek_v3"), random_prompts(2, 9, 30, 55)
    prompts.append(prompts[2][:20] + prompts[1])
    llm = LLM(tmp_path, dtype="float32", page_size=4, max_num_batched_tokens=24)
    assert_logprobs_match(model, prompts, all_logprobs(llm, prompts, 3))
    assert max(keys for keys, _, _ in shapes) <= 40
    assert max(keys * heads for keys, heads, _ in shapes) <= 70


@pytest.mark.parametrize(
    ("new", "cached", "is_expanded"),
    [(9, 30000, False), (160, 30000, False), (180, 30000, True), (100, 0, True), (9, 0, False)],
)
def test_a_chunk_is_expanded_only_past_the_break_even(new, cached, is_expanded):
    table, lengths = np.zeros((1, 2000), np.int32), np.array([new])
    assert bool(inputs._expansion(table, lengths, lengths + cached, 16)) == is_expanded


def test_queries_without_a_latent(tmp_path):
    model = save_tiny(tmp_path, "deepseek_v3", q_lora_rank=None, attention_bias=False)
    assert_same_logits(tmp_path, model)


def test_an_e4m3_cache_stays_close(tmp_path):
    model, prompts = save_tiny(tmp_path, "deepseek_v3", num_hidden_layers=1), random_prompts(70, 5)
    results = all_logprobs(LLM(tmp_path, kv_cache_dtype="fp8", **ON_CPU), prompts, 1)
    for prompt, (_, logprobs) in zip(prompts, results, strict=True):
        exact = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
        assert 1e-4 < (logprobs[0] - exact).abs().mean() < 0.15


def expert_parallel_logprobs(rank, size, folders, prompts, new_weights):
    results = []
    for folder in folders:
        llm = LLM(folder, tensor_parallel_size=size, enable_expert_parallel=True, **ON_CPU)
        moe = engine_of(llm).model.layers[1].mlp
        assert moe.down_proj.weight.shape[::2] == (
            moe.spec.num_experts // size,
            moe.spec.intermediate_size,
        )
        results.append(all_logprobs(llm, prompts, 3))
    llm.load_weights(new_weights)
    return [*results, all_logprobs(llm, prompts, 3)]


def test_each_rank_gets_whole_experts(tmp_path):
    # Experts in one tensor with biases, in one without, and in a module each.
    stacked = {"save_original_format": False}
    saving = {"gpt_oss": None, "glm4_moe": stacked, "deepseek_v3": None}
    models = [save_tiny(tmp_path / name, name, options) for name, options in saving.items()]
    models.append(save_tiny(tmp_path / "retrained", "deepseek_v3"))
    folders, prompts = [tmp_path / name for name in saving], random_prompts(9, 1)
    for results in run_ranks(
        expert_parallel_logprobs, 2, folders, prompts, models[-1].state_dict()
    ):
        for model, each in zip(models, results, strict=True):
            assert_logprobs_match(model, prompts, each)


@pytest.mark.parametrize(
    ("family", "settings", "options", "message"),
    [
        ("llama", {}, {"enable_expert_parallel": True}, "the model has no experts"),
        (
            "mixtral",
            {"num_local_experts": 3},
            {"enable_expert_parallel": True, "tensor_parallel_size": 2},
            "doesn't divide 3 experts",
        ),
        ("glm4_moe", {"topk_group": 1}, {}, "num_experts_per_tok is 3"),
        ("deepseek_v3", {"q_lora_rank": None}, {}, "attention_bias is not supported"),
    ],
)
def test_refusals(tmp_path, family, settings, options, message):
    save_tiny(tmp_path, family, **settings)
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, **options)


@pytest.mark.parametrize("length", [9, 70], ids=["absorbed", "expanded"])
def test_an_fp8_cache_uses_the_checkpoints_scales(tmp_path, backend, length):
    """Latents that are 2^20 times larger, under such a scale, must be stored as the same bytes."""
    sizes = {"num_hidden_layers": 1, "attention_bias": False}
    save_tiny(tmp_path, "deepseek_v3", **sizes)
    prompts, attention = random_prompts(length), "model.layers.0.self_attn"

    def logprobs():
        llm = LLM(tmp_path, dtype="float32", kv_cache_dtype="fp8_e5m2")
        return all_logprobs(llm, prompts, 2)[0][1]

    expected, stored = logprobs(), load_file(tmp_path / "model.safetensors")
    large = {name: x.clone() for name, x in stored.items() if name.startswith(attention)}
    factor = 2.0**20
    large[f"{attention}.kv_a_layernorm.weight"] *= factor
    large[f"{attention}.kv_b_proj.weight"] /= factor
    large[f"{attention}.kv_a_proj_with_mqa.weight"][32:] *= factor  # K's rotated part
    large[f"{attention}.q_b_proj.weight"].view(4, 20, -1)[:, 12:] /= factor
    scales = {"k_proj.k_scale": torch.tensor(factor), "v_proj.v_scale": torch.tensor(2.0)}
    edit_tensors(tmp_path, large | {f"{attention}.{name}": x for name, x in scales.items()})
    torch.testing.assert_close(logprobs(), expected, rtol=0, atol=1e-4)
