"""`fusedops generate`."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedops.cli import options
from fusedops.cli.figures import print_figures, print_stream
from fusedops.cli.prompt_file import Line, read_prompts, result_of
from fusedops.cli.ranks import is_first_rank, run_on_ranks
from fusedops.cli.sampling import SamplingFlags
from fusedops.engine.generation import (
    describe_failures,
    open_requests,
    open_stream,
    results_in_order,
)
from fusedops.engine.llm import LLM, engine_of
from fusedops.engine.requests.chat import chat_prompt
from fusedops.runtime import backends
from fusedops.runtime.checks import check_range


def generate(
    model: options.Model,
    prompt: Annotated[str | None, typer.Argument(help="The text to continue.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="Instead, a JSON Lines file of up to 64 MiB.")
    ] = None,
    backend: options.Backend = None,
    quantization: options.Quantization = None,
    quantize_lm_head: options.QuantizeLmHead = False,
    max_tokens: options.MaxTokens = 64,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    min_p: options.MinP = 0.0,
    repetition_penalty: options.RepetitionPenalty = None,
    ignore_generation_config: options.IgnoreGenerationConfig = False,
    seed: options.Seed = 0,
    dtype: options.Dtype = None,
    kv_cache_dtype: options.CacheDtype = "auto",
    device: options.Device = "auto",
    tensor_parallel_size: Annotated[int, typer.Option(help="Ranks to share the model.")] = 1,
    enable_expert_parallel: Annotated[
        bool, typer.Option("--enable-expert-parallel", help="Give each rank whole experts.")
    ] = False,
) -> None:
    """Continue raw text. The text, or a line of JSON for each prompt, goes to stdout."""
    if (prompt is None) == (prompts is None):
        raise typer.BadParameter("give either PROMPT or --prompts FILE")
    check_range("tensor_parallel_size", tensor_parallel_size, 1)
    flags = SamplingFlags(
        ignore_generation_config, temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p,
        max_tokens=max_tokens, repetition_penalty=repetition_penalty,
    )  # fmt: skip
    settings = {
        "dtype": dtype or options.default_dtype(device),
        "device": device,
        "quantization": quantization,
        "quantize_lm_head": quantize_lm_head,
        "kv_cache_dtype": kv_cache_dtype,
        "tensor_parallel_size": tensor_parallel_size,
        "enable_expert_parallel": enable_expert_parallel,
        "max_num_seqs": 1 if prompts is None else 256,
        "seed": seed,
    }
    if prompt is not None:
        task = partial(_continue, prompt, flags.updated(seed=seed, n=1))
    else:
        assert prompts is not None
        task = partial(_answer, read_prompts(prompts, flags))
    if tensor_parallel_size > 1:
        _check_before_launch(model, tensor_parallel_size, enable_expert_parallel)
    work = partial(_run, task, model, backend or backends.current_backend(), settings)
    run_on_ranks(work, tensor_parallel_size, device)


def _check_before_launch(model: str, world_size: int, is_expert_parallel: bool) -> None:
    from fusedops.engine.loading.opened import OpenedModel

    config = OpenedModel(model).config
    config = config.with_expert_parallelism() if is_expert_parallel else config
    config.check_tensor_parallel_size(world_size)


def _run(
    task: Callable[[LLM, bool], None], model: str, backend: str, settings: dict[str, Any]
) -> None:
    with backends.backend(backend), LLM(model, **settings) as llm:
        task(llm, settings["tensor_parallel_size"] == 1 or is_first_rank())


def _continue(prompt: str, flags: SamplingFlags, llm: LLM, prints: bool) -> None:
    if engine_of(llm).tokenizer is None:
        raise ValueError("the model has no tokenizer: give token ids with --prompts")
    pieces = open_stream(engine_of(llm), prompt, flags.for_model(llm))
    if prints:
        print_stream(llm, pieces)
    else:
        list(pieces)


def _answer(lines: list[Line], llm: LLM, prints: bool) -> None:
    """Print each result as soon as those before it are done, so that Ctrl-C loses little."""
    engine, start, tokens = engine_of(llm), time.perf_counter(), 0
    prompts, failed = [], []
    for line in lines:
        try:
            prompt, chat = line.prompt, line.chat_options
            prompts.append(
                chat_prompt(engine.tokenizer, engine.limits, prompt, chat) if chat else prompt
            )
        except ValueError as error:
            raise ValueError(f"line {line.number}: {error}") from None
    names = [f"on line {line.number}" for line in lines]
    requests = open_requests(engine, names, prompts, [line.flags.for_model(llm) for line in lines])
    results = results_in_order(engine, requests, shows_progress=True)
    for line, result in zip(lines, results, strict=True):
        tokens += sum(len(output.token_ids) for output in result.outputs)
        if any(output.error for output in result.outputs):
            failed.append(result)
        if prints:
            print(json.dumps(result_of(line, result)), flush=True)
    if prints:
        rate = tokens / (time.perf_counter() - start)
        print_figures(llm, f"{len(lines)} prompts, {tokens} tokens, {rate:.2f} tokens/s")
    if failures := describe_failures(failed):
        raise FloatingPointError(failures)
