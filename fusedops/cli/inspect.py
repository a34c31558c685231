"""`fusedops inspect`."""

import json
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from fusedops.cli import options
from fusedops.devtools.workloads import select_workloads
from fusedops.engine.progress import with_progress
from fusedops.runtime.checks import check_choice
from fusedops.runtime.devices import KNOWN_DEVICES

_FIGURES = {
    "registers": "regs",
    "spill_bytes": "spill",
    "shared_bytes": "shared",
    "warps_per_sm": "warps/SM",
    "tensor_core_instructions": "mma",
    "load_instructions": "loads",
    "main_loop_instructions": "loop",
    "tile_fill": "fill",
    "waves": "waves",
}


def inspect(
    arch: Annotated[str, typer.Option(help=", ".join(KNOWN_DEVICES))] = "sm_90",
    shapes: options.Shapes = None,
    families: options.Families = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects.")] = False,
) -> None:
    """Compile each kernel in each shape class, with no GPU, and say what it became."""
    check_choice("arch", arch, KNOWN_DEVICES)
    workloads = select_workloads(shapes, families)
    from fusedops.devtools.inspection import inspect_workload  # needs Triton

    progress = with_progress(workloads, "Compiling", len(workloads))
    rows = [row for workload in progress for row in inspect_workload(workload, arch)]
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        # Wide enough that no figure is ever cut short.
        Console(width=200).print(_table(rows))
        for row in rows:
            for hazard in row["hazards"]:
                print(f"Hazard in {row['kernel']} ({row['shape']}, {row['case']}): {hazard}")
    if any(row["hazards"] for row in rows):
        raise typer.Exit(1)


def _table(rows: list[dict[str, Any]]) -> Table:
    figures = (Column(title, justify="right") for title in _FIGURES.values())
    table = Table("op", "shape", "case", "kernel", *figures, box=box.SIMPLE_HEAD, padding=(0, 0))
    for row in rows:
        names = row["op"], row["shape"], row["case"], row["kernel"].removesuffix("_kernel")
        table.add_row(*names, *("-" if row[key] is None else str(row[key]) for key in _FIGURES))
    return table
