import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from fusedops.devtools import beside_torch, self_check
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import TINY
from fusedops.devtools.workloads import workloads
from fusedops.runtime.agreement import disagreement
from fusedops.runtime.registry import OPS
from fusedops.runtime.trials import GpuLostError
from tests.support import DEVICE, needs_triton

pytestmark = needs_triton


@pytest.fixture(autouse=True)
def _report_goes_to_a_fresh_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.chdir(tmp_path)


def test_the_report_can_be_pasted_into_a_bug_report(run, tmp_path):
    code, out, _ = run("check", "--family=norm")
    assert code == 0
    assert (tmp_path / "fusedops-check.md").read_text() == out
    assert f"- torch: {torch.__version__}" in out
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines()]
    ops = {row[0]: row for row in rows if row[-1:] == ["ok"]}
    assert set(ops) == {"rms_norm", "add_rms_norm"}
    assert all(float(error) < 0.02 for row in ops.values() for error in row[3:5])
    assert "3 of 3 passed" in out


def test_the_workloads_reach_every_op():
    reached = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reached.add(op.name().removeprefix("fusedops::"))
            return op(*args, **kwargs or {})

    with fusedops.backend("reference"), Recorder():
        for workload in workloads(TINY):
            workload.prepare(Inputs("cpu"))()
    assert set(OPS) - reached == set()


@pytest.fixture
def sabotage(monkeypatch):
    """Runs a statement in each family's process, before its check of rms_norm."""

    def sabotage(statement):
        program = (
            "import os, sys, time; from fusedops.devtools import self_check as s\n"
            "check = s.check_workload\n"
            "def broken(workload, *rest):\n"
            f"    if workload.op == 'rms_norm': {statement}\n"
            "    return check(workload, *rest)\n"
            "s.check_workload = broken; s._main(*sys.argv[1:])"
        )
        start = subprocess.run

        def run(command, **options):
            if self_check.__name__ in command:
                command = [sys.executable, "-c", program, *command[-3:]]
            return start(command, **options)

        monkeypatch.setattr(subprocess, "run", run)

    return sabotage


@pytest.mark.parametrize(
    ("statement", "timeout", "status"),
    [("os.abort()", 600, "crashed"), ("time.sleep(600)", 1, "timed out")],
)
def test_a_crash_or_a_hang_is_reported(run, sabotage, statement, timeout, status):
    sabotage(statement)
    code, out, _ = run("check", "--family=norm", "--json", f"--timeout={timeout}")
    report = json.loads(out)
    assert (code, report["passed"]) == (1, False)
    assert [row["status"] for row in report["results"]] == [status, "not run", "not run"]


@pytest.mark.parametrize("launcher", ["forward", "backward"])
def test_a_wrong_kernel_is_found(monkeypatch, launcher):
    kernels = pytest.importorskip(f"fusedops.activation.kernels.{launcher}")
    launch = kernels.launch

    def launch_all_but_the_last_rows(kernel, grid, *args, **options):
        launch(kernel, (grid[0] - 1, *grid[1:]), *args, **options)

    monkeypatch.setattr(kernels, "launch", launch_all_but_the_last_rows)
    workload = next(each for each in workloads(TINY) if each.op == "swiglu")
    assert self_check.check_workload(workload, "float16", torch.device(DEVICE)).status == "wrong"


def test_fp32_has_a_limit_of_its_own(monkeypatch):
    workload = next(each for each in workloads(TINY) if each.op == "swiglu")
    check = partial(self_check.check_workload, workload, device=torch.device(DEVICE))
    assert check("float32").status == "ok"
    monkeypatch.setattr(self_check, "worst_row_error", lambda *_: 1e-3)
    statuses = [check(dtype).status for dtype in ("bfloat16", "float16", "float32")]
    assert statuses == ["ok", "ok", "wrong"]


def test_each_timed_op_computes_what_torchs_does(monkeypatch):
    monkeypatch.setattr(beside_torch, "_TOKENS", 8)
    monkeypatch.setattr(beside_torch, "_VOCAB", 64)
    monkeypatch.setattr(beside_torch, "QWEN3_30B_A3B", TINY)
    for family, case, _, prepare in beside_torch.CASES:
        if family != "gemm" and "decode" not in case:  # those take other weights, and other keys
            ours, theirs = (call() for call in prepare(Inputs(DEVICE)))
            assert disagreement(ours, theirs) is None, case


@pytest.mark.parametrize("option", ["--family=conv", "--dtype=int8", "--timeout=-1"])
def test_bad_options_are_named(run, option):
    code, out, err = run("check", option)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert option[2:].partition("=")[0] in err


def test_timing_goes_on_after_a_failure_and_stops_when_the_gpu_is_lost(monkeypatch):
    def failing(error):
        def prepare(make):
            raise error

        return "norm", "case", "peer", prepare

    errors = ValueError("no such op"), GpuLostError("it hung"), ValueError("never reached")
    monkeypatch.setattr(beside_torch, "CASES", list(map(failing, errors)))
    monkeypatch.setattr(beside_torch, "median_seconds", lambda *_: 0.0)
    timings = beside_torch._timings(torch.device("cpu"), ["norm"])
    assert [timing.detail for timing in timings] == ["no such op", "it hung"]
