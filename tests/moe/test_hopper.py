"""The experts' warp-specialised GEMMs, on an H100 or a simulated one."""

import pytest
import torch

from fusedops.moe.kernels.sm90 import pipeline
from fusedops.runtime import launch
from fusedops.runtime.trials import forced_verdict
from tests.attention.test_hopper import FACTS, FEW_SMS, interleaved
from tests.moe.test_experts import check_grouped, check_moe, moe_inputs
from tests.support import ints, randn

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
    x, *matrices, weights = layer_inputs(ids, dtype)
    biases = randn(6, 320, dtype=dtype), randn(288, 6).T.to(dtype)
    inputs = 4 * x, *(w.mT.contiguous().mT for w in matrices), weights, *biases
    with interleaved(1):
        check_moe(inputs, ids, activation=activation, interleaved=is_interleaved)
    assert runs == FORWARD + BACKWARD


@pytest.mark.slow
def test_grouped_gemm_zeroes_the_rows_past_the_last_offset(runs):
    x, w = randn(sum(COUNTS) + 70, 160, dtype=BF16), randn(6, 288, 160, dtype=BF16)
    x[sum(COUNTS) :] = torch.nan
    with interleaved(2):
        check_grouped(x, w, COUNTS)
    assert runs == ["grouped_gemm", "grouped_gemm", "weight_grad"]
