"""Checks, then times, each implementation of each case."""

import functools
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fusedops
from bench.case import OURS, Case
from bench.store import updating
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.timing import Call, HostTimer, timer_for
from fusedops.engine.placement import choose_device
from fusedops.runtime.agreement import TOLERANCE, disagreement
from fusedops.runtime.interpreter import count_launches
from fusedops.runtime.sizes import ceil_div, clamp

_SECONDS_A_ROW = 0.15
_MOST_COPIES = 16


class DeviceClock:
    """pytest-benchmark reads a clock around each round. This one advances by device time alone."""

    seconds = 0.0

    @classmethod
    def now(cls) -> float:
        return cls.seconds

    @classmethod
    def run(cls, timed: Callable[[], float]) -> None:
        cls.seconds += timed()


class WrongResult(Exception):
    pass


class SharedInputs:
    """A case's implementations run in a row, on the same tensors."""

    current: "SharedInputs | None" = None

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        # Otherwise a compiled peer would reach its limit of shapes, and fail.
        torch.compiler.reset()
        copies = 1 if case.on_host else _copies_past_l2(case.nbytes or 2**40, device)
        self.copies = [case.make(Inputs(device)) for _ in range(copies)]
        with fusedops.backend("reference"):
            self.expected = case.ours(self.copies[0])()

    @classmethod
    def of(cls, case: Case, device: torch.device) -> "SharedInputs":
        if cls.current is None or cls.current.case is not case:
            cls.current = None  # frees the last case's tensors first
            cls.current = cls(case, device)
        return cls.current


@pytest.mark.benchmark(timer=DeviceClock.now)
def test_op(
    request: pytest.FixtureRequest, benchmark: Any, family: str, case: Case, implementation: str
) -> None:
    device = choose_device("auto")
    record = functools.partial(_record, request, family, case, implementation)
    record(status="unfinished", reason="its process died or ran out of time")
    try:
        with fusedops.backend("triton"):
            figures = _measure(benchmark, SharedInputs.of(case, device), implementation, device)
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        is_fault = implementation == OURS or isinstance(error, WrongResult)
        record(status="failed" if is_fault else "unavailable", reason=reason)
        _stop_if_the_gpu_is_lost(device)
        if implementation == OURS:
            raise
        pytest.skip(reason)
    benchmark.extra_info.update(figures)
    record(status="ok", **figures)


def _measure(
    benchmark: Any, inputs: SharedInputs, implementation: str, device: torch.device
) -> dict[str, Any]:
    case = inputs.case
    calls = [case.implementations[implementation](copy) for copy in inputs.copies]
    tolerance = TOLERANCE if implementation == OURS else case.peer_tolerance
    with count_launches() as interpreted:
        result = calls[0]()
    # Host work runs the same code on every backend, so there is nothing to compare.
    is_compared = case.is_compared or not case.on_host
    if is_compared and (fault := disagreement(result, inputs.expected, tolerance)):
        raise WrongResult(f"wrong result: {fault}")
    del result

    on_gpu = device.type == "cuda"
    figures = _footprint(calls[0]) if on_gpu else {"launches": len(interpreted) or None}
    timer = HostTimer(calls) if case.on_host else timer_for(calls, device)
    rounds = 1
    if on_gpu or case.on_host:
        affordable = int(_SECONDS_A_ROW / (timer.seconds_per_call() * len(calls)))
        rounds = max(5, min(affordable, 100))
    benchmark.group = case.name
    benchmark.pedantic(DeviceClock.run, (timer.seconds_per_call,), rounds=rounds)
    stats = benchmark.stats.stats
    return figures | {"seconds": stats.median, "spread": stats.iqr / stats.median, "rounds": rounds}


def _footprint(call: Call) -> dict[str, int]:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    return {
        "peak_bytes": torch.cuda.max_memory_allocated() - before,
        "launches": sum(event.device_type.name == "CUDA" for event in trace.events()),
    }


def _record(
    request: pytest.FixtureRequest, family: str, case: Case, implementation: str, **fields: Any
) -> None:
    if path := request.config.getoption("results"):
        with updating(path) as results:
            key = f"{case.name} {implementation}"
            attempts = results["rows"].get(key, {}).get("attempts", 0)
            results["rows"][key] = {
                **case.row(family, implementation),
                "attempts": attempts + (fields["status"] == "unfinished"),
                **fields,
            }


def _stop_if_the_gpu_is_lost(device: torch.device) -> None:
    """After an illegal access every call fails, and the next rows would take the blame."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            pytest.exit(f"the GPU context is lost: {error}", returncode=3)


def _copies_past_l2(nbytes: int, device: torch.device) -> int:
    """How many sets of inputs to rotate through. One replay uses each once, after a flush, so all
    are cold; more sets only spread the cost of the replay itself.
    """
    if device.type != "cuda":
        return 1
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return clamp(ceil_div(4 * l2_bytes, max(nbytes, 1)), 1, _MOST_COPIES)
