"""A weight runs with the activations that it was made for, wherever it goes."""

import pytest
import torch

from fusedops import Int4Weight, fused_moe, quantize_activation, quantized_linear, w4a4_linear
from fusedops.gemm import ops
from fusedops.nn import QuantizedLinear, W4A4Linear
from tests.gemm.weights import random_weight
from tests.moe.test_experts import plain_moe, random_ids
from tests.support import DEVICE, randn

MADE_FOR = [("int4-g32", 8), ("int4-g32", 16), ("nvfp4", 16), ("fp8-channel", 8), ("uint4", 16)]


def made_for(kind, bits, *shape):
    return ops.with_act_bits(random_weight(kind, *shape)[0], bits)


@pytest.mark.parametrize(("kind", "bits"), MADE_FOR)
def test_linear_layers(backend, kind, bits):
    x, weight = randn(2, 64), made_for(kind, bits, 8, 64)
    rounded = x if bits == 16 else quantize_activation(x, weight, bits=bits).dequantize()
    expected = rounded @ weight.dequantize().T
    for y in (
        quantized_linear(x, weight),
        w4a4_linear(x, weight),
        quantized_linear(quantize_activation(x, weight), weight),
        QuantizedLinear(weight)(x),
    ):
        torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["int4-g32", "nvfp4"])
def test_experts_made_for_16_bits_and_an_explicit_4(backend, kind):
    experts = made_for(kind, 16, 2, 64, 64), made_for(kind, 16, 2, 64, 32)
    x, routing = randn(2, 64), (randn(2, 2), random_ids(2, 2, 2))
    exact = plain_moe(x, *(w.dequantize() for w in experts), *routing)
    torch.testing.assert_close(fused_moe(x, *experts, *routing), exact, rtol=1e-4, atol=1e-4)
    narrow = fused_moe(x, *experts, *routing, act_bits=4)
    assert torch.equal(narrow, fused_moe(x, *(ops.with_act_bits(w, 4) for w in experts), *routing))
    assert (narrow - exact).norm() > 0.01 * exact.norm()


@pytest.mark.parametrize("kind", ["uint4", "mxfp4", "fp8-channel"])
def test_4_bits_are_refused_by_a_format_that_lacks_them(kind):
    x, (weight, _) = randn(2, 64), random_weight(kind, 8, 64)
    experts = random_weight(kind, 2, 64, 64)[0], random_weight(kind, 2, 64, 32)[0]
    for call in (
        lambda: fused_moe(x, *experts, randn(2, 2), random_ids(2, 2, 2), act_bits=4),
        lambda: w4a4_linear(x, weight, act_bits=4),
        lambda: quantize_activation(x, weight, bits=4),
        lambda: setattr(QuantizedLinear(weight), "act_bits", 4),
    ):
        with pytest.raises(ValueError, match=r"bits is 4, expected (8 or )?16"):
            call()


def test_asking_for_16_bit_quantized_activations_is_refused():
    with pytest.raises(ValueError, match="bits is 16, which needs no quantizing"):
        quantize_activation(randn(2, 64), made_for("nvfp4", 4, 8, 64), bits=16)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_the_bits_survive_storing_cutting_and_joining(bits):
    weight = made_for("int4-g32", bits, 8, 64)
    layer = W4A4Linear(64, 8, bias=False, device=DEVICE)
    layer.load_state_dict(QuantizedLinear(weight).state_dict())
    copies = (
        Int4Weight.from_state_dict(weight.state_dict()),
        layer.weight,
        weight.shard(1, 0, 2),
        ops.concatenate_weights([weight, weight]),
        ops.stack_weights([weight, weight]),
    )
    assert {each.act_bits for each in copies} == {bits}
    assert torch.equal(copies[0].dequantize(), weight.dequantize())
    assert weight.state_dict()["layout"].tolist() == (
        [1, 64, 32, 32] if bits == 4 else [2, 64, 32, 32, bits]
    )


def test_a_layers_weight_has_the_layers_bits():
    linear = torch.nn.Linear(64, 8, device=DEVICE)
    layer = W4A4Linear.from_linear(linear, act_bits=8)
    assert layer.weight.act_bits == 8
    layer.act_bits = 16
    assert QuantizedLinear(layer.weight).act_bits == 16
    assert W4A4Linear.from_linear(linear, format="fp8").act_bits == 8


def test_weights_made_for_different_bits_are_not_joined():
    parts = [made_for("int4-g32", bits, 8, 64) for bits in (16, 4, 4)]
    assert not ops.can_concatenate(parts)
    for join in (ops.concatenate_weights, ops.stack_weights):
        with pytest.raises(ValueError, match=r"\[0\] has act_bits 16, expected .*\[1\]'s 4"):
            join(parts)
