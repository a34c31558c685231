import pytest
import torch

from fusedops import route
from tests.support import DEVICE, check_against_plain, every_dtype, randn


def plain_route(
    logits,
    top_k,
    scoring="softmax",
    renormalize=True,
    bias=None,
    num_groups=1,
    top_groups=1,
    scale=1.0,
):
    """A token at a time, in float64. Python's sort is stable, so ties go to the lower id."""
    scores = logits.double().softmax(-1) if scoring == "softmax" else logits.double().sigmoid()
    size, ids = logits.shape[1] // num_groups, []
    for row in (scores if bias is None else scores + bias).tolist():
        totals = [sum(sorted(row[g * size : (g + 1) * size])[-2:]) for g in range(num_groups)]
        groups = sorted(range(num_groups), key=lambda g, totals=totals: -totals[g])[:top_groups]
        experts = [e for e in range(len(row)) if e // size in groups]
        ids.append(sorted(experts, key=lambda e, row=row: -row[e])[:top_k])
    ids = torch.tensor(ids, device=logits.device)
    weights = scores.gather(1, ids)
    return scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights), ids


ROUTERS = {
    "mixtral": (8, 2, {}),
    "qwen3": (128, 8, {"renormalize": False}),
    "odd": (5, 5, {"scale": 2.5}),
    "sigmoid": (60, 3, {"scoring": "sigmoid"}),
    "deepseek": (256, 8, {"scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "bias": True}),
    "ragged-groups": (15, 4, {"num_groups": 5, "top_groups": 2, "bias": True}),
    "groups-of-one": (6, 2, {"num_groups": 6, "top_groups": 3}),
    "widest": (1024, 10, {}),
}


@every_dtype
@pytest.mark.parametrize("router", ROUTERS)
def test_weights_and_ids(backend, dtype, router):
    experts, top_k, options = ROUTERS[router]
    if "bias" in options:
        options = options | {"bias": randn(experts, std=0.3) - 1}
    logits = randn(5, experts, dtype=dtype)
    weights, ids = route(logits, top_k, **options)
    exact_weights, exact_ids = plain_route(logits, top_k, **options)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids.tolist() == exact_ids.tolist()
    torch.testing.assert_close(weights.double(), exact_weights, rtol=1e-6, atol=0)


@every_dtype
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [True, False])
def test_gradients(backend, dtype, scoring, renormalize):
    logits, bias = randn(40, 12, dtype=dtype, std=2), randn(12, std=0.1)
    options = {"scoring": scoring, "renormalize": renormalize, "scale": 2.5}
    ids = route(logits, 3, bias=bias, **options)[1].long()

    def plain(logits, bias):
        wide = logits.to(bias.dtype)
        chosen = (wide.softmax(-1) if scoring == "softmax" else wide.sigmoid()).gather(1, ids)
        return 2.5 * (chosen / chosen.sum(-1, keepdim=True) if renormalize else chosen)

    check_against_plain(
        lambda x, b: route(x, 3, bias=b, **options)[0], plain, logits, bias, gradients=True
    )


def test_ties_go_to_the_lower_id(backend):
    logits = torch.tensor([[0.0, 1, 1, 0, 1, 0, 0, 0]], device=DEVICE)
    assert route(logits, 5)[1].tolist() == [[1, 2, 4, 0, 3]]
    assert route(logits * 0, 3, num_groups=4, top_groups=2)[1].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "options", [{}, {"scoring": "sigmoid", "num_groups": 2}], ids=["plain", "groups"]
)
def test_a_poisoned_row_gets_distinct_valid_ids(backend, poison, options):
    logits = randn(3, 4)
    clean_weights, clean_ids = route(logits, 2, **options)
    logits[1] = poison
    weights, ids = route(logits, 2, **options)
    assert ids[1].tolist() == [0, 1]
    assert torch.equal(ids[::2], clean_ids[::2])
    assert torch.equal(weights[::2], clean_weights[::2])


def test_the_bias_chooses_but_does_not_weigh(backend):
    logits, bias = torch.zeros(1, 2, device=DEVICE), torch.tensor([0.0, 1], device=DEVICE)
    weights, ids = route(logits, 1, scoring="sigmoid", bias=bias, renormalize=False)
    assert (ids.item(), weights.item()) == (1, 0.5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_scores_that_underflow_still_rank_and_share(backend, scoring):
    logits = torch.tensor([[-900.0, -300, -torch.inf, -300, -600]], device=DEVICE)
    weights, ids = route(logits, 3, scoring=scoring)
    assert (ids.tolist(), weights.tolist()) == ([[1, 3, 4]], [[0.5, 0.5, 0]])


def test_no_tokens(backend):
    assert [x.shape for x in route(randn(0, 8), 2, num_groups=2)] == [(0, 2)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 9}, "top_k is 9, expected 1 to 8"),
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": 3, "num_groups": 4}, "top_k is 3, expected 1 to 2"),
        ({"top_k": 1, "num_groups": 3}, "num_groups is 3, expected a divisor of E=8"),
        ({"top_k": 1, "scoring": "relu"}, "scoring is 'relu'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        route(randn(2, 8), **options)
