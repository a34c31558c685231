"""Gathers the commands, and turns a user's error into one line."""

import os
import sys

import typer

from fusedops.cli.generate import generate

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(generate)


@app.callback()
def _group() -> None:
    """Fused Triton kernels for language models."""


def main() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="fusedops")
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
