import io
import json
import shutil

import pytest
import torch

from fusedops import LLM
from tests.engine.test_chat import TEMPLATE, TOOLS
from tests.engine.test_non_finite import spoil_token
from tests.engine.tiny import add_byte_tokenizer, edit_json, greedy, save_tiny


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, vocab_size=257, max_position_embeddings=256)
    add_byte_tokenizer(folder)
    return folder


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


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


def test_the_commands_apply_or_refuse_the_models_settings(model, run, monkeypatch):
    def text(*flags):
        return run("generate", "--model", model, "--max-tokens=12", *flags, "abc")[1]

    llm = LLM(model)
    plain, penalized = (
        llm.generate("abc", greedy(12, repetition_penalty=value))[0].outputs[0].text + "\n"
        for value in (1, 0.2)
    )
    edit_json(model / "generation_config.json", repetition_penalty=0.2, do_sample=True)
    assert penalized == text() != text("--repetition-penalty=1") == plain
    edit_json(model / "generation_config.json", suppress_tokens=[5])
    assert text("--ignore-generation-config") == plain
    code, _, err = run("chat", "--model", model)
    assert (code, "sets suppress_tokens" in err) == (1, True)


def test_a_line_may_ask_for_prompt_logprobs(model, run):
    (path := model / "in.jsonl").write_text('{"prompt": [5, 7], "prompt_logprobs": 0}')
    _, out, _ = run("generate", "--model", model, "--prompts", path, "--max-tokens", 1)
    (expected,) = LLM(model).generate([[5, 7]], greedy(1, prompt_logprobs=0))
    first, second = json.loads(out)["prompt_logprobs"]
    assert first is None
    assert second["7"]["logprob"] == pytest.approx(expected.prompt_logprobs[1][7].logprob, abs=1e-4)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_a_file_of_prompts(model, run, encoding, newline):
    messages = [{"role": "user", "content": "hi"}]
    lines = [
        {
            "id": "007",
            "prompt_id": 1,
            "options": ["a"],
            "prompt": "é\u2028x",
            "max_tokens": 2.0,
            "stop": None,
        },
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
        ('{"messages": [{"role": "user"}]}', "line 2: a user message has no content"),
        ('{"prompt": "a", "response_format": {}}', "line 2: response_format is not supported"),
        ('{"prompt": "a", "generation_config": {}}', "line 2: generation_config is not supported"),
        ('{"prompt": "a", "tools": [{}]}', "line 2: tools is for the chat template"),
        ('{"prompt": "a", "min_tokens": 99}', "line 2: min_tokens is 99"),
        ('{"prompt": "a", "Max_Tokens": 2}', "line 2: 'Max_Tokens' is not an option: write max_t"),
        ('{"prompt": "a", "maxTokens": 2}', "line 2: 'maxTokens' is not an option: write max_t"),
        ('{"prompt": "a", "max_tokens ": 2}', "line 2: 'max_tokens ' is not an option: write max"),
        ('{"prompt": "a", "temprature": 1}', "line 2: 'temprature' is not an option: write temp"),
        ('{"prompt": "a", "stopSequence": "b"}', "line 2: stopSequence is not supported"),
        ('{"prompt": "a", "max_new_token": 2}', "line 2: max_new_token is not supported"),
        ('{"prompt": "a", "Logit-Bias": {}}', "line 2: Logit-Bias is not supported"),
        ('{"prompt": "a", "parameters": {"top_k": 1}}', "line 2: the options in 'parameters'"),
        ('{"prompt": "a", "n": 1, "n": 2}', "line 2: it has 'n' twice"),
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


def test_a_line_passes_its_tools_and_variables_to_the_template(model, run):
    (model / "chat_template.jinja").write_text(TEMPLATE)
    messages = [{"role": "user", "content": "hi"}]
    extras = [{}, {"tools": TOOLS}, {"chat_template_kwargs": {"mood": "calm"}}]
    lines = [{"messages": messages, "logprobs": 0, **extra} for extra in extras]
    (model / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    _, out, _ = run("generate", "--model", model, "--prompts", model / "in.jsonl", "--max-tokens=1")
    scores = [json.loads(line)["outputs"][0]["cumulative_logprob"] for line in out.splitlines()]
    llm = LLM(model)
    expected = [llm.chat(messages, greedy(1, logprobs=0), **extra)[0] for extra in extras]
    assert scores == pytest.approx([r.outputs[0].cumulative_logprob for r in expected], abs=1e-4)
    assert len(set(scores)) == 3


def test_non_finite_logits_fail_each_command_with_the_cause(model, run):
    spoil_token(model, LLM(model).get_tokenizer().encode("x")[0])
    (model / "in.jsonl").write_text('"a"\n"x"\n"b"\n')
    code, out, err = run(
        "generate", "--model", model, "--prompts", model / "in.jsonl", "--max-tokens=1"
    )
    reasons = [json.loads(line)["finish_reason"] for line in out.splitlines()]
    assert (code, reasons) == (1, ["length", "error", "length"])
    assert "error: request on line 2 failed: the model's logits are NaN or infinite" in err

    (model / "text.txt").write_text("some text " * 20)
    for arguments in (
        ("generate", "x"),
        ("perplexity", "--text", model / "text.txt", "--context=64", "--json"),
    ):
        code, out, err = run(*arguments, "--model", model)
        assert (code, out, err.count("\n"), "NaN or infinite" in err) == (1, "", 1, True)

    (model / "text.txt").write_text("other words " * 20)
    code, _, err = run(
        "quantize", "--model", model, "--calibration", model / "text.txt", "--out", model / "q"
    )
    assert code == 1
    assert err == "error: tensor model.embed_tokens.weight holds an infinity or a NaN\n"


def test_a_text_with_tokens_that_the_model_lacks_is_refused(tmp_path, run):
    save_tiny(tmp_path, vocab_size=96)
    add_byte_tokenizer(tmp_path)
    (text := tmp_path / "text.txt").write_text("some text " * 10)
    for arguments in (
        ("perplexity", "--text", text),
        ("quantize", "--calibration", text, "--out", tmp_path / "q"),
    ):
        code, _, err = run(*arguments, "--model", tmp_path)
        assert (code, err.count("\n"), "token id 220" in err) == (1, 1, True)
