"""`fusedops check`."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import product
from typing import Annotated, Any

import typer

from fusedops.cli import options
from fusedops.cli.info import describe_machine
from fusedops.devtools.agreement import TOLERANCE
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
) -> None:
    """Run every op, forward and backward, against its reference. Exits with 1 if any is wrong."""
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
    if as_json:
        rows = [_json_row(finding) for finding in findings]
        print(json.dumps({**machine, "passed": has_passed, "results": rows}, indent=1))
    else:
        print(_report(machine, findings))
    raise typer.Exit(not has_passed)


def _json_row(finding: Finding) -> dict[str, Any]:
    """JSON has no NaN, so an error that isn't finite is a string."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in asdict(finding).items()
    }


def _figure(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}"


def _report(machine: dict[str, str], findings: list[Finding]) -> str:
    """Markdown, aligned so that it reads well in a terminal too."""
    rows = [("Op", "Case", "dtype", "Forward", "Backward", "Result")]
    for each in findings:
        forward, backward = _figure(each.forward_error), _figure(each.backward_error)
        rows.append((each.op, each.case, each.dtype, forward, backward, each.status))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    table.insert(1, f"|{'|'.join('-' * (width + 2) for width in widths)}|")
    details = [f"- {each.op}, {each.case}: {each.detail}" for each in findings if each.detail]
    summary = (
        f"{sum(each.has_passed for each in findings)} of {len(findings)} passed. Each figure is "
        f"the worst row's error as a share of its largest value; the limit is {TOLERANCE}."
    )
    blocks = [[f"- {name}: {value}" for name, value in machine.items()], table, details, [summary]]
    return "\n\n".join("\n".join(block) for block in blocks if block)
