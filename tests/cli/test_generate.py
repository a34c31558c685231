import re
import subprocess
import sys

from fusedops import LLM
from tests.engine.tiny import add_byte_tokenizer, greedy, save_tiny


def test_text_goes_to_stdout_and_figures_to_stderr(tmp_path, run, backend):
    save_tiny(tmp_path, vocab_size=257)
    add_byte_tokenizer(tmp_path)
    prompt = "[bold]é"
    code, out, err = run(
        "generate", "--model", tmp_path, "--backend", backend, "--max-tokens", 5, prompt
    )
    assert (code, out) == (0, LLM(tmp_path).generate(prompt, greedy(5))[0].outputs[0].text + "\n")
    assert re.fullmatch(rf"backend {backend}.*: 5 tokens, .* tokens/s, .* GB/s of weights\n", err)


def test_an_error_is_one_line(tmp_path, run):
    assert run("generate", "--model", tmp_path, "hi") == (
        1,
        "",
        f"error: {tmp_path} has no config.json\n",
    )


def test_a_missing_extra_is_one_line():
    program = "import runpy, sys; sys.modules['transformers'] = None; runpy.run_module('fusedops')"
    command = [sys.executable, "-c", program, "generate", "--model", "m", "hi"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert (
        result.stderr
        == "error: transformers is missing: the engine needs its extra, fusedops[engine]\n"
    )


def test_the_command_launches_its_own_ranks(tmp_path, run):
    save_tiny(tmp_path, vocab_size=257)
    add_byte_tokenizer(tmp_path)
    arguments = ["generate", "--model", str(tmp_path), "--device=cpu", "--max-tokens=5", "hi"]
    command = [sys.executable, "-m", "fusedops", *arguments, "--tensor-parallel-size=2"]
    assert subprocess.check_output(command).decode() == run(*arguments)[1]
    message = "tensor_parallel_size is 3, which doesn't divide 4 attention heads: use 1, 2, 4"
    assert run(*arguments, "--tensor-parallel-size=3") == (1, "", f"error: {message}\n")
