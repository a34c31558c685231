"""The stored results of first-use trials: one small file for each, so that ranks need no lock."""

import contextlib
import ctypes
import functools
import hashlib
import json
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

from fusedops.runtime.devices import query_gpu
from fusedops.runtime.files import cache_folder, write_json

_MAX_BYTES = 2**16


@dataclass(frozen=True)
class Subject:
    """What a verdict is about. A change to any field calls for a new trial."""

    kernel: str
    shape_class: str
    card: str
    driver: str  # the CUDA version that it supports
    triton: str
    package: str  # which holds the kernel and its fallback
    source: str  # a digest of that package, and of the runtime

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:24]
        return verdicts_folder() / f"{digest}.json"


@dataclass(frozen=True)
class Verdict:
    wins: bool
    reason: str


def verdicts_folder() -> Path:
    return cache_folder() / "trials"


def subject_of(kernel: str, shape_class: str, package: str, gpu: int) -> Subject:
    import triton

    machine = query_gpu(gpu).name, driver_version(), triton.__version__
    return Subject(kernel, shape_class, *machine, package, _source_digest(package))


def load_verdict(subject: Subject) -> Verdict | None:
    """None if there is none, or if its file is corrupt."""
    found = _read(subject.path)
    return found[1] if found and found[0] == subject else None


def store_verdict(subject: Subject, verdict: Verdict, overrules: bool = False) -> Verdict:
    """Return the verdict to follow: that of any process that finished first, unless `overrules`."""
    draft = subject.path.with_suffix(f".{uuid.uuid4().hex}")
    # Without a writable cache, each process runs its own trials.
    with contextlib.suppress(OSError):
        write_json(draft, {"subject": asdict(subject), "verdict": asdict(verdict)})
        with contextlib.suppress(OSError):
            subject.path.hardlink_to(draft)  # of ranks that finish together, only one can
        # None is left by a corrupt file, or by a file system without links.
        if overrules or load_verdict(subject) is None:
            draft.replace(subject.path)
        draft.unlink(missing_ok=True)
    return load_verdict(subject) or verdict


def stored_verdicts(gpu: int) -> list[tuple[Subject, Verdict]]:
    """Those that apply to this GPU and to the code as it is now."""
    current = []
    for subject, verdict in filter(None, map(_read, verdicts_folder().glob("*.json"))):
        if subject == subject_of(subject.kernel, subject.shape_class, subject.package, gpu):
            current.append((subject, verdict))
    return sorted(current, key=repr)


@functools.cache
def driver_version() -> str:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _read(path: Path) -> tuple[Subject, Verdict] | None:
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MAX_BYTES))
        subject, verdict = Subject(**content["subject"]), Verdict(**content["verdict"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    is_sound = type(verdict.wins) is bool and all(type(x) is str for x in vars(subject).values())
    return (subject, verdict) if is_sound and subject.package.isidentifier() else None


@functools.cache
def _source_digest(package: str) -> str:
    root = Path(__file__).parents[1]
    # The experts' kernels are built from the dense GEMMs' main loops.
    names = (package, "runtime", *["gemm"] * (package == "moe"))
    files = (path for name in names for path in sorted((root / name).rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
