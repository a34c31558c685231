"""Decode's kernels whose programs coordinate, in random orders and with few of them resident."""

import pytest
import torch

import fusedops
import gpusim
from fusedops.devtools.inputs import Inputs
from fusedops.runtime import counters
from fusedops.runtime.trials import forced_verdict
from fusedops.sampling.ops import sample
from tests.support import ints, randn

pytestmark = pytest.mark.simulator


@pytest.fixture(autouse=True)
def _portable_gemm():
    with forced_verdict(False):
        yield


def linear_and_expected(tokens=3, scales="integer"):
    x = randn(tokens, 4096, dtype=torch.bfloat16)
    weight = fusedops.quantize_weight(randn(130, 4096), scales=scales)
    with fusedops.backend("reference" if scales == "integer" else "triton"):
        x = fusedops.quantize_activation(x, weight)
        expected = fusedops.w4a4_linear(x, weight)
    return lambda: fusedops.w4a4_linear(x, weight), expected


@pytest.mark.parametrize(("tokens", "scales"), [(1, "integer"), (16, "integer"), (5, "float")])
def test_split_k_is_exact_in_any_order(kernels, tokens, scales):
    linear, expected = linear_and_expected(tokens, scales)
    for seed, max_resident in enumerate([1, 2, 5, None]):
        with gpusim.interleaved(seed, max_resident), gpusim.count_launches() as launches:
            assert torch.equal(linear(), expected)
        assert (launches[-1].kernel, launches[-1].grid) == ("w4a4_gemm_kernel", (3, 8, 1))
    assert not counters.zeroed_counters(expected, 1).any()


def test_streams_and_graphs_that_overlap_share_no_counters(kernels):
    linear, expected = linear_and_expected()
    linear()
    graphs, results = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(linear())
    jobs = [graph.replay for graph in graphs] + [lambda: results.append(linear())] * 2
    with gpusim.interleaved(seed=0), gpusim.concurrent_streams():
        for job in jobs:
            with torch.cuda.stream(torch.cuda.Stream()):
                job()
    assert [torch.equal(result, expected) for result in results] == [True] * 4


def test_a_capture_with_no_counters_in_reserve_zeroes_its_own(kernels, monkeypatch):
    linear, expected = linear_and_expected()
    linear()
    monkeypatch.setitem(counters._RESERVES, expected.get_device(), counters._Reserve())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = linear()
    graph.replay()
    assert torch.equal(result, expected)


@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [
        (20_000, torch.bfloat16),
        pytest.param(151_936, torch.float16, marks=pytest.mark.slow),
        pytest.param(20_000, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_a_rows_slices_give_the_references_token_in_any_order(kernels, vocab, dtype):
    logits, temperature, min_p, _, top_p, keys = Inputs("cuda", dtype).sampling(5, vocab, 0, 0.5)
    temperature[0], top_p[1], logits[4] = 0, 1, logits[4].round()  # the last row has many ties
    args = logits, temperature, min_p, ints([9, 50, 0, 4000, 300]), top_p, keys
    with fusedops.backend("reference"):
        expected = sample(*args)
    for seed, max_resident in enumerate([3, None]):
        with gpusim.interleaved(seed, max_resident):
            assert torch.equal(sample(*args), expected)
