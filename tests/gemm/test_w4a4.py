import pytest
import torch

import fusedops
from fusedops import quantize_activation, quantize_weight, w4a4_linear
from fusedops.gemm import format, reference
from tests.support import DEVICE, assert_accurate, counted, every_dtype, randn

GROUP_SIZES = [32, 64, 128, None]


def check_product(x, weight, bias=None, bits=4):
    result = w4a4_linear(x, weight, bias, act_bits=bits)
    operands = quantize_activation(x, weight, bits=bits).dequantize(), weight.dequantize(), bias
    plain, exact = (
        torch.nn.functional.linear(*(t if t is None else t.to(dtype) for t in operands))
        for dtype in (x.dtype, torch.float64)
    )
    assert_accurate(result, plain, exact)
    return result


def relative_error(approximation, exact):
    return ((approximation - exact).norm() / exact.norm()).item()


@every_dtype
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_equals_the_dequantized_product(backend, dtype, bits, group_size):
    weight = quantize_weight(randn(70, 640) * randn(640).exp(), group_size=group_size)
    check_product(randn(3, 640, dtype=dtype), weight, randn(70, dtype=dtype), bits)


@pytest.mark.parametrize("tokens", [1, 17, 33, 130, 1030])
def test_every_tile_class(backend, tokens):
    weight, x = quantize_weight(randn(130, 384)), randn(tokens, 384, dtype=torch.bfloat16)
    with fusedops.backend("reference"):
        quantized = quantize_activation(x, weight)
        expected = w4a4_linear(quantized, weight)
    assert torch.equal(w4a4_linear(quantized, weight), expected)


@pytest.mark.parametrize(("features", "group_size"), [(48, 32), (576, "auto"), (1, 64), (77, None)])
def test_ragged_depth(backend, features, group_size):
    w = randn(20, features)
    weight = quantize_weight(w, group_size=group_size)
    assert weight.shape == w.shape
    assert relative_error(weight.dequantize(), w) < 0.15
    check_product(randn(2, 3, features), weight)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("rotate", [True, False])
def test_the_quantizer_gives_the_same_bits_on_both_backends(kernels, bits, group_size, rotate):
    weight = quantize_weight(randn(1, 1152), group_size=group_size, rotate=rotate)
    x = (randn(4, 2304) * randn(2304).exp()).bfloat16()[:, 1152:]
    x[0], x[1] = x[0] * 1e-36, x[1].round()
    result = quantize_activation(x, weight, bits=bits)
    with fusedops.backend("reference"):
        expected = quantize_activation(x, weight, bits=bits)
    assert torch.equal(result._values, expected._values)
    assert torch.equal(result._row_scales, expected._row_scales)


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_every_code_meets_every_multiplier(backend, group_size):
    codes = (torch.arange(16 * 512).view(16, 512) * 7 % 16 - 8).to(DEVICE, torch.int8)
    multipliers = ((torch.arange(16)[:, None] + torch.arange(512 // group_size)) % 16 + 1).to(
        DEVICE
    )
    packed = format.pack_codes(codes), format.pack_multipliers(multipliers, group_size)
    identity = torch.eye(512, dtype=torch.int8, device=DEVICE)
    ones = torch.ones(512, device=DEVICE)
    values = torch.ops.fusedops._w4a4_gemm(
        identity, ones, *packed, ones[:16], None, group_size, torch.float32
    )
    assert torch.equal(values.T, (codes * multipliers.repeat_interleave(group_size, 1)).float())


def test_the_rotation_is_orthogonal_and_spreads_an_outlier():
    matrix = reference.hadamard(torch.eye(64), 64)
    assert torch.equal(matrix @ matrix.T, 64 * torch.eye(64))
    w = randn(64, 256)
    w[:, ::64] *= 12
    plain, rotated = (quantize_weight(w, rotate=flag).dequantize() for flag in (False, True))
    assert relative_error(rotated, w) < 0.75 * relative_error(plain, w)


def test_four_bits_lose_about_a_tenth_and_eight_far_less(backend):
    x, w = randn(8, 1024), randn(64, 1024)
    weight = quantize_weight(w)
    assert relative_error(weight.dequantize(), w) < 0.11
    assert relative_error(quantize_activation(x, weight).dequantize(), x) < 0.11
    assert relative_error(quantize_activation(x, weight, bits=8).dequantize(), x) < 0.01


def test_groups_whose_scales_differ_eightfold(backend):
    sizes = torch.tensor([1.0, 8, 1, 8], device=DEVICE).repeat_interleave(64)
    w = randn(16, 256) * sizes
    weight = quantize_weight(w, group_size=64)
    assert relative_error(weight.dequantize()[:, :64], w[:, :64]) < 0.15
    check_product(randn(4, 256) * sizes, weight)


def test_zero_rows_groups_and_channels(backend):
    x, w, bias = randn(3, 128), randn(8, 128), randn(8)
    x[0] = x[1, :64] = w[2] = w[3, 64:] = 0
    y = check_product(x, quantize_weight(w), bias)
    assert torch.equal(y[0], bias)
    assert torch.equal(y[:, 2], bias[2].expand(3))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_poisoned_activation_spoils_its_own_row_only(backend, poison, bits):
    x, weight = randn(3, 128), quantize_weight(randn(8, 128))
    clean = w4a4_linear(x, weight, act_bits=bits)
    x[1, 70] = poison
    y = w4a4_linear(x, weight, act_bits=bits)
    assert y[1].isnan().all()
    assert torch.equal(y[::2], clean[::2])


def test_a_quantized_activation_serves_several_weights(backend):
    x, first, second = randn(2, 128), quantize_weight(randn(8, 128)), quantize_weight(randn(4, 128))
    shared = quantize_activation(x, first, bits=8)
    assert torch.equal(w4a4_linear(shared, second), w4a4_linear(x, second, act_bits=8))
    with pytest.raises(ValueError, match=r"group_size=64.* expected weight's .*group_size=32"):
        w4a4_linear(shared, quantize_weight(randn(4, 128), group_size=32))


def test_experts_quantize_like_their_slices():
    w = randn(3, 10, 96)
    each = torch.stack([quantize_weight(matrix).dequantize() for matrix in w])
    assert torch.equal(quantize_weight(w).dequantize(), each)


def test_size_and_moving():
    weight = quantize_weight(randn(8, 4096)).to("meta")
    assert (weight.device.type, weight.group_size) == ("meta", 64)
    assert weight.nbytes * 8 / weight.shape.numel() < 4.14


@pytest.mark.parametrize(("tokens", "channels"), [(0, 8), (2, 0)])
def test_empty(backend, tokens, channels):
    y = w4a4_linear(randn(tokens, 64), quantize_weight(randn(channels, 64)))
    assert y.shape == (tokens, channels)


def test_decode_reads_the_packed_weight_once(kernels):
    weight = quantize_weight(torch.randn(128, 512))
    with counted() as launches:
        w4a4_linear(torch.randn(4, 512), weight)
    loaded = launches[1].total.loaded
    assert loaded["codes"] + loaded["multipliers"] + loaded["w_scales"] == weight.nbytes


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w, q: quantize_weight(w, group_size=48), ValueError, "group_size is 48"),
        (lambda w, q: quantize_weight(w[0]), ValueError, r"w has shape \[64\]"),
        (lambda w, q: quantize_weight(w / 0), ValueError, "infinity or a NaN"),
        (lambda w, q: quantize_weight(w.new_ones(1, 65537)), ValueError, "expected 1 to 65536"),
        (lambda w, q: w4a4_linear(w, w), TypeError, "weight is a Tensor, expected an Int4Weight"),
        (lambda w, q: w4a4_linear(w[:, :32], q), ValueError, r"expected \[..., K=64\]"),
        (lambda w, q: w4a4_linear(w, q, act_bits=6), ValueError, "act_bits is 6"),
        (lambda w, q: w4a4_linear(w, q, w[0]), ValueError, "bias has shape"),
        (lambda w, q: w4a4_linear(w.int(), q), TypeError, "x has dtype"),
    ],
)
def test_bad_input(call, error, message):
    w = randn(4, 64)
    with pytest.raises(error, match=message):
        call(w, quantize_weight(w))
