"""The two portable launches that serve up to 16 tokens."""

import contextlib

import pytest
import torch

import fusedops
import gpusim
from fusedops.checkpoints.sharding import whole
from fusedops.engine.model.linear import DenseLinear, QuantizedLinear
from fusedops.engine.model.moe import Moe, MoeSpec
from fusedops.engine.model.router import Router
from fusedops.runtime.trials import forced_verdict
from tests.moe.test_experts import moe_inputs, plain_moe, random_ids
from tests.support import DEVICE, check_against_plain, counted, ints, randn

KERNELS = ["route_kernel", "gate_up_decode_kernel", "down_decode_kernel"]


@pytest.fixture(autouse=True)
def _portable_kernels():
    with forced_verdict(False):
        yield


def kernels_of(call):
    if DEVICE == "cuda" and not gpusim.simulated_card():
        pytest.skip("launches are counted in the interpreter and the simulator")
    with counted() if DEVICE == "cpu" else gpusim.count_launches() as launches:
        call()
    return [launch.kernel for launch in launches]


@pytest.mark.parametrize("tokens", [1, 16])
def test_the_module_takes_three_launches_from_its_logits(kernels, tokens):
    layer = fusedops.nn.MoE(48, 40, 8, 2, device=DEVICE, dtype=torch.bfloat16)
    x = randn(tokens, 48, dtype=torch.bfloat16)
    assert kernels_of(lambda: layer(x)) == KERNELS


@pytest.mark.parametrize(("tokens", "act_bits"), [(1, None), (16, None), (1, 4), (16, 8)])
def test_so_does_the_engines_block_besides_its_quantizers(kernels, tokens, act_bits):
    x, *matrices, _ = moe_inputs(random_ids(tokens, 4, 2), 4, dtype=torch.bfloat16)
    experts = (
        QuantizedLinear(fusedops.quantize_weight(w), None, act_bits)
        if act_bits
        else DenseLinear(w, None)
        for w in matrices
    )
    router = Router(DenseLinear(randn(4, 48, dtype=x.dtype), None), 2, True, None, None)
    block = Moe(MoeSpec(48, 40, 4, 2), router, *experts, whole(4), None)
    names = kernels_of(lambda: block(x))
    assert [name for name in names if name != "quantize_activation_kernel"] == KERNELS
    assert len(names) == (5 if act_bits else 3)


@pytest.mark.parametrize(
    "rows",
    [[[1, 1, 1]] * 15 + [[0, 1, 7]], [[2, -1, 0]], [[-1, 3, -1]] * 2],
    ids=["one-expert-fills-three-tiles", "one-token", "all-skipped"],
)
@pytest.mark.parametrize("scales", [None, "integer", "float"])
def test_the_result_is_that_of_the_separate_launches_to_the_bit(kernels, monkeypatch, rows, scales):
    ids = ints(rows)
    x, *matrices, weights = moe_inputs(ids, 3, hidden=144, width=72, dtype=torch.bfloat16)
    if scales:
        matrices = [fusedops.quantize_weight(w, scales=scales) for w in matrices]
        weights = weights.bfloat16().float()  # so that fusing a multiply and an add changes nothing
    inputs = x, *matrices, weights
    results = []
    for seed in range(3 if gpusim.simulated_card() else 1):
        order = gpusim.interleaved(seed, 1 + 3 * seed) if gpusim.simulated_card() else None
        with order or contextlib.nullcontext():
            results.append(fusedops.fused_moe(*inputs, ids))
    monkeypatch.setattr("fusedops.moe.configs.MAX_DECODE_TOKENS", 0)
    expected = fusedops.fused_moe(*inputs, ids)
    assert all(torch.equal(result, expected) for result in results)


def test_the_most_experts(kernels):
    ids = ints([[1023, 0, 512], [512, 1024, 1023], [7, 1023, 31]])
    inputs = moe_inputs(ids, 1024, hidden=16, width=16, dtype=torch.float16)
    check_against_plain(
        lambda *t: fusedops.fused_moe(*t, ids), lambda *t: plain_moe(*t, ids), *inputs
    )
