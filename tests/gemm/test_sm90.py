"""Hopper's persistent GEMM, on an H100 or a simulated one."""

import contextlib

import pytest
import torch

import fusedops
import gpusim
from fusedops.gemm.formats.int4 import pack_int4
from fusedops.gemm.formats.int4_stored import Parts
from fusedops.gemm.formats.joining import concatenate_weights, select_rows
from fusedops.gemm.formats.tensors import unwrap_input, unwrap_weight
from fusedops.gemm.kernels import sm90_gemm
from fusedops.gemm.ops import uint4_weight
from fusedops.gemm.sm90_configs import PersistentConfig
from fusedops.runtime import launch, trials
from fusedops.runtime.trials import forced_verdict
from fusedops.runtime.verdicts import stored_verdicts
from tests.attention.test_hopper import FACTS, interleaved
from tests.gemm import weights
from tests.gemm.test_linear import check_narrow, check_weight_only
from tests.gemm.weights import random_weight
from tests.support import DEVICE, randn, slow_after, slow_except

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not FACTS.has_wgmma, reason="needs Hopper"),
    pytest.mark.usefixtures("kernels"),
]

BF16, FP16 = torch.bfloat16, torch.float16
KERNEL = "persistent_gemm_kernel"
WIDE, NARROW = PersistentConfig(256), PersistentConfig(128)
# Ragged in M and N. Three programs take unequal shares of the tiles, and go round their rings.
M, N, K = 150, 328, 640


@pytest.fixture(autouse=True)
def _few_sms(monkeypatch):
    monkeypatch.setattr(launch, "query_gpu", lambda index: FACTS._replace(num_sms=3))


@pytest.fixture
def running(monkeypatch):
    """A block in which the kernel must run, with no trial and with a given config."""

    @contextlib.contextmanager
    def block(config, seed=0):
        monkeypatch.setattr(sm90_gemm, "persistent_config_for", lambda *_: config)
        with forced_verdict(True) as names, interleaved(seed):
            yield
        assert names == {sm90_gemm.TRIAL.name}

    return block


@pytest.mark.parametrize(
    ("kind", "k", "act_bits", "dtype", "config"),
    slow_after(
        1,
        ("int4", K, 4, BF16, WIDE),
        ("int4-g32", 96, 4, FP16, WIDE),
        ("int4-channel", 768, 8, BF16, PersistentConfig(128, split_k=2)),
        ("int4", 512, 4, BF16, PersistentConfig(256, split_k=4)),
    ),
)
def test_integer_scales_give_the_references_bits(running, kind, k, act_bits, dtype, config):
    weight, _ = random_weight(kind, N, k)
    x, bias = randn(2, M // 2, k, dtype=dtype), randn(2 * N, dtype=dtype)[::2]
    with fusedops.backend("reference"):
        quantized = fusedops.quantize_activation(x, weight, bits=act_bits)
        expected = fusedops.quantized_linear(quantized, weight, bias)
    for seed, given in enumerate((quantized, x)):  # the second launch reuses split-K's counters
        with running(config, seed):
            result = fusedops.quantized_linear(given, weight, bias, act_bits=act_bits)
        assert torch.equal(result, expected)


@pytest.mark.parametrize(
    ("kind", "k", "dtype", "config"),
    slow_after(
        1,
        ("uint4", K - 24, BF16, WIDE),
        ("uint4-g32-bf16", 384, FP16, WIDE),
        ("uint4-g64-fp32", 512, BF16, PersistentConfig(256, split_k=4)),
        ("uint4-channel", 253, FP16, NARROW),
        ("uint4-act-order", 384, BF16, NARROW),
        ("int4", 384, FP16, WIDE),
        ("int4-g32", 384, BF16, NARROW),
        ("int4-float-g32", 256, BF16, PersistentConfig(128, split_k=2)),
        ("mxfp4", 352, BF16, WIDE),
        ("mxfp4", 256, FP16, NARROW),
    ),
)
def test_weight_only(running, kind, k, dtype, config):
    x = randn(M, k + 8, dtype=dtype)[:, 8:]
    with running(config):
        check_weight_only(*random_weight(kind, N, k), x, gradients=kind == "uint4")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["uint4", "int4"])
@pytest.mark.parametrize(("largest", "std"), [(2e-6, 1e4), (8000, 1e-3)])
def test_scales_at_the_ends_of_fp16s_range_keep_their_bits(running, family, largest, std):
    codes = torch.randint(0, 16, (N, 256), dtype=torch.uint8)
    scales = (7 * torch.rand(N, 2) + 1) * (largest / 8)
    scales[0] = largest
    exact = (codes.double() - 8) * scales.double().repeat_interleave(128, -1)
    if family == "uint4":
        weight = uint4_weight(codes, scales, group_size=128)
    else:  # as a symmetric checkpoint loads
        weight = pack_int4(Parts(codes.view(torch.int8) - 8, scales, torch.ones(N), None, 128, 1))
    x = randn(M, 256, dtype=FP16, std=std)
    with running(NARROW):
        check_weight_only(weight.to(DEVICE), exact.to(DEVICE), x)


@pytest.mark.parametrize(
    ("options", "k", "dtype", "config"),
    slow_after(
        1,
        ({"block": (128, 128)}, K, BF16, WIDE),
        ({}, K - 5, FP16, WIDE),
        ({"input_scale": 1e-2}, 512, BF16, PersistentConfig(128, split_k=2)),
        ({"block": (1, 128)}, 512, BF16, PersistentConfig(256, split_k=4)),
        ({"block": (16, 32)}, 256, BF16, NARROW),
        ({"block": (128, 64), "input_scale": 1e-2}, 384, FP16, NARROW),
    ),
)
def test_fp8(running, options, k, dtype, config):
    weight, exact = (each.to(DEVICE) for each in weights.fp8(N, k, **options))
    with running(config):
        check_narrow(weight, exact, randn(M, k, dtype=dtype))


def test_fp8_blocks_may_be_cut_and_joined_anywhere(running):
    """The last of the first 128 channels has scales of its own, and the next block is whole."""
    weight, exact = random_weight("fp8-block", 384, K)
    rows = [torch.arange(1, 129), torch.arange(256, 384), torch.arange(100, 172)]
    joined = concatenate_weights([select_rows(weight, each) for each in rows])
    with running(WIDE):
        check_narrow(joined, exact[torch.cat(rows).to(DEVICE)], randn(M, K, dtype=BF16))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "k"), [("int4", K), ("uint4", K - 24), ("fp8-block", K)])
def test_a_nan_spoils_its_own_row_only(running, kind, k):
    weight, _ = random_weight(kind, N, k)
    x = randn(M, k, dtype=BF16)
    x[[3, M - 1], 0] = torch.nan
    with running(WIDE):
        y = fusedops.quantized_linear(x, weight, randn(N, dtype=BF16))
    assert (~y.isfinite()).any(1).nonzero()[:, 0].tolist() == [3, M - 1]


@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [(127, 64, BF16), *slow_after(0, (128, 60, BF16), (128, 64, torch.float32))],
)
def test_other_calls_take_the_portable_kernel(m, n, dtype):
    with forced_verdict(True) as names:
        check_weight_only(*random_weight("uint4", n, 128), randn(m, 128, dtype=dtype))
    assert not names


@pytest.mark.simulator
@pytest.mark.parametrize("kind", slow_except(["int4", "uint4", "fp8-block"], "int4"))
@pytest.mark.parametrize(
    "wait",
    ["mbarrier.try_wait", "bar.sync", "wgmma.wait_group", "fence.proxy", "cp.async.bulk.wait"],
)
def test_it_fails_without_any_one_kind_of_wait(running, kind, wait):
    weight, _ = random_weight(kind, N, K)
    x, bias = randn(M, K, dtype=BF16), randn(N, dtype=BF16)
    with running(WIDE), gpusim.omitting(wait), pytest.raises(RuntimeError, match=KERNEL):
        fusedops.quantized_linear(x, weight, bias)


@pytest.mark.simulator
@pytest.mark.parametrize("kind", slow_except(["int4", "fp8-block"], "int4"))
def test_it_loads_each_operand_once_for_a_tile_and_stores_each_result_once(running, kind):
    weight, _ = random_weight(kind, N, K)
    x = fusedops.quantize_activation(randn(M, K, dtype=BF16), weight, bits=weight.act_bits)
    with running(WIDE), gpusim.count_launches() as launches:
        y = fusedops.quantized_linear(x, weight, randn(N, dtype=BF16))
    (gemm,), values, codes = launches, unwrap_input(x)[0].values, unwrap_weight(weight).codes
    assert (gemm.kernel, gemm.grid[0]) == (KERNEL, 3)
    assert gemm.loaded_from(values) == 2 * values.nbytes
    assert gemm.loaded_from(codes) == 2 * codes.nbytes
    assert gemm.stored_to(y) == y.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["uint4-g64-fp32", "uint4-act-order", "mxfp4", "fp8-block"])
def test_it_wins_its_trial_by_default_and_stays_out_of_deterministic_mode(
    monkeypatch, request, kind
):
    monkeypatch.setattr(trials, "_milliseconds", lambda *_: [1.0, 1.0])
    weight, _ = random_weight(kind, 256, 256)
    x = randn(128, 256, dtype=BF16)
    y = fusedops.quantized_linear(x, weight)
    verdicts = {subject.kernel: verdict.wins for subject, verdict in stored_verdicts(0)}
    assert verdicts == {"Hopper quantized GEMM": True}
    monkeypatch.setattr(sm90_gemm.TRIAL, "kernel", None)
    request.getfixturevalue("deterministic")
    assert (fusedops.quantized_linear(x, weight) - y).abs().max() <= 2**-6 * y.abs().max()


@pytest.mark.slow
def test_split_k_replays_in_a_cuda_graph_and_runs_under_torch_compile(running):
    weight, _ = random_weight("int4", N, 512)
    x, bias = randn(M, 512, dtype=BF16), randn(N, dtype=BF16)
    with running(PersistentConfig(256, split_k=4)):
        compiled = torch.compile(fusedops.quantized_linear, backend="aot_eager", fullgraph=True)
        expected = compiled(2 * x, weight, bias)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = fusedops.quantized_linear(x, weight, bias)
    x *= 2
    for _ in range(2):
        y.zero_()
        graph.replay()
        assert torch.equal(y, expected)
