import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.sampling.ops import sample
from tests.support import DEVICE, DTYPES, counted, ints, randn, slow_except


def draw(logits, count=1, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0, keys=None):
    def each(value, dtype=torch.float32):
        return torch.full((count,), value, dtype=dtype, device=logits.device)

    keys = torch.randint(-(2**31), 2**31, (count, 2)).int() if keys is None else keys
    filters = each(top_k, torch.int32) if top_k else None, each(top_p) if top_p < 1 else None
    settings = each(temperature), each(min_p), *filters
    return sample(logits.expand(count, -1), *settings, keys.to(logits.device))


def assert_distributed(tokens, weights):
    """Pearson's test, at a level of one in 100,000."""
    weights = torch.as_tensor(weights, dtype=torch.float64)
    counts, expected = tokens.cpu().bincount(minlength=len(weights)), weights / weights.sum()
    assert not counts[expected == 0].any()
    counts, expected = counts[expected > 0], expected[expected > 0] * len(tokens)
    if len(counts) > 1:
        statistic = ((counts - expected) ** 2 / expected).sum()
        assert torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2) > 1e-5


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"min_p": 0.4, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "backend", slow_except(["triton", "reference"], "reference"), indirect=True
)
def test_the_distribution(backend, options, weights):
    logits = torch.tensor([1.0, 4, 2, 3], device=DEVICE).log().bfloat16()
    is_interpreted = backend == "triton" and DEVICE == "cpu"
    if not is_interpreted:
        logits = torch.tensor([1.0, 4, 2, 3], device=DEVICE).log()
    assert_distributed(draw(logits, 60 if is_interpreted else 20_000, **options), weights)


def test_the_noise_is_fair_to_a_thousand_tokens_and_between_neighbouring_keys():
    logits = randn(1000, std=0.5)
    keys = torch.stack([torch.arange(30_000), torch.zeros(30_000)], 1).int()
    for options in ({}, {"keys": keys}):
        assert_distributed(draw(logits, 30_000, **options), logits.exp().cpu())


@given(
    vocab=st.sampled_from([1, 7, 300, 4097, 9000]),
    dtype=st.sampled_from(DTYPES),
    shift=st.sampled_from([0, -30, 12]),
    temperature=st.sampled_from([0.3, 1, 5]),
    min_p=st.sampled_from([0, 0.05]),
    top_k=st.sampled_from([0, 1, 5, 4500]),
    top_p=st.sampled_from([1, 0.9, 0.3, 1e-9]),
)
def test_the_kernel_draws_the_references_tokens(kernels, vocab, dtype, shift, **options):
    logits = (randn(vocab, std=2) + shift).to(dtype)
    keys = torch.randint(2**31, (4, 2)).int()
    tokens = draw(logits, 4, keys=keys, **options)
    with fusedops.backend("reference"):
        assert torch.equal(tokens, draw(logits, 4, keys=keys, **options))


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"top_k": 1}, {4200}), ({"top_k": 3}, {4200, 5, 4100}), ({"top_p": 0.5}, {4200, 5})],
)
def test_ties_at_the_cut_go_to_the_lower_ids(backend, options, kept):
    logits = torch.full((4300,), -50.0, dtype=torch.bfloat16, device=DEVICE)
    logits[[5, 4100, 4150]], logits[4200] = 0.0, 0.25
    logits[4100] = -0.0
    assert set(draw(logits, 24, **options).tolist()) == kept


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 4, "top_p": 0.99}], ids=str)
def test_nan_and_infinities_give_a_real_token(backend, options):
    nan, inf = math.nan, math.inf
    for logits, token in (([nan] * 5, 0), ([-inf, nan, 1, -inf, nan], 2), ([9, inf, 9, inf, 9], 1)):
        assert draw(torch.tensor(logits, device=DEVICE), **options).tolist() == [token]


def test_a_row_depends_on_no_other(backend):
    logits, keys = randn(3, 100)[:, :90], ints([[1, 2], [3, 4], [5, 6]])
    floats = torch.tensor([[0, 1, 2], [0, 0, 0.1], [1, 0.8, 1]], device=DEVICE)
    args = logits, floats[0], floats[1], ints([0, 0, 9]), floats[2], keys
    alone = [sample(*(arg[row : row + 1] for arg in args)) for row in range(3)]
    assert torch.equal(sample(*args), torch.cat(alone))
    assert sample(*(arg[:0] for arg in args)).shape == (0,)


@pytest.mark.parametrize(
    ("options", "num_launches", "passes"),
    [({"temperature": 0}, 2, 1), ({}, 2, 2), ({"top_k": 50}, 6, 6), ({"top_p": 0.9}, 6, 6)],
    ids=str,
)
def test_a_few_passes_on_many_programs_take_the_place_of_a_sort(
    kernels, options, num_launches, passes
):
    logits = (randn(16384, std=2.5, device="cpu") + 8).bfloat16()
    with counted() as launches:
        draw(logits, **options)
    assert len(launches) == num_launches
    loads = [work.loaded["logits"] for launch in launches for work in launch.programs.values()]
    # One program reads a second slice, to settle the ties at the cut.
    slice_bytes = logits.nbytes // 8
    assert max(loads) <= 2 * slice_bytes
    assert sum(loads) <= passes * logits.nbytes + slice_bytes


@pytest.mark.parametrize(
    ("position", "bad", "error", "message"),
    [
        (0, torch.zeros(8), ValueError, r"logits has shape \[8\], expected \[B, V\]"),
        (0, torch.zeros(2, 0), ValueError, "the vocabulary is 0, expected 1 to 16777216"),
        (1, torch.ones(3), ValueError, r"temperature has shape \[3\], expected \[B=2\]"),
        (3, torch.ones(2), TypeError, "top_k has dtype torch.float32, expected torch.int32"),
        (5, torch.ones(2, 3).int(), ValueError, r"keys has shape \[2, 3\]"),
    ],
)
def test_bad_input_is_named(position, bad, error, message):
    arguments = list(Inputs(DEVICE).sampling(2, 8, top_k=3, top_p=0.9))
    arguments[position] = bad.to(DEVICE)
    with pytest.raises(error, match=message):
        sample(*arguments)
