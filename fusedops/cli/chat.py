"""`fusedops chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from fusedops.cli import options
from fusedops.cli.figures import print_stream
from fusedops.engine.llm import LLM, engine_of
from fusedops.engine.params import SamplingParams
from fusedops.engine.requests.chat import chat_prompt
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
    seed: options.Seed = 0,
    dtype: options.Dtype = None,
    kv_cache_dtype: options.CacheDtype = "auto",
    device: options.Device = "auto",
) -> None:
    """Talk to a model, a line of stdin per turn. Ctrl-C takes back a turn, and Ctrl-D ends."""
    params = SamplingParams(
        temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p, max_tokens=max_tokens
    )
    with backends.backend(backend or backends.current_backend()):
        llm = LLM(
            model, dtype=dtype or options.default_dtype(device), device=device, seed=seed,
            quantization=quantization, quantize_lm_head=quantize_lm_head,
            kv_cache_dtype=kv_cache_dtype, max_num_seqs=1,
        )  # fmt: skip
        history = [] if system is None else [{"role": "system", "content": system}]
        # A model without a template, or one that refuses a system message, fails before any input.
        chat_prompt(engine_of(llm).tokenizer, [*history, {"role": "user", "content": "Hi"}])
        for text in _turns():
            messages = [*history, {"role": "user", "content": text}]
            try:
                answer = print_stream(llm, llm.stream(messages, params))
            except (KeyboardInterrupt, ValueError, FloatingPointError) as error:
                if not sys.stdin.isatty():
                    raise
                print(f"\n{error}".rstrip(), "(the turn is dropped)", file=sys.stderr)
            else:
                history = [*messages, {"role": "assistant", "content": answer}]


def _turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
