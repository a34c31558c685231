"""Gathers the commands, and turns a user's error into one line."""

import os
import sys
import warnings

import torch
import typer

from fusedops.cli.chat import chat
from fusedops.cli.check import check
from fusedops.cli.generate import generate
from fusedops.cli.info import info
from fusedops.cli.inspect import inspect
from fusedops.cli.perplexity import perplexity
from fusedops.cli.quantize import quantize
from fusedops.cli.ranks import USER_ERRORS
from fusedops.cli.tune import tune

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (generate, chat, quantize, perplexity, check, inspect, tune, info):
    app.command()(command)


@app.callback()
def _group() -> None:
    """Fused Triton kernels for language models."""


def _one_line(message: Warning | str, *_: object, **__: object) -> str:
    return f"warning: {message}\n"


def main() -> None:
    warnings.formatwarning = _one_line
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="fusedops")
    except USER_ERRORS as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except torch.OutOfMemoryError:
        print(
            "error: the GPU is out of memory: try a smaller model, --quantization, "
            "or for quantize, --calibration and fewer --samples",
            file=sys.stderr,
        )
        sys.exit(1)
