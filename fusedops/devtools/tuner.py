"""Checks each candidate config against the reference, times those that pass, keeps the fastest."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from triton.errors import TritonError

from fusedops.devtools.inputs import Inputs
from fusedops.devtools.timing import Call, median_seconds
from fusedops.devtools.workloads import Workload
from fusedops.runtime.agreement import disagreement, spoil
from fusedops.runtime.backends import backend
from fusedops.runtime.devices import facts_of
from fusedops.runtime.tables import Table, read_table
from fusedops.runtime.trials import forced_verdict
from fusedops.runtime.tuning import TUNABLES, Lookup, Tunable, forced, forget_choices, lookups_of

# The rule's config is the one that the tests run, so it stays unless it clearly loses.
_WORTHWHILE_GAIN = 1.02


@dataclass
class Outcome:
    lookup: Lookup
    seconds: dict[Any, float]  # of each config that passed, the rule's first
    rejected: dict[Any, str]

    @property
    def best(self) -> Any | None:
        if not self.seconds:
            return None
        first, fastest = next(iter(self.seconds)), min(self.seconds, key=self.seconds.__getitem__)
        return fastest if self.seconds[first] > self.seconds[fastest] * _WORTHWHILE_GAIN else first


def tune(
    workloads: Sequence[Workload], device: torch.device, path: Path, *, keep: bool = False
) -> Iterator[Outcome]:
    """Tune every shape class that the workloads use, saving the table after each.

    The table's other entries stay. With `keep`, so do those that these workloads use.
    """
    card = facts_of(device).name
    table = read_table(path, card) if path.exists() else Table(path, card)
    users: dict[Lookup, list[Workload]] = {}
    # A kernel that needs a trial and its fallback each have configs of their own.
    verdicts: dict[Lookup, bool] = {}
    with backend("triton"):
        for workload in workloads:
            # If the rule's own config doesn't compile, the others still get their turn.
            attempt = partial(failure_of, workload.prepare(Inputs(device)))
            with forced_verdict(False) as trials:
                lookups = dict.fromkeys(lookups_of(attempt), False)
            if trials:
                with forced_verdict(True):
                    lookups |= dict.fromkeys(lookups_of(attempt), True)
            for lookup in lookups:
                users.setdefault(lookup, []).append(workload)
            verdicts |= lookups

    for lookup, its_workloads in users.items():
        entries = table.entries.setdefault(lookup.kernel, {})
        if keep and lookup.shape_class in entries:
            continue
        with forced_verdict(verdicts[lookup]):
            outcome = _compare(lookup, its_workloads, device)
        if outcome.best is not None:
            entries[lookup.shape_class] = asdict(outcome.best)
            table.save()
            forget_choices()
        yield outcome


def failure_of(call: Call) -> str | None:
    """Run `call`, and return the last line of the error if its kernels don't compile or launch."""
    try:
        call()
    except (TritonError, RuntimeError) as error:  # a failed MLIR pass raises the second
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # raises if the GPU's context is lost, which ends the tuning
        return str(error).strip().rpartition("\n")[2] or type(error).__name__
    return None


def _compare(lookup: Lookup, workloads: list[Workload], device: torch.device) -> Outcome:
    def fresh_calls() -> list[Call]:
        """Some ops write their inputs, so no two candidates may share them."""
        return [workload.prepare(Inputs(device)) for workload in workloads]

    calls = fresh_calls()
    with backend("reference"):
        expected = [call() for call in calls]
    outcome = Outcome(lookup, {}, {})
    for config in lookup.candidates():
        calls, results = fresh_calls(), list[Any]()
        with backend("triton"), forced(lookup, config):
            fault = _run(TUNABLES[lookup.kernel], calls, results)
            if fault := fault or disagreement(results, expected):
                outcome.rejected[config] = fault
            else:
                outcome.seconds[config] = sum(median_seconds([call], device) for call in calls)
        spoil(results)
    return outcome


def _run(tunable: Tunable[Any], calls: list[Call], results: list[Any]) -> str | None:
    """Append each call's result, and say why if the forced config can't be judged by them."""
    has_run = False
    for call in calls:
        fallbacks = tunable.fallbacks
        if failure := failure_of(lambda: results.append(call())):  # noqa: B023
            return f"does not compile or fit: {failure}"
        has_run |= tunable.fallbacks == fallbacks
    return None if has_run else "none of these calls can use it"
