"""Input past a limit is refused quickly and in little memory."""

import io
import itertools
from pathlib import Path

import pytest

from bench.trace import read_trace
from fusedops import LLM, SamplingParams
from fusedops.cli.chat import chat
from fusedops.cli.generate import generate
from fusedops.cli.perplexity import perplexity
from tests.caps import refused_within_caps
from tests.engine.tiny import add_byte_tokenizer, greedy, save_tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"vocab_size": 257, "max_position_embeddings": 2**17, "num_hidden_layers": 1}
    save_tiny(folder := tmp_path_factory.mktemp("llama"), **sizes)
    add_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    llm = LLM(folder, device="cpu", num_pages=2**13)
    llm.chat([{"role": "user", "content": "hi"}], greedy(1))  # threads start outside the cap
    return llm


@pytest.mark.parametrize(
    ("mib", "message"), [(3, r"at least 1\d{5} prompt tokens"), (8, r"has 838\d{4} characters")]
)
@pytest.mark.parametrize("method", ["generate", "chat"])
def test_a_long_text(llm, method, mib, message):
    text = "a b " * (mib * 2**18)
    with refused_within_caps(message):
        getattr(llm, method)(text if method == "generate" else [{"role": "user", "content": text}])


def test_a_text_that_just_fits_is_tokenized_whole(llm):
    llm.add_request("a", "é" * (2**16 - 1) + "a")
    assert len(llm._added["a"][0].request.prompt_token_ids) == 2**17 - 1
    llm.abort("a")


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([range(10**12)], {}, "has 1000000000000 prompt tokens"),
        ([itertools.repeat(1)], {}, "leaves no room"),
        (itertools.repeat("a"), {}, "more than 1048576 completions"),
        (["a"] * 100, {"n": 2**14}, "more than 1048576 completions"),
        ([[1] * 10**5], {"n": 2**14}, "more than 268435456 tokens"),
        (["a"], {"n": 4, "logprobs": -1, "max_tokens": None}, "log-probabilities, and the limit"),
    ],
)
def test_a_call_that_asks_for_too_much(llm, prompts, params, message):
    with refused_within_caps(message):
        llm.generate(prompts, SamplingParams(**params))


@pytest.mark.parametrize(
    "name", ["num_pages", "page_size", "max_num_seqs", "max_num_batched_tokens"]
)
def test_an_engine_size(folder, name):
    with refused_within_caps(f"{name} is 10000000000, expected at most"):
        LLM(folder, **{name: 10**10})


def test_a_kv_cache_that_is_larger_than_the_device(llm, folder):
    with refused_within_caps("num_pages is 16777216, or .* GiB of KV cache", MemoryError):
        LLM(folder, device="cpu", num_pages=2**24, page_size=2**16)


def test_a_file_that_never_ends(folder):
    with refused_within_caps("larger than 64 MiB"):
        generate(str(folder), prompts=Path("/dev/zero"))
    with refused_within_caps("larger than 64 MiB"):
        perplexity(str(folder), Path("/dev/zero"))
    with refused_within_caps("larger than 256 MiB"):
        read_trace(Path("/dev/zero"))


@pytest.mark.parametrize(
    ("piece", "count", "message"),
    [('"a"\n', 2**21, "more than 1048576 lines"), ("[],", 2**23, "line 1: it has more than")],
)
def test_a_file_of_too_many_or_too_long_lines(folder, tmp_path, piece, count, message):
    (tmp_path / "in.jsonl").write_text(piece * count)
    with refused_within_caps(message):
        generate(str(folder), prompts=tmp_path / "in.jsonl")


def test_a_chat_turn_that_never_ends(llm, monkeypatch):
    monkeypatch.setattr("fusedops.cli.chat.LLM", lambda *_, **__: llm)
    with open("/dev/zero", "rb") as zeros:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(zeros))
        with refused_within_caps("a line has more than the 4194304 characters"):
            chat("model")


def test_a_context_past_the_models_length(llm, tmp_path, monkeypatch):
    monkeypatch.setattr("fusedops.cli.perplexity.LLM", lambda *_, **__: llm)
    (tmp_path / "text.txt").write_text("a b " * 2**22)
    with refused_within_caps("context is 1000000000"):
        perplexity("model", tmp_path / "text.txt", context=10**9)
