"""The experts' warp-specialised GEMMs, on an H100 or a simulated one."""

from functools import partial

import pytest
import torch

import gpusim
from fusedops import fused_moe, grouped_gemm
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import MIXTRAL_8X7B, QWEN3_30B_A3B
from fusedops.devtools.workloads import with_backward, workloads
from fusedops.moe.kernels import float_gemms
from fusedops.moe.kernels.sm90 import pipeline
from fusedops.runtime import launch, trials
from fusedops.runtime.agreement import disagreement
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.trials import forced_verdict
from fusedops.runtime.verdicts import stored_verdicts
from tests.attention.test_hopper import FACTS, FEW_SMS, interleaved
from tests.moe.test_experts import check_grouped, check_moe, moe_inputs, plain_moe
from tests.support import assert_accurate, check_against_plain, ints, randn

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not FACTS.has_wgmma, reason="needs Hopper"),
    pytest.mark.usefixtures("kernels"),
]

BF16 = torch.bfloat16
FORWARD = ["gate_up", "grouped_gemm"]
BACKWARD = ["activation_grad", "weight_grad", "grouped_gemm", "weight_grad"]
# Experts of no rows, of two tiles, of three blocks, of a block and a row, and of one row.
COUNTS = [0, 200, 192, 0, 65, 1]


def routed(counts=COUNTS, skipped=12):
    """Ids [T, 2] that give each expert its count."""
    ids = [expert for expert, count in enumerate(counts) for _ in range(count)] + [-1] * skipped
    return ints(ids)[torch.randperm(len(ids))].view(-1, 2)


def layer_inputs(ids, dtype=BF16):
    """Every GEMM has a ragged tile of columns, and ends half way through a step along K."""
    return moe_inputs(ids, len(COUNTS), hidden=288, width=160, dtype=dtype)


def transposed_inputs(ids, dtype):
    """With biases, and large enough to reach GPT-OSS's clamps."""
    x, *matrices, weights = layer_inputs(ids, dtype)
    biases = randn(6, 320, dtype=dtype), randn(288, 6, dtype=dtype).T
    return 4 * x, *(w.mT.contiguous().mT for w in matrices), weights, *biases


@pytest.fixture
def launched(monkeypatch):
    """The kernels have three SMs, and this lists their launches."""
    monkeypatch.setattr(launch, "query_gpu", lambda index: FEW_SMS)
    names = []

    def counted_launch(kernel, *args, **options):
        names.append(kernel.__name__.removesuffix("_hopper_kernel"))
        launch.launch(kernel, *args, **options)

    monkeypatch.setattr(pipeline, "launch", counted_launch)
    return names


@pytest.fixture
def runs(launched):
    """They run with no trial."""
    with forced_verdict(True):
        yield launched


def test_the_layer_and_its_gradients(runs):
    ids = routed()
    inputs = layer_inputs(ids)
    inputs[3][ids < 0] = torch.nan
    with interleaved():
        check_moe(inputs, ids)
    assert runs == FORWARD + BACKWARD


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "is_interleaved", "dtype"),
    [("gpt_oss", True, BF16), ("gelu", False, torch.float16)],
)
def test_transposed_weights_biases_and_other_activations(runs, activation, is_interleaved, dtype):
    ids = routed()
    inputs = transposed_inputs(ids, dtype)
    with interleaved(1):
        check_moe(inputs, ids, activation=activation, interleaved=is_interleaved)
    assert runs == FORWARD + BACKWARD


@pytest.mark.slow
@pytest.mark.parametrize("counts", [COUNTS, [0, 3300, 0, 0]], ids=str)
def test_grouped_gemm_zeroes_the_rows_past_the_last_offset(runs, counts):
    x, w = randn(sum(counts) + 70, 160, dtype=BF16), randn(len(counts), 288, 160, dtype=BF16)
    x[sum(counts) :] = torch.nan
    with interleaved(2):
        check_grouped(x, w, counts)
    assert runs == ["grouped_gemm", "grouped_gemm", "weight_grad"]


def test_a_batch_whose_assignments_are_all_skipped_gives_zeros(runs):
    ids = torch.full_like(routed(), -1)
    x, *others = layer_inputs(ids)
    with interleaved(5):
        outputs, grads = with_backward(partial(fused_moe, ids=ids), x * torch.nan, *others)()
    assert not any(tensor.any() for tensor in (*outputs, *grads))
    assert runs == FORWARD + BACKWARD


@pytest.mark.slow
@pytest.mark.parametrize("losers", [("GATE_UP", "WEIGHT_GRAD"), ("SORTED_GEMM", "ACTIVATION_GRAD")])
def test_a_portable_kernel_may_run_between_them(runs, monkeypatch, losers):
    for trial in (getattr(float_gemms, name) for name in losers):
        monkeypatch.setattr(trial, "kernel", trial.fallback)
    ids = routed()
    check_moe(layer_inputs(ids), ids)
    assert len(runs) == 3


def test_a_nan_stays_with_its_own_token_and_experts(runs):
    # Token 0 also fills the spare rows of every expert's last block.
    ids = routed()
    ids[0] = ints([2, 4])
    leaves = layer_inputs(ids)
    leaves[0][0] = torch.nan
    y = fused_moe(*(leaf.requires_grad_() for leaf in leaves), ids)
    x, w_gate_up, w_down, weights = torch.autograd.grad(y, leaves, y.detach())
    for by_token in (y, x, weights):
        assert by_token.isnan().any(1).nonzero().flatten().tolist() == [0]
    for by_expert in (w_gate_up, w_down):
        assert by_expert.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [2, 4]
    assert runs == FORWARD + BACKWARD


@pytest.mark.slow
def test_frozen_interleaved_experts_that_are_views_of_wider_tensors(runs):
    ids = routed()
    x, *matrices, weights = layer_inputs(ids)

    def amid_nans(tensor):
        wider = tensor.new_full([size + 32 for size in tensor.shape], torch.nan)
        return wider[tuple(map(slice, tensor.shape))].copy_(tensor)

    views = [amid_nans(tensor) for tensor in (*matrices, randn(6, 320, dtype=BF16))]

    def with_experts(layer):
        def run(x, weights):
            *experts, bias = (view.to(x.dtype) for view in views)
            return layer(x, *experts, weights, ids, interleaved=True, gate_up_bias=bias)

        return run

    with interleaved(3):
        layers = with_experts(fused_moe), with_experts(plain_moe)
        check_against_plain(*layers, amid_nans(x), weights, gradients=True)
    assert runs == [*FORWARD, "activation_grad", "grouped_gemm"]


@pytest.mark.slow
def test_fp16_gradients_that_fit_only_after_their_routing_weights(runs):
    ids = routed()
    x, w_gate_up, w_down, weights, *biases = transposed_inputs(ids, torch.float16)
    inputs = x / 4, w_gate_up, 64 * w_down, weights / 4096, *biases
    grad_y = randn(*x.shape, dtype=x.dtype, std=2048)
    assert (grad_y @ inputs[2][1]).isinf().any()

    def grad_x(layer, tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        y = layer(*leaves[:4], ids, activation="gelu", gate_up_bias=leaves[4], down_bias=leaves[5])
        return torch.autograd.grad(y, leaves, grad_y.to(y.dtype))[0]

    exact = grad_x(plain_moe, [tensor.double() for tensor in inputs])
    assert_accurate(grad_x(fused_moe, inputs), grad_x(plain_moe, inputs), exact, factor=3)
    assert runs == FORWARD + BACKWARD


@pytest.mark.slow
def test_unchecked_offsets_stay_inside_the_arguments_and_end(runs):
    x, w = randn(300, 160, dtype=BF16), randn(6, 288, 160, dtype=BF16)
    garbage = ints([-(2**31), -1, 0, 3, 90, 277, 2**31 - 1])
    for _ in range(4):
        y = grouped_gemm(x.requires_grad_(), w.requires_grad_(), garbage[torch.randint(7, (6,))])
        y.backward(y.detach())
        assert y.isfinite().all()
    assert len(runs) == 12


def test_a_graph_follows_new_routing_and_repeats_to_the_bit(runs):
    ids = routed()
    step = with_backward(partial(fused_moe, ids=ids), *layer_inputs(ids))
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    ids.copy_(routed(COUNTS[::-1]))
    with interleaved(4):
        graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)
    assert runs == 3 * (FORWARD + BACKWARD)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("kernel", "wait"),
    [
        pytest.param(kernel, wait, marks=[pytest.mark.slow] * ("mbarrier" in wait))
        for kernel in ("gate_up", "grouped_gemm", "activation_grad", "weight_grad")
        for wait in ("mbarrier.try_wait", "fence.proxy", "wgmma.wait", "bar.sync")
        if (kernel, wait) != ("grouped_gemm", "fence.proxy")  # it has no cp.async
    ],
)
def test_each_fails_without_any_one_kind_of_wait(runs, monkeypatch, kernel, wait):
    counted_launch = pipeline.launch

    def faulty_launch(each, *args, **options):
        with gpusim.omitting(wait if each.__name__.startswith(kernel) else ""):
            counted_launch(each, *args, **options)

    monkeypatch.setattr(pipeline, "launch", faulty_launch)
    ids = routed()
    with pytest.raises(RuntimeError, match=f"{kernel}_hopper_kernel"):
        with_backward(partial(fused_moe, ids=ids), *layer_inputs(ids))()


@pytest.mark.simulator
def test_weights_are_read_once_for_192_rows_and_each_result_is_written_once(runs):
    ids = routed()
    x, *matrices, weights = layer_inputs(ids)
    with gpusim.count_launches() as launches:
        _, grads = with_backward(partial(fused_moe, ids=ids), x, *matrices, weights)()
    gate_up, down, activation, down_grad, grad_x, gate_up_grad = (
        each for each in launches if "hopper" in each.kernel
    )
    row_tiles = sum(ceil_div(count, 192) for count in COUNTS)
    assert grad_x.loaded_from(matrices[0]) == row_tiles * matrices[0][0].nbytes
    assert activation.loaded_from(matrices[1]) == row_tiles * matrices[1][0].nbytes
    # For each of two tiles of columns, the rows of each block that has any.
    assert gate_up.loaded_from(x) == 2 * sum(64 * ceil_div(n, 64) for n in COUNTS) * x[0].nbytes
    assert max(down.stored.values()) == sum(COUNTS) * x[0].nbytes
    assert gate_up_grad.stored_to(grads[1]) == grads[1].nbytes
    assert down_grad.stored_to(grads[2]) == grads[2].nbytes


@pytest.mark.simulator
def test_qwens_routing_at_8192_tokens_is_padded_by_at_most_7_percent(runs):
    """A warp group multiplies just the blocks that were loaded for it."""
    _, ids = Inputs("cpu").routing(8192, QWEN3_30B_A3B)
    offsets = ids.flatten().bincount().cumsum(0).int().cuda()
    x, w = randn(ids.numel(), 64, dtype=BF16), randn(len(offsets), 160, 64, dtype=BF16)
    with gpusim.count_launches() as launches:
        grouped_gemm(x, w, offsets)
    assert x.nbytes <= launches[-1].loaded_from(x) <= 1.07 * x.nbytes
    assert runs == ["grouped_gemm"]


@pytest.mark.slow
def test_they_win_their_trials_untuned_and_stay_out_of_deterministic_mode(
    launched, monkeypatch, request
):
    monkeypatch.setattr(trials, "_milliseconds", lambda *_: [1.0, 1.0])
    ids = routed()
    step = with_backward(partial(fused_moe, ids=ids), *layer_inputs(ids))
    step()
    assert [verdict.wins for _, verdict in stored_verdicts(0)] == [True] * 6
    launched.clear()
    step()
    assert launched == FORWARD + BACKWARD
    request.getfixturevalue("deterministic")
    step()
    assert launched == FORWARD + BACKWARD


@pytest.mark.slow
@pytest.mark.filterwarnings("error:fusedops' Hopper")
def test_training_only_the_router_reports_no_disagreement(launched, monkeypatch):
    monkeypatch.setattr(trials, "_milliseconds", lambda *_: [1.0, 1.0])
    ids = routed()
    *frozen, weights = layer_inputs(ids)
    with_backward(lambda weights: fused_moe(*frozen, weights, ids), weights)()
    assert {verdict.wins for _, verdict in stored_verdicts(0)} == {True}


@pytest.mark.slow
def test_torch_compile_runs_them_and_gives_the_same_bits(runs):
    ids = routed()
    inputs, layer = layer_inputs(ids), partial(fused_moe, ids=ids)
    traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
    results = [with_backward(each, *inputs)() for each in (layer, traced)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert runs == 2 * (FORWARD + BACKWARD)


@pytest.mark.skipif(bool(gpusim.simulated_card()), reason="takes hours to simulate")
@pytest.mark.parametrize("model", [QWEN3_30B_A3B, MIXTRAL_8X7B], ids=lambda model: model.name)
def test_they_agree_with_their_fallbacks_at_the_benchmarks_sizes(model):
    (workload,) = (each for each in workloads(model) if each.case == "8192-tokens-train")
    results = []
    for wins in (True, False):
        with forced_verdict(wins) as names:
            outputs, grads = workload.prepare(Inputs("cuda"))()
        results.append([tensor.flatten(0, -2) for tensor in (*outputs, *grads)])
    assert len(names) == 4
    assert disagreement(*results) is None
