"""The fused LM head's values and gradients, against plain PyTorch and float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fusedops as fo
from fusedops.loss import configs
from fusedops.loss.call import LossCall
from fusedops.loss.ops import linear_logits, linear_scores
from fusedops.runtime.precision import widen
from fusedops.runtime.tuning import forced, lookups_of
from tests.support import DEVICE, assert_accurate, check_against_plain, every_dtype, ints, randn

BF16 = torch.bfloat16


def plain_logits(x, weight, bias, softcap):
    logits = widen(F.linear(x, weight, bias))
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def plain_logprobs(targets, x, weight, bias=None, temperature=1.0, softcap=None):
    log_p = (plain_logits(x, weight, bias, softcap) / temperature).log_softmax(-1)
    picked = log_p.gather(-1, targets.long().clamp(min=0)[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
    return picked.where(targets != -100, 0), entropy.where(targets != -100, 0)


def plain_losses(
    targets, x, weight, bias=None, softcap=None, label_smoothing=0.0, z_loss=0.0, temperature=1.0
):
    logits = plain_logits(x, weight, bias, softcap) / temperature
    losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
    return losses + z_loss * logits.logsumexp(-1).square() * (targets != -100)


def logprobs(targets, x, weight, bias=None, **options):
    return fo.linear_logprobs(x, weight, targets, bias=bias, return_entropy=True, **options)


def losses(targets, x, weight, bias=None, reduction="none", **options):
    return fo.linear_cross_entropy(x, weight, targets, bias=bias, reduction=reduction, **options)


def head(tokens, hidden, vocab, dtype=torch.float32):
    """Targets, of which every fifth is ignored and one is at each end; x; and the weight."""
    targets = torch.randint(vocab, (tokens,))
    targets[:2], targets[2::5] = torch.tensor([0, vocab - 1])[:tokens], -100
    weight = randn(vocab, hidden, dtype=dtype, std=2 * hidden**-0.5)
    return targets.to(DEVICE), randn(tokens, hidden, dtype=dtype), weight


def check(ours, plain, targets, *tensors, **options):
    functions = (partial(function, targets, **options) for function in (ours, plain))
    return check_against_plain(*functions, *tensors, gradients=True)


@pytest.fixture
def many_pieces(monkeypatch):
    """Small inputs then take several strips, splits and tiles per program."""
    for name, value in (("_MIN_STRIP", 512), ("_MIN_K_PER_SPLIT", 256)):
        monkeypatch.setattr(configs, name, value)
    monkeypatch.setattr("fusedops.loss.kernels.forward.MAX_VOCAB_SPLITS", 2)
    monkeypatch.setattr("fusedops.loss.kernels.packing._SCAN_BLOCK", 128)
    monkeypatch.setattr("fusedops.loss.reference._LOGITS_AT_ONCE", 1)
    for module in ("logits_grad", "weight_grad"):
        monkeypatch.setattr(f"fusedops.loss.kernels.{module}.persistent_grid", lambda *_: (2,))


@pytest.mark.parametrize(
    "dtype", [BF16, torch.float16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str
)
def test_ragged_sizes_under_any_upstream_gradient(backend, many_pieces, dtype):
    check(logprobs, plain_logprobs, *head(170, 72, 601, dtype))


@every_dtype
def test_logprobs_with_every_option(backend, dtype):
    tensors = *head(21, 24, 67, dtype), randn(67, dtype=dtype)
    check(logprobs, plain_logprobs, *tensors, temperature=0.6, softcap=4.0)


@every_dtype
def test_cross_entropy_with_every_option(backend, dtype):
    tensors = *head(21, 24, 67, dtype), randn(67, dtype=dtype)
    check(losses, plain_losses, *tensors, softcap=4.0, label_smoothing=0.2, z_loss=0.03)


@pytest.mark.slow
@every_dtype
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 33, 257), (300, 264, 1100), (40, 16, 33000)])
def test_other_sizes(backend, dtype, sizes):
    check(losses, plain_losses, *head(*sizes, dtype), randn(sizes[2], dtype=dtype))


@pytest.mark.slow
def test_every_candidate_of_the_tuner(kernels, many_pieces):
    call = partial(check, logprobs, plain_logprobs, *head(170, 72, 601, BF16))
    for lookup in lookups_of(call):
        for config in lookup.candidates()[1:]:
            with forced(lookup, config):
                call()


def test_reductions_and_leading_dimensions():
    targets, x, weight = head(12, 16, 30)
    for reduction in ("mean", "sum", "none"):
        loss = losses(targets.view(3, 4), x.view(3, 4, 16), weight, reduction=reduction)
        expected = F.cross_entropy(x @ weight.T, targets, reduction=reduction)
        torch.testing.assert_close(loss, expected.view(3, 4) if reduction == "none" else expected)
    one = fo.linear_logprobs(x[0], weight, targets[0])
    torch.testing.assert_close(one, -loss[0, 0])


def test_logits_are_never_rounded_to_16_bits(backend):
    targets, x, weight = head(20, 64, 300, BF16)
    exact = plain_logprobs(targets, 4 * x.double(), weight.double())
    for result, expected in zip(logprobs(targets, 4 * x, weight), exact, strict=True):
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=2e-5)
    exact_logits = x.double() @ weight.double().T
    assert_accurate(linear_logits(x, weight), x.float() @ weight.float().T, exact_logits)


def test_is_top1_follows_argmax_which_takes_the_first_of_a_tie(backend, many_pieces):
    targets, x, weight = head(12, 16, 600, BF16)
    weight[[5, 7, 300, 599]], x[3:7] = 2 * x[3], x[3].clone()
    targets[3:7] = ints([5, 7, 300, 599])
    best = (x.double() @ weight.double().T).argmax(1)
    targets[8:10] = best[8:10]
    call = LossCall(targets, None, None, 1.0, -100, False, False, with_top1=True)
    is_top1 = linear_scores(x, weight, call).is_top1
    assert torch.equal(is_top1, targets == best)
    assert is_top1[3:7].tolist() == [True, False, False, False]


def test_any_strides_and_int32_targets(backend):
    targets, x, weight = head(18, 24, 50, BF16)

    def ours(targets, x, weight, bias):
        spaced = [torch.stack([each, each], -1)[..., 0] for each in (targets.int(), x, bias)]
        return logprobs(spaced[0], spaced[1], weight.T.contiguous().T, spaced[2])

    check(ours, plain_logprobs, targets, x, weight, randn(50, dtype=BF16))


def test_offsets_into_the_weight_past_32_bits(kernels):
    targets, x, weight = head(3, 16, 3, BF16)
    # Only the pages that are written take memory.
    spread = torch.empty_strided((3, 16), (2**30 + 1, 1), dtype=BF16, device=DEVICE).copy_(weight)

    def ours(targets, x):
        return logprobs(targets, x, spread)

    check(ours, lambda targets, x: plain_logprobs(targets, x, weight.to(x.dtype)), targets, x)


def test_a_weight_that_is_tied_to_the_embedding(backend):
    targets, _, weight = head(18, 16, 40)
    ids = torch.randint(40, (18,)).to(DEVICE)

    def tied(function, targets, weight):
        return function(targets, weight[ids], weight)

    check(partial(tied, losses), partial(tied, plain_losses), targets, weight)


def test_a_bias_of_minus_infinity_masks_the_vocabulary(backend):
    targets, x, weight = head(9, 16, 300, BF16)
    bias = randn(300, dtype=BF16)
    bias[:260] = -torch.inf  # a whole tile, and more
    check(logprobs, plain_logprobs, targets.where(targets < 0, 270), x, weight, bias)


def test_large_logits_and_confident_tokens(backend):
    targets, x, weight = head(12, 16, 40)
    x = 3 * weight[targets.clamp(min=0)]
    check(losses, plain_losses, targets, x, weight, randn(40) - 300)


def test_small_gradients_survive_fp16(backend):
    targets, x, weight = head(16, 16, 200, torch.float16)
    grads = []
    for function, dtype in ((losses, torch.float16), (plain_losses, torch.float64)):
        leaf = (weight / 2048).to(dtype).requires_grad_()
        loss = function(targets, 2048 * x.to(dtype), leaf).sum() * 1e-6  # as 1 / N would
        grads.append(torch.autograd.grad(loss, leaf)[0].double())
    # Unscaled, the gradient of all but the targets' logits would round to zero.
    errors, sizes = (each.abs().amax(1) for each in (grads[0] - grads[1], grads[1]))
    assert sizes.min() > 20 * 2**-24
    assert (errors <= 2**-24 + 2**-9 * sizes).all()


@pytest.mark.parametrize("ignore_index", [-100, 3])
def test_an_ignored_token_gives_zero_even_if_it_is_nan(backend, ignore_index):
    _, x, weight = head(4, 16, 20, BF16)
    targets, kept = ints([1, ignore_index, 7, ignore_index]), [0, 2]
    x[1] = torch.nan
    runs = []
    for rows in (slice(None), kept):
        leaves = x[rows].clone().requires_grad_(), weight.clone().requires_grad_()
        outputs = logprobs(targets[rows], *leaves, ignore_index=ignore_index)
        runs.append([*outputs, *torch.autograd.grad(sum(outputs).sum(), leaves)])
    (*per_token, grad_weight), (*expected, expected_grad_weight) = runs
    assert torch.equal(grad_weight, expected_grad_weight)
    for result, wanted in zip(per_token, expected, strict=True):
        assert torch.equal(result[kept], wanted)
        assert not result[1::2].any()


@pytest.mark.parametrize(("tokens", "vocab"), [(5, 20), (0, 20), (5, 0)])
def test_with_no_token_to_score_the_loss_and_gradients_are_zero(backend, tokens, vocab):
    shapes = (tokens, 16), (vocab, 16), (vocab,)
    leaves = [randn(*shape, dtype=BF16).requires_grad_() for shape in shapes]
    targets = ints([-100] * tokens, torch.int64)
    loss = losses(targets, *leaves, reduction="mean", label_smoothing=0.1, z_loss=0.1)
    assert not any(each.any() for each in (loss, *torch.autograd.grad(loss, leaves)))


def test_a_nan_reaches_its_own_token_alone(backend):
    targets, x, weight = head(4, 16, 20, BF16)
    x[1, 3] = torch.nan
    for result in logprobs(targets, x, weight):
        assert result.isnan().tolist() == [False, True, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [300, 600, 1100])
def test_the_threads_that_merge_a_token_agree_on_its_sum(kernels, vocab):
    """They all store it to one place, so the simulator reports a race if they round apart."""
    targets, x, weight = head(20, 16, vocab, BF16)
    functions = (partial(function, targets) for function in (logprobs, plain_logprobs))
    check_against_plain(*functions, x, weight)


@pytest.mark.gpu
def test_an_unchecked_bad_target_gives_nan(kernels):
    _, x, weight = head(4, 16, 20, BF16)
    result = fo.linear_logprobs(x, weight, ints([20, 1, -1, 2**32], torch.int64))
    assert result.isnan().tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"targets": [0, 5]}, ValueError, "targets holds 5, expected 0 to 4"),
        ({"targets": [-1, 0]}, ValueError, "targets holds -1, expected 0 to 4"),
        ({"targets": [0]}, ValueError, r"targets has shape \[1\], expected x's leading"),
        ({"targets": [0.0, 1.0]}, TypeError, "targets has dtype torch.float32"),
        ({"weight": [[0.0] * 4]}, ValueError, r"weight has shape \[1, 4\], expected \[V, H=8\]"),
        ({"weight": [[0] * 8]}, TypeError, "weight has dtype torch.int64"),
        ({"bias": [0.0]}, ValueError, r"bias has shape \[1\], expected \[V=5\]"),
        ({"softcap": 0.0}, ValueError, "softcap is 0.0, expected a finite number above 0"),
        ({"temperature": 0}, ValueError, "temperature is 0.0, expected a finite number above 0"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5, expected 0 to 1"),
        ({"z_loss": -1}, ValueError, "z_loss is -1, expected at least 0"),
        ({"z_loss": None}, TypeError, "z_loss is of type NoneType, expected a number"),
    ],
)
def test_bad_input(checked, change, error, message):
    args = {"x": randn(2, 8), "weight": randn(5, 8), "targets": ints([0, 1])}
    for name, value in change.items():
        args[name] = torch.tensor(value, device=DEVICE) if isinstance(value, list) else value
    with pytest.raises(error, match=message):
        (fo.linear_logprobs if "temperature" in change else fo.linear_cross_entropy)(**args)
