"""Real models, downloaded from the Hub."""

import huggingface_hub
import pytest
import torch
import transformers

import fusedops
from fusedops import LLM
from fusedops.engine.loading.opened import OpenedModel
from tests.engine.tiny import greedy, tokens_of

pytestmark = pytest.mark.hub

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, in a land far away,"]


@pytest.mark.parametrize("name", [SMOLLM, pytest.param(GRANITE, marks=pytest.mark.slow)])
def test_greedy_tokens_equal_transformers(name):
    results = LLM(name, dtype="float32").generate(PROMPTS, greedy(24))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt, result in zip(PROMPTS, results, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0].tolist()
        assert result.prompt_token_ids + result.outputs[0].token_ids == expected
        assert prompt + result.outputs[0].text == tokenizer.decode(
            expected, skip_special_tokens=True
        )


@pytest.mark.parametrize(
    ("name", "quantization", "count"),
    [
        (SMOLLM, None, 3),
        (SMOLLM, "w4a4", 1),
        (GRANITE, None, 1),
    ],
)
@pytest.mark.slow
def test_the_backends_agree(kernels, name, quantization, count):
    llm = LLM(name, dtype="float32", quantization=quantization)
    tokens = tokens_of(llm.generate(PROMPTS[0], greedy(count)))
    with fusedops.backend("reference"):
        assert tokens == tokens_of(llm.generate(PROMPTS[0], greedy(count)))


@pytest.mark.slow
def test_w4a4_text_is_likely_under_the_unquantized_model():
    results = LLM(SMOLLM, dtype="float32", quantization="w4a4").generate(PROMPTS, greedy(12))
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    losses = []
    for result in results:
        prompt, tokens = result.prompt_token_ids, result.outputs[0].token_ids
        labels = torch.tensor([[-100] * len(prompt) + tokens])
        losses.append(model(torch.tensor([prompt + tokens]), labels=labels).loss.item())
    # People's prose costs this model about 3 nats a token, and random tokens about 11.
    assert sum(losses) / len(losses) < 3


def test_a_downloaded_model_loads_offline(monkeypatch):
    LLM(SMOLLM)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert LLM(SMOLLM).generate(PROMPTS[0], greedy(1))[0].outputs[0].text == " Paris"


def test_a_revision_picks_the_commit(monkeypatch):
    folder = OpenedModel(SMOLLM, revision="main").source.folder
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert OpenedModel(SMOLLM, revision=folder.name).source.folder == folder
    with pytest.raises(FileNotFoundError, match="revision 'absent'"):
        LLM(SMOLLM, revision="absent")
