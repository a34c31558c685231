"""`fusedops generate`."""

import statistics
import time
from functools import partial
from itertools import pairwise
from typing import Annotated, Any

import typer
from rich.console import Console

from fusedops.cli import options
from fusedops.cli.ranks import is_heard, run_on_ranks
from fusedops.engine.llm import LLM
from fusedops.engine.model import Decoder
from fusedops.engine.params import SamplingParams
from fusedops.engine.sharding import check_divides
from fusedops.runtime import backends
from fusedops.runtime.checks import check_range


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
    tensor_parallel_size: Annotated[int, typer.Option(help="Ranks to share the model.")] = 1,
) -> None:
    """Continue raw text. The text streams to stdout, and the figures follow on stderr."""
    params = SamplingParams(
        temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, max_tokens=max_tokens
    )
    check_range("tensor_parallel_size", tensor_parallel_size, 1)
    settings = {
        "dtype": dtype or options.default_dtype(device),
        "device": device,
        "quantization": quantization,
        "tensor_parallel_size": tensor_parallel_size,
    }
    if tensor_parallel_size > 1:
        _check_before_launch(model, tensor_parallel_size)
    work = partial(
        _continue, prompt, params, model, backend or backends.current_backend(), settings
    )
    run_on_ranks(work, tensor_parallel_size, device)


def _check_before_launch(model: str, world_size: int) -> None:
    from fusedops.engine.loading.opened import OpenedModel

    check_divides(OpenedModel(model).config, world_size)


def _continue(
    prompt: str, params: SamplingParams, model: str, backend: str, settings: dict[str, Any]
) -> None:
    with backends.backend(backend):
        llm = LLM(model, max_num_seqs=1, **settings)
        if settings["tensor_parallel_size"] > 1 and not is_heard():
            llm.generate(prompt, params)
            return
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
