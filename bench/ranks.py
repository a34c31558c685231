"""`torchrun -m bench`: the cases between several cards. Rank 0 keeps the results."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fusedops
from bench.case import OURS, Case, Settings, Unavailable
from bench.cases import comm, expert_parallel
from bench.store import updating
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.timing import Call, timer_for
from fusedops.runtime.agreement import disagreement

_CALLS_A_REPLAY = 8  # so that the ranks' skew in launching a graph counts for little


class EagerTimer:
    """By device events, host time included: for calls that a graph can't hold."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls

    def seconds_per_call(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for call in self.calls:
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(self.calls)


def start_ranks(smoke: bool) -> torch.device:
    on_gpus = not smoke or torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    return device


def time_between_ranks(settings: Settings, device: torch.device, path: Path) -> bool:
    """Whether every result was right."""
    is_right = True
    for case in (*comm.cases(settings), *expert_parallel.cases(settings)):
        inputs = case.make(Inputs(device))
        with fusedops.backend("reference"):
            expected = case.ours(inputs)()
        for name in case.implementations:
            with fusedops.backend("triton"):
                figures = _measure(case, name, inputs, expected, device)
            is_right &= figures["status"] != "failed"
            if dist.get_rank() == 0:
                with updating(path) as results:
                    results["rows"][f"{case.name} {name}"] = case.row("comm", name) | figures
    return is_right


def _measure(
    case: Case, name: str, inputs: Any, expected: Any, device: torch.device
) -> dict[str, Any]:
    def worst(values: list[float]) -> list[float]:
        tensor = torch.tensor(values, device=device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    try:
        call = case.implementations[name](inputs)
        fault = disagreement(call(), expected)
    except (Unavailable, ValueError) as error:  # which every rank raises together
        return {"status": "unavailable", "reason": str(error)[:200]}
    if worst([float(fault is not None)])[0]:
        return {"status": "failed", "reason": f"wrong result: {fault or 'on another rank'}"}
    on_gpu = device.type == "cuda"
    calls = [call] * (_CALLS_A_REPLAY if on_gpu else 1)
    timer = EagerTimer(calls) if on_gpu and name in case.uncaptured else timer_for(calls, device)
    times = []
    for _ in range(30 if on_gpu else 2):
        worst([0.0])  # lines the ranks up
        times.append(timer.seconds_per_call())
    # A communicator that has missed a rank waits for no one, which is fast.
    if worst([float(name.startswith(OURS) and call().isnan().any())])[0]:
        return {"status": "failed", "reason": "a rank was missed while it was timed"}
    low, median, high = statistics.quantiles(worst(times))
    return {"status": "ok", "seconds": median, "spread": (high - low) / median, "launches": None}
