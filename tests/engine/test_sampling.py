import pytest

from fusedops import SamplingParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, float("nan"), "hot")],
        *[("top_p", 0), ("top_p", 1.1), ("top_k", -2), ("top_k", 1.5), ("min_p", 2), ("n", 0)],
        *[("max_tokens", 0), ("stop", ""), ("stop", [1]), ("stop_token_ids", 3), ("logprobs", -2)],
        *[("min_tokens", -1), ("skip_special_tokens", "no"), ("n", 2**14 + 1)],
        *[("repetition_penalty", 0), ("presence_penalty", 2.1), ("frequency_penalty", -2.1)],
        *[("stop", ["a"] * 1025), ("stop", ["a" * 1025])],
    ],
)
def test_a_bad_value_raises_when_it_is_set(name, value):
    with pytest.raises(ValueError, match=f"{name} is .*expected"):
        SamplingParams(**{name: value})
    with pytest.raises(ValueError, match=f"{name} is "):
        setattr(SamplingParams(), name, value)


def test_min_tokens_must_fit_in_max_tokens():
    with pytest.raises(ValueError, match="min_tokens is 17, expected at most max_tokens=16"):
        SamplingParams(min_tokens=17)
