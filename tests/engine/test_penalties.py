"""The three penalties mean what they do in vLLM, however the steps are cut and overlapped."""

from collections import Counter

import pytest
import torch

from fusedops import LLM
from tests.engine.test_scheduling import as_on_a_gpu
from tests.engine.tiny import greedy, random_prompts, save_tiny, tokens_of

# Penalties below their neutral values make tokens repeat, so that counts above 1 matter.
PARAMS = [
    greedy(12, repetition_penalty=1.7),
    greedy(9),
    greedy(14, presence_penalty=-2, frequency_penalty=0.7),
    greedy(12, repetition_penalty=0.4, presence_penalty=1.5, frequency_penalty=1),
    greedy(6, frequency_penalty=-1),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    return (folder := tmp_path_factory.mktemp("llama")), save_tiny(folder, num_hidden_layers=1)


def expected_tokens(model, prompt, params):
    tokens = []
    for _ in range(params.max_tokens):
        logits = model(torch.tensor([prompt + tokens])).logits[0, -1]
        for token in {*prompt, *tokens}:
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(tokens).items():
            logits[token] -= params.presence_penalty + count * params.frequency_penalty
        tokens.append(logits.argmax().item())
    return tokens


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(
    "limits",
    [{}, {"max_num_batched_tokens": 5}, {"num_pages": 12}],
    ids=["together", "chunked", "preempted"],
)
def test_greedy_tokens_follow_the_definition(saved, limits, runs_ahead):
    (folder, model), prompts = saved, random_prompts(30, 4, 1, 8, 5)
    llm = LLM(folder, dtype="float32", page_size=4, **limits)
    llm = as_on_a_gpu(llm) if runs_ahead else llm
    expected = [expected_tokens(model, *each) for each in zip(prompts, PARAMS, strict=True)]
    assert tokens_of(llm.generate(prompts, PARAMS)) == expected
    assert expected[3] != expected_tokens(model, prompts[3], greedy(12))


def test_logprobs_are_the_models_own(saved, backend):
    (folder, model), (prompt,) = saved, random_prompts(6)
    params = greedy(2, repetition_penalty=0.1, logprobs=0)
    (output,) = LLM(folder, dtype="float32").generate([prompt], params)[0].outputs
    assert output.token_ids == expected_tokens(model, prompt, params)
    first, logprobs = (
        output.token_ids[0],
        model(torch.tensor([prompt])).logits[0, -1].log_softmax(0),
    )
    assert output.logprobs[0][first].logprob == pytest.approx(logprobs[first].item(), abs=1e-4)


def test_a_step_without_penalties_does_no_work_for_them(saved, monkeypatch):
    monkeypatch.setattr("fusedops.engine.running.runner.penalize", None)
    (folder, model), params = saved, greedy(2, repetition_penalty=1, presence_penalty=0)
    assert tokens_of(LLM(folder).generate([[1]], params)) == [expected_tokens(model, [1], params)]
