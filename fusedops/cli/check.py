"""`fusedops check`."""

import json
import math
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedops.cli import options
from fusedops.cli.info import describe_machine, describe_verdicts
from fusedops.devtools.beside_torch import Timing, time_beside_torch
from fusedops.devtools.self_check import Finding, check_family
from fusedops.devtools.workloads import FAMILIES
from fusedops.engine.placement import choose_device
from fusedops.engine.progress import with_progress
from fusedops.runtime import backends
from fusedops.runtime.checks import check_choice, check_range

_DTYPES = ("bfloat16", "float16", "float32")
_MOST_PROCESSES = 4  # each holds a CUDA context


def check(
    as_json: Annotated[bool, typer.Option("--json", help="Print an object.")] = False,
    families: options.Families = None,
    dtypes: Annotated[
        list[str] | None,
        typer.Option(
            "--dtype", help=f"{', '.join(_DTYPES)}; may be repeated.", show_default="bfloat16"
        ),
    ] = None,
    device: options.Device = "auto",
    timeout: Annotated[float, typer.Option(help="Seconds for each family.")] = 600,
    out: Annotated[
        Path | None,
        typer.Option(help="Where to save the report.", show_default="fusedops-check.md or .json"),
    ] = None,
) -> None:
    """Check every op against its reference, and on a GPU time the main ones beside torch's.

    It saves a report to attach to a bug report, and exits with 1 if any op is wrong.
    """
    for family in families or ():
        check_choice("family", family, FAMILIES)
    for dtype in dtypes or ():
        check_choice("dtype", dtype, _DTYPES)
    check_range("timeout", timeout, 0, 10**6)
    chosen = choose_device(device)
    with backends.backend("triton"):
        machine = describe_machine(chosen) | {"backend": backends.describe_backend(chosen)}
    jobs = list(dict.fromkeys(product(families or FAMILIES, dtypes or _DTYPES[:1])))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES)) as pool:
        check_job = partial(check_family, device=chosen, timeout=timeout)
        results = pool.map(check_job, *zip(*jobs, strict=True))
        findings = [each for job in with_progress(results, "Checking", len(jobs)) for each in job]
    has_passed = all(finding.has_passed for finding in findings)
    timings = []
    if chosen.type == "cuda":
        print("Timing the main ops beside torch's.", file=sys.stderr)
        timings = time_beside_torch(families or list(FAMILIES), chosen, timeout)
    verdicts = describe_verdicts(chosen)
    if as_json:
        content = {**machine, "passed": has_passed, "results": list(map(_json_row, findings))}
        content |= {"timings": list(map(asdict, timings)), "verdicts": verdicts}
        report = json.dumps(content, indent=1)
    else:
        report = _report(machine, findings, timings, verdicts)
    print(report)
    path = out or Path("fusedops-check.json" if as_json else "fusedops-check.md")
    try:
        path.write_text(report + "\n", encoding="utf-8")
        print(f"Saved the report as {path}.", file=sys.stderr)
    except OSError as error:
        if out:
            raise
        print(f"The report was not saved: {error}", file=sys.stderr)
    raise typer.Exit(not has_passed)


def _json_row(finding: Finding) -> dict[str, Any]:
    """JSON has no NaN, so an error that isn't finite is a string."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in asdict(finding).items()
    }


def _figure(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}"


def _microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1e6 * seconds:,.0f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Markdown, aligned so that it reads well in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in (header, *rows)]
    lines.insert(1, f"|{'|'.join('-' * (width + 2) for width in widths)}|")
    return lines if rows else []


def _report(
    machine: dict[str, str], findings: list[Finding], timings: list[Timing], verdicts: list[str]
) -> str:
    checked = [
        (
            f.op,
            f.case,
            f.dtype,
            *map(_figure, (f.forward_error, f.backward_error, f.limit)),
            f.status,
        )
        for f in findings
    ]
    timed = [
        (t.case, _microseconds(t.seconds), t.peer, _microseconds(t.peer_seconds))
        for t in timings
        if t.seconds is not None
    ]
    summary = (
        f"{sum(each.has_passed for each in findings)} of {len(findings)} passed. Each figure is "
        "the worst row's error as a share of its largest value."
    )
    blocks = [
        [f"- {name}: {value}" for name, value in machine.items()],
        _table(("Op", "Case", "dtype", "Forward", "Backward", "Limit", "Result"), checked),
        [f"- {each.op}, {each.case}: {each.detail}" for each in findings if each.detail],
        [summary],
        _table(("In bf16", "fusedops, us", "torch's op", "torch, us"), timed),
        [f"- Timing, {each.case}: {each.detail}" for each in timings if each.detail],
        [f"- {line}" for line in verdicts],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)
