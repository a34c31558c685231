"""The Gluon forward kernel, on an H100 or a simulated one."""

import contextlib

import pytest
import torch

import fusedops
import gpusim
from fusedops.attention.kernels.forward import hopper_forward
from fusedops.runtime import launch
from fusedops.runtime.devices import facts_of
from fusedops.runtime.tuning import Lookup, forced
from tests.attention.plain import packed_inputs, paged_inputs, plain_packed, plain_paged
from tests.support import DEVICE, check_against_plain, ints, randn, slow_after

FACTS = facts_of(torch.device(DEVICE))
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not FACTS.has_wgmma, reason="needs Hopper")]

# Whole and ragged tiles, a chunk, no queries, no keys, and queries before the first key.
LENGTHS = [(300, 300), (70, 520), (0, 9), (5, 0), (1, 128), (140, 30)]


@contextlib.contextmanager
def hopper_kernel(monkeypatch, head_dim, seed=0, **fields):
    """Choose it as a tuned table would, and yield the list of its launches."""
    few_sms = FACTS._replace(num_sms=3)  # so that each program takes many tiles
    monkeypatch.setattr(launch, "query_gpu", lambda index: few_sms)
    grids = []

    def counted_launch(kernel, grid, *args, **options):
        grids.append(grid)
        launch.launch(kernel, grid, *args, **options)

    monkeypatch.setattr(hopper_forward, "launch", counted_launch)
    lookup = Lookup("attention", (128, head_dim, head_dim, 2, few_sms))
    wanted = ({"warp_specialize": True} | fields).items()
    config = next(each for each in lookup.candidates() if vars(each).items() >= wanted)
    order = gpusim.interleaved(seed) if gpusim.simulated_card() else contextlib.nullcontext()
    with forced(lookup, config), order:
        yield grids


def check(ours, plain, inputs, **options):
    indices = inputs[3:]
    check_against_plain(
        lambda *x: ours(*x, *indices, return_lse=True, **options),
        lambda *x: plain(*x, *indices, **options),
        *inputs[:3],
    )


@pytest.mark.parametrize(
    ("head_dim", "heads", "dtype", "window"),
    slow_after(
        1,
        (128, (6, 2), torch.bfloat16, None),
        (64, (2, 2), torch.float16, (200, 3)),
        (256, (4, 1), torch.bfloat16, None),
        (256, (2, 1), torch.float16, (0, 0)),
    ),
)
def test_packed(monkeypatch, head_dim, heads, dtype, window):
    inputs = packed_inputs(LENGTHS, heads, (head_dim, head_dim), dtype, padding=3)
    for tensor in inputs[:3]:
        tensor[-3:] = torch.nan
    for seed, causal in enumerate([True, False]):
        with hopper_kernel(monkeypatch, head_dim, seed) as grids:
            check(fusedops.packed_attention, plain_packed, inputs, causal=causal, window=window)
        assert grids == [(3,)]


@pytest.mark.parametrize(
    ("head_dim", "page_size", "window"),
    slow_after(
        1, (64, 16, (300, 0)), (128, 256, (300, 0)), (128, 16, None), (256, 64, None), (64, 7, None)
    ),
)
def test_paged_with_sinks(monkeypatch, head_dim, page_size, window):
    inputs = paged_inputs(LENGTHS, (4, 2), (head_dim, head_dim), page_size, torch.bfloat16, 2)
    options = {"causal": True, "window": window, "sinks": randn(4, std=3)}
    with hopper_kernel(monkeypatch, head_dim, head_major=True) as grids:
        check(fusedops.paged_attention, plain_paged, inputs, **options)
    assert grids == [(3,)]


@pytest.mark.slow
def test_a_graph_of_a_repeated_call_replays_on_new_values(monkeypatch):
    """Each launch must rebuild the descriptors, and each replay must zero the work counter."""
    first, second = (
        packed_inputs([(300, 300)], (6, 2), (128, 128), torch.bfloat16) for _ in range(2)
    )
    graph = torch.cuda.CUDAGraph()
    with hopper_kernel(monkeypatch, 128) as grids:
        expected = fusedops.packed_attention(*first, causal=True)
        with torch.cuda.graph(graph):
            out = fusedops.packed_attention(*second, causal=True)
        graph.replay()
        assert not torch.equal(out, expected)
        for target, source in zip(second, first, strict=True):
            target.copy_(source)
        graph.replay()
    assert torch.equal(out, expected)
    assert grids == [(3,)]


@pytest.mark.slow
def test_pages_behind_the_window_are_never_followed(monkeypatch):
    q, k, v, table, *lengths = paged_inputs([(90, 700)], (4, 2), (128, 128), 256, torch.bfloat16)
    options = {"causal": True, "window": (300, 0), "sinks": randn(4)}
    with hopper_kernel(monkeypatch, 128, head_major=True) as grids:
        expected = fusedops.paged_attention(q, k, v, table, *lengths, **options)
        k[table[0, 1], :54] = v[table[0, 1], :54] = torch.nan
        table[0, 0] = -5
        assert torch.equal(fusedops.paged_attention(q, k, v, table, *lengths, **options), expected)
    assert grids


@pytest.mark.slow
@pytest.mark.simulator
def test_unchecked_garbage_stays_inside_the_arguments_and_ends(monkeypatch):
    q, k, v, *_ = paged_inputs([(200, 300)], (4, 2), (128, 128), 16, torch.bfloat16)
    garbage = ints([-(2**31), -1, 0, 3, 90, 177, 2**31 - 1])
    with hopper_kernel(monkeypatch, 128, head_major=True) as grids:
        for _ in range(12):
            indices = (garbage[torch.randint(7, shape)] for shape in ((3, 20), (4,), (3,)))
            out = fusedops.paged_attention(q, k, v, *indices, causal=True, sinks=randn(4))
            assert out.shape == q.shape
    assert grids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dims", "options"), [((128, 128), {"softcap": 5.0}), ((112, 112), {})], ids=["softcap", "112"]
)
def test_a_call_that_it_cant_take_runs_the_portable_kernel(monkeypatch, dims, options):
    inputs = packed_inputs([(200, 200)], (2, 1), dims, torch.bfloat16)
    with hopper_kernel(monkeypatch, 128) as grids:
        check(fusedops.packed_attention, plain_packed, inputs, causal=True, **options)
    assert grids == []
