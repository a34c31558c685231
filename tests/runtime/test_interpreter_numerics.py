"""Each case is one that Triton's stock interpreter gets silently wrong."""

import pytest
import torch
import triton
import triton.language as tl

from fusedops.runtime.launch import launch
from tests.support import DEVICE, randn

# On a GPU the same kernels run compiled, which holds the expected values to the hardware.
SIZE = 1024


@triton.jit
def apply_kernel(a, b, out, FUNCTION: tl.constexpr, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(out + lanes, FUNCTION(tl.load(a + lanes), tl.load(b + lanes)))


def apply(function, a, b=None, dtype=None):
    out = torch.empty_like(a, dtype=dtype)
    launch(apply_kernel, (1,), a, a if b is None else b, out, function, a.numel())
    return out


@triton.jit
def first(a, b):
    return a


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def negated_product(a, b):
    return -(a * b)


@triton.jit
def smaller(a, b):
    return tl.where(a < b, a, b)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b)


@triton.jit
def total(a, b):
    return a.sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrowing_rounds_to_nearest_even(dtype):
    x = randn(SIZE) * randn(SIZE).exp()
    step = torch.finfo(dtype).eps
    x[:2] = torch.tensor([1 + step / 2, 1 + 3 * step / 2])
    result = apply(first, x, dtype=dtype)
    assert result[:2].float().tolist() == [1, 1 + 2 * step]
    assert torch.equal(result.float(), x.to(dtype).float())
    assert torch.equal(apply(first, result, dtype=torch.float32), result.float())


def test_fp8_saturates_and_keeps_nan():
    x = torch.tensor([1e6, -torch.inf, 449, torch.nan], device=DEVICE)
    result = apply(first, x, dtype=torch.float8_e4m3fn).float()
    assert result[:3].tolist() == [448, -448, 448]
    assert result[3].isnan()


def test_bf16_arithmetic_and_comparison():
    a, b = randn(SIZE, dtype=torch.bfloat16), randn(SIZE, dtype=torch.bfloat16)
    assert torch.equal(apply(add, a, b), a + b)
    assert torch.equal(apply(negated_product, a, b), -(a * b))
    assert torch.equal(apply(smaller, a, b), torch.minimum(a, b))


def test_bf16_sums_values_and_not_bits():
    x = torch.tensor([1, -2, 4, 0.5], dtype=torch.bfloat16, device=DEVICE)
    assert apply(total, x).tolist() == [3.5] * 4


def test_maximum_ignores_nan():
    nans, ones = torch.full((4,), torch.nan, device=DEVICE), torch.ones(4, device=DEVICE)
    assert torch.equal(apply(maximum, nans, ones), ones)


@triton.jit
def dot_kernel(a, b, out, PRECISION: tl.constexpr):
    square = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(
        out + square, tl.dot(tl.load(a + square), tl.load(b + square), input_precision=PRECISION)
    )


def dot_error(a, b, precision="ieee", dtype=torch.float32):
    out = torch.empty(32, 32, dtype=dtype, device=DEVICE)
    launch(dot_kernel, (1,), a, b, out, precision)
    return (out.double() - a.double() @ b.double()).abs().max()


def test_dot_sums_bf16_in_fp32():
    assert (
        dot_error(randn(32, 32, dtype=torch.bfloat16), randn(32, 32, dtype=torch.bfloat16)) < 1e-4
    )


def test_dot_of_int8_is_exact():
    a, b = torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8).to(DEVICE)
    assert dot_error(a, b, dtype=torch.int32) == 0


def test_a_dot_left_at_tf32_loses_precision():
    a, b = randn(32, 32), randn(32, 32)
    assert dot_error(a, b, "ieee") < 1e-4 < 1e-3 < dot_error(a, b, "tf32")


@triton.jit
def scalar_kernel(out, value, count):
    tl.store(out, (value + 1.0) - 1.0)
    for index in range(count - 1, count):
        tl.store(out + 1, (index * 65536).to(tl.float32))
        tl.store(out + 2, (-index // 7).to(tl.float32))


def test_arguments_and_loop_variables_are_32_bit():
    out = torch.empty(3, device=DEVICE)
    launch(scalar_kernel, (1,), out, 1e-9, 65538)
    assert out.tolist() == [0, 65536, -(65537 // 7)]
