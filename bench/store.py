"""A run's results.json: where it came from, how far it got, and its rows."""

import hashlib
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from fusedops.devtools.environment import versions
from fusedops.devtools.workloads import FAMILIES
from fusedops.runtime.files import write_json

ROOT = Path(__file__).parent.parent
Results = dict[str, Any]


def read_results(path: Path) -> Results:
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(results, dict) or not {"card", "parts", "rows"} <= results.keys():
        raise ValueError(f"{path} is not a file of benchmark results")
    return results


@contextmanager
def updating(path: Path) -> Iterator[Results]:
    """Parts run one after another, so there is one writer at a time."""
    results = read_results(path)
    yield results
    write_json(path, results)


def start_or_resume(path: Path, smoke: bool, trace: str, commit: str | None) -> None:
    """Keep what an earlier run measured, except for families whose code has changed since."""
    fresh: Results = {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU rehearsal",
        "smoke": smoke,
        "trace": trace,
        "versions": versions(),
        "commit": commit or _commit(),
        "date": datetime.now(UTC).date().isoformat(),
        "kernel_hashes": kernel_hashes(),
        "parts": {},
        "rows": {},
    }
    if path.exists():
        earlier = read_results(path)
        for key in ("card", "smoke", "trace", "versions"):
            if earlier.get(key) != fresh[key]:
                raise ValueError(f"{path} is from a run with another {key}: choose another --out")
        fresh["parts"], fresh["rows"] = earlier["parts"], earlier["rows"]
        for family, digest in fresh["kernel_hashes"].items():
            if earlier["kernel_hashes"].get(family) != digest:
                forget(fresh, family, ("test", "tune", "time"))
                for part in ("compile", "test shared"):
                    fresh["parts"].pop(part, None)
    write_json(path, fresh)


def forget(results: Results, family: str, phases: tuple[str, ...]) -> None:
    for phase in phases:
        results["parts"].pop(f"{phase} {family}", None)
    results["rows"] = {key: row for key, row in results["rows"].items() if row["family"] != family}


def kernel_hashes() -> dict[str, str]:
    """Of each family's source, with the runtime that all of them use."""
    hashes = {}
    for family in (*FAMILIES, "engine"):
        # Expert parallelism counts as comm, and lies in moe.
        names = family, *["moe"] * (family == "comm"), "runtime"
        folders = (ROOT / "fusedops" / name for name in names)
        sources = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
        hashes[family] = hashlib.sha256(b"".join(sources)).hexdigest()[:12]
    return hashes


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
