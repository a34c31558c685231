"""The warp-specialised forward kernel, on an H100 or a simulated one."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import fusedops
import gpusim
from fusedops.attention.kernels.forward import sm90
from fusedops.runtime import launch
from fusedops.runtime.devices import facts_of
from fusedops.runtime.trials import forced_verdict
from fusedops.runtime.tuning import Lookup, forced
from tests.attention.plain import packed_inputs, paged_inputs, plain_packed, plain_paged
from tests.support import DEVICE, check_against_plain, ints, randn, slow_after

FACTS = facts_of(torch.device(DEVICE))
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not FACTS.has_wgmma, reason="needs Hopper"),
    pytest.mark.usefixtures("kernels"),
]
FEW_SMS = FACTS._replace(num_sms=3)  # so that each program takes many tiles

# Whole and ragged tiles, a chunk, no queries, no keys, and queries before the first key.
LENGTHS = [(300, 300), (70, 520), (0, 9), (5, 0), (1, 128), (140, 30)]


@pytest.fixture
def grids(monkeypatch):
    """The kernel runs with no trial, and this lists its launches."""
    monkeypatch.setattr(launch, "query_gpu", lambda index: FEW_SMS)
    launched = []

    def counted_launch(kernel, grid, *args, **options):
        launched.append(grid)
        launch.launch(kernel, grid, *args, **options)

    monkeypatch.setattr(sm90, "launch", counted_launch)
    with forced_verdict(True):
        yield launched


def interleaved(seed=0):
    return gpusim.interleaved(seed) if gpusim.simulated_card() else contextlib.nullcontext()


def check(ours, plain, inputs, seed=0, **options):
    indices = inputs[3:]
    with interleaved(seed):
        check_against_plain(
            lambda *x: ours(*x, *indices, return_lse=True, **options),
            lambda *x: plain(*x, *indices, **options),
            *inputs[:3],
        )


def plan_for(inputs, num_workers, **options):
    q, k, _, *indices = inputs
    return fusedops.plan_attention(
        *indices, num_q_heads=q.shape[1], num_kv_heads=k.shape[2], head_dim=q.shape[2],
        page_size=k.shape[1], num_workers=num_workers, **options,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("head_dim", "heads", "dtype", "window"),
    slow_after(
        1,
        (128, (6, 2), torch.bfloat16, None),
        (64, (2, 2), torch.float16, (200, 3)),
        (256, (4, 1), torch.bfloat16, None),
        (256, (2, 1), torch.float16, (0, 0)),
        (80, (3, 1), torch.bfloat16, (300, 0)),
        (192, (2, 2), torch.bfloat16, None),
    ),
)
def test_packed(grids, head_dim, heads, dtype, window):
    inputs = packed_inputs(LENGTHS, heads, (head_dim, head_dim), dtype, padding=3)
    for tensor in inputs[:3]:
        tensor[-3:] = torch.nan
    for seed, causal in enumerate([True, False]):
        check(fusedops.packed_attention, plain_packed, inputs, seed, causal=causal, window=window)
    assert grids == [(3,), (3,)]


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_each_of_the_tuners_candidates(grids, head_dim):
    inputs = packed_inputs(LENGTHS, (6, 2), (head_dim, head_dim), torch.bfloat16)
    lookup = Lookup("hopper_attention", (head_dim, FEW_SMS))
    for config in lookup.candidates()[1:]:
        with forced(lookup, config):
            check(fusedops.packed_attention, plain_packed, inputs, causal=True)
    assert grids


@pytest.mark.parametrize(
    ("head_dim", "page_size", "window"),
    slow_after(
        1,
        (64, 16, (300, 0)),
        (128, 256, (300, 0)),
        (128, 16, None),
        (256, 64, None),
        (96, 48, None),
    ),
)
def test_paged_with_sinks(grids, head_dim, page_size, window):
    inputs = paged_inputs(LENGTHS, (4, 2), (head_dim, head_dim), page_size, torch.bfloat16, 2)
    options = {"causal": True, "window": window, "sinks": randn(4, std=3)}
    check(fusedops.paged_attention, plain_paged, inputs, **options)
    assert grids == [(3,)]


@pytest.mark.parametrize(
    ("head_dim", "page_size", "window"),
    slow_after(1, (128, 16, None), (64, 16, (150, 0)), (128, 256, None), (256, 32, (70, 5))),
)
def test_a_plan_that_splits_keys_and_has_idle_workers(grids, head_dim, page_size, window):
    inputs = paged_inputs(LENGTHS, (6, 2), (head_dim, head_dim), page_size, torch.bfloat16, 2)
    masks = {"causal": True, "window": window}
    for num_workers in (5, 300):
        planned = partial(fusedops.paged_attention, plan=plan_for(inputs, num_workers, **masks))
        check(planned, plain_paged, inputs, sinks=randn(6, std=3), **masks)
    assert grids == [(5,), (300,)]


def test_it_can_be_a_threads_first_cuda_call(grids):
    inputs = paged_inputs([(200, 200)], (6, 2), (128, 128), 16, torch.bfloat16)
    plan = plan_for(inputs, 2, causal=True)
    attend = partial(fusedops.paged_attention, *inputs, causal=True, plan=plan, sinks=randn(6))
    expected = attend().clone()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(attend).result(), expected)
    assert len(grids) == 2


def test_a_nan_behind_a_shared_prefix_stays_in_its_own_sequence(grids):
    lengths = [(1, 400)] * 3 + [(60, 60)]
    inputs = q, k, v, table, *rest = paged_inputs(lengths, (6, 2), (128, 128), 16, torch.bfloat16)
    table[1:3, :12] = table[0, :12]
    options = {"causal": True, "sinks": randn(6)}
    planned = partial(fusedops.paged_attention, plan=plan_for(inputs, 2, causal=True))
    check(planned, plain_paged, inputs, **options)
    expected = planned(*inputs, **options)
    v[table[0, 12]] = torch.nan
    assert torch.equal(planned(q, k, v, table, *rest, **options)[1:], expected[1:])
    assert len(grids) == 3


def test_a_graph_replays_on_new_values(grids):
    """Each launch must leave its work counters zero."""
    first, second = (
        packed_inputs([(300, 300)], (6, 2), (128, 128), torch.bfloat16) for _ in range(2)
    )
    graph = torch.cuda.CUDAGraph()
    expected = fusedops.packed_attention(*first, causal=True)
    with torch.cuda.graph(graph):
        out = fusedops.packed_attention(*second, causal=True)
    graph.replay()
    assert not torch.equal(out, expected)
    for target, source in zip(second, first, strict=True):
        target.copy_(source)
    graph.replay()
    assert torch.equal(out, expected)
    assert len(grids) == 2


@pytest.mark.slow
def test_pages_behind_the_window_are_never_followed(grids):
    q, k, v, table, *lengths = paged_inputs([(90, 700)], (4, 2), (128, 128), 256, torch.bfloat16)
    options = {"causal": True, "window": (300, 0), "sinks": randn(4)}
    expected = fusedops.paged_attention(q, k, v, table, *lengths, **options)
    k[table[0, 1], :54] = v[table[0, 1], :54] = torch.nan
    table[0, 0] = -5
    assert torch.equal(fusedops.paged_attention(q, k, v, table, *lengths, **options), expected)
    assert grids


@pytest.mark.slow
def test_unchecked_garbage_stays_inside_the_arguments_and_ends(grids):
    q, k, v, *_ = paged_inputs([(200, 300)], (4, 2), (128, 128), 16, torch.bfloat16)
    garbage = ints([-(2**31), -1, 0, 3, 90, 177, 2**31 - 1])
    for _ in range(12):
        indices = (garbage[torch.randint(7, shape)] for shape in ((3, 20), (4,), (3,)))
        out = fusedops.paged_attention(q, k, v, *indices, causal=True, sinks=randn(4))
        assert out.shape == q.shape
    torch.cuda.synchronize()
    assert grids


@pytest.mark.simulator
@pytest.mark.parametrize(
    "wait",
    ["mbarrier.try_wait", "cp.async.wait_group", "fence.proxy", "wgmma.wait_group", "bar.sync"],
)
def test_it_fails_without_any_one_kind_of_wait(grids, monkeypatch, wait):
    # A launch that is cut short would leave the stream's own counters dirty for later tests.
    monkeypatch.setattr(sm90, "zeroed_counters", lambda like, count: ints([0] * count))
    inputs = packed_inputs(LENGTHS, (6, 2), (128, 128), torch.bfloat16)
    with gpusim.omitting(wait), pytest.raises(RuntimeError, match="attention_hopper_kernel"):
        fusedops.packed_attention(*inputs, causal=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dims", "options"), [((128, 128), {"softcap": 5.0}), ((72, 72), {})], ids=["softcap", "72"]
)
def test_a_call_that_it_cant_take_runs_the_portable_kernel(grids, dims, options):
    inputs = packed_inputs([(200, 200)], (2, 1), dims, torch.bfloat16)
    check(fusedops.packed_attention, plain_packed, inputs, causal=True, **options)
    assert grids == []
