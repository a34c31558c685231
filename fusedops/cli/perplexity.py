"""`fusedops perplexity`."""

import json
import math
import statistics
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from fusedops.cli import options
from fusedops.engine.corpus import windows_of
from fusedops.engine.llm import LLM, engine_of
from fusedops.engine.perplexity import window_losses
from fusedops.engine.progress import with_progress
from fusedops.runtime import backends
from fusedops.runtime.checks import check_range
from fusedops.runtime.files import read_text


def perplexity(
    model: options.Model,
    text: Annotated[Path, typer.Option(help="A UTF-8 text file of up to 64 MiB.")],
    context: Annotated[int, typer.Option(help="Tokens in a window.")] = 512,
    max_windows: Annotated[int | None, typer.Option(help="Score only the first ones.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print an object.")] = False,
    backend: options.Backend = None,
    quantization: options.Quantization = None,
    quantize_lm_head: options.QuantizeLmHead = False,
    dtype: options.Dtype = None,
    device: options.Device = "auto",
) -> None:
    """Measure a model's perplexity on a text, in windows that don't overlap."""
    check_range("context", context, 2)
    if max_windows is not None:
        check_range("max_windows", max_windows, 1)
    content, dtype = read_text(text), dtype or options.default_dtype(device)
    with backends.backend(backend or backends.current_backend()):
        llm = LLM(
            model, dtype=dtype, device=device, quantization=quantization,
            quantize_lm_head=quantize_lm_head, num_pages=1,
        )  # fmt: skip
        engine = engine_of(llm)
        longest = engine.limits.max_model_len
        # A context past the model's length does no harm if the text is shorter.
        each_window = windows_of(content, engine.tokenizer, min(context, longest + 1))
        windows = [next(each_window)]
        check_range(f"the number of tokens in {text}", len(windows[0]), 2)
        if len(windows[0]) > longest:
            check_range("context", context, 2, longest)
        windows += islice(each_window, max_windows and max_windows - 1)
        losses = list(with_progress(window_losses(engine.model, windows), "Scoring", len(windows)))
    if (loss := statistics.fmean(losses)) > math.log(sys.float_info.max):
        raise FloatingPointError(f"the perplexity overflows: the mean loss is {loss:.4g} nats")
    value, scored = math.exp(loss), len(windows) * (len(windows[0]) - 1)
    if as_json:
        print(json.dumps({"perplexity": value, "windows": len(windows), "tokens": scored}))
    else:
        print(f"perplexity {value:.3f} over {scored} tokens in {len(windows)} windows")
