"""After `load_weights`, the engine is the one that those weights would have loaded as."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fusedops import LLM
from fusedops.engine.llm import engine_of
from tests.engine.tiny import (
    FAMILIES,
    all_logprobs,
    assert_logprobs_match,
    assert_scored,
    edit_tensors,
    greedy,
    random_prompts,
    save_tiny,
    tokens_of,
)
from tests.ranks import run_ranks

NORM, UP = "model.norm.weight", "model.layers.0.mlp.up_proj.weight"
QUICK = ("qwen2", "gemma3_text", "phi3", "gpt_oss", "qwen3_next")


def old_and_new(folder, family="llama", **settings):
    return [save_tiny(folder / name, family, **settings) for name in ("old", "new")]


def assert_runs_as(llm, model):
    prompts = random_prompts(11)
    assert_logprobs_match(model, prompts, all_logprobs(llm, prompts, 2))


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES],
)
def test_every_familys_state_dict(family, tmp_path):
    _, new = old_and_new(tmp_path, family)
    llm = LLM(tmp_path / "old", dtype="float32")
    llm.load_weights(new.state_dict().items())
    assert_runs_as(llm, new)


def test_a_tensor_at_a_time_under_the_checkpoints_names(tmp_path):
    _, new = old_and_new(tmp_path, "mixtral")
    llm, stored = (
        LLM(tmp_path / "old", dtype="float32"),
        load_file(tmp_path / "new/model.safetensors"),
    )
    assert any(".experts.3." in name for name in stored)
    for name, tensor in stored.items():
        llm.load_weights({name: tensor.double()})
    assert_runs_as(llm, new)


@pytest.mark.parametrize("stores_both", [False, True])
def test_a_tied_head_follows_the_embedding(tmp_path, stores_both):
    old, new = old_and_new(tmp_path, tie_word_embeddings=True)
    if stores_both:
        edit_tensors(tmp_path / "old", {"lm_head.weight": old.lm_head.weight})
    llm = LLM(tmp_path / "old", dtype="float32")
    llm.load_weights(new.requires_grad_().named_parameters())  # which leaves the head out
    assert_runs_as(llm, new.requires_grad_(False))
    with pytest.raises(ValueError, match="are one weight, and their values differ"):
        llm.load_weights(new.state_dict() | {"lm_head.weight": old.lm_head.weight})


def test_graphs_are_kept_and_the_prefix_cache_is_dropped(tmp_path):
    old_and_new(tmp_path)
    llm, fresh = (LLM(tmp_path / name, dtype="float32", page_size=4) for name in ("old", "new"))
    graphs, prompts = engine_of(llm).runner.graphs, random_prompts(13)
    graphs.is_enabled = True  # without a GPU, it replays by calling again
    before = llm.generate(prompts, greedy(5))
    replays = dict(graphs._replays)
    llm.load_weights(load_file(tmp_path / "new/model.safetensors"))
    after = llm.generate(prompts, greedy(5))
    assert tokens_of(before) != tokens_of(after) == tokens_of(fresh.generate(prompts, greedy(5)))
    assert after[0].num_cached_tokens == 0
    assert replays == graphs._replays != {}


def test_an_unfinished_request_goes_on_under_the_new_weights(tmp_path):
    _, new = old_and_new(tmp_path)
    llm, (prompt,) = LLM(tmp_path / "old", dtype="float32"), random_prompts(9)
    llm.add_request("a", prompt, greedy(6))
    (so_far,) = tokens_of([llm.step(), llm.step()][-1])
    llm.load_weights(new.state_dict())
    while llm.has_unfinished_requests():
        results = llm.step()
    expected = new.generate(torch.tensor([prompt + so_far]), max_new_tokens=4, do_sample=False)
    assert tokens_of(results) == [expected[0, 9:].tolist()]


def test_bad_input_changes_nothing(tmp_path):
    old, new = old_and_new(tmp_path, "qwen3_moe")
    llm, prompts = LLM(tmp_path / "old", dtype="float32", page_size=4), random_prompts(9)
    llm.generate(prompts, greedy(1))
    good, router = new.state_dict(), "model.layers.1.mlp.gate.weight"
    for name, value, error, message in (
        (f"_orig_mod.{NORM}", good[NORM], ValueError, f"has no weight .*the nearest is {NORM}"),
        (UP, good[UP].T, ValueError, r"up_proj.weight has shape \[\d+, \d+\], expected"),
        (NORM, good[NORM].int(), TypeError, "has dtype torch.int32"),
        (NORM, good[NORM].to("meta"), ValueError, "is a meta or sparse tensor"),
        (NORM, [1.0], TypeError, r"expected \(name, tensor\) pairs"),
        (router, good[router] / 0, ValueError, "holds an infinity or a NaN"),
    ):
        others = [pair for pair in good.items() if pair[0] != name]
        with pytest.raises(error, match=message):
            llm.load_weights(iter([*others, (name, value)]))
    assert llm.generate(prompts, greedy(1))[0].num_cached_tokens == 8
    assert_runs_as(llm, old)


def test_weights_that_were_quantized_while_loading_are_quantized_again(tmp_path):
    _, new = old_and_new(tmp_path, "qwen3_moe", tie_word_embeddings=True)
    options = {"dtype": "float32", "quantization": "w4a8", "quantize_lm_head": True}
    llm, fresh = (LLM(tmp_path / name, **options) for name in ("old", "new"))
    weights, prompts = new.state_dict(), random_prompts(7)
    before = all_logprobs(llm, prompts, 1)
    with pytest.raises(ValueError, match="give them all in one call"):
        llm.load_weights({name: each for name, each in weights.items() if name != UP})
    with pytest.raises(ValueError, match="can't be quantized"):
        llm.load_weights(weights | {UP: weights[UP] / 0})
    torch.testing.assert_close(all_logprobs(llm, prompts, 1), before, rtol=0, atol=0)
    llm.load_weights(weights)
    results = (all_logprobs(each, prompts, 2) for each in (llm, fresh))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_quantized_checkpoint_is_refused(request):
    llm = LLM(request.config.rootpath / "tests/cli/quantized_v1/integer")
    with pytest.raises(ValueError, match="the checkpoint is quantized"):
        llm.load_weights({})


def check_ranks(rank, size, folder, families):
    for family in families:
        torch.manual_seed(0)
        new = AutoModelForCausalLM.from_pretrained(folder / family / "new").requires_grad_(False)
        options = {"dtype": "float32", "tensor_parallel_size": size, "overlap_min_tokens": 8}
        with LLM(folder / family / "old", **options) as llm:
            llm.load_weights(new.state_dict())
            assert_runs_as(llm, new)
            for result in llm.generate(random_prompts(5, 14), greedy(1, prompt_logprobs=2)):
                assert_scored(new, result, 2)


@pytest.mark.slow
def test_each_rank_takes_its_shard_and_scores_prompts(tmp_path):
    families = ["llama", "qwen2", "phi3", "olmo2", "mixtral", "gpt_oss"]
    for family in families:
        old_and_new(tmp_path / family, family, vocab_size=97)  # which the ranks don't divide
    run_ranks(check_ranks, 2, tmp_path, families, backend="reference")
