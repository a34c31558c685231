"""Ranks that disagree, stop or die; bad input; and proof that the tests can see a race."""

import contextlib
import os
import signal
import stat
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fusedops as fo
from fusedops.comm import memory, trial
from tests.comm.test_all_reduce import HIDDEN, call_and_check, communicator, every_backend
from tests.ranks import run_ranks
from tests.support import needs_triton, slow_except


def disagree(rank, size):
    for name, value, message in (
        ("hidden", 8, "hidden is 8 on rank 2, expected rank 0's 40"),
        ("max_tokens", 9, "max_tokens is 9 on rank 2"),
        ("dtype", torch.float16, "dtype is torch.float16 on rank 2"),
        ("hidden", -1, "hidden is -1, expected 1 to 65536"),
    ):
        with pytest.raises(ValueError, match=message):
            communicator(**{name: value} if rank == 2 else {})
    with pytest.raises(ValueError, match=r"multimem is True, and can't be used.*NVSwitch"):
        communicator(multimem=True)
    pair = dist.new_group([0, 2])
    if rank != 1:
        call_and_check(
            fo.Communicator(pair, max_tokens=4, hidden=8, dtype=torch.half, device="cpu"),
            4,
            "auto",
            False,
        )


def test_ranks_that_disagree_all_fail_and_a_subgroup_works():
    run_ranks(disagree, 3)


def one_stops(rank, size, algorithm, dies):
    comm, x = communicator(timeout=1), torch.ones(40, HIDDEN)
    comm._link.timeout = 60  # while the ranks import at their own pace
    call_and_check(comm, 40, algorithm, False)
    comm._link.timeout = 1
    if rank == 1 and dies:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank != 1:
        results = fo.all_reduce_rms_norm(x, x, x[0], comm, algorithm=algorithm)
        assert all(result.isnan().all() for result in results)
        for each in ("one_shot", "two_shot", "collective"):
            with pytest.raises(RuntimeError, match="rank 1 has stopped, or did not arrive"):
                fo.all_reduce_rms_norm(x, x, x[0], comm, algorithm=each)
        with pytest.raises(RuntimeError, match="rank 1 has stopped"):
            fo.copy_to_ranks(x.requires_grad_(), comm).sum().backward()
        with pytest.raises(RuntimeError, match="rank 1 has stopped"):
            comm.check()
    if not dies:
        dist.barrier()
    if rank == 1:
        # Too late. Its first call may still be right, and no call may be silently wrong.
        with contextlib.suppress(RuntimeError):
            for _ in range(2):
                _, total = fo.all_reduce_rms_norm(x, x, x[0], comm, algorithm=algorithm)
                assert (total.isnan() | (total == size + 1)).all()
        with pytest.raises(RuntimeError, match="did not arrive"):
            comm.check()


@every_backend
@pytest.mark.parametrize(
    ("algorithm", "dies"),
    [("one_shot", False), ("two_shot", False), ("two_shot", True), ("collective", False)],
)
def test_a_missing_rank_is_named(backend, algorithm, dies):
    run_ranks(one_stops, 3, algorithm, dies, backend=backend, may_die=[1] * dies)


def other_calls(rank, size):
    for tokens, is_sharded in ((3 + rank, False), (3 * rank, False), (4, bool(rank))):
        comm, x = communicator(), torch.ones(tokens, HIDDEN)
        options = {"algorithm": "two_shot", "sharded_residual": is_sharded}
        assert fo.all_reduce_rms_norm(x, x, x.sum(0), comm, **options)[0].isnan().all()
        with pytest.raises(RuntimeError, match=f"rank {1 - rank} made another call"):
            comm.check()


@every_backend
def test_calls_that_differ_give_no_result(backend):
    run_ranks(other_calls, 2, backend=backend)


def forgets_copy_to_ranks(rank, size, compiler):
    x, up = torch.randn(5, HIDDEN, requires_grad=True), torch.randn(size, HIDDEN, HIDDEN)[rank]
    comm = communicator()

    def model(x):
        y, residual = fo.all_reduce_rms_norm(x, x, x[0], comm)
        y, residual = fo.all_reduce_rms_norm(y @ up, residual, x[0], comm)
        for _ in range(0 if compiler else 20):  # backward meets many sound layers first
            y, residual = fo.all_reduce_rms_norm(fo.copy_to_ranks(y, comm), residual, x[0], comm)
        return y

    run = torch.compile(model, fullgraph=True, backend=compiler) if compiler else model
    with pytest.raises(RuntimeError, match="between ranks 0 and 1: pass y through copy_to_ranks"):
        run(x).backward(torch.randn_like(x))


@pytest.mark.parametrize("compiler", slow_except([None, "aot_eager"], None))
def test_gradients_that_lack_the_other_ranks_share_are_refused(compiler):
    run_ranks(forgets_copy_to_ranks, 2, compiler)


def on_two_nodes(rank, size):
    memory.socket.gethostname = lambda: f"node {rank}"
    comm = communicator()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for is_sharded in (False, True):
            call_and_check(comm, 5, "auto", is_sharded, place=comm.buffer)
    assert [str(each.message) for each in caught] == [
        "fusedops uses torch's all_reduce: the ranks are on several nodes"
    ]
    with pytest.raises(ValueError, match="can't run: the ranks are on several nodes"):
        call_and_check(comm, 5, "two_shot", False)


@every_backend
def test_across_nodes_auto_uses_the_collective_and_says_so_once(backend):
    run_ranks(on_two_nodes, 2, backend=backend)


def where_memory_lives(rank, size):
    before = set(Path("/dev/shm").iterdir())
    comm = communicator()
    links = [path for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]
    ours = [path for path in links if "fusedops" in os.readlink(path)]
    assert len(ours) == size
    assert {os.readlink(path).split("-")[0] for path in ours} == {"/memfd:fusedops"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in ours} == {0o600}
    assert not [
        path for path in set(Path("/dev/shm").iterdir()) - before if "sem." not in path.name
    ]
    comm.close()
    assert "fusedops-" not in Path("/proc/self/maps").read_text()


@needs_triton
def test_shared_memory_is_private_and_has_no_name_to_outlive_a_crash():
    run_ranks(where_memory_lives, 2)


def sabotaged(rank, size, fault):
    """Rank 1 stalls just after each barrier, in a grid of one: where a reused buffer shows."""
    import triton.language as tl

    from fusedops.comm.kernels import barrier, one_shot, two_shot

    def stalling(signals, call, round, is_sound):
        is_sound = barrier.barrier(signals, call, round, is_sound)
        time.sleep(0.15 * rank)
        return is_sound

    def no_barrier(signals, call, round, is_sound):
        tl.store(signals.rounds + tl.program_id(0), round)
        time.sleep(0.15 * rank)
        return is_sound

    one_shot.barrier = two_shot.barrier = no_barrier if fault == "no barrier" else stalling
    if fault == "one buffer":
        one_shot.buffer_of = lambda round, buffer_size: 0
    verdicts = {}
    for algorithm in ("one_shot", "two_shot"):
        comm, is_right = communicator(max_sms=1), True
        for _ in range(5):
            try:
                call_and_check(comm, 3, algorithm, False)
            except AssertionError:
                is_right = False
        verdicts[algorithm] = is_right
    return verdicts


@needs_triton
@pytest.mark.parametrize(
    ("fault", "expected"),
    [(None, [True, True]), ("no barrier", [False, False]), ("one buffer", [False, True])],
)
def test_results_are_wrong_without_the_barrier_or_the_second_buffer(fault, expected):
    verdicts = run_ranks(sabotaged, 2, fault, backend="triton")
    assert [all(each[name] for each in verdicts) for name in verdicts[0]] == expected


def tried(rank, size):
    link = communicator(torch.bfloat16, max_tokens=9)._link
    assert trial.kernel_fault(link, ("one_shot", "two_shot"), "collective") is None
    if rank == 1:  # a mapping that leads to the wrong memory
        inputs = (torch.zeros_like(link.regions.inputs[0]), link.regions.inputs[1])
        link.regions = link.regions._replace(inputs=inputs)
    return trial.kernel_fault(link, ("one_shot", "two_shot"), "collective")


@needs_triton
def test_the_trial_passes_sound_kernels_and_fails_a_bad_mapping_on_all_ranks():
    fault = "on rank 0, two_shot disagreed with collective"
    assert run_ranks(tried, 2, backend="triton") == [fault, fault]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(71, HIDDEN)}, ValueError, "71 tokens, expected max_tokens=70"),
        ({"x": torch.ones(2, 8)}, ValueError, r"expected comm's \[\.\.\., 40\]"),
        ({"x": torch.ones(2, HIDDEN).half()}, TypeError, "x has dtype torch.float16"),
        ({"algorithm": "ring"}, ValueError, "algorithm is 'ring'"),
        ({"algorithm": "multimem"}, ValueError, "multimem=True"),
        ({"algorithm": "one_shot", "sharded_residual": True}, ValueError, "whole residual"),
        ({"residual": torch.ones(1, HIDDEN), "sharded_residual": True}, ValueError, "own_tokens=2"),
        ({"comm": None}, TypeError, "expected a Communicator"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(backend, change, error, message):
    comm, x = communicator(), change.get("x", torch.ones(2, HIDDEN))
    arguments = {"x": x, "residual": x, "weight": x[0], "comm": comm, "algorithm": "two_shot"}
    with pytest.raises(error, match=message):
        fo.all_reduce_rms_norm(**arguments | change)
    assert not comm._link.rounds.any()


def test_a_closed_communicator_is_refused():
    with communicator() as comm:
        pass
    with pytest.raises(ValueError, match="comm is closed"):
        call_and_check(comm, 1, "auto", False)
