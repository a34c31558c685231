"""Text, streams, stop conditions and logprobs, for byte-level and SentencePiece vocabularies."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from fusedops import LLM
from fusedops.engine.requests.detokenizer import Detokenizer, Vocabulary
from tests.engine.tiny import (
    add_byte_tokenizer,
    add_sentencepiece_tokenizer,
    greedy,
    make_model_say,
    save_tiny,
)

TEXTS = st.text("ab END\n你猫😀é\ufffd", max_size=30)


@pytest.fixture(scope="module", params=[add_byte_tokenizer, add_sentencepiece_tokenizer])
def llm(request, tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("model"), vocab_size=272)
    request.param(folder)
    return LLM(folder, device="cpu")


def tokens_for(llm, text):
    """The tokens of `text` in the middle of a sentence, where SentencePiece adds no space."""
    encode = llm.get_tokenizer().encode
    return encode("\n" + text)[len(encode("\n")) :]


def detokenize(llm, prompt, tokens):
    detokenizer = Detokenizer(llm._engine.vocabulary, prompt, skip_special_tokens=True)
    return [*map(detokenizer.step, tokens), detokenizer.flush()]


@pytest.fixture
def say(llm, monkeypatch):
    """Generate with a model that says the given text, and check that a stream gives the same."""

    def say(prompt, text, **options):
        tokens = tokens_for(llm, text) if isinstance(text, str) else text
        params = greedy(len(tokens), **options)
        make_model_say(monkeypatch, tokens)
        output = llm.generate([prompt], params)[0].outputs[0]
        make_model_say(monkeypatch, tokens)
        assert "".join(llm.stream(prompt, params)) == output.text
        return output

    return say


@pytest.mark.parametrize(("prompt", "text"), [("你好", "猫😀"), ("a", " b a"), ("a\ufffd", "é")])
def test_text_and_logprobs_are_what_the_tokenizer_means(say, prompt, text):
    output = say(prompt, text, logprobs=2)
    chosen = [step[token] for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.text == "".join(entry.decoded_token for entry in chosen) == text
    assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))


@settings(max_examples=200)
@given(text=TEXTS, cut=st.integers(1, 60))
def test_a_prompt_may_end_at_any_token(llm, text, cut):
    tokenizer = llm.get_tokenizer()
    tokens = tokenizer.encode(text.replace("\ufffd", ""))
    whole = tokenizer.decode(tokens, skip_special_tokens=True)
    prefixes = (tokenizer.decode(tokens[:end], True) for end in range(cut, -1, -1))
    before = next(prefix for prefix in prefixes if "\ufffd" not in prefix)
    assert before + "".join(detokenize(llm, tokens[:cut], tokens[cut:])) == whole


@settings(max_examples=200)
@given(prompt=TEXTS, text=TEXTS)
def test_any_text_comes_back(llm, prompt, text):
    prompt = llm.get_tokenizer().encode("a" + prompt)
    assert "".join(detokenize(llm, prompt, tokens_for(llm, text))) == text


@settings(max_examples=200)
@given(tokens=st.lists(st.integers(0, 271), max_size=60))
def test_invalid_bytes_lose_nothing_after_them(llm, tokens):
    tokenizer = llm.get_tokenizer()
    prompt, tokens = tokenizer.encode("a"), tokens + tokens_for(llm, "b猫")
    text = "".join(detokenize(llm, prompt, tokens))
    assert text.endswith("b猫")
    # A byte-fallback decoder takes back valid text before an invalid byte, which no stream can.
    if tokenizer.bos_token is None:
        assert "a" + text == tokenizer.decode(prompt + tokens, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["special", "invalid", "unknown"])
def test_tokens_without_text_take_linear_time(llm, kind):
    tokenizer, decoded = llm.get_tokenizer(), []
    token = {"special": tokenizer.eos_token_id, "invalid": tokens_for(llm, "猫")[1], "unknown": 271}
    detokenizer = Detokenizer(Vocabulary(tokenizer, 272), [5], skip_special_tokens=True)
    for _ in range(4000):
        detokenizer.step(token[kind])
        decoded.append(len(detokenizer._pending))
    assert max(decoded) <= 16  # each step decodes that many tokens again


def test_a_stop_string_is_cut_and_named(say):
    output = say("你", "a🙂Eb END more", stop=["more", "END"])
    assert (output.text, output.finish_reason, output.stop_reason) == ("a🙂Eb ", "stop", "END")
    assert say("你", "a猫😀b", stop="😀").text == "a猫"
    assert say("E", "NDa EN", stop="END").text == "NDa EN"


def test_a_stream_splits_no_character_and_shows_no_part_of_a_stop_string(llm, monkeypatch):
    make_model_say(monkeypatch, tokens_for(llm, "a🙂Eb END"))
    pieces = llm.stream("你", greedy(30, stop="END"))
    assert list(filter(None, pieces)) == ["a", "🙂", "Eb", " "]


def test_an_end_token_that_only_the_tokenizer_names(say):
    output = say("a", "b</s>a")
    assert (output.text, output.finish_reason, output.stop_reason) == ("b", "stop", None)
    assert output.cumulative_logprob is None


def test_special_tokens_are_kept_if_asked(say):
    assert say("a", "b</s>b", ignore_eos=True).text.replace(" ", "") == "bb"
    kept = say("a", "b</s>b", ignore_eos=True, skip_special_tokens=False)
    assert kept.text.replace(" ", "") == "b</s>b"


def test_a_special_token_works_as_a_stop_string_or_is_refused(llm, say):
    output = say("a", "b</s>b", ignore_eos=True, stop="</s>")
    assert (output.text, output.stop_reason) == ("b", "</s>")
    with pytest.raises(ValueError, match="set skip_special_tokens=False"):
        llm.generate("a", greedy(1, stop="b</s>"))
    output = say("a", "Eb</s>b", ignore_eos=True, stop="b</s>", skip_special_tokens=False)
    assert (output.text, output.stop_reason) == ("E", "b</s>")


def test_a_stop_token_is_named_and_must_exist(llm, say):
    (token,) = tokens_for(llm, "D")
    output = say("a", "bDb", stop_token_ids=[token])
    assert (output.text, output.token_ids[-1], output.stop_reason) == ("b", token, token)
    with pytest.raises(ValueError, match="stop token id 272, expected 0 to 271"):
        llm.generate("a", greedy(1, stop_token_ids=[272]))


def test_min_tokens_holds_off_stop_strings(say):
    assert say("a", "bDbDb", stop="D", min_tokens=2).text == "bDb"


@pytest.mark.parametrize(("decoder", "mark"), [(None, ""), (decoders.Metaspace(), "▁")])
def test_a_vocabulary_of_whole_words_keeps_its_spaces(decoder, mark):
    core = Tokenizer(models.WordLevel({f"{mark}w{index}": index for index in range(4)}))
    core.decoder = decoder
    vocabulary = Vocabulary(transformers.TokenizersBackend(tokenizer_object=core), 4)
    detokenizer = Detokenizer(vocabulary, [3], skip_special_tokens=True)
    assert [detokenizer.step(token) for token in (1, 2)] == [" w1", " w2"]
