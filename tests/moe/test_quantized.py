"""Experts in every weight format, forward and backward."""

import pytest
import torch

import fusedops
from fusedops import fused_moe
from fusedops.gemm.formats.tensors import unwrap_weight, wrap_weight
from tests.gemm.weights import MAIN_KINDS, random_weight
from tests.moe.test_experts import plain_moe, random_ids
from tests.support import check_against_plain, randn

HIDDEN, WIDTH = 160, 48
QUICK = {("uint4-act-order", 40), ("int4", 5)}


def experts_in(kind):
    gate_up, down = random_weight(kind, 3, 2 * WIDTH, HIDDEN), random_weight(kind, 3, HIDDEN, WIDTH)
    return zip(gate_up, down, strict=True)


@pytest.mark.parametrize(
    ("kind", "tokens", "interleaved"),
    [
        pytest.param(kind, *form, marks=[] if (kind, form[0]) in QUICK else pytest.mark.slow)
        for kind in MAIN_KINDS
        for form in ((5, False), (40, True))
    ],
)
def test_weight_only_experts_and_their_gradients(backend, kind, tokens, interleaved):
    (packed, exact), ids = experts_in(kind), random_ids(tokens, 4, 2)

    def layer(function, matrices, x, weights, gate_up_bias, down_bias, **options):
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return function(x, *matrices, weights, ids, interleaved=interleaved, **biases, **options)

    check_against_plain(
        lambda *args: layer(fused_moe, packed, *args, act_bits=16),
        lambda *args: layer(plain_moe, [w.to(args[0].dtype) for w in exact], *args),
        randn(tokens, HIDDEN, dtype=torch.bfloat16),
        randn(tokens, 2),
        randn(3, 2 * WIDTH, dtype=torch.bfloat16),
        randn(3, HIDDEN, dtype=torch.bfloat16),
        gradients=True,
    )


@pytest.mark.parametrize("tokens", [5, pytest.param(70, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind", [pytest.param("nvfp4-calibrated", marks=pytest.mark.slow), "fp8-block"]
)
def test_experts_with_narrow_activations_equal_a_linear_layer_each(backend, kind, tokens):
    (packed, _), ids = experts_in(kind), random_ids(tokens, 4, 2)
    x, weights = randn(tokens, HIDDEN), randn(tokens, 2)
    each = [[wrap_weight(type(w), unwrap_weight(w).expert(e)) for e in range(3)] for w in packed]
    with fusedops.backend("reference"):
        expected = plain_moe(x, *each, weights, ids, linear=fusedops.quantized_linear)
    errors = (fused_moe(x, *packed, weights, ids) - expected).abs().amax(1) / expected.abs().max()
    # The last bit of an activation can tip one of its codes, which moves that token's row.
    assert (errors > 1e-5).sum() <= 1
    assert errors.max() < 0.1


def test_backward_keeps_the_packed_experts_and_the_pre_activation():
    (packed, _), ids = experts_in("nvfp4"), random_ids(4, 3, 2)
    with fusedops.backend("reference"):
        y = fused_moe(randn(4, HIDDEN).requires_grad_(), *packed, randn(4, 2), ids)
    kept = sum(tensor.nbytes for tensor in y.grad_fn.saved_tensors if tensor is not None)
    indices_and_weights = 256
    assert kept <= sum(w.nbytes for w in packed) + 8 * 2 * WIDTH * 4 + indices_and_weights
