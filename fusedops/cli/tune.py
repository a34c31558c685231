"""`fusedops tune`."""

import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from fusedops.cli import options
from fusedops.devtools.workloads import select_workloads
from fusedops.runtime.devices import facts_of, gpu_index
from fusedops.runtime.readiness import gpu_supports_kernels, why_no_gpu
from fusedops.runtime.tables import user_table_path


def tune(
    shapes: options.Shapes = None,
    families: options.Families = None,
    out: Annotated[
        Path | None, typer.Option(help="The table to add to.", show_default="the one in use")
    ] = None,
    keep: Annotated[bool, typer.Option(help="Skip shape classes that the table has.")] = False,
    rehearse: Annotated[
        bool, typer.Option(help="Use the interpreter instead of a GPU; its times mean nothing.")
    ] = False,
) -> None:
    """Find the fastest correct config of each kernel on this GPU, and save them as a table."""
    workloads = select_workloads(["tiny"] if rehearse else shapes, families)
    if not rehearse and (reason := why_no_gpu()):
        raise ValueError(f"tune needs a GPU: {reason}")
    from fusedops.devtools import tuner  # needs Triton

    device = torch.device("cpu" if rehearse else "cuda")
    if not rehearse and not gpu_supports_kernels(gpu_index(device)):
        raise ValueError(f"there is nothing to tune: {facts_of(device).name} runs no kernels")
    path = out or user_table_path(facts_of(device).name)
    unsolved = []
    for outcome in tuner.tune(workloads, device, path, keep=keep):
        name = f"{outcome.lookup.kernel} {outcome.lookup.shape_class}"
        for config, reason in outcome.rejected.items():
            print(f"{name}: rejected {config}: {reason}", file=sys.stderr)
        if outcome.best is None:
            unsolved.append(name)
        else:
            speedup = next(iter(outcome.seconds.values())) / outcome.seconds[outcome.best]
            print(f"{name}: {outcome.best}, {speedup:.2f}x the first that passed", file=sys.stderr)
    if unsolved:
        raise ValueError(f"no config gave the reference's result for {'; '.join(unsolved)}")
    print(path)
