"""`quantized_linear` in every format: weight-only, FP8 and NVFP4."""

import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops import quantize_activation, quantized_linear
from fusedops.gemm import float_configs, ops
from fusedops.gemm.formats.tensors import unwrap_input, unwrap_weight
from tests.gemm.weights import KINDS, MAIN_KINDS, random_weight
from tests.support import DEVICE, assert_accurate, check_against_plain, counted, randn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NARROW_KINDS = [kind for kind in KINDS if kind.startswith(("nvfp4", "fp8"))]
slow = pytest.mark.slow


def mostly_slow(kinds, *quick):
    cases = [pytest.param(kind, marks=[] if kind in quick else slow) for kind in kinds]
    return pytest.mark.parametrize("kind", cases)


def check_weight_only(weight, exact, x, gradients=False):
    return check_against_plain(
        lambda x, bias: quantized_linear(x, weight, bias, act_bits=16),
        lambda x, bias: F.linear(x, exact.to(x.dtype), bias),
        x,
        randn(len(exact), dtype=x.dtype),
        gradients=gradients,
    )[0]


def check_narrow(weight, exact, x):
    bias = randn(len(exact), dtype=x.dtype)
    result, operands = (
        quantized_linear(x, weight, bias),
        quantize_activation(x, weight, bits=weight.act_bits),
    )
    plain, exact = (
        F.linear(operands.dequantize().to(dtype), exact.to(dtype), bias.to(dtype))
        for dtype in (x.dtype, torch.float64)
    )
    assert_accurate(result, plain, exact)
    return result


@pytest.fixture
def portable(monkeypatch):
    """The fallback kernel that cards without FP8 or FP4 tensor cores run."""
    monkeypatch.setattr(
        "fusedops.gemm.kernels.float_gemm.quantized_loop", lambda *_: float_configs.PORTABLE
    )


@pytest.mark.parametrize("dtype", [BF16, *(pytest.param(d, marks=slow) for d in (FP16, FP32))])
@mostly_slow(KINDS, *MAIN_KINDS, "int4-g32")
def test_weight_only_equals_the_dequantized_gemm_and_its_gradients(backend, kind, dtype):
    x = randn(3, 232, dtype=dtype)[:, 8:]
    check_weight_only(*random_weight(kind, 24, 224), x, gradients=True)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@mostly_slow(["uint4-g32-bf16", "nvfp4", "mxfp4", "fp8-channel"], "nvfp4")
def test_decoding_in_registers_is_exact(kernels, kind, dtype):
    weight, exact = random_weight(kind, 64, 128)
    for rows in torch.eye(128, dtype=dtype, device=DEVICE).split(64):
        y = quantized_linear(rows, weight, act_bits=16)
        assert torch.equal(y, (rows.double() @ exact.T).float().to(dtype))


@pytest.mark.parametrize("tokens", [*(pytest.param(m, marks=slow) for m in (17, 33)), 130, 1024])
@mostly_slow(MAIN_KINDS, "int4")
def test_weight_only_in_every_tile_class(kernels, kind, tokens):
    check_weight_only(*random_weight(kind, 70, 128), randn(tokens, 128, dtype=BF16))


@mostly_slow(["uint4", "nvfp4", "fp8-block", "int4"], "uint4")
def test_few_rows_use_split_k(kernels, kind):
    (weight, exact), x = random_weight(kind, 64, 1024), randn(2, 1024, dtype=BF16)
    check_weight_only(weight, exact, x)
    with counted() as launches:
        quantized_linear(x.cpu(), weight.to("cpu"), act_bits=16)
    assert len(launches) == 1 + (kind == "int4")  # whose input is rotated first
    assert len(launches[-1].programs) == 2


@pytest.mark.simulator
@mostly_slow(["uint4", "nvfp4", "fp8-block", "int4"], "uint4")
def test_the_compiled_kernel_reads_the_packed_codes_once(kernels, kind):
    # The interpreter would count each tile's load of a K block, which the compiler merges.
    import gpusim

    (weight, _), x = random_weight(kind, 64, 1024), randn(2, 1024, dtype=BF16)
    with gpusim.count_launches() as launches:
        quantized_linear(x, weight, act_bits=16)
    launch, codes = launches[-1], unwrap_weight(weight).codes
    assert launch.loaded_from(codes) == codes.nbytes


@mostly_slow(["uint4", "nvfp4", "int4"], "uint4")
def test_ragged_k_reads_nothing_past_a_row(backend, kind):
    x = randn(2, 3, 90, dtype=FP16)
    x[..., 77:] = torch.nan
    check_weight_only(*random_weight(kind, 5, 77), x[..., :77], gradients=True)


def test_joined_act_orders_and_their_shards(backend):
    parts = [random_weight("uint4-act-order", 8, 192) for _ in range(2)]
    weight = ops.concatenate_weights([each for each, _ in parts]).shard(1, 1, 2)
    exact = torch.cat([each for _, each in parts])[:, 96:]
    check_weight_only(weight, exact, randn(2, 96, dtype=BF16), gradients=True)


def test_rotating_large_fp16_activations_does_not_overflow(backend):
    weight = fusedops.quantize_weight(randn(8, 128, std=1e-3))
    check_weight_only(weight, weight.dequantize().double(), randn(2, 128, dtype=FP16) * 0 + 6e4)


@pytest.mark.parametrize("kind", NARROW_KINDS)
def test_the_quantizer_gives_the_same_bits_on_both_backends(kernels, kind):
    weight, x = random_weight(kind, 1, 328)[0], (randn(5, 328) * randn(328).exp()).bfloat16()
    x[0], x[1], x[2, :200], x[3] = x[0] * 1e-36, x[1].round(), 0, x[3] * 1e4
    result = quantize_activation(x, weight, bits=weight.act_bits)
    with fusedops.backend("reference"):
        expected = quantize_activation(x, weight, bits=weight.act_bits)
    torch.testing.assert_close(unwrap_input(result), unwrap_input(expected), rtol=0, atol=0)


@pytest.mark.parametrize(("tokens", "k"), [(3, 1024), pytest.param(130, 328, marks=slow)])
@mostly_slow(NARROW_KINDS, "fp8-block", "fp8-channel")
def test_narrow_activations_equal_the_dequantized_gemm(backend, kind, tokens, k):
    check_narrow(*random_weight(kind, 70, k), randn(tokens, k, dtype=BF16))


@mostly_slow(["nvfp4", "fp8-block", "fp8-g32", "fp8-channel"], "nvfp4", "fp8-block")
def test_the_fallback_kernel(kernels, portable, kind):
    check_narrow(*random_weight(kind, 20, 200), randn(3, 200, dtype=FP16))


def test_small_fp8_products_survive_beside_large_ones(backend):
    values = torch.full((1, 1024), 2.0**-6)
    values[:, :128] = 448
    weight = ops.fp8_weight(
        values.to(torch.float8_e4m3fn), torch.ones(1), input_scale=torch.ones(1)
    )
    x = torch.ones(1, 1024, device=DEVICE)
    # 14 bits could not hold this sum.
    assert quantized_linear(x, weight.to(DEVICE)).item() == 128 * 448 + 896 / 64


@pytest.mark.parametrize("kind", ["nvfp4-calibrated", "fp8-block"])
def test_gradients_go_straight_through_narrow_activations(backend, kind):
    (weight, exact), x, seed = random_weight(kind, 8, 64), randn(3, 64), randn(3, 8)
    x.requires_grad_()
    for given in (x, quantize_activation(x, weight, bits=weight.act_bits)):
        (grad,) = torch.autograd.grad(quantized_linear(given, weight), x, seed)
        assert_accurate(grad, seed @ exact.float(), seed.double() @ exact, 3)


@mostly_slow(["nvfp4-calibrated", "fp8-block", "fp8-channel", "int4"], "fp8-block")
def test_a_poisoned_activation_spoils_its_own_row_only(backend, kind):
    x, (weight, _) = randn(4, 128, dtype=BF16), random_weight(kind, 8, 128)
    for bits in (weight.act_bits, 16):
        clean, poisoned = quantized_linear(x, weight, act_bits=bits), x.clone()
        poisoned[1, 70], poisoned[3, 0] = torch.nan, torch.inf
        y = quantized_linear(poisoned, weight, act_bits=bits)
        assert not y[1::2].isfinite().any()
        assert torch.equal(y[::2], clean[::2])


@pytest.mark.parametrize("kind", ["uint4", "nvfp4", "fp8-block"])
@pytest.mark.parametrize(("m", "n"), [(0, 8), (2, 0)])
def test_empty(backend, kind, m, n):
    x = randn(m, 64).requires_grad_()
    y = quantized_linear(x, random_weight(kind, n, 64)[0])
    y.sum().backward()
    assert y.shape == (m, n)
    assert not x.grad.any()
