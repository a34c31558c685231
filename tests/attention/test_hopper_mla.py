"""The warp-specialised MLA kernel, on an H100 or a simulated one."""

from functools import partial

import pytest
import torch

import gpusim
from fusedops.attention.kernels.forward import sm90_mla
from fusedops.runtime import launch
from fusedops.runtime.trials import forced_verdict
from tests.attention.test_hopper import FACTS, interleaved
from tests.attention.test_mla import attend, check, mla_inputs, plan_for
from tests.support import ints, slow_after

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not FACTS.has_wgmma, reason="needs Hopper"),
    pytest.mark.usefixtures("kernels"),
]
DIMS = 512, 64
# One to five blocks, whole and ragged. The chunk's tokens end on both sides of a block's edge.
# Then no keys, no queries, and a query before the first key.
LENGTHS = [(1, 300), (1, 256), (2, 129), (1, 0), (0, 5), (2, 1)]


@pytest.fixture
def grids(monkeypatch):
    """The kernel runs with no trial, and this lists its launches."""
    launched = []

    def counted_launch(kernel, grid, *args, **options):
        launched.append(grid)
        launch.launch(kernel, grid, *args, **options)

    monkeypatch.setattr(sm90_mla, "launch", counted_launch)
    with forced_verdict(True):
        yield launched


def inputs_of(lengths, heads=64, page_size=64, dtype=torch.bfloat16, padding=0):
    return mla_inputs(lengths, heads, DIMS, page_size, dtype, padding)


@pytest.mark.parametrize(
    ("heads", "page_size", "dtype"),
    slow_after(1, (64, 64, torch.bfloat16), (128, 48, torch.float16)),
)
def test_decode_and_short_chunks(grids, heads, page_size, dtype):
    inputs = inputs_of(LENGTHS, heads, page_size, dtype, padding=1)
    for seed, causal in enumerate([True, False]):
        with interleaved(seed):
            check(*inputs, DIMS[0], causal)
    assert grids == [(8 * heads // 64, 1)] * 2


@pytest.mark.parametrize(
    ("heads", "causal", "dtype"),
    slow_after(1, (128, True, torch.float16), (64, False, torch.bfloat16)),
)
def test_a_plan_that_splits_keys_and_has_idle_workers(grids, heads, causal, dtype):
    inputs = inputs_of(LENGTHS, heads, 16, dtype, padding=1)
    for num_workers in (2, 30):
        plan = plan_for(*inputs, num_workers=num_workers, causal=causal)
        with interleaved(num_workers):
            check(*inputs, DIMS[0], causal, plan)
    assert grids == [(4, 1), (60, 1)]


@pytest.mark.slow
def test_a_nan_behind_a_shared_prefix_stays_in_its_own_sequence(grids):
    inputs = _, cache, (table, *_) = inputs_of([(1, 200), (1, 140), (1, 130)], page_size=16)
    table[1:, :8] = table[0, :8]
    plan = plan_for(*inputs)
    with interleaved():
        check(*inputs, DIMS[0], plan=plan)
    options = {"scale": 0.05, "causal": True, "plan": plan}
    expected = attend(*inputs, DIMS[0], **options)
    cache[table[0, 8]] = torch.nan
    assert torch.equal(attend(*inputs, DIMS[0], **options)[1:], expected[1:])
    assert grids == [(6, 1)] * 3


@pytest.mark.slow
def test_long_keys_are_split_and_queries_may_lie_by_head(grids):
    q, cache, indices = inputs_of([(1, 800), (1, 70)])
    with interleaved():
        check(q.transpose(0, 1).contiguous().transpose(0, 1), cache, indices, DIMS[0])
    assert grids == [(2, 3)]


def test_a_graph_replays_on_new_lengths(grids):
    inputs = _, _, indices = inputs_of(LENGTHS, 128, 16, torch.float16, padding=1)
    plan = plan_for(*inputs)
    call = partial(attend, *inputs, DIMS[0], scale=0.05, causal=True, plan=plan)
    before, graph = call(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    indices[2][:2] = ints([100, 65])
    plan.update(*indices)
    graph.replay()
    assert torch.equal(out, call())
    assert not torch.equal(out, before)
    assert len(grids) == 3


@pytest.mark.simulator
@pytest.mark.parametrize(("heads", "page_size"), slow_after(1, (64, 64), (128, 48)))
def test_the_cache_is_read_once_for_64_heads(grids, heads, page_size):
    dtype = torch.bfloat16 if heads == 64 else torch.float16
    inputs = _, cache, _ = inputs_of([(1, 320), (1, 100)], heads, page_size, dtype)
    with gpusim.count_launches() as launches:
        attend(*inputs, DIMS[0], scale=0.05, causal=True)
    # The rotated features come in whole blocks.
    assert launches[0].loaded_from(cache) == heads // 64 * 2 * (420 * 512 + 448 * 64)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "wait",
    ["mbarrier.try_wait", "cp.async.wait_group", "fence.proxy", "wgmma.wait_group", "bar.sync"],
)
def test_it_fails_without_any_one_kind_of_wait(grids, wait):
    inputs = inputs_of([(1, 200)])
    with gpusim.omitting(wait), pytest.raises(RuntimeError, match="mla_hopper_kernel"):
        attend(*inputs, DIMS[0], scale=0.05, causal=True)


def test_unchecked_garbage_stays_inside_the_arguments_and_ends(grids):
    q, cache, _ = inputs_of([(3, 200)])
    garbage = ints([-(2**31), -1, 0, 2, 90, 177, 2**31 - 1])
    for _ in range(12):
        indices = [garbage[torch.randint(7, shape)] for shape in ((3, 5), (4,), (3,))]
        assert attend(q, cache, indices, DIMS[0], scale=0.05, causal=True).shape == (3, 64, 512)
    torch.cuda.synchronize()
    assert len(grids) == 12


@pytest.mark.simulator
@pytest.mark.parametrize("is_planned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_untuned_card_runs_it_after_a_trial(is_planned):
    """On a real card the timing may go either way."""
    inputs = inputs_of([(2, 130)], *((128, 16, torch.float16) if is_planned else ()))
    plan = plan_for(*inputs) if is_planned else None
    check(*inputs, DIMS[0], plan=plan)
    with gpusim.count_launches() as launches:
        attend(*inputs, DIMS[0], scale=0.05, causal=True, plan=plan)
    assert launches[0].kernel == "mla_hopper_kernel"
