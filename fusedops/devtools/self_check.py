"""Runs a family of ops against their references, in a process of its own with a timeout."""

import json
import subprocess
import sys
from dataclasses import asdict, dataclass

import torch

from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import SMALL, TINY
from fusedops.devtools.workloads import Trained, Workload, workloads
from fusedops.runtime.agreement import TOLERANCE, TOLERANCES, worst_row_error
from fusedops.runtime.backends import backend, runs_kernels
from fusedops.runtime.trials import forced_verdict

OK, REFERENCE_ONLY = "ok", "reference only"


@dataclass(frozen=True)
class Finding:
    """How one call went. An error is the worst row's, as a share of that row's largest value."""

    op: str
    case: str
    dtype: str
    status: str
    forward_error: float | None = None
    backward_error: float | None = None
    limit: float | None = None
    detail: str | None = None

    @property
    def has_passed(self) -> bool:
        return self.status in (OK, REFERENCE_ONLY)


def check_family(family: str, dtype: str, device: torch.device, timeout: float) -> list[Finding]:
    command = [sys.executable, "-W", "ignore", "-m", __name__, family, dtype, str(device)]
    try:
        process = subprocess.run(command, capture_output=True, timeout=timeout)
        output, status = process.stdout, "crashed"
        last_words = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        detail = f"exit code {process.returncode}: {last_words}".rstrip(": ")
    except subprocess.TimeoutExpired as expired:
        output, status, detail = expired.stdout or b"", "timed out", f"after {timeout:g} s"
    # The compiler prints to stdout too.
    lines = (line for line in output.splitlines() if line.startswith(b'{"op"'))
    findings = [Finding(**json.loads(line)) for line in lines]
    if unfinished := _workloads(family, device)[len(findings) :]:
        first, *rest = unfinished
        findings.append(Finding(first.op, first.case, dtype, status, detail=detail))
        findings += [Finding(each.op, each.case, dtype, "not run") for each in rest]
    return findings


def _workloads(family: str, device: torch.device) -> list[Workload]:
    # The interpreter would take an hour over the sizes that reach every tile on a GPU.
    model = SMALL if device.type == "cuda" else TINY
    return [workload for workload in workloads(model) if workload.family == family]


def check_workload(workload: Workload, dtype: str, device: torch.device) -> Finding:
    def run(backend_name: str) -> Trained:
        with backend(backend_name):
            # Fresh inputs for each backend, since some ops write theirs.
            result = workload.prepare(Inputs(device, getattr(torch, dtype)))()
        return result if isinstance(result, Trained) else Trained((result,), ())

    names = workload.op, workload.case, dtype
    try:
        with forced_verdict(True) as trials:
            results = [run("triton")]
        if trials:  # either the kernel or its fallback may be chosen, so both must be right
            with forced_verdict(False):
                results.append(run("triton"))
        outputs, grads = zip(*results, strict=True)
        expected = run("reference")
        forward = worst_row_error(outputs, [expected.outputs] * len(results))
        backward = worst_row_error(grads, [expected.grads] * len(results)) if grads[0] else None
    except Exception as error:
        summary = " ".join(str(error).split())[:400]
        return Finding(*names, "failed", detail=f"{type(error).__name__}: {summary}")
    with backend("triton"):
        if not runs_kernels(device):
            return Finding(*names, REFERENCE_ONLY)
    # Rounding to 8 bits or fewer can tip a code, in whatever dtype the rest is.
    limit = TOLERANCE if workload.is_quantized else TOLERANCES[getattr(torch, dtype)]
    is_right = forward <= limit and (backward is None or backward <= limit)
    return Finding(*names, OK if is_right else "wrong", forward, backward, limit)


def _main(family: str, dtype: str, device_name: str) -> None:
    device = torch.device(device_name)
    for workload in _workloads(family, device):
        print(json.dumps(asdict(check_workload(workload, dtype, device))), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
