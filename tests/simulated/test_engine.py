"""The engine on its GPU path: compiled kernels, CUDA graphs, and ranks with peer memory."""

import warnings

import pytest
import torch
import torch.distributed as dist

import fusedops
import gpusim
from fusedops import LLM
from fusedops.runtime.devices import facts_of
from tests.engine.test_non_finite import spoil_token
from tests.engine.test_pretrained import PROMPTS, SMOLLM
from tests.engine.tiny import greedy, random_prompts, save_tiny, tokens_of
from tests.ranks import run_ranks
from tests.simulated.support import on_card
from tests.support import DEVICE

pytestmark = pytest.mark.simulator

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs --gpus 2")


def reference_tokens(llm, prompts, count):
    with fusedops.backend("reference"):
        return tokens_of(llm.generate(prompts, greedy(count)))


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay of a CUDA graph."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (graphs.append(g), replay(g)))
    return graphs


@pytest.mark.hub
@pytest.mark.parametrize("card", ["h100", pytest.param("3090", marks=pytest.mark.slow)])
def test_the_command_gives_smollms_greedy_tokens(card):
    arguments = ("generate", "--model", SMOLLM, "--max-tokens=4", PROMPTS[0])
    process = on_card(card, "-m", "fusedops", *arguments)
    assert process.stdout.strip() == "Paris. Paris is", process.stderr
    assert "triton" in process.stderr
    assert "warning" not in process.stderr  # as a failed capture would give


@pytest.mark.hub
@pytest.mark.slow
def test_the_first_w4a4_token_is_the_references():
    """A last bit can flip a 4-bit code and move a logit by 0.8, so the answer must be clear."""
    prompt = "One, two, three, four"
    llm = LLM(SMOLLM, dtype="float32", quantization="w4a4", enable_prefix_caching=False)
    with gpusim.count_launches() as launches:
        tokens = tokens_of(llm.generate(prompt, greedy(1)))
    assert "decode_gemm_kernel" in {launch.kernel for launch in launches}
    assert tokens == reference_tokens(llm, prompt, 1)


@pytest.mark.parametrize(
    ("family", "length"),
    # Latent attention expands the long prompt, beside the short one.
    [("qwen3_moe", 9), pytest.param("deepseek_v3", 70, marks=pytest.mark.slow)],
)
def test_a_moe_model_decodes_in_graphs_with_the_references_tokens(
    tmp_path, replays, family, length
):
    save_tiny(tmp_path, family)
    prompts = random_prompts(length, 3)
    with LLM(tmp_path, dtype="float32", enable_prefix_caching=False) as llm:
        with warnings.catch_warnings(action="error"), gpusim.count_launches() as launches:
            tokens = tokens_of(llm.generate(prompts, greedy(6)))
        assert len(replays) >= 4
        assert "gate_up_decode_kernel" in {launch.kernel for launch in launches}
        assert tokens == reference_tokens(llm, prompts, 6)


@pytest.mark.slow
@pytest.mark.skipif(not facts_of(torch.device(DEVICE)).has_wgmma, reason="needs Hopper")
def test_latent_attention_with_64_heads_decodes_in_graphs_on_wgmma(tmp_path, replays):
    heads = {"num_attention_heads": 64, "num_key_value_heads": 64}
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 1}
    save_tiny(tmp_path, "deepseek_v3", **heads, **sizes)
    prompts = random_prompts(2, 1)
    with LLM(tmp_path, dtype="float16", enable_prefix_caching=False) as llm:
        with warnings.catch_warnings(action="error"):
            tokens = tokens_of(llm.generate(prompts, greedy(4)))
            replays.clear()
            with gpusim.count_launches() as launches:
                assert tokens_of(llm.generate(prompts, greedy(4))) == tokens
        assert replays
        kernels = {launch.kernel for launch in launches}
        assert "mla_hopper_kernel" in kernels
        assert not kernels & {"attention_kernel", "attention_planned_kernel"}
        assert tokens == reference_tokens(llm, prompts, 4)


@pytest.mark.parametrize("capture_fails", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_hybrid_model_decodes_in_graphs_with_transformers_tokens(
    tmp_path, replays, monkeypatch, capture_fails
):
    """A state that a graph's check or a padded row advanced would change the later tokens."""
    model, prompts, counts = save_tiny(tmp_path, "qwen3_5_text"), random_prompts(6, 1, 3), (7, 4, 5)
    if capture_fails:
        monkeypatch.setattr(torch, "allclose", lambda *_, **__: False)
    expected = [
        model.generate(torch.tensor([prompt]), max_new_tokens=count)[0, len(prompt) :].tolist()
        for prompt, count in zip(prompts, counts, strict=True)
    ]
    with LLM(tmp_path, dtype="float32", page_size=4, max_num_seqs=4) as llm:
        with warnings.catch_warnings(action="ignore" if capture_fails else "error"):
            assert tokens_of(llm.generate(prompts, list(map(greedy, counts)))) == expected
        assert len(replays) == 1 if capture_fails else len(replays) >= 6


def generate_and_close(rank, size, folder, prompts):
    with gpusim.interleaved(seed=rank), gpusim.count_launches() as launches:
        llm = LLM(folder, dtype="float32", tensor_parallel_size=size)
        tokens = tokens_of(llm.generate(prompts, greedy(5)))
    with pytest.raises(RuntimeError, match="deadlock: NCCL waits"):
        dist.destroy_process_group()
    llm.close()
    dist.destroy_process_group()
    return tokens, sorted({launch.kernel for launch in launches})


@needs_two_gpus
def test_two_ranks_give_one_ranks_tokens_and_close_before_their_group(tmp_path):
    save_tiny(tmp_path, "llama")
    prompts = random_prompts(7, 2)
    expected = tokens_of(LLM(tmp_path, dtype="float32", device="cpu").generate(prompts, greedy(5)))
    for tokens, kernels in run_ranks(generate_and_close, 2, tmp_path, prompts):
        assert tokens == expected
        assert {"one_shot_kernel", "two_shot_kernel"} <= set(kernels)


def test_values_are_checked_except_inside_a_capture(checked):
    q, tables = torch.ones(2, 2, 32, device="cuda"), torch.ones(2, 4, 16, device="cuda")
    positions = torch.tensor([0, 3], device="cuda")
    expected = fusedops.rope(q, q, positions, *tables)
    with pytest.raises(ValueError, match="positions"):
        fusedops.rope(q, q, positions + 1, *tables)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fusedops.rope(q, q, positions, *tables)
    graph.replay()
    torch.testing.assert_close(result, expected)


def test_min_tokens_penalties_and_a_failed_request_go_through_graphs(tmp_path, replays):
    save_tiny(tmp_path)
    prompts = [[1, 2], [3, 4]]
    (first, second) = tokens_of(LLM(tmp_path, device="cpu").generate(prompts, greedy(4)))
    spoil_token(tmp_path, second[1])
    params = [greedy(5, min_tokens=4, stop_token_ids=[first[2], second[1]]), greedy(5)]
    prompts.append([5, 6])
    params.append(greedy(5, repetition_penalty=1.2, frequency_penalty=-2))
    with pytest.warns(RuntimeWarning, match="request 1 "):
        expected = LLM(tmp_path, device="cpu").generate(prompts, params)
    with pytest.warns(RuntimeWarning, match="request 1 "), LLM(tmp_path) as llm:
        assert llm.generate(prompts, params) == expected
    assert replays


def test_gpu_memory_utilization_bounds_the_engines_memory(tmp_path):
    save_tiny(tmp_path, max_position_embeddings=2**16)
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    share = 2**28
    with LLM(tmp_path, gpu_memory_utilization=share / total_bytes) as llm:
        cache_bytes = sum(
            each.nbytes for layer in llm._engine.runner.cache for each in layer.tensors
        )
        assert 0.7 * share < cache_bytes < share
        assert free_bytes - torch.cuda.mem_get_info()[0] <= share
    with pytest.raises(MemoryError, match="no room for the KV cache"):
        LLM(tmp_path, gpu_memory_utilization=2**20 / total_bytes)
