"""Prints generated text on stdout, and how fast it came on stderr."""

import statistics
import time
from collections.abc import Iterator
from itertools import pairwise

from rich.console import Console

from fusedops.engine.llm import LLM, engine_of
from fusedops.runtime import backends


def print_stream(llm: LLM, pieces: Iterator[str]) -> str:
    times, text = [time.perf_counter()], ""
    try:
        for piece in pieces:
            times.append(time.perf_counter())
            print(piece, end="", flush=True)
            text += piece
    except FloatingPointError:
        print(end="\n" if text else "", flush=True)  # the error gets a line of its own
        raise
    print(flush=True)
    first, *later = (end - start for start, end in pairwise(times))
    # The median, because the first steps on a GPU include compiling.
    rate = 1 / statistics.median(later or [first])
    print_figures(
        llm,
        f"{len(times) - 1} tokens, first in {first:.2f} s, {rate:.2f} tokens/s, "
        f"{rate * engine_of(llm).model.bytes_per_token / 1e9:.2f} GB/s of weights",
    )
    return text


def print_figures(llm: LLM, figures: str) -> None:
    model = engine_of(llm).model
    place = f"backend {backends.describe_backend(model.device)} on {model.device}"
    line = f"{place}, {str(model.dtype).removeprefix('torch.')}: {figures}"
    Console(stderr=True).print(line, style="dim", highlight=False, markup=False, soft_wrap=True)
