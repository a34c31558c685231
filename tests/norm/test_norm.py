import pytest
import torch

from fusedops import add_rms_norm, rms_norm
from fusedops.runtime import launch
from tests.support import check_against_plain, counted, every_dtype, randn


def plain_norm(x, weight, eps=1e-6):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (weight * normed.to(x.dtype)).to(x.dtype)


def plain_add_norm(x, residual, weight):
    total = x + residual
    return plain_norm(total, weight).to(x.dtype), total


@every_dtype
@pytest.mark.parametrize("shape", [(7, 576), (2, 3, 100), (5120,), (3, 8)], ids=str)
def test_outputs_and_gradients(backend, dtype, shape):
    x, residual = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)
    weight = randn(shape[-1], dtype=dtype)
    check_against_plain(rms_norm, plain_norm, x, weight, gradients=True)
    check_against_plain(add_rms_norm, plain_add_norm, x, residual, weight, gradients=True)


@every_dtype
@pytest.mark.parametrize("hidden", [4099, 16400])
def test_rows_too_wide_for_registers(backend, monkeypatch, dtype, hidden):
    # So few SMs that a program of backward takes several rows.
    monkeypatch.setattr(launch, "INTERPRETER", launch.INTERPRETER._replace(num_sms=2))
    x, residual = (randn(5, hidden + 16, dtype=dtype)[:, :hidden] for _ in range(2))
    weight = randn(hidden, dtype=dtype)
    check_against_plain(rms_norm, plain_norm, x, weight, gradients=True)
    check_against_plain(add_rms_norm, plain_add_norm, x, residual, weight, gradients=True)


def test_fp32_weight_and_residual_beside_bf16(backend):
    x = randn(9, 96, dtype=torch.bfloat16)
    check_against_plain(rms_norm, plain_norm, x, randn(96), gradients=True)
    y, total = check_against_plain(
        add_rms_norm, plain_add_norm, x, randn(9, 96), randn(96), gradients=True
    )
    assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)


def test_more_rows_than_backward_has_programs(backend):
    check_against_plain(rms_norm, plain_norm, randn(140, 8192), randn(8192), gradients=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, :, :40],
        lambda x: x[:, :3, :40],
        lambda x: x[..., ::2],
        lambda x: x[:1, :1, :40].expand(3, 4, 40),
    ],
    ids=["row-gap", "two-gaps", "last-stride-2", "expanded"],
)
def test_any_strides(backend, view):
    x, residual, weight = view(randn(3, 5, 80)), view(randn(3, 5, 80)), randn(40, 3)[:, 0]
    check_against_plain(add_rms_norm, plain_add_norm, x, residual, weight, gradients=True)


def test_a_summed_output_and_an_unused_one(backend):
    def loss(function):
        return lambda *args: function(*args)[0].sum(0)

    inputs = randn(4, 64), randn(4, 64), randn(64)
    check_against_plain(loss(add_rms_norm), loss(plain_add_norm), *inputs, gradients=True)


def test_fp16_squares_do_not_overflow(backend):
    x = torch.full_like(randn(2, 64, dtype=torch.float16), 60000)
    assert torch.equal(rms_norm(x, torch.ones_like(x[0])), torch.ones_like(x))


def test_eps_of_zero_leaves_padding_out_of_the_gradient(backend):
    check_against_plain(
        lambda x, w: rms_norm(x, w, 0.0), lambda x, w: plain_norm(x, w, 0.0),
        randn(3, 64), randn(64), gradients=True,
    )  # fmt: skip


def test_no_tokens(backend):
    x, weight = randn(0, 16).requires_grad_(), randn(16).requires_grad_()
    y, total = add_rms_norm(x, x, weight)
    (y + total).sum().backward()
    assert y.shape == x.grad.shape == (0, 16)
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize(("hidden", "reads"), [(4096, 1), (16384, 1), (16400, 2)])
def test_each_value_is_written_once_and_read_once_if_its_row_fits(kernels, hidden, reads):
    x = torch.ones(6, hidden, dtype=torch.bfloat16)
    with counted() as launches:
        add_rms_norm(x, x.clone(), x[0].clone())
    (total,) = (each.total for each in launches)
    assert total.loaded["x"] == total.loaded["residual"] == reads * x.nbytes
    assert total.stored == {"y": x.nbytes, "new_residual": x.nbytes}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: rms_norm(x, x[0, :3]), ValueError, r"weight has shape \[3\], expected \[H=8\]"),
        (lambda x: rms_norm(x.double(), x[0]), TypeError, "x has dtype torch.float64, expected"),
        (lambda x: rms_norm(x, x[0].half()), TypeError, "weight has dtype torch.float16"),
        (lambda x: rms_norm(x, x[0], -1.0), ValueError, "eps is -1.0"),
        (lambda x: rms_norm(x[0, 0], x[0]), ValueError, r"x has shape \[\]"),
        (lambda x: add_rms_norm(x, x[:1], x[0]), ValueError, "residual has shape"),
        (lambda x: rms_norm(*[x.new_ones(65537)] * 2), ValueError, "expected 0 to 65536"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(2, 8))
