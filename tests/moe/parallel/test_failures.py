"""Ranks that disagree, stop or die; bad input; and the trial."""

import os
import signal
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import fusedops as fo
from fusedops.comm import memory
from fusedops.moe.parallel import trial
from tests.moe.parallel.support import HIDDEN, Layer, call_and_check, communicator, every_backend
from tests.ranks import run_ranks
from tests.support import needs_triton


def disagree(rank, size):
    for name, value, message in (
        ("hidden", 8, "hidden is 8 on rank 2, expected rank 0's 48"),
        ("max_tokens", 9, "max_tokens is 9 on rank 2"),
        ("top_k", 3, "top_k is 3 on rank 2"),
        ("dtype", torch.float16, "dtype is torch.float16 on rank 2"),
        ("top_k", 0, "top_k is 0, expected 1 to 64"),
    ):
        with pytest.raises(ValueError, match=message):
            communicator(**{name: value} if rank == 2 else {})
    sizes = {"max_tokens": 4, "hidden": 8, "dtype": torch.float32, "device": "cpu"}
    with pytest.raises(ValueError, match="the communicator is Communicator on rank 2"):
        fo.Communicator(**sizes) if rank == 2 else communicator(**sizes)
    pair = dist.new_group([0, 2])
    if rank != 1:
        call_and_check(communicator(group=pair), [3, 5], algorithm="all_to_all")


def test_ranks_that_disagree_all_fail_and_a_subgroup_works():
    run_ranks(disagree, 3)


def one_stops(rank, size, algorithm, dies):
    comm = communicator()
    layer = Layer.draw(comm, [3, 2, 0][:size])
    layer.check(layer.run(comm, algorithm), rank)
    dist.barrier()
    comm._link.timeout = 0.5
    if rank == 1 and dies:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank != 1:
        assert layer.run(comm, algorithm).isnan().all()
        for each in ("fused", "all_to_all"):
            with pytest.raises(RuntimeError, match="rank 1 has stopped, or did not arrive"):
                layer.run(comm, each)
        with pytest.raises(RuntimeError, match="rank 1 has stopped, or did not arrive"):
            comm.check()
    if not dies:
        dist.barrier()
    if rank == 1:  # too late
        assert layer.run(comm, algorithm).isnan().all()
        with pytest.raises(RuntimeError, match="rank 0 has stopped, or did not arrive"):
            comm.check()


@pytest.mark.parametrize(
    ("backend", "algorithm", "size", "dies"),
    [
        pytest.param("triton", "fused", 2, False, marks=[needs_triton, pytest.mark.slow]),
        pytest.param("triton", "fused", 3, True, marks=[needs_triton, pytest.mark.slow]),
        ("reference", "all_to_all", 3, False),
        ("reference", "all_to_all", 3, True),
    ],
)
def test_a_missing_rank_gives_nan_and_is_named(backend, algorithm, size, dies):
    run_ranks(one_stops, size, algorithm, dies, backend=backend, may_die=[1] * dies)


def dies_midway(rank, size):
    from fusedops.moe.parallel.kernels import fused

    if rank == 1:
        fused.down_tile = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    comm = communicator(timeout=3)
    assert Layer.draw(comm, [4, 4]).run(comm).isnan().all()
    with pytest.raises(RuntimeError, match="rank 1 has stopped"):
        comm.check()


@needs_triton
@pytest.mark.slow
def test_a_rank_that_dies_inside_its_kernel_is_named():
    run_ranks(dies_midway, 2, backend="triton", may_die=[1])


def skips_backward(rank, size):
    comm = communicator()
    x, w_gate_up, *others = Layer.draw(comm, [4, 4]).arguments(rank)
    y = fo.expert_parallel_moe(x.requires_grad_(), w_gate_up.requires_grad_(), *others, comm)
    comm._link.timeout = 0.3
    if rank == 0:
        with pytest.raises(RuntimeError, match="rank 1 has stopped"):
            y.sum().backward()
        with pytest.raises(RuntimeError, match="rank 1 has stopped"):
            fo.expert_parallel_moe(x, w_gate_up, *others, comm)
    dist.barrier()


def test_a_rank_that_misses_backward_is_named():
    run_ranks(skips_backward, 2)


def trains_alone(rank, size):
    comm = communicator()
    x, *others = Layer.draw(comm, [4, 4]).arguments(rank)
    with pytest.raises(ValueError, match="rank 1 needs no gradient and another rank does"):
        fo.expert_parallel_moe(x.requires_grad_(rank == 0), *others, comm)
    call_and_check(comm, [3, 5], algorithm="all_to_all")


def test_a_rank_that_would_miss_backward_is_refused_on_all():
    run_ranks(trains_alone, 2)


def other_experts(rank, size):
    comm = communicator()
    assert Layer.draw(comm, [3, 3], per_rank=2 + rank).run(comm).isnan().all()
    with pytest.raises(RuntimeError, match=f"rank {1 - rank} made another call: its experts'"):
        comm.check()


@every_backend
def test_ranks_with_different_numbers_of_experts_get_no_result(backend):
    run_ranks(other_experts, 2, backend=backend)


def on_two_nodes(rank, size):
    memory.socket.gethostname = lambda: f"node {rank}"
    comm = communicator()
    assert not comm.can_fuse
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            call_and_check(comm, [2, 1], algorithm="auto")
    assert [str(each.message) for each in caught] == [
        "fusedops uses torch's all_to_all: the ranks are on several nodes"
    ]
    with pytest.raises(ValueError, match="can't run: the ranks are on several nodes"):
        call_and_check(comm, [2, 1])


@needs_triton
@pytest.mark.slow
def test_across_nodes_auto_uses_all_to_all_and_says_so_once():
    run_ranks(on_two_nodes, 2, backend="triton")


def tried(rank, size):
    link = communicator(torch.bfloat16, max_tokens=9)._link
    assert trial.kernel_fault(link) is None
    if rank == 1:  # a mapping that leads to the wrong memory
        tokens = (torch.zeros_like(link.regions.tokens[0]), link.regions.tokens[1])
        link.regions = link.regions._replace(tokens=tokens)
    return trial.kernel_fault(link)


@needs_triton
@pytest.mark.slow
def test_the_trial_passes_a_sound_kernel_and_fails_a_bad_mapping_on_all_ranks():
    fault = "on rank 0, the fused kernel gave a wrong result"
    assert run_ranks(tried, 2, backend="triton") == [fault, fault]


def tokens(count, hidden=HIDDEN, top_k=2):
    routing = {"weights": torch.ones(count, top_k), "ids": torch.ones(count, top_k).int()}
    return {"x": torch.ones(count, hidden), **routing}


def experts(count, hidden=HIDDEN):
    return {"w_gate_up": torch.ones(count, 2, hidden), "w_down": torch.ones(count, hidden, 1)}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (tokens(25), ValueError, "25 tokens, expected max_tokens=24"),
        (tokens(2, hidden=8) | experts(2, 8), ValueError, r"expected \[T, H=48\]"),
        (tokens(2, top_k=3), ValueError, r"expected \[T, top_k=2\]"),
        (experts(0), ValueError, "number of experts is 0, expected 1 to 512"),
        ({"x": torch.ones(2, HIDDEN).half()}, TypeError, "x has dtype torch.float16"),
        ({"w_down": torch.ones(2, HIDDEN, 1).half()}, TypeError, "w_down has dtype torch.float16"),
        ({"w_down": None}, TypeError, "w_down is.*None"),
        ({"ids": torch.ones(2, 2).int().to("meta")}, ValueError, "ids is on meta"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"algorithm": "ring"}, ValueError, "algorithm is 'ring'"),
        ({"comm": None}, TypeError, "expected an ExpertCommunicator"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(trains, change, error, message):
    comm = communicator()
    # A second rank, to which nothing can be sent.
    comm._link.ranks.size = 2
    arguments = tokens(2) | experts(2) | {"comm": comm} | change
    arguments["weights"] = arguments["weights"].clone().requires_grad_(trains)
    with pytest.raises(error, match=message):
        fo.expert_parallel_moe(**arguments)


def test_fused_refuses_quantized_activations_and_a_closed_communicator():
    with communicator() as comm:
        quantized = {name: fo.quantize_weight(w) for name, w in experts(2).items()}
        with pytest.raises(ValueError, match="'fused', which takes quantized experts only with"):
            fo.expert_parallel_moe(**tokens(2), **quantized, comm=comm, algorithm="fused")
    with pytest.raises(ValueError, match="comm is closed"):
        call_and_check(comm, [1])
