import io
import json

import pytest

from fusedops import LLM
from tests.engine.tiny import add_byte_tokenizer, greedy, save_tiny


@pytest.fixture
def model(tmp_path):
    save_tiny(tmp_path, vocab_size=257, max_position_embeddings=256)
    add_byte_tokenizer(tmp_path)
    return tmp_path


def test_chat_keeps_the_conversation(model, run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\r\n\n[b]more\n"))
    code, out, _ = run("chat", "--model", model, "--system", "S", "--max-tokens", 4)
    llm, messages, expected = LLM(model), [{"role": "system", "content": "S"}], ""
    for text in ("hi", "[b]more"):
        messages.append({"role": "user", "content": text})
        answer = llm.chat(messages, greedy(4))[0].outputs[0].text
        messages.append({"role": "assistant", "content": answer})
        expected += answer + "\n"
    assert (code, out) == (0, expected)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_a_file_of_prompts(model, run, encoding, newline):
    messages = [{"role": "user", "content": "hi"}]
    lines = [
        {"id": "007", "prompt": "é\u2028x", "max_tokens": 2.0, "stop": None},
        "bare",
        {"prompt_token_ids": [1, 2], "n": 2},
        {"messages": messages},
    ]
    text = newline.join(json.dumps(line, ensure_ascii=False) for line in lines)
    (model / "in.jsonl").write_bytes(text.encode(encoding))
    code, out, _ = run(
        "generate", "--model", model, "--prompts", model / "in.jsonl", "--max-tokens", 3
    )
    results, llm = [json.loads(line) for line in out.splitlines()], LLM(model)
    expected = llm.generate(["é\u2028x", "bare", [1, 2]], [greedy(2), greedy(3), greedy(3)])
    expected += llm.chat(messages, greedy(3))
    assert [(each["text"], each["token_ids"]) for each in results] == [
        (each.outputs[0].text, each.outputs[0].token_ids) for each in expected
    ]
    assert (code, results[0]["id"], len(results[2]["outputs"])) == (0, "007", 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plain text", "line 2: not JSON"),
        ('{"question": "hi"}', "line 2: its keys are ['question'], expected one of prompt"),
        ('{"prompt": 7}', "line 2: prompt is 7, expected text"),
        ('{"prompt": "a", "top_p": 2}', "line 2: top_p is 2"),
        ('{"prompt": "a", "text": "b"}', "would overwrite its 'text'"),
        ('{"prompt": "a", "max_new_tokens": 2}', "line 2: max_new_tokens is not supported"),
        ('{"prompt": "a", "ignore_eos": "false"}', "line 2: ignore_eos is 'false'"),
        ('""', "request on line 2 has an empty prompt"),
        ("[999]", "request on line 2 has token id 999"),
    ],
)
def test_a_bad_line_is_named_before_any_output(model, run, line, message):
    (model / "in.jsonl").write_text(f'"fine"\n{line}\n')
    code, out, err = run("generate", "--model", model, "--prompts", model / "in.jsonl")
    assert (code, out, message in err) == (1, "", True), err


def test_results_reach_stdout_while_a_terminal_shows_the_bar(model, run, monkeypatch):
    (model / "in.jsonl").write_text('"a"\n"b"\n')
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    _, out, err = run(
        "generate", "--model", model, "--prompts", model / "in.jsonl", "--max-tokens=1"
    )
    assert (len(out.splitlines()), "Generating" in err) == (2, True)
