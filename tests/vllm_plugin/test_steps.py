"""The plans of vLLM's steps: shared prefixes, and the buffers that a CUDA graph replays."""

import pytest
import vllm

from fusedops.attention import planner
from fusedops.integrations.vllm import _planning
from fusedops.integrations.vllm._steps import StepBuilder
from tests.engine.tiny import random_prompts
from tests.vllm_plugin.serving import (
    ON_GPU,
    OUR_EXPERTS,
    assert_same,
    engine_logprobs,
    running_kernels,
    save_for_vllm,
    start_vllm,
    vllm_logprobs,
)


def test_one_plan_for_each_step_shares_a_long_prefix(tmp_path, monkeypatch):
    save_for_vllm(tmp_path, max_position_embeddings=1024)
    (prefix,) = random_prompts(_planning.MIN_SHARED_KEYS + 5)
    prompts = [prefix + own for own in random_prompts(2, 7, 4)]
    find_groups, found = planner.find_groups, []

    def recording(*step):
        groups = find_groups(*step)
        found.append([(len(group.members), group.keys) for group in groups])
        return groups

    sizes = {"max_model_len": 1024, "max_num_batched_tokens": 1024, "async_scheduling": False}
    with start_vllm(tmp_path, **sizes) as llm:
        vllm_logprobs(llm, [prefix], 1)
        with monkeypatch.context() as patch, running_kernels("planned"):
            patch.setattr(planner, "find_groups", recording)
            results = vllm_logprobs(llm, prompts, 4)
    assert found == [[], *[[(3, _planning.MIN_SHARED_KEYS)]] * 3]
    assert_same(results, engine_logprobs(tmp_path, prompts, 4))


@pytest.mark.skipif(ON_GPU, reason="there, the other tests run vLLM's own CUDA graphs")
@pytest.mark.parametrize("family", ["ministral", "deepseek_v3"])
def test_a_captured_step_follows_later_ones(tmp_path, monkeypatch, family):
    """A graph keeps the tensors that it was captured with, and never sees a new `Step`."""
    save_for_vllm(tmp_path, family)
    prompts, build, captured, replays = random_prompts(5, 9), StepBuilder.build, {}, []

    def as_a_graph(builder, common_prefix_len, common_attn_metadata, **options):
        common = common_attn_metadata
        step = build(builder, common_prefix_len, common, **options)
        if common.max_query_len > 1:
            return step
        if (key := (builder, common.num_reqs)) in captured:
            replays.append(key)
        else:
            captured[key] = builder.build_for_cudagraph_capture(common)
        return captured[key]

    with start_vllm(tmp_path, **OUR_EXPERTS) as llm, running_kernels():
        monkeypatch.setattr(StepBuilder, "build", as_a_graph)
        results = vllm_logprobs(llm, prompts, 5)
    assert len(replays) >= 3
    assert_same(results, engine_logprobs(tmp_path, prompts, 5))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_drafts_leave_the_tokens_as_they_were(tmp_path, monkeypatch, family):
    save_for_vllm(tmp_path, family, **{"first_k_dense_replace": 2} if family != "llama" else {})
    prompts, build, widths = random_prompts(9, 30), StepBuilder.build, set()

    def recording(builder, common_prefix_len, common_attn_metadata, **options):
        if not common_attn_metadata.is_prefilling.any():
            widths.add(common_attn_metadata.max_query_len)
        return build(builder, common_prefix_len, common_attn_metadata, **options)

    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    params = vllm.SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, detokenize=False)
    with start_vllm(tmp_path, speculative_config=drafts | {"prompt_lookup_max": 2}) as llm:
        monkeypatch.setattr(StepBuilder, "build", recording)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    assert 3 in widths
    expected = [tokens for tokens, _ in engine_logprobs(tmp_path, prompts, 24)]
    assert [list(result.outputs[0].token_ids) for result in results] == expected
