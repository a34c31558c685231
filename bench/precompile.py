"""Fills Triton's disk cache on every core, so that the GPU doesn't wait for the compiler."""

import contextlib
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import typer

from bench.case import make_settings
from bench.cases import CASES
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import LimitExceeded, compile_for
from fusedops.devtools.tuner import failure_of
from fusedops.devtools.workloads import select_workloads
from fusedops.engine.placement import choose_device
from fusedops.runtime.devices import DeviceFacts, facts_of
from fusedops.runtime.tuning import forced, lookups_of


def main(families: list[str], smoke: bool = False, trace: Path | None = None) -> None:
    facts = facts_of(choose_device("auto"))
    workers = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        shares = [
            pool.submit(compile_share, facts, families, smoke, trace, slice(worker, None, workers))
            for worker in range(workers)
        ]
        print(f"compiled {len(set().union(*(share.result() for share in shares)))} kernels")


def compile_share(
    facts: DeviceFacts, families: list[str], smoke: bool, trace: Path | None, share: slice
) -> set[str]:
    """The cases first, then the tuner's candidates. A rehearsal compiles one of each."""
    settings = make_settings(smoke, trace)
    cases = [case for family in families for case in CASES[family](settings) if not case.on_host]
    workloads = select_workloads(["tiny"] if smoke else None, families)
    if smoke:
        cases, workloads = cases[-1:], workloads[-1:]
    with compile_for(facts) as binaries:
        for case in cases[share]:
            case.ours(case.make(Inputs("meta")))()
        for workload in workloads[share]:
            call = workload.prepare(Inputs("meta"))
            for lookup in lookups_of(call):
                for config in lookup.candidates():
                    # The tuner reports a candidate that doesn't compile or fit.
                    with forced(lookup, config), contextlib.suppress(LimitExceeded):
                        failure_of(call)
    return {binary.compiled.hash for binary in binaries}


if __name__ == "__main__":
    typer.run(main)
