"""The fused kernel's machine code, and the layer between GPUs."""

import dataclasses
import warnings

import pytest
import torch
import torch.distributed as dist

import fusedops as fo
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import MIXTRAL_8X7B, QWEN3_30B_A3B
from fusedops.moe.parallel import trial
from tests.moe.parallel.support import Layer, communicator
from tests.ranks import run_ranks
from tests.support import needs_triton

pytestmark = needs_triton

DEEPSEEK_V3 = dataclasses.replace(
    QWEN3_30B_A3B, name="deepseek-v3", hidden=7168, intermediate=2048, num_experts=256
)


def compiled(model, tokens, arch, dtype=torch.bfloat16):
    """The kernel of one of eight ranks. Compiling fails by itself if the card can't hold it."""
    from fusedops.devtools.offline import compile_for

    make, count = Inputs("meta", dtype), model.num_experts // 8
    hidden, width = model.hidden, model.intermediate
    experts = make.weight(count, 2 * width, hidden), make.weight(count, hidden, width)
    comm = make.expert_communicator(tokens, model)
    with compile_for(arch) as binaries:
        fo.expert_parallel_moe(
            make.normal(tokens, hidden), *experts, *make.routing(tokens, model), comm
        )
    assert binaries[-1].hazards == []
    return binaries[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "tokens"),
    [*((DEEPSEEK_V3, tokens) for tokens in (1, 64, 128, 4096)), (MIXTRAL_8X7B, 128)],
    ids=lambda value: getattr(value, "name", value),
)
def test_on_sm_90_every_tile_is_pipelined_and_none_spills(model, tokens):
    binary = compiled(model, tokens, "sm_90")
    assert binary.spill_bytes == 0
    assert binary.programs <= binary.programs_per_sm * binary.facts.num_sms
    assert len(binary.tensor_loops) == 2
    for loop in binary.tensor_loops:
        assert any(opcode.startswith("HGMMA") for opcode in loop)
        assert not any(opcode.startswith("LDG.") for opcode in loop)
    assert not binary.count(("LDG.E.U16", "STG.E.U16"))
    # The rows that are pulled bypass L1, and the flags are system-wide.
    assert binary.instructions["LDG.E.128.STRONG.GPU"]
    assert binary.instructions["ATOMG.E.EXCH.64.STRONG.SYS"]


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 128])
def test_nor_does_fp32_spill(tokens):
    assert compiled(QWEN3_30B_A3B, tokens, "sm_90", torch.float32).spill_bytes == 0


def on_own_gpu(rank):
    torch.cuda.set_device(rank)
    group = dist.new_group(backend="nccl")
    return communicator(torch.bfloat16, group=group, max_tokens=8, hidden=128, device=rank)


def between_gpus(rank, size):
    with on_own_gpu(rank) as comm:
        assert comm.can_fuse
        for counts in ([8, 3], [0, 8]):
            layer = Layer.draw(comm, counts, width=128)
            for algorithm in ("auto", "all_to_all"):
                layer.check(layer.run(comm, algorithm), rank)
        assert comm._link.rounds[0] == trial.ROUNDS + 2

        layer = Layer.draw(comm, [5, 7], width=128)
        x, *others = layer.arguments(rank)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = fo.expert_parallel_moe(x, *others, comm)
            with pytest.raises(RuntimeError, match="can't be captured in a CUDA graph"):
                fo.expert_parallel_moe(x, *others, comm, algorithm="all_to_all")
        for _ in range(3):
            x.copy_(layer.tokens_of(layer.x.neg_(), rank))
            graph.replay()
            layer.check(y, rank)

        fo.expert_parallel_moe(x.requires_grad_(), *others, comm).sum().backward()
        fo.fused_moe(layer.x.requires_grad_(), *layer.floats[1:], layer.ids).sum().backward()
        expected = layer.tokens_of(layer.x.grad, rank)
        assert torch.cosine_similarity(x.grad.float(), expected.float()).min() > 0.999
        comm.check()


def after_a_failed_trial(rank, size):
    from fusedops.moe.parallel.kernels import layer as launcher

    launch_fused = launcher.launch_fused
    launcher.launch_fused = lambda *arguments: launch_fused(*arguments) + rank
    comm = on_own_gpu(rank)
    assert not comm.can_fuse
    layer = Layer.draw(comm, [8, 3], width=128)
    with warnings.catch_warnings(record=True, action="always") as caught:
        layer.check(layer.run(comm, "auto"), rank)
    assert "on rank 1, the fused kernel gave a wrong result" in str(caught[0].message)
    with pytest.raises(ValueError, match="'fused', which can't run"):
        layer.run(comm)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("scenario", [between_gpus, after_a_failed_trial])
def test_on_two_gpus(scenario):
    run_ranks(scenario, 2)
