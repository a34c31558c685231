"""Experts in every weight format, forward and backward."""

import pytest
import torch

from fusedops import fused_moe
from tests.gemm.weights import random_weight
from tests.moe.test_experts import plain_moe, random_ids
from tests.support import check_against_plain, randn

HIDDEN, WIDTH = 160, 48


def experts_in(kind):
    gate_up, down = random_weight(kind, 3, 2 * WIDTH, HIDDEN), random_weight(kind, 3, HIDDEN, WIDTH)
    return zip(gate_up, down, strict=True)


@pytest.mark.parametrize("kind", ["uint4-act-order", "nvfp4", "mxfp4", "fp8-block", "int4"])
@pytest.mark.parametrize(("tokens", "interleaved"), [(5, False), (40, True)])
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
