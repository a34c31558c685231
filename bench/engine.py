"""Times the engine at Llama-3-8B's shape with random weights, beside transformers."""

import gc
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import typer

from bench.case import OURS, Settings, make_settings
from bench.engine_runners import CompiledGenerate, GenerateBatch, Ours, Request
from bench.store import read_results, updating
from fusedops.devtools.shapes import LLAMA_3_8B, ModelShape
from fusedops.engine.placement import choose_device

_MAX_LENGTH = 8192
RUNNERS: dict[str, Callable[..., Any]] = {
    OURS: partial(Ours, quantization=None),
    f"{OURS} w4a4": partial(Ours, quantization="w4a4"),
    f"{OURS} w4a4, quantized head": partial(Ours, quantization="w4a4", quantize_lm_head=True),
    "transformers generate_batch, paged SDPA": GenerateBatch,
    "transformers generate, compiled": CompiledGenerate,
}


class Load(NamedTuple):
    series: str
    size: int
    lengths: list[tuple[int, int]]  # of each prompt and its output
    is_per_token: bool = False


def loads(settings: Settings) -> Iterator[Load]:
    (length,), (count,) = settings.sizes(1024), (4,) if settings.smoke else (256,)
    rng = random.Random(0)
    uniform = [
        (rng.randint(length // 10, length), rng.randint(length // 10, length)) for _ in range(count)
    ]
    fitting = [(p, max(o, 1)) for p, o in settings.trace.requests if p + o < _MAX_LENGTH]
    yield Load("decode, a token", 1, [(length // 8, length // 4)], is_per_token=True)
    yield Load("first token", length, [(length, 1)])
    yield Load("requests of 100 to 1,024 tokens in and out", count, uniform)
    yield Load("trace replay", len(fitting[:count]), fitting[:count])


def main(results: Path, smoke: bool = False, trace: Path | None = None) -> None:
    settings, device = make_settings(smoke, trace), choose_device("auto")
    (model,) = settings.models(LLAMA_3_8B)
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config_of(model)))
        for name, make in RUNNERS.items():
            runner = None
            for load in loads(settings):
                series = f"engine/{model.name}/{load.series}"
                key = f"{series}/{load.size} {name}"
                if key in read_results(results)["rows"]:
                    continue
                row = {"family": "engine", "series": series, "size": load.size, "flops": 0}
                row |= {"implementation": name, "bytes": 0, "launches": None}
                try:
                    runner = runner or make(folder, device)
                    row |= _measure(runner, load, model.vocab, smoke)
                except Exception as error:
                    has_failed |= name.startswith(OURS)
                    status = "failed" if name.startswith(OURS) else "unavailable"
                    row |= {"status": status, "reason": repr(error)[:200]}
                with updating(results) as stored:
                    stored["rows"][key] = row
            if isinstance(runner, Ours):
                runner.llm.close()
            del runner
            gc.collect()
            torch.cuda.empty_cache()
    raise typer.Exit(has_failed)


def config_of(model: ModelShape) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": model.vocab,
        "hidden_size": model.hidden,
        "intermediate_size": model.intermediate,
        "num_hidden_layers": 32 if model is LLAMA_3_8B else 1,
        "num_attention_heads": model.q_heads,
        "num_key_value_heads": model.kv_heads,
        "max_position_embeddings": _MAX_LENGTH,
        "eos_token_id": None,
        "dtype": "bfloat16",
    }


def _measure(runner: Any, load: Load, vocab: int, smoke: bool) -> dict[str, Any]:
    rng = random.Random(0)

    def fresh(lengths: list[tuple[int, int]]) -> list[Request]:
        """New prompts each time, so that no prefix cache helps."""
        return [(rng.choices(range(vocab), k=prompt), output) for prompt, output in lengths]

    def timed(lengths: list[tuple[int, int]]) -> float:
        requests, start = fresh(lengths), time.perf_counter()
        counts = runner(requests)
        seconds = time.perf_counter() - start
        if counts != [output for _, output in lengths]:
            raise RuntimeError(f"it returned {sum(counts)} tokens, which is not what was asked")
        return seconds

    def seconds() -> float:
        if not load.is_per_token:
            return timed(load.lengths)
        ((prompt, output),) = load.lengths
        return abs(timed(load.lengths) - timed([(prompt, 1)])) / (output - 1)

    seconds()  # compiles, and captures graphs
    is_batch = len(load.lengths) > 1
    times = [seconds() for _ in range(1 if is_batch or smoke else 5)]
    median = statistics.median(times)
    figures = {"status": "ok", "seconds": median, "spread": (max(times) - min(times)) / median}
    tokens = 1 if load.is_per_token else sum(output for _, output in load.lengths)
    notes = [f"{tokens / median:,.0f} tokens/s"] * (is_batch or load.is_per_token)
    if is_batch and isinstance(runner, Ours) and torch.cuda.is_available():
        notes.append(f"GPU busy {runner.busy_share(fresh(load.lengths)):.0%}")
    nbytes = runner.bytes_per_token if load.is_per_token else 0
    return figures | {"bytes": nbytes, "note": ", ".join(notes)}


if __name__ == "__main__":
    typer.run(main)
