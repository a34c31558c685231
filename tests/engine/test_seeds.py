"""A seed repeats, and never makes two different completions share their noise."""

import pytest
import torch

from fusedops import LLM, SamplingParams
from tests.engine.tiny import VOCAB, edit_tensors, save_tiny, tokens_of


@pytest.fixture(scope="module")
def uniform(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("uniform"), num_hidden_layers=1)
    edit_tensors(folder, {"lm_head.weight": torch.zeros(VOCAB, 64)})
    return folder


def test_prompts_that_share_a_seed_draw_independently(uniform):
    llm, prompts = LLM(uniform), [[1, token] for token in range(48)]
    params = SamplingParams(seed=5, max_tokens=1)
    tokens = tokens_of(llm.generate(prompts, params))
    assert len({token for (token,) in tokens}) >= 30  # 48 draws from 96 give about 38
    assert tokens_of(LLM(uniform, seed=1).generate(prompts[::-1], params)) == tokens[::-1]


def test_neighbouring_seeds_share_no_completion(uniform):
    params = [SamplingParams(seed=seed, n=4, max_tokens=6) for seed in (-1, 0, 1)]
    results = LLM(uniform).generate([[1]] * 3, params)
    results += [LLM(uniform, seed=seed).generate([[1]])[0] for seed in (-1, 1)]
    assert len({tuple(o.token_ids[:6]) for result in results for o in result.outputs}) == 14
