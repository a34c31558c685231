import dataclasses

import pytest
import torch

import fusedops
from fusedops import quantize_activation, quantize_weight, w4a4_linear
from fusedops.gemm.formats.hadamard import hadamard
from fusedops.gemm.ops import Parts, norm_quantize, pack_int4, swiglu_quantize
from tests.support import DEVICE, assert_accurate, counted, every_dtype, randn

GROUP_SIZES = [32, 64, 128, None]


def check_gemm(x, weight, bias=None, bits=4):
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
@pytest.mark.parametrize("scales", ["integer", "float"])
def test_equals_the_dequantized_gemm(backend, dtype, bits, group_size, scales):
    weight = quantize_weight(
        randn(70, 640) * randn(640).exp(), group_size=group_size, scales=scales
    )
    check_gemm(randn(3, 640, dtype=dtype), weight, randn(70, dtype=dtype), bits)


@pytest.mark.parametrize("tokens", [1, 17, 33, 130, 1030])
def test_every_tile_class(backend, tokens):
    weight, x = quantize_weight(randn(130, 384)), randn(tokens, 384, dtype=torch.bfloat16)
    with fusedops.backend("reference"):
        quantized = quantize_activation(x, weight)
        expected = w4a4_linear(quantized, weight)
    assert torch.equal(w4a4_linear(quantized, weight), expected)


@pytest.mark.parametrize(("features", "group_size"), [(48, 32), (576, "auto"), (1, 64), (77, None)])
@pytest.mark.parametrize("scales", ["integer", "float"])
def test_ragged_k(backend, features, group_size, scales):
    w = randn(20, features)
    weight = quantize_weight(w, group_size=group_size, scales=scales)
    assert weight.shape == w.shape
    assert relative_error(weight.dequantize(), w) < 0.15
    check_gemm(randn(2, 3, features), weight)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("form", ["rotated", "plain", "smoothed-float"])
def test_the_quantizer_gives_the_same_bits_on_both_backends(kernels, bits, group_size, form):
    options = {"scales": "float", "inputs": randn(4, 1152)} if form == "smoothed-float" else {}
    weight = quantize_weight(
        randn(1, 1152), group_size=group_size, rotate=form != "plain", **options
    )
    x = (randn(4, 2304) * randn(2304).exp()).bfloat16()[:, 1152:]
    x[0], x[1] = x[0] * 1e-36, x[1].round()
    result = quantize_activation(x, weight, bits=bits)
    with fusedops.backend("reference"):
        expected = quantize_activation(x, weight, bits=bits)
    assert torch.equal(result._values, expected._values)
    assert torch.equal(result._row_scales, expected._row_scales)
    assert torch.equal(result._group_scales, expected._group_scales)


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_every_code_meets_every_multiplier(backend, group_size):
    codes = (torch.arange(16 * 512).view(16, 512) * 7 % 16 - 8).to(DEVICE, torch.int8)
    multipliers = ((torch.arange(16)[:, None] + torch.arange(512 // group_size)) % 16 + 1).to(
        DEVICE
    )
    ones = torch.ones(512, device=DEVICE)
    weight = pack_int4(Parts(codes, multipliers.byte(), ones[:16], None, group_size, 1))
    identity = dataclasses.replace(
        quantize_activation(ones.diag(), weight), _values=ones.diag().char(), _row_scales=ones
    )
    values = w4a4_linear(identity, weight)
    assert torch.equal(values.T, (codes * multipliers.repeat_interleave(group_size, 1)).float())


@pytest.mark.parametrize("scales", ["integer", "float"])
def test_few_rows_use_split_k(kernels, scales):
    x, weight = randn(2, 2048), quantize_weight(randn(70, 2048), scales=scales)
    check_gemm(x, weight, randn(70))
    with counted() as launches:
        w4a4_linear(x.cpu(), weight.to("cpu"))
    assert [len(launch.programs) for launch in launches] == [2, 2 * 4]


@pytest.mark.parametrize(
    ("tokens", "features", "bits", "options"),
    [
        (1, 4096, 4, {}),
        (16, 512, 4, {"group_size": 32}),
        (3, 4200, 4, {"scales": "float"}),
        (2, 2560, 8, {"group_size": None}),
    ],
)
def test_quantizing_in_the_call_gives_the_bits_of_quantizing_first(
    kernels, tokens, features, bits, options
):
    weight = quantize_weight(randn(70, features), **options)
    weight = dataclasses.replace(weight, _smoothing=randn(features).exp())
    x, bias = randn(tokens, features + 8, dtype=torch.bfloat16)[:, 8:], randn(70)
    expected = w4a4_linear(quantize_activation(x, weight, bits=bits), weight, bias)
    assert torch.equal(w4a4_linear(x, weight, bias, act_bits=bits), expected)


@every_dtype
@pytest.mark.parametrize("scales", ["integer", "float"])
def test_the_fused_quantizers_equal_their_two_steps(backend, dtype, scales):
    weight = quantize_weight(randn(8, 192), scales=scales, inputs=randn(50, 192))
    x, residual, both = (randn(3, size, dtype=dtype) for size in (192, 192, 384))
    norm_weight = randn(192, dtype=dtype)
    normed, total = fusedops.add_rms_norm(x, residual, norm_weight)
    fused, fused_total = norm_quantize(x, residual, norm_weight, 1e-6, weight, 4)
    assert torch.equal(fused_total, total)
    for result, floats in (
        (fused, normed),
        (
            norm_quantize(x, None, norm_weight, 1e-6, weight, 4)[0],
            fusedops.rms_norm(x, norm_weight),
        ),
        (swiglu_quantize(both, weight, 4), fusedops.swiglu(both)),
    ):
        expected = quantize_activation(floats, weight)
        assert torch.equal(result._values, expected._values)
        torch.testing.assert_close(result.dequantize(), expected.dequantize())


@every_dtype
@pytest.mark.parametrize(
    ("group_size", "scales"), [(32, "integer"), (64, "float"), (None, "integer")]
)
def test_gradients_go_straight_through(backend, dtype, group_size, scales):
    weight = quantize_weight(
        randn(40, 416), group_size=group_size, scales=scales, inputs=randn(9, 416)
    )
    x, bias = (
        randn(2, 3, 416, dtype=dtype).requires_grad_(),
        randn(40, dtype=dtype).requires_grad_(),
    )
    seed, matrix = randn(2, 3, 40, dtype=dtype), weight.dequantize()
    for given in (x, quantize_activation(x, weight)):
        y = w4a4_linear(given, weight, bias)
        kept = [tensor for tensor in y.grad_fn.saved_tensors if tensor is not None]
        assert sum(tensor.nbytes for tensor in kept) == weight.nbytes
        grad_x, grad_bias = torch.autograd.grad(y, (x, bias), seed)
        assert_accurate(grad_x, seed @ matrix.to(dtype), seed.double() @ matrix.double(), 3)
        assert_accurate(grad_bias, seed.sum((0, 1)), seed.double().sum((0, 1)), 3)


def test_samples_cut_the_error_on_other_inputs_of_their_kind():
    mixing = randn(24, 256) * randn(256, std=1.5).exp()
    samples, x = (randn(n, 24) @ mixing + randn(n, 256, std=0.5) for n in (2000, 200))
    w = randn(64, 256)
    nearest, fitted = quantize_weight(w), quantize_weight(w, inputs=samples)
    for bits, ratio in ((4, 0.6), (8, 0.3)):
        errors = [
            relative_error(w4a4_linear(x, q, act_bits=bits), x @ w.T) for q in (nearest, fitted)
        ]
        assert errors[1] < ratio * errors[0]
    with pytest.raises(ValueError, match="'smoothing': None"):
        w4a4_linear(quantize_activation(x, nearest), fitted)


@pytest.mark.parametrize("samples", ["zeros", "one-row", "dead-features", "mostly-dead"])
def test_poor_samples_still_give_a_sound_weight(samples):
    w, inputs = randn(16, 128), randn(1 if samples == "one-row" else 300, 128)
    inputs[:, : {"zeros": 128, "one-row": 0, "dead-features": 40, "mostly-dead": 70}[samples]] = 0
    assert relative_error(quantize_weight(w, inputs=inputs).dequantize(), w) < 0.3


def test_the_rotation_is_orthogonal_and_spreads_an_outlier():
    matrix = hadamard(torch.eye(64), 64)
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
    check_gemm(randn(4, 256) * sizes, weight)


@pytest.mark.parametrize("scales", ["integer", "float"])
def test_zero_rows_groups_and_columns(backend, scales):
    x, w, bias = randn(3, 128), randn(8, 128), randn(8)
    x[0] = x[1, :64] = w[2] = w[3, 64:] = 0
    y = check_gemm(x, quantize_weight(w, scales=scales), bias)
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
    with pytest.raises(
        ValueError, match=r"'group_size': 64.* expected weight's .*'group_size': 32"
    ):
        w4a4_linear(shared, quantize_weight(randn(4, 128), group_size=32))


def test_experts_quantize_like_their_slices():
    w = randn(3, 10, 96)
    each = torch.stack([quantize_weight(matrix).dequantize() for matrix in w])
    assert torch.equal(quantize_weight(w).dequantize(), each)


def test_size_and_moving():
    weight = quantize_weight(randn(8, 4096)).to("meta")
    assert (weight.device.type, weight.group_size) == ("meta", 64)
    assert weight.nbytes * 8 / weight.shape.numel() < 4.14


@pytest.mark.parametrize(("m", "n"), [(0, 8), (2, 0)])
def test_empty(backend, m, n):
    y = w4a4_linear(randn(m, 64), quantize_weight(randn(n, 64)))
    assert y.shape == (m, n)


def test_decode_reads_the_packed_weight_once(kernels):
    weight = quantize_weight(torch.randn(128, 512))
    with counted() as launches:
        w4a4_linear(torch.randn(4, 512), weight)
    _, launch = launches
    loaded = launch.total.loaded
    assert launch.total.prefetched == {"w.data": 128 * 512 // 2}
    assert loaded["w.data"] + loaded["w.row_scales"] + loaded["w.group_scales"] == weight.nbytes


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
