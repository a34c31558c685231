"""The gated RMSNorm's values and gradients."""

from functools import partial

import pytest
import torch

import fusedops as fo
from tests.support import check_against_plain, every_dtype, randn


def plain(x, gate, weight, activation):
    normed = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return (normed * weight * getattr(torch.nn.functional, activation)(gate)).to(x.dtype)


def check(x, gate, weight, activation="silu"):
    ours = partial(fo.gated_rms_norm, eps=1e-5, activation=activation)
    theirs = partial(plain, activation=activation)
    check_against_plain(ours, theirs, x, gate, weight, gradients=True)


@every_dtype
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_a_gate_that_is_a_slice_of_a_projection(backend, dtype, activation):
    gate = randn(7, 5, 192, dtype=dtype, std=3)[:, 2:]
    check(randn(7, 3, 192, dtype=dtype), gate, randn(192, dtype=dtype), activation)


@pytest.mark.parametrize("shape", [(5,), (2, 8192), (2, 3, 2, 16), (0, 16)])
def test_shapes_with_an_fp32_gate_and_weight(backend, shape):
    check(randn(*shape, dtype=torch.bfloat16), randn(*shape), randn(shape[-1]))


def test_bad_input_is_named():
    x = randn(2, 4)
    with pytest.raises(ValueError, match=r"gate has shape \[4\], expected x's \[2, 4\]"):
        fo.gated_rms_norm(x, x[0], x[0])
    with pytest.raises(ValueError, match="activation is 'gelu', expected 'silu' or 'sigmoid'"):
        fo.gated_rms_norm(x, x, x[0], activation="gelu")
    with pytest.raises(ValueError, match="x's last dimension is 8193, expected 0 to 8192"):
        fo.gated_rms_norm(randn(8193), randn(8193), randn(8193))
