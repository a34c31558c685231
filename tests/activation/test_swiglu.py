import pytest
import torch
import torch.nn.functional as F

from fusedops import swiglu
from tests.support import DEVICE, check_against_plain, every_dtype, randn


def plain_swiglu(gate, up=None):
    if up is None:
        gate, up = gate.chunk(2, dim=-1)
    return F.silu(gate) * up


@every_dtype
@pytest.mark.parametrize("shape", [(9, 1536), (2, 3, 50), (4100,), (5, 2)], ids=str)
def test_both_forms(backend, dtype, shape):
    gate, up = randn(*shape, dtype=dtype, std=3), randn(*shape, dtype=dtype)
    check_against_plain(swiglu, plain_swiglu, gate, up, gradients=True)
    check_against_plain(swiglu, plain_swiglu, gate, gradients=True)


def test_any_strides(backend):
    check_against_plain(swiglu, plain_swiglu, randn(24, 5).T, randn(5, 60)[:, 3:27], gradients=True)


def test_extreme_gates_stay_finite(backend):
    gate = torch.tensor([-1e4, -100, 0, 100, 1e4], device=DEVICE, requires_grad=True)
    y = swiglu(gate, torch.ones_like(gate))
    y.sum().backward()
    torch.testing.assert_close(y, gate.relu())
    torch.testing.assert_close(gate.grad, gate.new_tensor([0, 0, 0.5, 1, 1]))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty(backend, shape):
    gate = randn(*shape).requires_grad_()
    y = swiglu(gate)
    y.sum().backward()
    assert (y.shape, gate.grad.shape) == ((shape[0], shape[1] // 2), shape)


def test_bad_input():
    with pytest.raises(ValueError, match=r"gate has shape \[2, 7\], expected \[..., 2I\]"):
        swiglu(randn(2, 7))
    with pytest.raises(ValueError, match=r"up has shape \[8\], expected gate's \[2, 8\]"):
        swiglu(randn(2, 8), randn(8))
    with pytest.raises(TypeError, match="up has dtype"):
        swiglu(randn(2, 8), randn(2, 8).half())


@every_dtype
@pytest.mark.parametrize(("activation", "form"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_gelu_in_the_place_of_silu(backend, dtype, activation, form):
    check_against_plain(
        lambda gate, up: swiglu(gate, up, activation=activation),
        lambda gate, up: F.gelu(gate, approximate=form) * up,
        *randn(2, 5, 70, dtype=dtype, std=2),
        gradients=True,
    )
