"""Sizes past a limit are refused before the memory for them is allocated."""

import pytest
import torch

import fusedops
from fusedops.gemm import ops
from tests.caps import refused_within_caps


def huge(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def experts(tokens, top_k):
    routing = huge(tokens, top_k), huge(tokens, top_k, dtype=torch.int32)
    return fusedops.fused_moe(huge(tokens, 4096), huge(2, 16, 4096), huge(2, 4096, 8), *routing)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fusedops.quantize_weight(huge(2, 2**40)), "expected 1 to 65536"),
        (lambda: fusedops.nn.W4A4Linear(2**40, 2), "in_features is .*, expected 1 to 65536"),
        (lambda: fusedops.nn.MoE(64, 64, 2**34, 2), "num_experts is .*, expected 1 to 1024"),
        (lambda: fusedops.route(huge(2**20, 2**20), 2), "expected 1 to 1024"),
        (lambda: experts(2, 2**40), "k is .*, expected 0 to 1024"),
        (lambda: experts(2**30, 2), "assignments T k is 2147483648, expected 0 to 1073741824"),
        (
            lambda: fusedops.grouped_gemm(huge(2**40, 8), huge(1, 8, 8), torch.tensor([0])),
            "number of rows is .*, expected 0 to 1073741824",
        ),
    ],
)
def test_a_size_past_its_limit_is_refused(call, message):
    with refused_within_caps(message):
        call()


def test_groups_that_padding_would_multiply_are_refused():
    codes = torch.zeros(1, 8192, dtype=torch.uint8)
    with refused_within_caps("takes 262144 columns, expected at most 131072"):
        ops.uint4_weight(codes, torch.ones(1, 8192), group_size=1)


def test_an_fp8_block_may_be_far_taller_than_the_weight():
    values = torch.ones(2, 32).to(torch.float8_e4m3fn)
    weight = ops.fp8_weight(values, torch.full((1, 1), 3.0), block=(2**40, 32))
    assert torch.equal(weight.dequantize(), torch.full((2, 32), 3.0))
