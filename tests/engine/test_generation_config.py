"""A setting of generation_config.json that changes the tokens is applied or refused."""

import json

import pytest
import torch
import transformers

from fusedops import LLM
from fusedops.engine.loading.generation_config import GenerationConfig
from tests.engine.tiny import greedy, random_prompts, save_tiny, tokens_of

EVEN = list(range(0, 96, 2))


def written(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "max_new_tokens": 20},
        {"max_length": 41},
        {"min_length": 37, "max_length": 50, "eos_token_id": EVEN},
        {"min_new_tokens": 9, "max_new_tokens": 5, "eos_token_id": EVEN},
        {"max_new_tokens": 3, "max_length": 50, "typical_p": 0.2, "suppress_tokens": []},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_defaults_give_transformers_greedy_tokens(tmp_path, settings):
    model, prompts = save_tiny(tmp_path), random_prompts(30, 12)
    llm = LLM(written(tmp_path, do_sample=False, **settings), dtype="float32")
    for prompt, tokens in zip(prompts, tokens_of(llm.generate(prompts)), strict=True):
        assert prompt + tokens == model.generate(torch.tensor([prompt]), **settings)[0].tolist()


def test_a_refused_default_stops_only_requests_that_use_the_defaults(tmp_path):
    save_tiny(tmp_path)
    llm = LLM(written(tmp_path, no_repeat_ngram_size=2, num_beams=1))
    with pytest.raises(
        ValueError, match=r"generation_config\.json: it sets no_repeat_ngram_size, w"
    ):
        llm.generate([[1]])
    assert len(tokens_of(llm.generate([[1]], greedy(2)))[0]) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_p": 7}, "top_p is 7"),
        ({"do_sample": "false"}, "do_sample 'false'"),
        ({"max_length": 5}, "max_length is 5, and the prompt has 5 tokens"),
    ],
)
def test_a_value_that_cant_work_is_named(tmp_path, settings, message):
    with pytest.raises(ValueError, match=rf"generation_config\.json: {message}"):
        GenerationConfig(written(tmp_path, **settings)).sampling_params(5)


# These choose how transformers computes or what it returns, or matter only beside a refused one.
HARMLESS = """
    early_stopping length_penalty diversity_penalty num_beam_groups low_memory renormalize_logits
    remove_invalid_values use_cache cache_implementation cache_config max_cache_len use_mtp
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    pad_token_id bos_token_id decoder_start_token_id compile_config disable_compile is_assistant
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind
    target_lookbehind assistant_ensemble_weight speculation_type continuous_batching_config
    prefill_chunk_size transformers_version _commit_hash _from_model_config
""".split()  # noqa: SIM905


def test_no_other_setting_of_transformers_is_ignored(tmp_path):
    def meaning(**settings):
        config = GenerationConfig(written(tmp_path, **settings))
        try:
            return config.sampling_params(1), config.end_tokens()
        except ValueError as error:
            return str(error)

    names = set(transformers.GenerationConfig().to_dict()) - set(HARMLESS)
    assert [name for name in names if meaning(**{name: 3}) == meaning()] == []
