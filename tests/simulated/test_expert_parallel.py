"""The fused expert-parallel kernel's compiled code, with a stream standing for each rank."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl

import fusedops as fo
import gpusim
from fusedops.comm.kernels.barrier import wait_for_ranks
from fusedops.moe.parallel.kernels import fused
from fusedops.moe.parallel.kernels import layer as launcher
from fusedops.moe.parallel.kernels.tasks import wait_for_tasks
from fusedops.moe.parallel.link import ExpertLink
from tests.gemm.weights import random_weight
from tests.moe.parallel.support import Layer, communicator
from tests.simulated.support import assert_passes_on

pytestmark = pytest.mark.simulator

ROUTINGS = ("even", "one expert", "some skipped", "even", "all skipped")
SIZES = [pytest.param(2, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow)]


def connected(size, max_tokens=8, hidden=128, dtype=torch.bfloat16, max_sms=4, timeout=1.0):
    """A communicator for each rank, in this process."""
    sizes = {"max_tokens": max_tokens, "hidden": hidden, "max_sms": max_sms, "timeout": timeout}
    comms = [communicator(dtype, device="cuda", **sizes) for _ in range(size)]
    for rank, comm in enumerate(comms):
        link = comm._link
        link.ranks.rank, link.ranks.size = comm.rank, comm.world_size = rank, size
        link.__post_init__()  # which sizes the counters
        comm._name = link.name
    memories = [torch.zeros(link.peer_bytes, dtype=torch.uint8, device="cuda") for _ in comms]
    for comm in comms:
        comm._link.regions = link.regions_of(memories)
    return comms


def draw_rounds(comms, count):
    """Up to 8 tokens and two experts per rank give tiles of 16 rows, and so one binary."""
    return [
        Layer.draw(
            comms[0],
            [(5 * index + 4 * rank + 8) % 9 for rank in range(len(comms))],
            ROUTINGS[index % len(ROUTINGS)],
            width=64,
        )
        for index in range(count)
    ]


def run_together(comms, layers, seed=0, max_resident=None):
    """Each rank's results. Nothing lines the ranks up between rounds."""
    arguments = [[layer.arguments(comm.rank) for layer in layers] for comm in comms]
    results = []
    with gpusim.interleaved(seed, max_resident), gpusim.concurrent_streams():
        for comm, rounds in zip(comms, arguments, strict=True):
            with torch.cuda.stream(torch.cuda.Stream()):
                results.append([fo.expert_parallel_moe(*each, comm) for each in rounds])
    return results


def run_and_check(comms, layers, **schedule):
    for comm, results in zip(comms, run_together(comms, layers, **schedule), strict=True):
        comm.check()
        assert not comm._link.counters.any()
        for layer, y in zip(layers, results, strict=True):
            layer.check(y, comm.rank)


@pytest.mark.parametrize("max_resident", [None, 1])
@pytest.mark.parametrize("size", SIZES)
def test_50_rounds_with_programs_interleaved_at_random(size, max_resident):
    comms = connected(size)
    run_and_check(comms, draw_rounds(comms, 50), max_resident=max_resident)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_tile_equals_fused_moe(dtype):
    comms = connected(4, max_tokens=150, hidden=1040, dtype=dtype, max_sms=5, timeout=60)
    # The ranks choose tiles of 128, 16, 32 and 64 rows.
    layer = Layer.draw(comms[0], [150, 2, 15, 30], width=144)
    run_and_check(comms, [layer])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["uint4-act-order", "fp8-block"])
def test_weight_only_experts_equal_fused_moe(kind):
    comms = connected(2, hidden=256)
    layer = Layer.draw(comms[0], [8, 5], width=128)
    whole = [random_weight(kind, *w.shape)[0] for w in (layer.w_gate_up, layer.w_down)]
    expected = fo.fused_moe(layer.x, *whole, layer.weights, layer.ids, act_bits=16)
    arguments, results = [layer.arguments(rank) for rank in range(2)], []
    for rank, each in enumerate(arguments):
        each[1:3] = (w.shard(0, rank, 2) for w in whole)
    with gpusim.interleaved(seed=0), gpusim.concurrent_streams():
        for comm, each in zip(comms, arguments, strict=True):
            with torch.cuda.stream(torch.cuda.Stream()):
                results.append(fo.expert_parallel_moe(*each, comm, algorithm="fused", act_bits=16))
    assert torch.equal(torch.cat(results), expected)


@pytest.mark.slow
@pytest.mark.parametrize("card", ["a100", "4090", "5090"])
def test_it_does_on_the_other_cards(card):
    assert_passes_on(card, f"{__file__}::test_every_tile_equals_fused_moe[torch.bfloat16]")


def test_two_launches_move_one_row_each_way_for_a_remote_assignment():
    comms = connected(3)
    layer = Layer.draw(comms[0], [8, 8, 8], width=64)
    memories = comms[0]._link.regions.tokens
    with gpusim.count_launches() as launches:
        run_together(comms, [layer])
    assert [each.kernel for each in launches] == [
        "sort_assignments_kernel",
        "expert_parallel_kernel",
    ] * 3
    moved = sum(
        launch.loaded_from(memory) + launch.stored_to(memory)
        for rank, launch in enumerate(launches[1::2])
        for peer, memory in enumerate(memories)
        if peer != rank
    )
    is_remote = layer.ids.cpu() // 2 != torch.arange(3).repeat_interleave(8)[:, None]
    ratio = moved / (2 * is_remote.sum().item() * layer.x[0].nbytes)
    assert 1 <= ratio <= 1.1


@pytest.mark.parametrize("max_resident", [None, 1])
def test_an_absent_rank_gives_nan_and_is_named(max_resident):
    first, absent, last = comms = connected(3, timeout=1e-4)
    layers = draw_rounds(comms, 2)  # the second is queued before the first has failed
    for comm, results in zip(
        (first, last), run_together([first, last], layers, 0, max_resident), strict=True
    ):
        assert all(y.isnan().all() for y in results)
        with pytest.raises(RuntimeError, match="rank 1 has stopped"):
            run_together([comm], layers)
        with pytest.raises(RuntimeError, match="rank 1 has stopped"):
            comm.check()
    assert run_together([absent], layers[:1])[0][0].isnan().all()


def test_a_timeout_that_only_some_programs_meet_gives_no_wrong_result():
    outcomes = set()
    for seed in range(16):
        comms = connected(3, timeout=2 ** (seed / 1.5) * 4e-6)
        layers = draw_rounds(comms, 2)
        for comm, results in zip(comms, run_together(comms, layers, seed), strict=True):
            for layer, y in zip(layers, results, strict=True):
                if y.isnan().any():
                    assert y.isnan().all()
                    assert comm._link.fault()
                else:
                    layer.check(y, comm.rank)
            outcomes.add(comm._link.fault() is None)
    assert outcomes == {True, False}


# The number of the wait to leave out rides in the timeout, so that one binary serves all four.
WAITS = {None: 0, "published": 1, "returned": 2, "pulled": 3, "gate and up": 4}


@triton.jit
def wait_for_ranks_unless_omitted(signals, call, round, channel):
    is_ready = call.max_polls % 8 == channel
    if ~is_ready:
        is_ready = wait_for_ranks(signals, call, round, channel)
    return is_ready


@triton.jit
def wait_for_tasks_unless_omitted(counter, count, signals, call):
    is_ready = call.max_polls % 8 == tl.where(count == 1, 3, 4)
    if ~is_ready:
        is_ready = wait_for_tasks(counter, count, signals, call)
    return is_ready


@triton.jit
def only_one_half(round):
    return 0


def use_patched_kernel(monkeypatch, **replacements):
    for name, replacement in replacements.items():
        monkeypatch.setattr(fused, name, replacement)
    original = fused.expert_parallel_kernel
    # A new function, since Triton remembers what it compiled the old one from.
    patched = triton.jit(original.fn, do_not_specialize=original.do_not_specialize)
    monkeypatch.setattr(launcher, "expert_parallel_kernel", patched)


def is_right(**schedule):
    comms = connected(3, timeout=0.01)
    with contextlib.suppress(AssertionError):
        try:
            run_and_check(comms, draw_rounds(comms, 10), **schedule)
            return True
        except RuntimeError as error:
            if not any(cause in str(error) for cause in ("out of bounds", "has stopped")):
                raise
    return False


@pytest.mark.parametrize("wait", WAITS)
def test_results_are_wrong_without_any_one_wait(monkeypatch, wait):
    use_patched_kernel(
        monkeypatch,
        wait_for_ranks=wait_for_ranks_unless_omitted,
        wait_for_tasks=wait_for_tasks_unless_omitted,
    )
    monkeypatch.setattr(ExpertLink, "max_polls", 2**14 + WAITS[wait])
    assert is_right() == (wait is None)


@pytest.mark.slow
def test_results_are_wrong_without_the_second_half_of_the_offsets(monkeypatch):
    assert is_right(max_resident=1)
    use_patched_kernel(monkeypatch, offsets_of_round=only_one_half)
    assert not all(is_right(seed=seed, max_resident=1) for seed in range(5))
