"""`fusedops chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from fusedops.cli import options
from fusedops.cli.figures import print_stream
from fusedops.cli.sampling import SamplingFlags
from fusedops.engine.generation import open_stream
from fusedops.engine.llm import LLM, engine_of
from fusedops.runtime import backends


def chat(
    model: options.Model,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    backend: options.Backend = None,
    quantization: options.Quantization = None,
    quantize_lm_head: options.QuantizeLmHead = False,
    max_tokens: options.MaxTokens = 512,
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
) -> None:
    """Talk to a model, a line of stdin per turn. Ctrl-C takes back a turn, and Ctrl-D ends."""
    flags = SamplingFlags(
        ignore_generation_config, temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p,
        max_tokens=max_tokens, repetition_penalty=repetition_penalty, n=1,
    )  # fmt: skip
    with backends.backend(backend or backends.current_backend()):
        llm = LLM(
            model, dtype=dtype or options.default_dtype(device), device=device, seed=seed,
            quantization=quantization, quantize_lm_head=quantize_lm_head,
            kv_cache_dtype=kv_cache_dtype, max_num_seqs=1,
        )  # fmt: skip
        history = [] if system is None else [{"role": "system", "content": system}]
        engine, params = engine_of(llm), flags.for_model(llm)
        # A template, a system message or a setting that can't work fails before any input.
        greeting = [*history, {"role": "user", "content": "Hi"}]
        open_stream(engine, greeting, params)
        for text in _turns(engine.limits.max_characters):
            messages = [*history, {"role": "user", "content": text}]
            try:
                answer = print_stream(llm, open_stream(engine, messages, params))
            except (KeyboardInterrupt, ValueError, FloatingPointError) as error:
                if not sys.stdin.isatty():
                    raise
                print(f"\n{error}".rstrip(), "(the turn is dropped)", file=sys.stderr)
            else:
                history = [*messages, {"role": "assistant", "content": answer}]


def _turns(max_characters: int) -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline(max_characters + 1)):
            return
        if len(line) > max_characters:
            raise ValueError(f"a line has more than the {max_characters} characters of a prompt")
        if line.strip():
            yield line.rstrip("\r\n")
