"""Texts are tokenized only as far as they are used, and to the tokens of the whole text."""

import random

import pytest

from fusedops.engine import corpus
from fusedops.engine.quantizing import samples
from tests.engine.tiny import add_byte_tokenizer, add_sentencepiece_tokenizer


@pytest.mark.parametrize("make_tokenizer", [add_byte_tokenizer, add_sentencepiece_tokenizer])
def test_blocks_give_the_whole_texts_tokens(tmp_path, monkeypatch, make_tokenizer):
    tokenizer = make_tokenizer(tmp_path)
    text = "".join(random.Random(0).choices([" a", " b", "EN", "猫", "\n", "</s>"], k=600))
    monkeypatch.setattr(corpus, "BLOCK_CHARACTERS", 101)
    (tokens,) = corpus.windows_of(text, tokenizer, 10**6)
    assert tokens == tokenizer.encode(text, split_special_tokens=True)


def test_calibration_tokenizes_only_what_it_uses(tmp_path):
    tokenizer, seen = add_byte_tokenizer(tmp_path), []

    def counting(text, **options):
        seen.append(len(text))
        return tokenizer(text, **options)

    windows = samples.from_text("a" * 2**22 + "b" * 2**22, counting, count=2, size=512)
    assert [tokenizer.decode(window) for window in windows] == ["a" * 512, "b" * 512]
    assert sum(seen) < 2**16
