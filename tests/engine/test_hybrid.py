"""Models with linear attention, whose states the engine keeps beside the KV cache."""

import json
import random

import pytest
import torch
import transformers

from fusedops import LLM, SamplingParams
from fusedops.engine.llm import engine_of
from fusedops.engine.perplexity import window_losses
from fusedops.engine.running.state_cache import slot_bytes
from fusedops.engine.scheduling.layout import group_layers
from fusedops.engine.scheduling.pages import PagePool
from fusedops.engine.scheduling.scheduler import Scheduler, Sequence
from fusedops.engine.scheduling.states import StatePool
from fusedops.integrations.transformers import from_quantized
from tests.engine.makers import MAKERS, save_quantized
from tests.engine.test_non_finite import spoil_token
from tests.engine.tiny import (
    HYBRIDS,
    VOCAB,
    all_logprobs,
    assert_logprobs_match,
    assert_same_logits,
    assert_scored,
    edit_json,
    edit_tensors,
    greedy,
    random_prompts,
    save_tiny,
    tokens_of,
)
from tests.integrations.test_quantized import quantize_tiny

ON_CPU = {"dtype": "float32", "page_size": 4}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, save_tiny(folder, "qwen3_5_text")


def assert_greedy(model, results):
    """Each token is transformers' likeliest after those before it."""
    for result in results:
        for output in result.outputs:
            logits = model(torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])).logits
            assert output.token_ids == logits[0, -len(output.token_ids) :].argmax(-1).tolist()


@pytest.mark.parametrize("family", HYBRIDS)
def test_transformers_greedy_tokens(tmp_path, family):
    model, (prompt,) = save_tiny(tmp_path, family), random_prompts(7)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
    assert (
        prompt + tokens_of(LLM(tmp_path).generate([prompt], greedy(6)))[0] == expected[0].tolist()
    )


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("has_graphs", [False, True])
def test_chunks_preemption_and_stops(saved, monkeypatch, has_graphs, steps_in_flight):
    folder, model = saved
    llm = LLM(folder, **ON_CPU, num_pages=8, max_num_batched_tokens=5, max_num_seqs=3)
    engine, preempted = engine_of(llm), []
    engine.steps_in_flight, engine.runner.graphs.is_enabled = steps_in_flight, has_graphs
    engine.runner.states.slots.fill_(torch.nan)
    preempt = engine.scheduler._preempt_youngest
    monkeypatch.setattr(engine.scheduler, "_preempt_youngest", lambda: preempted.append(preempt()))
    stops = greedy(9, stop_token_ids=list(range(0, VOCAB, 3)))  # found a step late
    results = llm.generate(random_prompts(9, 1, 6, 3, 11), [greedy(9)] * 3 + [stops] * 2)
    assert preempted
    assert_greedy(model, results)
    assert engine.scheduler.states.num_free == engine.scheduler.states.num_slots - 1


def test_a_prefix_is_reused_only_where_its_state_is_known(saved):
    folder, model = saved
    llm, (system, *rest) = LLM(folder, **ON_CPU), random_prompts(8, 6, 6, 6)
    first, second, third = (system + each for each in rest)
    prompts = [first, first, second, third, first + third]
    results = [llm.generate([prompt], greedy(3))[0] for prompt in prompts]
    # The second finds the KV of the system prompt without a state, and saves one for the third.
    assert [result.num_cached_tokens for result in results] == [0, 12, 0, 8, 12]
    assert_greedy(model, results)


def test_a_prompts_completions_share_one_prefill(saved, monkeypatch):
    folder, model = saved
    llm, computed = LLM(folder, **ON_CPU), []
    launch = engine_of(llm).runner.launch

    def counting(chunks, copies):
        computed.extend(end - start for _, start, end, _ in chunks)
        return launch(chunks, copies)

    monkeypatch.setattr(engine_of(llm).runner, "launch", counting)
    assert_greedy(
        model, llm.generate(random_prompts(14), SamplingParams(n=3, top_k=1, max_tokens=1))
    )
    assert sum(computed) == 12 + 3 * 2


@pytest.mark.parametrize("seed", range(40))
def test_every_chunk_starts_from_the_state_of_its_own_tokens(seed):
    """Here a state is the list of tokens that went into it."""
    rng = random.Random(seed)
    pool, states = (
        PagePool(rng.randint(8, 20), group_layers([None], 2)),
        StatePool(rng.randint(2, 7)),
    )
    scheduler, slots = Scheduler(pool, rng.randint(1, 5), rng.randint(1, 16), True, states), {}
    prompts = [[rng.random() < 0.2 for _ in range(rng.randint(1, 10))] for _ in range(16)]
    unfinished = [Sequence(list(map(int, prompt)), len(prompt) + 5) for prompt in prompts]
    for sequence in unfinished:
        scheduler.add(sequence)
    while unfinished:
        chunks = scheduler.schedule()
        assert chunks
        for source, target in states.take_copies():
            slots[target] = [] if source is None else slots[source]
        for sequence, start, end, is_last in chunks:
            assert slots[sequence.state_slot] == sequence.tokens[:start]
            slots[sequence.state_slot] = sequence.tokens[:end]
            if is_last:
                sequence.tokens[-1] = 0
        for sequence in list(unfinished):
            if len(sequence.tokens) == sequence.max_length or rng.random() < 0.02:
                scheduler.remove(sequence)
                unfinished.remove(sequence)
    assert (states.num_free, pool.num_free) == (states.num_slots - 1, pool.num_pages)


def test_ctrl_c_after_a_step_has_advanced_the_states(saved, monkeypatch):
    folder, model = saved
    llm = LLM(folder, **ON_CPU)
    llm.add_request("a", *random_prompts(6), greedy(6))
    for _ in range(3):
        llm.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(engine_of(llm).runner, "collect", interrupt)
        llm.step()
    while llm.has_unfinished_requests():
        results = llm.step()
    assert_greedy(model, results)


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_nan_stays_in_its_own_request(tmp_path):
    save_tiny(tmp_path, "qwen3_5_text")
    prompts = [[1, 2, 3, 4, 5, 7, 6, 6, 6], [1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [2]]
    expected = tokens_of(LLM(tmp_path, **ON_CPU).generate(prompts[1:], greedy(1)))
    spoil_token(tmp_path, 7)
    with pytest.warns(RuntimeWarning, match="request 0 "):
        results = LLM(tmp_path, **ON_CPU, max_num_seqs=2).generate(prompts, greedy(1))
    assert tokens_of(results[1:]) == expected


def test_a_spoiled_state_leaves_the_prefix_cache(saved):
    folder, model = saved
    llm, prompts = LLM(folder, **ON_CPU), random_prompts(10)
    llm.generate(prompts, greedy(1))
    engine_of(llm).runner.states.slots.fill_(torch.nan)
    results = [llm.generate(prompts, greedy(2))[0] for _ in range(2)]
    assert_greedy(model, results)
    # The first has failed once and started again. It left a good state for the second.
    assert results[1].num_cached_tokens == 8
    scheduler = engine_of(llm).scheduler
    (slot,) = scheduler.states._saved.values()
    assert engine_of(llm).runner.states.slots[slot].isfinite().all()


def test_new_weights_and_aborts_leave_no_state_behind(saved, tmp_path):
    llm, prompts = LLM(saved[0], **ON_CPU, max_num_batched_tokens=8), random_prompts(10)
    llm.add_request("a", *prompts, greedy(4, n=2))
    llm.step()
    llm.abort("a")
    (reused,) = llm.generate(prompts, greedy(3))
    assert_greedy(saved[1], [reused])
    llm.load_weights((new := save_tiny(tmp_path, "qwen3_5_text")).state_dict())
    (fresh,) = llm.generate(prompts, greedy(3))
    assert_greedy(new, [fresh])
    assert (reused.num_cached_tokens, fresh.num_cached_tokens) == (8, 0)


def test_scoring(saved):
    folder, model = saved
    llm, (prompt,) = LLM(folder, **ON_CPU, max_num_batched_tokens=5), random_prompts(11)
    for _ in range(2):
        assert_scored(model, llm.generate([prompt], greedy(1, prompt_logprobs=2))[0], 2)
    expected = model(ids := torch.tensor([prompt]), labels=ids).loss.item()
    losses = list(window_losses(engine_of(llm).model, [prompt] * 2))
    assert losses == pytest.approx([expected] * 2, abs=1e-4)


def test_the_states_come_out_of_the_caches_budget(saved, monkeypatch):
    folder, model = saved
    monkeypatch.setattr("fusedops.engine.assembly.cache_budget", lambda *_: 24_000)
    engine = engine_of(llm := LLM(folder, **ON_CPU))
    kv_bytes, states = sum(x.nbytes for x in engine.runner.cache[1].tensors), engine.runner.states
    assert states.slots.nbytes == 3 * slot_bytes(engine.model)
    assert 20_000 < kv_bytes + states.slots.nbytes <= 24_000
    assert_greedy(model, llm.generate(random_prompts(5, 2, 3, 6), greedy(3)))
    monkeypatch.setattr("fusedops.engine.assembly.cache_budget", lambda *_: 8_000)
    with pytest.raises(MemoryError, match="no room"):
        LLM(folder, **ON_CPU)


def save_multimodal(folder, family, **options):
    text = save_tiny(folder, f"{family}_text", **options).config.to_dict()
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=text["tie_word_embeddings"],
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.normal_(std=0.05 if "proj" in name else 0.2)
    model.save_pretrained(folder)
    edit_tensors(folder, {"mtp.fc.weight": torch.ones(2, 2)})
    return model


@pytest.mark.parametrize(("family", "is_tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, family, is_tied):
    old, new = (save_multimodal(tmp_path / n, family, tie_word_embeddings=is_tied) for n in "ab")
    llm, prompts = LLM(tmp_path / "a", **ON_CPU), random_prompts(7)
    text_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    assert_logprobs_match(old, prompts, all_logprobs(llm, prompts, 2))
    for source, model in ((new, new), (text_model, old)):
        llm.load_weights(source.state_dict())
        assert_logprobs_match(model, prompts, all_logprobs(llm, prompts, 2))
    text_model.save_pretrained(tmp_path / "text")
    assert_same_logits(tmp_path / "text", old, lengths=(3,))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.0.linear_attn.A_log": None}, "linear_attn.A_log is missing"),
        ({"model.layers.0.linear_attn.conv1d.bias": torch.ones(96)}, "no place for .*conv1d.bias"),
    ],
)
def test_every_tensor_is_accounted_for(tmp_path, changes, message):
    save_tiny(tmp_path, "qwen3_5_text")
    edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"linear_num_key_heads": 3}, "linear_num_key_heads is 3"),
        ({"linear_key_head_dim": 512}, "linear_key_head_dim is 512"),
        ({"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim is 9"),
        ({"layer_types": ["linear_attention"] * 2}, "no full_attention layer"),
    ],
)
def test_settings_past_the_limits_are_refused_by_name(saved, tmp_path, setting, message):
    (tmp_path / "config.json").write_text((saved[0] / "config.json").read_text())
    edit_json(tmp_path / "config.json", **setting)
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path)


def test_dummy_weights_run(saved):
    (result,) = LLM(saved[0], load_format="dummy").generate([[1, 2]], greedy(2))
    assert result.outputs[0].finish_reason == "length"


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_weights_that_are_rounded_while_loading_are_updated(tmp_path, family):
    _, new = (save_tiny(tmp_path / name, family) for name in "ab")
    llm, fresh = (LLM(tmp_path / name, **ON_CPU, quantization="w4a8") for name in "ab")
    llm.load_weights(new.state_dict())
    prompts = random_prompts(6)
    torch.testing.assert_close(all_logprobs(llm, prompts, 2), all_logprobs(fresh, prompts, 2))


@pytest.mark.parametrize(("name", "family"), [("awq", "qwen3_5_text"), ("fp8", "qwen3_next")])
def test_other_tools_quantized_checkpoints(tmp_path, name, family):
    def choose(module, usual):
        return MAKERS[name] if module.endswith(("_qkv", "_qkvz", "_z", "_ba")) else usual

    model = save_quantized(tmp_path, MAKERS[name], family, choose, num_hidden_layers=2)
    assert_same_logits(tmp_path, model, lengths=(6,), quantization="w4a16")


@pytest.mark.parametrize(
    ("family", "recipe"), [("qwen3_5", "apex4-mixed"), ("qwen3_5_moe", "nvfp4")]
)
def test_quantize_keeps_the_vision_tower_and_stays_near_the_floats(tmp_path, family, recipe):
    floats = save_multimodal(tmp_path / "float", family, max_position_embeddings=32)
    (tmp_path / "float/preprocessor_config.json").write_text(json.dumps({"patch_size": 2}))
    folder, prompts = quantize_tiny(tmp_path, recipe), random_prompts(9)
    llm = LLM(folder, **ON_CPU)
    assert type(engine_of(llm).model.layers[0].self_attn.qkv_proj).__name__ == "QuantizedLinear"
    model = from_quantized(folder, model_class=transformers.AutoModelForImageTextToText)
    assert_logprobs_match(model, prompts, all_logprobs(llm, prompts, 2))
    assert_logprobs_match(from_quantized(folder), prompts, all_logprobs(llm, prompts, 2))
    rounded = LLM(tmp_path / "float", **ON_CPU, quantization="w4a16")
    prompts = random_prompts(*[9] * 8)
    exact = floats(torch.tensor(prompts)).logits[:, -1].log_softmax(-1)
    calibrated, nearest = (
        (torch.cat([x for _, x in all_logprobs(each, prompts, 1)]) - exact).norm()
        for each in (llm, rounded)
    )
    assert calibrated < 1.5 * nearest < 0.3 * (exact - exact.mean()).norm()
    torch.testing.assert_close(model.model.visual.state_dict(), floats.model.visual.state_dict())
    assert (folder / "preprocessor_config.json").exists()
