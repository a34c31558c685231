"""`python -m bench`: compile, test, tune and time, within a budget."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from bench import plots
from bench.case import make_settings
from bench.parts import SHARES, SUBJECTS, choose_parts, run_parts
from bench.ranks import start_ranks, time_between_ranks
from bench.report import render_run, summary
from bench.store import read_results, start_or_resume
from fusedops.runtime.checks import check_choice, check_range
from fusedops.runtime.readiness import why_no_gpu

_REPORT_SECONDS = 10


def main(
    out: Annotated[Path, typer.Option(help="Where results go. An earlier run there is resumed.")],
    families: Annotated[
        list[str] | None,
        typer.Option(
            "--family", help=f"{', '.join(SUBJECTS)}; may be repeated.", show_default="all"
        ),
    ] = None,
    phases: Annotated[
        list[str] | None,
        typer.Option("--phase", help=f"{', '.join(SHARES)}; may be repeated.", show_default="all"),
    ] = None,
    minutes: Annotated[float, typer.Option(help="The time budget.")] = 9.0,
    trace: Annotated[Path | None, typer.Option(help="A CSV file of request lengths.")] = None,
    commit: Annotated[str | None, typer.Option(help="To record, in a copy without git.")] = None,
    smoke: Annotated[bool, typer.Option(help="Rehearse with tiny shapes, GPU or not.")] = False,
) -> None:
    """Compile on every core, run the GPU tests, tune, and time each op beside its peers.

    Under torchrun, time AllReduce + RMSNorm and expert parallelism between the ranks instead.
    """
    start, out, trace = time.monotonic(), out.resolve(), trace and trace.resolve()
    try:
        for family in families or ():
            check_choice("family", family, SUBJECTS)
        for phase in phases or ():
            check_choice("phase", phase, SHARES)
        check_range("minutes", minutes, 0)
        if not smoke and (reason := why_no_gpu()):
            raise ValueError(f"there is no GPU to time ({reason}): rehearse with --smoke")
        settings = make_settings(smoke, trace)
        device = start_ranks(smoke) if "LOCAL_RANK" in os.environ else None
        is_first = os.environ.get("RANK", "0") == "0"
        if is_first:
            start_or_resume(out / "results.json", smoke, settings.trace.name, commit)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

    if device is not None:
        has_failed = not time_between_ranks(settings, device, out / "results.json")
        torch.distributed.destroy_process_group()
    else:
        chosen = [family for family in SUBJECTS if family in (families or SUBJECTS)]
        parts = choose_parts(out, chosen, phases or list(SHARES), smoke, trace)
        run_parts(parts, out, 60 * minutes - (time.monotonic() - start) - _REPORT_SECONDS)
        ended = read_results(out / "results.json")["parts"]
        has_failed = any(ended[part.name]["status"] == "failed" for part in parts)
    if is_first:
        _report(out)
    sys.exit(has_failed)


def _report(out: Path) -> None:
    results = read_results(out / "results.json")
    plots.draw(results, out / "roofline.png", out / "ratios.png")
    report = render_run(results, ["roofline.png", "ratios.png"])
    (out / "report.md").write_text(report, encoding="utf-8")
    print(*summary(results), f"The full tables are in {out / 'report.md'}.", sep="\n")


typer.run(main)
