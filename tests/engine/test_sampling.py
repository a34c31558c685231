import pytest

from fusedops import SamplingParams
from fusedops.engine.requests.detokenizer import Detokenizer
from tests.engine.tiny import add_byte_tokenizer


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, float("nan"), "hot")],
        *[("top_p", 0), ("top_p", 1.1), ("top_k", -2), ("top_k", 1.5), ("min_p", 2), ("n", 0)],
        *[("max_tokens", 0), ("stop", ""), ("stop", [1]), ("stop_token_ids", 3), ("logprobs", -2)],
    ],
)
def test_a_bad_value_raises_when_it_is_set(name, value):
    with pytest.raises(ValueError, match=f"{name} is .*expected"):
        SamplingParams(**{name: value})
    with pytest.raises(ValueError, match=f"{name} is "):
        setattr(SamplingParams(), name, value)


def test_streamed_text_splits_no_character_and_shows_no_stop_string(tmp_path):
    tokenizer = add_byte_tokenizer(tmp_path)
    detokenizer, seen = Detokenizer(tokenizer, tokenizer.encode("日本語"), ["END"]), []
    for token in tokenizer.encode("a🙂Eb END more"):
        detokenizer.add(token)
        if detokenizer.found_stop:
            break
        seen.append(detokenizer.settled_text())
    assert list(dict.fromkeys(seen)) == ["a", "a🙂", "a🙂Eb", "a🙂Eb "]
    assert detokenizer.final_text() == "a🙂Eb "
