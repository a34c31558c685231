import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from fusedops import LLM, SamplingParams
from fusedops.checkpoints.sharding import Shard
from fusedops.engine.loading.opened import OpenedModel
from fusedops.engine.model.decoder import Decoder
from fusedops.engine.model.layer import DecoderLayer
from fusedops.engine.parallel.overlap import find_split, split_chunks
from fusedops.engine.quantizing.pipeline import quantize_model
from tests.engine.test_pretrained import PROMPTS, SMOLLM
from tests.engine.tiny import (
    FAMILIES,
    all_logprobs,
    assert_logprobs_match,
    edit_tensors,
    greedy,
    random_prompts,
    save_tiny,
    tokens_of,
)
from tests.ranks import run_ranks
from tests.support import needs_triton

ON_CPU = {"dtype": "float32", "device": "cpu"}
CPU = torch.device("cpu")


def generate(rank, size, models, prompts, params):
    return [
        tokens_of(
            LLM(model, tensor_parallel_size=size, overlap_min_tokens=split, **ON_CPU).generate(
                prompts, params
            )
        )
        for model in models
        for split in (None, 2)
    ]


def assert_one_ranks_tokens(size, models, prompts, params, backend="auto"):
    alone = [tokens_of(LLM(model, **ON_CPU).generate(prompts, params)) for model in models]
    expected = [tokens for tokens in alone for _ in range(2)]
    assert run_ranks(generate, size, models, prompts, params, backend=backend) == [expected] * size


def saved(folder, family, **options):
    save_tiny(folder / family, family, **options)
    return folder / family


def logprobs_on_ranks(rank, size, folders, prompts):
    return [
        all_logprobs(
            LLM(folder, tensor_parallel_size=size, overlap_min_tokens=split, **ON_CPU), prompts, 2
        )
        for folder in folders
        for split in (None, 2)
    ]


def assert_transformers_logits(tmp_path, size, families, prompts, backend="auto", **options):
    models = [save_tiny(tmp_path / family, family, **options) for family in families]
    folders = [tmp_path / family for family in families]
    first, *others = run_ranks(logprobs_on_ranks, size, folders, prompts, backend=backend)
    torch.testing.assert_close(others, [first] * (size - 1), rtol=0, atol=0)
    for index, results in enumerate(first):
        assert_logprobs_match(models[index // 2], prompts, results)


def test_every_family_on_two_ranks(tmp_path):
    assert_transformers_logits(tmp_path, 2, FAMILIES, random_prompts(9, 1, 20), vocab_size=97)


def test_ranks_sample_one_ranks_tokens(tmp_path):
    params = [greedy(6), greedy(3), SamplingParams(max_tokens=5)]
    params[0].repetition_penalty, params[2].frequency_penalty = 3.0, -2.0
    assert_one_ranks_tokens(2, [saved(tmp_path, "llama")], random_prompts(9, 1, 20), params)


def test_ranks_replicate_kv_heads_when_there_are_too_few(tmp_path):
    families, fused = ("llama", "mixtral", "olmo2"), {"save_original_format": False}
    assert_transformers_logits(tmp_path, 4, families, random_prompts(7, 2), save_options=fused)


@needs_triton
@pytest.mark.parametrize(
    "families",
    [
        ("llama", "qwen3_moe"),
        pytest.param(
            ("gemma3_text", "phi3", "olmo2", "smollm3", "gpt_oss"), marks=pytest.mark.slow
        ),
    ],
    ids=" ".join,
)
def test_through_the_kernels(tmp_path, families):
    assert_transformers_logits(tmp_path, 2, families, random_prompts(6, 2), "triton")


@pytest.mark.hub
@pytest.mark.slow
def test_smollm_on_three_ranks():
    assert_one_ranks_tokens(3, [SMOLLM], PROMPTS, greedy(8))


def quantized(folder, family, **sizes):
    out = folder / f"{family}-int4"
    options = {"calibration": None, "act_bits": 8, "recipe": "integer", "count": 2, "seed": 0}
    source = str(saved(folder, family, **sizes))
    quantize_model(source, out, device=CPU, progress=lambda layers, _: layers, **options)
    return out


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_quantized_shards_make_up_the_whole(tmp_path, family):
    opened = OpenedModel(quantized(tmp_path, family, head_dim=32, intermediate_size=128))
    assert_shards_make_up_the_whole(opened)
    with pytest.raises(
        ValueError, match=r"a quantized K of 128 into whole groups of 64: use 1, 2$"
    ):
        opened.loader(None, CPU, shard=Shard(0, 4))
    first, second = run_ranks(generate, 2, [opened.source.folder], [[1, 2, 3]], greedy(3))
    assert first == second


def hybrid_on_ranks(rank, size, quantized_folder, folder, weights, prompts):
    split = {"tensor_parallel_size": size, **ON_CPU}
    llm = LLM(folder, enable_expert_parallel=True, page_size=2, **split)
    llm.load_weights(weights)
    packed = LLM(quantized_folder, quantization="w4a16", **split)
    return [all_logprobs(each, prompts, 2) for each in (llm, packed)]


@pytest.mark.slow
def test_a_hybrids_quantized_and_updated_weights_on_two_ranks(tmp_path):
    family, prompts = "qwen3_5_moe_text", random_prompts(7) * 2
    sizes = {"linear_value_head_dim": 32, "moe_intermediate_size": 128}
    sizes["shared_expert_intermediate_size"] = 128
    folder = quantized(tmp_path, family, **sizes)
    new = save_tiny(tmp_path / "new", family, **sizes)
    with pytest.raises(ValueError, match=r"2 key heads of linear attention: use 1, 2$"):
        LLM(tmp_path / family, tensor_parallel_size=4)
    arguments = folder, tmp_path / family, new.state_dict(), prompts
    (updated, packed), _ = run_ranks(hybrid_on_ranks, 2, *arguments)
    assert_logprobs_match(new, prompts, updated)
    alone = all_logprobs(LLM(folder, quantization="w4a16", **ON_CPU), prompts, 2)
    torch.testing.assert_close(packed, alone, rtol=0, atol=1e-4)


def assert_shards_make_up_the_whole(opened):
    whole, *shards = (
        DecoderLayer.load(opened.config, opened.loader(torch.float32, CPU, shard=shard), 0)
        for shard in (Shard(), Shard(0, 2), Shard(1, 2))
    )

    def matrices(layer):
        linears = (
            layer.self_attn.qkv_proj,
            layer.mlp.gate_up_proj,
            layer.self_attn.o_proj,
            layer.mlp.down_proj,
        )
        return [linear.weight.dequantize() for linear in linears]

    qkv, gate_up, out, down = matrices(whole)
    for rank, shard in enumerate(shards):
        q_k_v, gate_and_up = qkv.split([len(qkv) // 2, *[len(qkv) // 4] * 2]), gate_up.chunk(2, -2)
        rows = (torch.cat([p.chunk(2, -2)[rank] for p in ps], -2) for ps in (q_k_v, gate_and_up))
        expected = [*rows, out.chunk(2, -1)[rank], down.chunk(2, -1)[rank]]
        torch.testing.assert_close(matrices(shard), expected)


def test_a_rank_reads_no_value_of_anothers_shard(tmp_path):
    folder = quantized(tmp_path, "llama", head_dim=32, intermediate_size=128)
    name = "model.layers.0.mlp.gate_up_proj.row_scales"
    scales = load_file(folder / "model.safetensors")[name].clone()
    scales[64:128] = torch.nan
    edit_tensors(folder, {name: scales})
    opened = OpenedModel(folder)
    Decoder(opened.config, opened.loader(None, CPU, shard=Shard(0, 2)))
    with pytest.raises(ValueError, match="NaN"):
        Decoder(opened.config, opened.loader(None, CPU, shard=Shard(1, 2)))


@pytest.mark.parametrize(
    ("size", "message"),
    [(3, "doesn't divide 4 attention heads: use 1, 2, 4"), (2, "torchrun --nproc-per-node 2")],
)
def test_sizes_that_cant_work_are_refused(tmp_path, size, message):
    with pytest.raises(ValueError, match=message):
        LLM(saved(tmp_path, "llama"), tensor_parallel_size=size)


def go_astray(rank, size, folder):
    llm = LLM(folder, tensor_parallel_size=size, **ON_CPU)
    with pytest.raises(ValueError, match="rank 1 has other requests than rank 0"):
        llm.generate([[1, rank]])
    if rank == 1:
        llm._engine.model.layers[1].mlp.down_proj.input_from_gate = lambda *_: os.kill(
            os.getpid(), signal.SIGKILL
        )
    with pytest.raises(RuntimeError, match="rank 1 has stopped"):
        llm.generate([[1, 2]])
    with pytest.raises(RuntimeError, match="the ranks may be out of step"):
        llm.generate([[1, 2]])


def test_other_requests_or_a_killed_rank_end_in_an_error(tmp_path):
    run_ranks(go_astray, 2, saved(tmp_path, "llama"), may_die=[1])


def test_a_split_adds_no_wave_to_the_largest_gemm():
    # 28 tiles across, so 132 SMs take 4.7 rows of tiles in a wave.
    gemms = [(1280, 8192), (7168, 8192)]
    assert find_split(1024, gemms, 132) == 512  # 2 waves, or 1 + 1
    assert find_split(1152, gemms, 132) is None  # 2 waves, and no half of five rows fits in one
    assert find_split(2304, gemms, 132) == 1152
    assert find_split(1664, gemms, 132) == 512  # the middle would take 2 + 2 for 3


def test_a_split_may_fall_inside_a_chunk():
    chunks = [("a", 4, 5, True), ("b", 0, 6, True), ("c", 2, 3, False)]
    assert split_chunks(chunks, 3) == [
        [chunks[0], ("b", 0, 2, False)],
        [("b", 2, 6, True), chunks[2]],
    ]
