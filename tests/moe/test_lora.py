"""`fused_moe` with adapters gives the results of experts that have them merged in."""

import pytest
import torch
import torch.nn.functional as F

from fusedops import fused_moe, quantize_weight
from tests.moe.test_experts import plain_moe
from tests.support import DEVICE, check_against_plain, counted, every_dtype, randn

EXPERTS, HIDDEN, WIDTH = 3, 64, 32


def inputs(tokens, dtype=torch.float32, ranks=(5, 20)):
    """x, the routing weights and the four factors; the experts; and ids, some of them skipped."""
    shapes = (ranks[0], HIDDEN), (2 * WIDTH, ranks[0]), (ranks[1], WIDTH), (HIDDEN, ranks[1])
    shapes += (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
    *factors, gate_up, down = (randn(EXPERTS, *shape, dtype=dtype, std=0.2) for shape in shapes)
    ids = torch.rand(tokens, EXPERTS + 1).argsort()[:, :2].to(DEVICE)
    return (randn(tokens, HIDDEN, dtype=dtype), randn(tokens, 2), *factors), (gate_up, down), ids


def check(leaves, experts, ids, adapted=("gate_up_lora", "down_lora"), **options):
    def ours(x, weights, *factors):
        pairs = {"gate_up_lora": factors[:2], "down_lora": factors[2:]}
        lora = {name: pairs[name] for name in adapted}
        return fused_moe(x, *experts, weights, ids, act_bits=16, **lora, **options)

    def linear(rows, parts, bias):
        w, a, b = parts
        y = F.linear(rows, w, None if bias is None else bias.to(rows.dtype))
        return y if a is None else y + rows @ a.T @ b.T

    def plain(x, weights, *factors):
        both = []
        for name, w, start in zip(("gate_up_lora", "down_lora"), experts, (0, 2), strict=True):
            pair = factors[start : start + 2] if name in adapted else [[None] * EXPERTS] * 2
            floats = w if torch.is_tensor(w) else w.dequantize()
            both.append(list(zip(floats.to(x.dtype), *pair, strict=True)))
        return plain_moe(x, *both, weights, ids, linear=linear, **options)

    check_against_plain(ours, plain, *leaves, gradients=True)


@every_dtype
def test_values_and_gradients(backend, dtype):
    check(*inputs(20, dtype))


@pytest.mark.parametrize("adapted", ["gate_up_lora", "down_lora"])
def test_one_projection_at_a_decode_size(backend, adapted):
    check(*inputs(3), adapted=[adapted])


def test_gpt_oss_with_strided_factors_and_several_row_tiles(backend):
    (x, weights, *factors), experts, ids = inputs(300, torch.bfloat16)
    factors = [factor.permute(1, 2, 0).contiguous().permute(2, 0, 1) for factor in factors]
    biases = {"gate_up_bias": randn(EXPERTS, 2 * WIDTH), "down_bias": randn(EXPERTS, HIDDEN)}
    biases = {name: bias.bfloat16() for name, bias in biases.items()}
    experts = [w.mT.contiguous().mT for w in experts]
    check((x, weights, *factors), experts, ids, activation="gpt_oss", interleaved=True, **biases)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_packed_experts(backend, format):
    leaves, experts, ids = inputs(9, torch.bfloat16)
    check(leaves, [quantize_weight(w, format=format, rotate=False) for w in experts], ids)


def test_adapters_see_the_activations_before_they_are_quantized(backend):
    (x, weights, *factors), experts, ids = inputs(9)
    zeros, lora = [0 * w for w in experts], {"gate_up_lora": factors[:2], "down_lora": factors[2:]}
    actual = fused_moe(x, *map(quantize_weight, zeros), weights, ids, act_bits=4, **lora)
    torch.testing.assert_close(actual, fused_moe(x, *zeros, weights, ids, **lora))


def test_no_tokens_give_zero_gradients(backend):
    (x, weights, *factors), experts, ids = inputs(0)
    factors = [factor.requires_grad_() for factor in factors]
    y = fused_moe(x, *experts, weights, ids, gate_up_lora=factors[:2], down_lora=factors[2:])
    assert not any(grad.any() for grad in torch.autograd.grad(y.sum(), factors))


@pytest.mark.skipif(DEVICE != "cpu", reason="counts the interpreter's launches")
def test_adapters_add_one_narrow_launch_each(kernels):
    (x, weights, *factors), experts, ids = inputs(20)
    with counted() as plain:
        fused_moe(x, *experts, weights, ids)
    with counted() as adapted:
        fused_moe(x, *experts, weights, ids, gate_up_lora=factors[:2], down_lora=factors[2:])
    assert len(adapted) == len(plain) + 2


def test_bad_factors_are_named():
    (x, weights, a, b, *_), experts, ids = inputs(2)
    with pytest.raises(ValueError, match=r"down_lora's A has shape \[3, 5, 64\], expected"):
        fused_moe(x, *experts, weights, ids, down_lora=(a, b))
    with pytest.raises(TypeError, match=r"gate_up_lora's B has dtype torch\.float16"):
        fused_moe(x, *experts, weights, ids, gate_up_lora=(a, b.half()))
    with pytest.raises(TypeError, match=r"expected tensors \(A, B\)"):
        fused_moe(x, *experts, weights, ids, gate_up_lora=(a, None))
