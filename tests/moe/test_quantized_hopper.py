"""Quantized experts on Hopper's persistent GEMM, on an H100 or a simulated one."""

import pytest
import torch

import fusedops
import gpusim
from fusedops import fused_moe
from fusedops.gemm.formats.tensors import unwrap_weight, wrap_weight
from fusedops.moe.call import MoeCall
from fusedops.moe.kernels import quantized_gemms
from fusedops.moe.kernels.sort import sort_assignments
from fusedops.runtime import launch, trials
from fusedops.runtime.agreement import disagreement
from fusedops.runtime.trials import forced_verdict
from fusedops.runtime.verdicts import stored_verdicts
from tests.attention.test_hopper import FACTS, FEW_SMS, interleaved
from tests.gemm.weights import random_weight
from tests.moe.test_experts import plain_moe
from tests.support import assert_accurate, check_against_plain, ints, randn, slow_after

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not FACTS.has_wgmma, reason="needs Hopper"),
    pytest.mark.usefixtures("kernels"),
]

BF16, FP16 = torch.bfloat16, torch.float16
TRIALS = {"Hopper quantized experts' gate and up", "Hopper quantized experts' down"}
# Experts of no rows, of two tiles, of one row and of a whole tile, and some skipped assignments.
COUNTS, SKIPPED = [0, 195, 1, 128], 12
HIDDEN, WIDTH = 288, 160


@pytest.fixture(autouse=True)
def _few_sms(monkeypatch):
    monkeypatch.setattr(launch, "query_gpu", lambda index: FEW_SMS)


def layer_inputs(kind, dtype=BF16):
    """x, the packed weights, the exact ones, the routing weights and the ids."""
    ids = [expert for expert, count in enumerate(COUNTS) for _ in range(count)] + [-1] * SKIPPED
    ids = ints(ids)[torch.randperm(len(ids))].view(-1, 2)
    shapes = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
    packed, exact = zip(*(random_weight(kind, 4, *shape) for shape in shapes), strict=True)
    return randn(len(ids), HIDDEN, dtype=dtype), packed, exact, randn(*ids.shape), ids


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    slow_after(
        0,
        ("mxfp4", BF16, {"activation": "gpt_oss", "interleaved": True}),
        ("uint4-g64-fp32", FP16, {}),
    ),
)
def test_weight_only_experts(kind, dtype, options):
    x, packed, exact, weights, ids = layer_inputs(kind, dtype)

    def layer(function, matrices, x, weights, gate_up_bias, down_bias):
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return function(x, *matrices, weights, ids, **biases, **options)

    with forced_verdict(True) as names, interleaved():
        check_against_plain(
            lambda *args: layer(fused_moe, packed, *args),
            lambda *args: layer(plain_moe, [w.to(args[0].dtype) for w in exact], *args),
            x, weights, randn(4, 2 * WIDTH, dtype=dtype), randn(4, HIDDEN, dtype=dtype),
        )  # fmt: skip
    assert names >= TRIALS


@pytest.mark.parametrize(("kind", "act_bits"), slow_after(1, ("int4", 4), ("fp8-block", 8)))
def test_each_gemm_with_narrow_activations_equals_a_linear_layer_for_each_expert(kind, act_bits):
    """One GEMM at a time, since a last bit of the first can tip a code of the second's input."""
    x, packed, exact, weights, ids = layer_inputs(kind)
    gate_up, down = map(unwrap_weight, packed)
    call, assignments = MoeCall(weights, None, None, ids, "silu", False), sort_assignments(ids, 4)
    with forced_verdict(True) as names, interleaved():
        hidden, both = quantized_gemms.gate_up(
            x, gate_up, act_bits, call, assignments, True, 128, None
        )
        out = quantized_gemms.down(hidden, down, act_bits, None, assignments.offsets, 128, None)
    assert names == TRIALS

    used = sum(COUNTS)
    tokens = x[assignments.assignment_of_row[:used].long() // 2]
    for given, weight, matrices, result in zip(
        (tokens, hidden[:used]), packed, exact, (both, out), strict=True
    ):
        first = wrap_weight(type(weight), unwrap_weight(weight).expert(0))
        with fusedops.backend("reference"):
            rounded = fusedops.quantize_activation(given, first, bits=act_bits).dequantize()
        pairs = list(zip(rounded.split(COUNTS), matrices, strict=True))
        plain, expected = (
            torch.cat([rows.to(dtype) @ w.to(dtype).T for rows, w in pairs])
            for dtype in (BF16, torch.float64)
        )
        assert_accurate(result[:used], plain, expected)
        assert result[used:].isnan().all()  # as they were allocated
    gate, up = both[:used].double().chunk(2, -1)
    activated = torch.nn.functional.silu(gate) * up
    assert_accurate(hidden[:used], activated.to(BF16), activated)


@pytest.mark.simulator
def test_an_experts_weights_are_read_once_for_each_of_its_row_tiles():
    x, packed, _, weights, ids = layer_inputs("int4")
    with forced_verdict(True), gpusim.count_launches() as launches:
        fused_moe(x, *packed, weights, ids)
    gemms = [each for each in launches if each.kernel == "persistent_gemm_kernel"]
    for gemm, weight in zip(gemms, packed, strict=True):
        codes = unwrap_weight(weight).codes
        # Of four row tiles, three read on to 512 channels, and the last stops at the tensor's end.
        assert gemm.loaded_from(codes) == (3 * 512 + codes.shape[1]) * codes[0, 0].nbytes


@pytest.mark.simulator
def test_skipped_assignments_are_neither_copied_nor_activated():
    x, packed, _, weights, ids = layer_inputs("mxfp4")
    call, assignments = MoeCall(weights, None, None, ids, "silu", False), sort_assignments(ids, 4)
    with forced_verdict(True), gpusim.count_launches() as launches:
        hidden, _ = quantized_gemms.gate_up(
            x, unwrap_weight(packed[0]), 16, call, assignments, False, 128, None
        )
    assert launches[0].loaded_from(x) == sum(COUNTS) * x[0].nbytes
    assert launches[-1].stored_to(hidden) == hidden[: sum(COUNTS)].nbytes


@pytest.mark.slow
def test_both_gemms_win_their_trials_by_default_and_agree_with_the_fallbacks(monkeypatch):
    monkeypatch.setattr(trials, "_milliseconds", lambda *_: [1.0, 1.0])
    x, packed, _, weights, ids = layer_inputs("int4")
    y = fused_moe(x, *packed, weights, ids)
    verdicts = {subject.kernel: verdict.wins for subject, verdict in stored_verdicts(0)}
    assert verdicts == dict.fromkeys(TRIALS, True)
    with forced_verdict(False):
        assert disagreement(y, fused_moe(x, *packed, weights, ids)) is None


@pytest.mark.slow
def test_a_batch_whose_every_assignment_is_skipped_gives_zeros():
    x, packed, _, weights, ids = layer_inputs("int4")
    with forced_verdict(True) as names, interleaved():
        y = fused_moe(x, *packed, weights, torch.full_like(ids, -1))
    assert names == TRIALS
    assert not y.any()
