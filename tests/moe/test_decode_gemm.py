"""Experts on the decode GEMM's main loop, on a GPU or a simulated one."""

import pytest
import torch

import fusedops
import gpusim
from fusedops import fused_moe
from fusedops.gemm.formats.tensors import unwrap_weight
from fusedops.moe.kernels.decode_schedule import schedule_tiles
from fusedops.moe.kernels.sort import sort_assignments
from fusedops.runtime.trials import forced_verdict
from tests.gemm.test_decode_gemm import decode_kernel
from tests.gemm.weights import random_weight
from tests.moe.test_experts import moe_inputs, plain_moe, random_ids
from tests.support import check_against_plain, ints, randn, slow_after, slow_except

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels")]

BF16, FP16 = torch.bfloat16, torch.float16
ROUTINGS = {
    "one-expert-fills-three-tiles": [[1, 1, 1]] * 15 + [[0, 1, 7]],
    "all-skipped": [[-1, 3, -1]] * 16,
    "one-token": [[2, -1, 0]],
}


@pytest.mark.parametrize("routing", slow_except(ROUTINGS, *list(ROUTINGS)[:2]))
def test_float_experts(routing):
    ids = ints(ROUTINGS[routing])
    with decode_kernel():
        check_against_plain(
            lambda *tensors: fused_moe(*tensors, ids),
            lambda *tensors: plain_moe(*tensors, ids),
            *moe_inputs(ids, 3, hidden=128, width=64, dtype=BF16),
        )


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    slow_after(
        0,
        ("uint4", BF16, {}),
        ("mxfp4", FP16, {"interleaved": True, "activation": "gpt_oss"}),
        ("int4", BF16, {"activation": "gelu_tanh"}),
    ),
    ids=str,
)
def test_weight_only_experts_with_biases(kind, dtype, options):
    hidden, width, ids = 1184, 40, random_ids(5, 4, 2)
    pairs = random_weight(kind, 3, 2 * width, hidden), random_weight(kind, 3, hidden, width)
    packed, exact = zip(*pairs, strict=True)

    def layer(function, matrices, x, weights, gate_up_bias, down_bias, **extra):
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return function(x, *matrices, weights, ids, **biases, **options, **extra)

    with decode_kernel():
        check_against_plain(
            lambda *args: layer(fused_moe, packed, *args, act_bits=16),
            lambda *args: layer(plain_moe, [w.to(args[0].dtype) for w in exact], *args),
            randn(5, hidden, dtype=dtype), randn(5, 2),
            randn(3, 2 * width, dtype=dtype), randn(3, hidden, dtype=dtype),
        )  # fmt: skip


def int4_layer(scales):
    ids = ints([[0, 2], [2, 0], [2, -1]])
    x, *matrices, weights = moe_inputs(ids, 3, hidden=384, width=128, dtype=BF16)
    packed = [fusedops.quantize_weight(w, scales=scales) for w in matrices]
    # In bf16, so that fusing a multiply and an add changes nothing.
    return x, *packed, weights.bfloat16().float(), ids


@pytest.mark.parametrize("scales", slow_except(["integer", "float"], "integer"))
def test_w4a4_experts_give_the_portable_kernels_result(scales):
    inputs = int4_layer(scales)
    with decode_kernel():
        result = fused_moe(*inputs)
    with forced_verdict(False):
        expected = fused_moe(*inputs)
    step = 0 if scales == "integer" else 2**-7 * expected.abs().max().item()
    torch.testing.assert_close(result, expected, rtol=0, atol=step)


@pytest.mark.parametrize(("experts", "top_k"), slow_after(1, (3, 3), (1024, 32)))
def test_the_schedule_is_the_sorts_and_its_tiles_cover_each_row_once(experts, top_k):
    ids = torch.randint(-1, experts + 1, (16, top_k), dtype=torch.int32).cuda()
    assignments, schedule = schedule_tiles(ids, experts, 16)
    expected = sort_assignments(ids, experts)
    kept = int(expected.offsets[-1])
    assert torch.equal(assignments.offsets, expected.offsets)
    assert torch.equal(assignments.row_of_assignment, expected.row_of_assignment)
    in_order = expected.assignment_of_row[:kept]
    assert torch.equal(assignments.assignment_of_row[:kept], in_order)
    assert torch.equal(schedule.token_of_row[:kept], in_order // top_k)
    tiles = sorted(schedule.tiles[: int(schedule.num_tiles)].tolist())
    covered = [(row, expert) for expert, first, n in tiles for row in range(first, first + n)]
    assert covered == list(enumerate(ids.flatten()[in_order.long()].tolist()))
    assert max(n for *_, n in tiles) <= 16


@pytest.mark.simulator
def test_it_reads_each_chosen_expert_once_and_fails_without_its_waits():
    inputs = int4_layer("integer")
    with decode_kernel(), gpusim.count_launches() as launches:
        fused_moe(*inputs)
    gemms = [each for each in launches if each.kernel.startswith("experts_")]
    for launch, weight in zip(gemms, inputs[1:3], strict=True):
        codes = unwrap_weight(weight).codes
        assert launch.loaded_from(codes) == codes.nbytes * 2 // 3
    fault = pytest.raises(RuntimeError, match="experts_gate_up_kernel")
    with decode_kernel(), gpusim.omitting("cp.async.wait_group"), fault:
        fused_moe(*inputs)


@pytest.mark.simulator
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_quantized", slow_except([True, False], True))
def test_it_wins_its_trial_by_default_and_stays_out_of_training(is_quantized):
    x, *rest = int4_layer("integer")
    if not is_quantized:
        rest[:2] = (w.dequantize().bfloat16() for w in rest[:2])

    def last_kernel():
        with gpusim.count_launches() as launches:
            fused_moe(x, *rest)
        return launches[-1].kernel

    assert last_kernel() == "experts_down_kernel"
    x.requires_grad_()
    assert last_kernel() == "down_decode_kernel"
