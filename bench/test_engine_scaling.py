"""How the engine's time and memory grow on CPU: each job at a usual size, and at ten times that.

The models are tiny and random, so that the engine's own costs show. It needs Linux and no network.
Run it with `-s` to see the memory figures.
"""

import multiprocessing
import random
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fusedops import LLM, SamplingParams
from fusedops.cli.quantize import quantize

_SPECIAL_TOKEN = 0
_VOCAB_SIZE = 257
_REQUESTS_PER_CALL = 36


def save_model(folder: Path, family: str = "llama", **sizes: Any) -> Any:
    """Save a random model, with a tokenizer that has one special token and one for each byte."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2} | sizes
    config = transformers.AutoConfig.for_model(
        family, vocab_size=_VOCAB_SIZE, num_attention_heads=4, num_key_value_heads=2,
        max_position_embeddings=2**16, bos_token_id=None, eos_token_id=None, **sizes,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    pieces = ["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    transformers.TokenizersBackend(tokenizer_object=core, pad_token="<pad>").save_pretrained(folder)
    return model


def record_peak_memory(benchmark: Any, job: Callable[..., object], *arguments: Any) -> None:
    """Run `job` in a new process, whose peak memory no earlier row has raised."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_peak_mib_of, int).result()  # so that the imports are not timed
        peak = benchmark.pedantic(lambda: process.submit(_peak_mib_of, job, *arguments).result())
    benchmark.extra_info["peak_mib"] = peak
    print(f"\n{benchmark.name}: peak memory {peak} MiB")


def _peak_mib_of(job: Callable[..., object], *arguments: Any) -> int:
    job(*arguments)
    # getrusage would report the parent's peak, which a child inherits.
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) // 1024


def calibrate(model: Path, text: Path, out: Path) -> None:
    quantize(str(model), out, calibration=text, samples=1, device="cpu")


@pytest.mark.parametrize("mib", [6, 60])
def test_calibration_text(benchmark: Any, tmp_path: Path, mib: int) -> None:
    model, text, out = tmp_path / "model", tmp_path / "text.txt", tmp_path / "out"
    save_model(model)
    text.write_text("The quick brown fox jumps over.\n" * (mib * 2**20 // 32))
    benchmark.group = "calibration text, MiB"
    record_peak_memory(benchmark, calibrate, model, text, out)
    assert (out / "model.safetensors").exists()


def serve_short_requests(model: Path, dtype: str, count: int) -> None:
    """Send batches of ever-changing sizes, since CPU libraries cache a kernel for each shape."""
    llm, rng = LLM(model, dtype=dtype, device="cpu", num_pages=512), random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=2)
    while count:
        size = min(rng.randint(1, 2 * _REQUESTS_PER_CALL), count)
        prompts = [rng.choices(range(_VOCAB_SIZE), k=rng.randint(1, 40)) for _ in range(size)]
        results = llm.generate(prompts, params)
        assert [len(result.outputs[0].token_ids) for result in results] == [2] * size
        count -= size


@pytest.mark.parametrize("count", [3_600, 36_000])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_short_requests(benchmark: Any, tmp_path: Path, dtype: str, count: int) -> None:
    save_model(tmp_path, num_hidden_layers=1, hidden_size=128, intermediate_size=192)
    benchmark.group = "short requests"
    record_peak_memory(benchmark, serve_short_requests, tmp_path, dtype, count)


@pytest.mark.parametrize("count", [4_000, 40_000])
def test_special_tokens_after_a_stop_string(benchmark: Any, tmp_path: Path, count: int) -> None:
    # A sliding window keeps attention linear, and equal logits make the first token win.
    model = save_model(tmp_path, "mistral", num_hidden_layers=1, hidden_size=64, sliding_window=8)
    model.lm_head.weight.zero_()
    model.save_pretrained(tmp_path)
    llm = LLM(tmp_path, device="cpu")
    params = SamplingParams(temperature=0, max_tokens=count, stop="END")
    benchmark.group = "special tokens after a stop string"
    (result,) = benchmark.pedantic(llm.generate, ("a", params))
    assert result.outputs[0].token_ids == [_SPECIAL_TOKEN] * count


@pytest.mark.parametrize("library", ["fusedops", "transformers"])
@pytest.mark.parametrize("length", [1_600, 16_000])
def test_long_prompt(benchmark: Any, tmp_path: Path, length: int, library: str) -> None:
    model, prompt = save_model(tmp_path), random.Random(0).choices(range(_VOCAB_SIZE), k=length)
    llm = LLM(tmp_path, device="cpu", enable_prefix_caching=False)
    params = SamplingParams(temperature=0, max_tokens=1)
    first_token = {
        "fusedops": lambda: llm.generate([prompt], params)[0].outputs[0].token_ids[0],
        "transformers": lambda: model.generate(torch.tensor([prompt]), max_new_tokens=1)[0, -1],
    }
    expected = first_token["transformers"]()
    benchmark.group = f"a prompt of {length} tokens"
    assert benchmark.pedantic(first_token[library], rounds=3) == expected
