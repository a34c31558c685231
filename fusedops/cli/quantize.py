"""`fusedops quantize`."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Annotated

import typer

from fusedops.cli import options
from fusedops.engine.placement import choose_device
from fusedops.engine.progress import with_progress
from fusedops.engine.quantizing.recipes import RECIPES


def quantize(
    model: options.Model,
    out: Annotated[Path, typer.Option(help="The folder to make. It must be absent or empty.")],
    calibration: Annotated[
        Path | None, typer.Option(help="A UTF-8 text file.", show_default="the model's own text")
    ] = None,
    act_bits: Annotated[int, typer.Option(help="4, 8 or 16; for nvfp4, 4 or 16.")] = 4,
    recipe: Annotated[str, typer.Option(help=", ".join(RECIPES))] = "integer",
    samples: Annotated[
        int | None, typer.Option(help="Windows of 512 tokens.", show_default="16 to 128, by size")
    ] = None,
    seed: Annotated[int, typer.Option(help="For the model's own text.")] = 0,
    device: options.Device = "auto",
) -> None:
    """Quantize a model to 4 bits with smoothing, clip search, error correction and GPTQ."""
    import fusedops.checkpoints.extra  # noqa: F401  (names a missing extra)
    from fusedops.engine.quantizing.pipeline import quantize_model

    if calibration is None and sys.stderr.isatty():
        print("Generating calibration text first.", file=sys.stderr)
    with _unwinding_on_signals():
        quantize_model(
            model,
            out,
            calibration=calibration,
            act_bits=act_bits,
            recipe=recipe,
            count=samples,
            seed=seed,
            device=choose_device(device),
            progress=lambda layers, total: with_progress(layers, "Quantizing layers", total),
        )
    print(out)


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that the draft is removed."""

    def stop(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)  # a second one would cut the cleanup short
        with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
            print(f"error: stopped by {signal.Signals(number).name}", file=sys.stderr)
        sys.exit(128 + number)

    # One that is ignored, as under nohup, stays so.
    numbers = [
        each
        for each in signal.Signals
        if each.name in ("SIGTERM", "SIGHUP") and signal.getsignal(each) == signal.SIG_DFL
    ]
    try:
        for number in numbers:
            signal.signal(number, stop)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
