"""`fusedops generate`."""

import statistics
import time
from itertools import pairwise
from typing import Annotated

import typer
from rich.console import Console

from fusedops.cli import options
from fusedops.engine.llm import LLM
from fusedops.engine.model import Decoder
from fusedops.engine.params import SamplingParams
from fusedops.runtime import backends


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    model: options.Model,
    backend: options.Backend = None,
    quantization: options.Quantization = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 64,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Sample from this much probability.")] = 1.0,
    top_k: Annotated[int, typer.Option(help="Sample from this many tokens; 0 is all.")] = 0,
    seed: Annotated[int, typer.Option(help="For sampling.")] = 0,
    dtype: options.Dtype = None,
    device: options.Device = "auto",
) -> None:
    """Continue raw text. The text streams to stdout, and the figures follow on stderr."""
    params = SamplingParams(
        temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, max_tokens=max_tokens
    )
    dtype = dtype or options.default_dtype(device)
    with backends.backend(backend or backends.current_backend()):
        llm = LLM(model, dtype=dtype, device=device, quantization=quantization, max_num_seqs=1)
        steps = llm._stream(prompt, params)
        output = next(steps)[0].outputs[0]
        times, printed = [time.perf_counter()], 0
        for _ in steps:
            if output.token_ids:
                times.append(time.perf_counter())
            print(output.text[printed:], end="", flush=True)
            printed = len(output.text)
        print(flush=True)
        figures = _figures(llm._engine.model, times)
    Console(stderr=True).print(figures, style="dim", highlight=False, markup=False, soft_wrap=True)


def _figures(model: Decoder, times: list[float]) -> str:
    """`times` holds the start, and then when each token came."""
    first, *later = (end - start for start, end in pairwise(times))
    # The median, because the first steps on a GPU include compiling.
    rate = 1 / statistics.median(later or [first])
    return (
        f"backend {backends.describe_backend(model.device)} on {model.device}, "
        f"{str(model.dtype).removeprefix('torch.')}: {len(times) - 1} tokens, "
        f"first in {first:.2f} s, {rate:.2f} tokens/s, "
        f"{rate * model.weights.bytes_per_token / 1e9:.2f} GB/s of weights"
    )
