"""Pages behind a sliding window are freed, for any layer to use, and no logit changes."""

import pytest
import torch

from fusedops import LLM
from fusedops.engine.scheduling.layout import group_layers
from tests.engine.tiny import (
    all_logprobs,
    assert_logprobs_match,
    greedy,
    random_prompts,
    save_tiny,
    tokens_of,
)

SLIDING, FULL = "sliding_attention", "full_attention"
MIXED = {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}


def poison_free_pages(llm):
    for layer in llm._engine.runner.cache:
        for tensor in layer.tensors:
            tensor[llm._engine.scheduler.pool._free] = torch.nan


@pytest.mark.parametrize(
    ("family", "settings", "num_pages"), [("mistral", {}, 3), ("ministral", MIXED, 8)]
)
def test_a_sequence_can_be_longer_than_the_cache(tmp_path, family, settings, num_pages):
    model, prompts = save_tiny(tmp_path, family, **settings), random_prompts(37, 2)
    llm = LLM(tmp_path, dtype="float32", page_size=4, num_pages=num_pages)
    results = all_logprobs(llm, prompts, 12)
    assert [len(tokens) for tokens, _ in results] == [12, 12]
    assert_logprobs_match(model, prompts, results)


def test_decode_holds_only_its_window_and_reads_no_freed_page(tmp_path, backend):
    save_tiny(tmp_path, "gemma3_text")
    options = {"dtype": "float32", "page_size": 2, "enable_prefix_caching": False}
    llm, (prompt,) = LLM(tmp_path, num_pages=20, **options), random_prompts(19)
    expected = tokens_of(LLM(tmp_path, **options).generate([prompt], greedy(5)))
    llm.add_request("0", prompt, greedy(5))
    llm.step()
    for _ in range(3):
        poison_free_pages(llm)
        llm.step()
        (sequence,) = llm._engine.scheduler.running
        assert len(list(sequence.pages)) <= sequence.pages.length + 3
    assert tokens_of(llm.step()) == expected


def test_a_prefix_is_found_after_the_pages_behind_its_window_are_gone(tmp_path):
    model, prompts = save_tiny(tmp_path, "mistral"), random_prompts(41)
    llm = LLM(tmp_path, dtype="float32", page_size=4, num_pages=4)
    llm.generate(prompts, greedy(1))
    assert llm.generate(prompts, greedy(1))[0].num_cached_tokens == 40
    assert_logprobs_match(model, prompts, all_logprobs(llm, prompts, 2))


@pytest.mark.parametrize(
    ("num_sliding", "num_full", "num_groups", "layers_per_page"),
    [(0, 32, 1, 32), (32, 0, 1, 32), (12, 12, 2, 12), (52, 10, 7, 10), (22, 4, 7, 4)],
)
def test_layers_form_few_groups(num_sliding, num_full, num_groups, layers_per_page):
    windows = [1024] * num_sliding + [None] * num_full
    layout = group_layers(windows, page_size=16)
    assert (len(layout.windows), layout.layers_per_page) == (num_groups, layers_per_page)
    assert len(set(layout.places)) == len(windows)
    assert [layout.windows[group] for group, _ in layout.places] == windows
