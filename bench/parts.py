"""The parts of a run, each a process of its own with a share of the time."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.store import ROOT, forget, read_results, updating
from fusedops.devtools.workloads import FAMILIES

# Each phase's share of the budget. What one part leaves unused goes to those after it.
SHARES = {"compile": 0.12, "test": 0.28, "tune": 0.15, "time": 0.45}
SUBJECTS = (*FAMILIES, "training", "engine")
_TOO_SHORT = 5.0  # seconds; importing torch takes about this long
_SHARED_TESTS = ["tests/test_contract.py", "tests/runtime", "tests/engine", "tests/integrations"]
_PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


@dataclass(frozen=True)
class Part:
    phase: str
    family: str
    arguments: list[str]  # to Python

    @property
    def name(self) -> str:
        return f"{self.phase} {self.family}".strip()


def choose_parts(
    out: Path, families: Sequence[str], phases: Sequence[str], smoke: bool, trace: Path | None
) -> list[Part]:
    def flag(name: str, value: object) -> list[str]:
        return [] if not value else [name] if value is True else [f"{name}={value}"]

    def tests(family: str) -> list[str]:
        paths = _SHARED_TESTS if family == "shared" else [f"tests/{family}"]
        if smoke:
            return [*_PYTEST, *paths, "-k", "bad_input or wrong_type"]
        workers = min(len(os.sched_getaffinity(0)), 12)
        # Verbose, so that the log names each failure even if the part is cut short.
        selection = ["-vv", "--offline", "-k", "not reference", f"-n{workers}", "--dist=worksteal"]
        return [*_PYTEST, *paths, *selection]

    def tuning(family: str) -> list[str]:
        rehearsal = "--shape=tiny" if torch.cuda.is_available() else "--rehearse"
        return ["-m", "fusedops", "tune", "--keep", f"--family={family}", *flag(rehearsal, smoke)]

    def timing(family: str) -> list[str]:
        options = [f"--family={family}", f"--results={out / 'results.json'}"]
        options += flag("--smoke", smoke) + flag("--request-trace", trace)
        return [*_PYTEST, "bench/test_ops.py", "--benchmark-quiet", *options]

    engine = ["-m", "bench.engine", str(out / "results.json"), *flag("--smoke", smoke)]
    engine += flag("--trace", trace)
    timed = ["ceilings", *(name for name in families if name != "engine")]
    families, has_engine = [name for name in families if name in FAMILIES], "engine" in families
    compiling = [
        "-m",
        "bench.precompile",
        *families,
        *flag("--smoke", smoke),
        *flag("--trace", trace),
    ]
    parts = [
        *[Part("compile", "", compiling)] * bool(families),
        *(Part("test", family, tests(family)) for family in families),
        *[Part("test", "shared", tests("shared"))] * (set(families) == set(FAMILIES)),
        *(Part("tune", family, tuning(family)) for family in families),
        *(Part("time", family, timing(family)) for family in timed),
        *[Part("time", "engine", engine)] * has_engine,
    ]
    return [part for part in parts if part.phase in phases]


def run_parts(parts: Sequence[Part], out: Path, seconds: float) -> None:
    """Run those that no earlier run finished, and record how each ends."""
    deadline, path = time.monotonic() + seconds, out / "results.json"
    done = [name for name, p in read_results(path)["parts"].items() if p["status"] == "done"]
    retuned = {part.family for part in parts if part.phase == "tune" and part.name not in done}
    queue = [p for p in parts if p.name not in done or (p.phase == "time" and p.family in retuned)]
    weights = [_weight(part, parts) for part in queue]
    for index, part in enumerate(queue):
        left = deadline - time.monotonic()
        limit = min(left, max(left * weights[index] / sum(weights[index:]), 3 * _TOO_SHORT))
        table = _table_bytes(out)
        start = time.monotonic()
        status = _run(part, out, limit) if limit >= _TOO_SHORT else "no time left"
        with updating(path) as results:
            if _table_bytes(out) != table:
                forget(results, part.family, ("time",))  # timed with other configs
            results["parts"][part.name] = {
                "status": status,
                "seconds": round(time.monotonic() - start),
            }
        print(f"{part.name}: {status}", file=sys.stderr, flush=True)


def _weight(part: Part, parts: Sequence[Part]) -> float:

    def size(other: Part) -> int:
        return {"attention": 5, "engine": 5, "moe": 3, "gemm": 3, "shared": 3}.get(other.family, 1)

    return SHARES[part.phase] * size(part) / sum(size(p) for p in parts if p.phase == part.phase)


def _table_bytes(out: Path) -> bytes:
    return (out / "table.json").read_bytes() if (out / "table.json").exists() else b""


def _run(part: Part, out: Path, seconds: float) -> str:
    # An enclosing pytest's variables would switch pytest-benchmark off.
    environment = {name: v for name, v in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"FUSEDOPS_TABLE": str(out / "table.json"), "HF_HUB_OFFLINE": "1"}
    with (out / "log.txt").open("a") as log:
        print(f"\n==== {part.name}, for up to {seconds:.0f} s", file=log, flush=True)
        process = subprocess.Popen(
            [sys.executable, "-u", *part.arguments],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            # The whole group, so that no worker keeps the GPU busy under the next part.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    # pytest exits with 5 when a resumed part has no row left.
    return "done" if code == 0 or (code == 5 and part.phase == "time") else "failed"
