"""DoRA's two ops against their definitions."""

from functools import partial

import pytest
import torch

import fusedops as fo
from fusedops.dora import reference
from tests.support import assert_accurate, check_against_plain, every_dtype, randn


def plain_norm(weight, lora_a, lora_b, scaling=2.0):
    merged = weight + scaling * (lora_b @ lora_a)
    return merged.to(torch.promote_types(merged.dtype, torch.float32)).norm(dim=1)


def factors(n, k, rank, dtype=torch.float32):
    return randn(rank, k, dtype=dtype, std=0.3), randn(n, rank, dtype=dtype, std=0.3)


@every_dtype
@pytest.mark.parametrize(("n", "k", "rank"), [(70, 100, 5), (9, 40, 150)])
def test_the_norm_is_the_merged_weights(backend, dtype, n, k, rank):
    op = partial(fo.dora_norm, scaling=2.0)
    check_against_plain(op, plain_norm, randn(n, k, dtype=dtype), *factors(n, k, rank, dtype))


def test_the_norm_takes_any_strides_and_a_narrower_weight(backend):
    weight, (a, b) = randn(40, 24, dtype=torch.bfloat16).T, factors(24, 40, 4)
    actual = fo.dora_norm(weight, a.T.contiguous().T, b.T.contiguous().T, 2.0)
    torch.testing.assert_close(actual, plain_norm(weight, a, b))


@pytest.mark.parametrize("format", ["int4", "uint4", "nvfp4", "mxfp4", "fp8", None])
def test_a_weight_is_read_in_chunks_of_rows(backend, format, monkeypatch):
    monkeypatch.setattr(reference, "MAX_CHUNK_VALUES", 16 * 128)
    floats, (a, b) = randn(40, 128), factors(40, 128, 4)
    weight = fo.quantize_weight(floats, format=format) if format else floats
    expected = plain_norm(weight.dequantize() if format else floats, a, b)
    torch.testing.assert_close(fo.dora_norm(weight, a, b, 2.0), expected)


def test_a_row_that_the_adapter_cancels_is_no_nan(backend):
    a, b = factors(32, 32, 4)
    assert (fo.dora_norm(-b @ a, a, b) < 1e-2).all()


def plain_compose(base, lora, magnitude, norm, bias=None, dropped_base=None):
    """PEFT's expression."""
    rescaled = (base if dropped_base is None else dropped_base) - (0 if bias is None else bias)
    scale = magnitude / norm
    return (base + (scale - 1) * rescaled + scale * lora).to(base.dtype)


def compose(base, lora, magnitude, norm, bias=None, dropped_base=None):
    return fo.dora_compose(base, lora, magnitude, norm, bias=bias, dropped_base=dropped_base)


@every_dtype
@pytest.mark.parametrize("num_arguments", [4, 5, 6], ids=["plain", "bias", "dropout"])
def test_the_composition_and_its_gradients(backend, dtype, num_arguments):
    base, lora, dropped = randn(3, 2, 9, 300, dtype=dtype)
    magnitude, norm, bias = randn(3, 300, dtype=dtype).abs() + 1
    arguments = (base, lora, magnitude, norm, bias, dropped)[:num_arguments]
    check_against_plain(compose, plain_compose, *arguments, gradients=True)


def test_an_fp32_adapter_beside_a_narrower_layer(backend):
    arguments = randn(5, 40, dtype=torch.bfloat16), randn(5, 40), *(randn(2, 40).abs() + 1)
    check_against_plain(compose, plain_compose, *arguments, gradients=True)


def test_a_scale_near_one_keeps_its_distance_from_one(backend):
    """The result is (scale - 1) * dropped_base alone, which a quotient would round away."""
    norm, dropped = randn(64).abs() + 1, randn(4, 64)
    magnitude, zeros = norm * (1 + randn(64, std=1e-6)), torch.zeros_like(dropped)
    exact = (magnitude.double() / norm.double() - 1) * dropped
    actual = compose(zeros, zeros, magnitude, norm, dropped_base=dropped)
    assert_accurate(actual, exact.float(), exact, factor=4)


def test_a_row_of_zeros_has_the_scale_one(backend):
    base, lora = randn(2, 3, 8)
    magnitude = torch.zeros_like(base[0]).requires_grad_()
    y = compose(base, lora, magnitude, magnitude.detach())
    assert torch.equal(y, base + lora)
    assert not torch.autograd.grad(y.sum(), magnitude)[0].any()


def test_empty_input(backend):
    base, magnitude = randn(0, 8).requires_grad_(), randn(8).requires_grad_()
    y = compose(base, base, magnitude, magnitude.detach())
    assert y.shape == (0, 8)
    assert not torch.autograd.grad(y.sum(), magnitude)[0].any()
    weight = randn(6, 8)
    assert fo.dora_norm(weight[:0], *factors(0, 8, 2)).shape == (0,)
    torch.testing.assert_close(fo.dora_norm(weight, *factors(6, 8, 0)), weight.norm(dim=1))


def test_bad_input_is_named():
    weight, (a, b) = randn(6, 8), factors(6, 8, 2)
    with pytest.raises(ValueError, match=r"lora_a has shape \[6, 2\], expected \[r, K=8\]"):
        fo.dora_norm(weight, b, a)
    with pytest.raises(TypeError, match=r"lora_b has dtype torch\.float16"):
        fo.dora_norm(weight, a, b.half())
    with pytest.raises(ValueError, match=r"norm has shape \[6\], expected \[N=8\]"):
        compose(weight, weight, weight[0], weight[:, 0])
