"""A scalar loss, whose gradients are formed in forward and scaled in backward."""

from functools import partial

import pytest
import torch

import fusedops as fo
from fusedops.loss import configs
from fusedops.runtime.tuning import forced, lookups_of
from tests.loss.test_linear_loss import head, losses, plain_logits, plain_losses
from tests.support import DEVICE, DTYPES, assert_accurate, every_dtype, ints, randn, slow_except

BF16, FP16 = torch.bfloat16, torch.float16
total = partial(losses, reduction="sum")


@pytest.fixture(params=["one-chunk", "chunks"])
def chunking(request, monkeypatch):
    """Small inputs then take both ways to the weight's gradient, and several splits of V."""
    monkeypatch.setattr("fusedops.loss.ops.fits_one_chunk", lambda *_: request.param != "chunks")
    monkeypatch.setattr(configs, "_longest_chunk", lambda _: 128)
    monkeypatch.setattr(configs, "_MIN_K_PER_SPLIT", 256)
    monkeypatch.setattr("fusedops.loss.kernels.forward.MAX_VOCAB_SPLITS", 2)
    monkeypatch.setattr("fusedops.loss.kernels.stored_logits._TILES_PER_PROGRAM", 2)


def check(targets, *tensors, upstream=0.37, frozen=(), **options):
    """The loss against the tokens' own losses, and the gradients by the accuracy rule."""
    runs = []
    for function, is_exact in ((total, False), (plain_losses, False), (plain_losses, True)):
        leaves = [(each.double() if is_exact else each).detach() for each in tensors]
        trained = [each.requires_grad_() for i, each in enumerate(leaves) if i not in frozen]
        loss = function(targets, *leaves, **options).sum()
        runs.append((loss, *torch.autograd.grad(loss * upstream, trained)))
    (loss, _, exact_loss), *grads = zip(*runs, strict=True)
    torch.testing.assert_close(loss, exact_loss.float(), rtol=2e-5, atol=1e-4)
    for index, trio in enumerate(grads):
        assert_accurate(*trio, 3, f"gradient {index}")


@pytest.mark.parametrize("dtype", slow_except(DTYPES, BF16), ids=str)
def test_ragged_sizes(backend, chunking, dtype):
    check(*head(170, 72, 601, dtype), randn(601, dtype=dtype), z_loss=0.01)


@every_dtype
def test_every_option(backend, dtype):
    tensors = *head(21, 24, 67, dtype), randn(67, dtype=dtype)
    check(*tensors, softcap=4.0, label_smoothing=0.2, z_loss=0.03, temperature=0.7)


@pytest.mark.slow
@every_dtype
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 33, 257), (300, 264, 1100), (40, 16, 33000)])
def test_other_sizes(backend, chunking, dtype, sizes):
    check(*head(*sizes, dtype), randn(sizes[2], dtype=dtype))


@pytest.mark.slow
def test_every_candidate_of_the_tuner(kernels, chunking):
    call = partial(check, *head(170, 72, 601, BF16))
    for lookup in lookups_of(call):
        for config in lookup.candidates()[1:]:
            with forced(lookup, config):
                call()


@pytest.mark.parametrize("frozen", [(0,), (1,), (0, 1)], ids=["x", "weight", "both"])
def test_frozen_inputs(backend, frozen):
    check(*head(9, 16, 40, BF16), randn(40, dtype=BF16), frozen=frozen)


def test_a_chunk_in_which_every_token_is_ignored(backend, chunking):
    targets, x, weight = head(140, 16, 40, BF16)
    x[targets == -100] = torch.nan
    runs = []
    for rows in (slice(None), targets != -100):
        leaves = x[rows].clone().requires_grad_(), weight.clone().requires_grad_()
        runs.append(torch.autograd.grad(total(targets[rows], *leaves), leaves))
    (grad_x, grad_weight), expected = runs
    torch.testing.assert_close((grad_x[targets != -100], grad_weight), expected, rtol=0, atol=0)
    assert not grad_x[targets == -100].any()


def test_logits_far_from_zero(backend):
    """Rows whose exponentials fit bf16 lie among rows that overflow it, and that underflow it."""
    targets, x, weight = head(14, 16, 600, BF16)
    weight[:, 0], weight[:300, 1], weight[300:, 1] = 1, -1, 0
    x[:, 0] = ints([0, 50, 0, 58, 70, 300, -20, 0, -30, -70, -300, 0, 0, 100])
    x[:, 1] = ints([0] * 11 + [200, 0, 200])
    leaves = x.requires_grad_(), weight.requires_grad_()
    grad_x, grad_weight = torch.autograd.grad(total(targets, *leaves), leaves)
    # Plain bf16 is no yardstick here. Each term is within three roundings of its own size.
    logits = plain_logits(x.double(), weight.double(), None, None)
    grad = logits.softmax(1) - torch.eye(600, device=DEVICE)[targets.clamp(min=0)]
    grad[targets == -100] = 0
    for result, left, right in ((grad_x, grad, weight), (grad_weight, grad.T, x)):
        error = (result - left @ right.double()).abs()
        assert (error <= 3 * 2**-8 * (left.abs() @ right.double().abs()) + 1e-15).all()


@pytest.mark.parametrize(
    ("dtype", "offset", "z_loss"), [(BF16, -5.0, 0.1), (FP16, 40.0, 1.0)], ids=["zero", "large"]
)
def test_a_z_loss_that_changes_the_size_of_the_softmax_term(backend, dtype, offset, z_loss):
    targets, x, weight = head(4, 16, 2, dtype)
    x[0] = 0
    bias = torch.tensor([offset, offset - 30], device=DEVICE).to(dtype)
    check(targets, x, weight, bias, z_loss=z_loss)


def test_a_bias_of_minus_infinity_masks_the_vocabulary(backend):
    targets, x, weight = head(9, 16, 300, BF16)
    bias = randn(300, dtype=BF16)
    bias[:260] = -torch.inf
    check(targets.where(targets < 0, 270), x, weight, bias)


@pytest.mark.parametrize(("size", "upstream"), [(2**-13, 2.0**16), (2**12, 2.0**-16)])
def test_fp16_gradients_are_rounded_only_after_the_loss_scale(backend, chunking, size, upstream):
    """Before the upstream gradient is applied, the weight's would underflow fp16, or overflow."""
    targets, x, weight = head(40, 16, 200, FP16)
    targets, x, weight = targets.clamp(max=0), x.abs() * size, weight / max(size, 1) / 4
    grads = []
    for function, dtype in ((total, FP16), (plain_losses, torch.float64)):
        leaf = weight.to(dtype).detach().requires_grad_()
        loss = function(targets, x.to(dtype), leaf).sum()
        grads.append(torch.autograd.grad(loss * upstream, leaf)[0].double())
    torch.testing.assert_close(*grads, rtol=2**-9, atol=0)


def test_backward_can_run_again_and_on_another_backend(backend, chunking):
    targets, x, weight = head(9, 16, 40, BF16)
    leaves = x.requires_grad_(), weight.requires_grad_()
    loss = total(targets, *leaves)
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    second = torch.autograd.grad(loss * -4, leaves, retain_graph=True)
    torch.testing.assert_close(second, [grad * -4 for grad in first], rtol=0, atol=0)
    with fo.backend("reference" if backend == "triton" else "auto"):
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), first)


@pytest.mark.parametrize(
    "function",
    [
        *(partial(fo.linear_cross_entropy, reduction=each) for each in ("sum", "mean", "none")),
        fo.linear_logprobs,
        lambda *args: fo.linear_logprobs(*args, return_entropy=True)[1],
    ],
    ids=["sum", "mean", "none", "logprobs", "entropy"],
)
def test_a_result_can_be_changed_in_place(function):
    targets, x, weight = head(4, 16, 20)
    leaves = x.requires_grad_(), weight.requires_grad_()
    results = function(*leaves, targets).div_(4), function(*leaves, targets) / 4
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), leaves) for each in results))


def test_a_second_derivative_is_refused():
    targets, x, weight = head(4, 16, 20)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(total(targets, x.requires_grad_(), weight), x, create_graph=True)
