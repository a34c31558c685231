"""`prompt_logprobs` equals transformers' log-softmax, however the prompt is scheduled."""

import pytest
import torch

from fusedops import LLM, SamplingParams
from fusedops.engine.llm import engine_of
from fusedops.engine.perplexity import window_losses
from tests.engine.tiny import (
    VOCAB,
    add_byte_tokenizer,
    assert_scored,
    greedy,
    random_prompts,
    save_tiny,
    tokens_of,
)


@pytest.fixture
def model(tmp_path):
    return save_tiny(tmp_path, "llama")


def count_model_tokens(llm, monkeypatch):
    """A list that gains each step's number of tokens."""
    decoder, counts = engine_of(llm).model, []
    run = decoder.hidden_states

    def counting(batches, cache):
        counts.append(sum(len(batch.token_ids) for batch in batches))
        return run(batches, cache)

    monkeypatch.setattr(decoder, "hidden_states", counting)
    return counts


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("budget", [7, 512])
def test_a_mixed_batch_in_one_pass(model, tmp_path, monkeypatch, budget, steps_in_flight):
    llm = LLM(tmp_path, dtype="float32", max_num_batched_tokens=budget, max_num_seqs=8)
    engine_of(llm).steps_in_flight = steps_in_flight
    prompts, counts = random_prompts(70, 1, 9, 8, 12), [2, 0, None, 0, -1]
    steps = count_model_tokens(llm, monkeypatch)
    results = llm.generate(prompts, [greedy(1, prompt_logprobs=n, logprobs=1) for n in counts])
    assert sum(steps) == sum(map(len, prompts))
    assert results[2].prompt_logprobs is None
    for result, count in zip(results, counts, strict=True):
        if count is not None:
            assert_scored(model, result, VOCAB if count < 0 else count)
    assert tokens_of(results) == tokens_of(llm.generate(prompts, greedy(1)))


def test_a_cached_prefix_is_scored_too_and_is_still_shared(model, tmp_path, monkeypatch):
    llm = LLM(tmp_path, dtype="float32", page_size=4)
    prompts = random_prompts(21) * 2
    llm.generate(prompts, greedy(1))
    steps = count_model_tokens(llm, monkeypatch)
    scored, plain = llm.generate(prompts, [greedy(1, prompt_logprobs=1, n=3), greedy(1)])
    assert_scored(model, scored, 1)
    assert (scored.num_cached_tokens, plain.num_cached_tokens) == (0, 20)
    assert steps == [21 + 1 + 1 + 1]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_preemption_scores_no_token_twice(model, tmp_path, monkeypatch, steps_in_flight):
    llm = LLM(tmp_path, dtype="float32", page_size=4, num_pages=9, max_num_batched_tokens=3)
    engine = engine_of(llm)
    engine.steps_in_flight, progress = steps_in_flight, []
    preempt = engine.scheduler._preempt_youngest

    def recording():
        progress.append(engine.scheduler.running[-1].num_scored)
        preempt()

    monkeypatch.setattr(engine.scheduler, "_preempt_youngest", recording)
    for result in llm.generate(random_prompts(4, 28), greedy(20, prompt_logprobs=1)):
        assert_scored(model, result, 1)
    assert any(0 < num_scored < 27 for num_scored in progress)


def test_an_interrupt_loses_no_entry(model, tmp_path, monkeypatch):
    llm = LLM(tmp_path, dtype="float32", max_num_batched_tokens=5)
    llm.add_request("a", *random_prompts(18), greedy(2, prompt_logprobs=0))
    llm.step()

    def interrupt(step):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(engine_of(llm).runner, "collect", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.step()
    while llm.has_unfinished_requests():
        results = llm.step()
    assert_scored(model, *results, 0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gemma3_text", {"final_logit_softcapping": 2.0}), ("granitemoe", {})],
)
def test_scales_and_softcaps_here_and_in_perplexity(family, settings, tmp_path):
    model = save_tiny(tmp_path, family, **settings)
    llm, (prompt,) = LLM(tmp_path, dtype="float32"), random_prompts(14)
    assert_scored(model, *llm.generate([prompt], greedy(1, prompt_logprobs=1)), 1)
    expected = model(torch.tensor([prompt]), labels=torch.tensor([prompt])).loss.item()
    assert [*window_losses(engine_of(llm).model, [prompt])] == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize("quantize_lm_head", [False, True])
def test_16_bit_models_agree_with_perplexity(model, tmp_path, quantize_lm_head):
    """Logits that one of the two had rounded to bf16 would be off by about 1e-3."""
    llm = LLM(tmp_path, dtype="bfloat16", quantize_lm_head=quantize_lm_head)
    (prompt,) = random_prompts(14)
    (result,) = llm.generate([prompt], greedy(1, prompt_logprobs=0))
    pairs = zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
    loss = -sum(entry[token].logprob for entry, token in pairs) / 13
    assert [*window_losses(engine_of(llm).model, [prompt])] == pytest.approx([loss], abs=1e-5)


def test_decoded_tokens_spell_the_prompt(tmp_path):
    save_tiny(tmp_path, "llama", vocab_size=257)
    add_byte_tokenizer(tmp_path)
    llm = LLM(tmp_path, dtype="float32", max_num_batched_tokens=4)
    (result,) = llm.generate("a 世界 é!", greedy(1, prompt_logprobs=2))
    pairs = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
    assert "".join(entry[token].decoded_token for entry, token in pairs) == " 世界 é!"


def test_a_bad_count_is_refused():
    with pytest.raises(ValueError, match="prompt_logprobs is -2, expected an integer of at least"):
        SamplingParams(prompt_logprobs=-2)
