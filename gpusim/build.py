"""Compiles the simulator's two libraries into the user's cache, when their source has changed."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = Path(__file__).parent
DRIVER_LIBRARY, DEVICE_LIBRARY = "libcuda.so.1", "libgpusim_device.so"
_COMMON_FLAGS = ("-std=c++20", "-fPIC", f"-I{SOURCE}")
# A fused multiply-add happens only where the PTX asks for one.
_EMULATOR_FLAGS = ("-O2", "-march=native", "-fwrapv", "-ffp-contract=off", "-fno-math-errno")


def obstacle() -> str | None:
    """Why the simulator can't run here, or None."""
    if sys.platform != "linux" or importlib.util.find_spec("triton") is None:
        return "the simulator needs Linux and Triton"
    if any(
        (_package("torch") / f"lib/libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")
    ):
        return "the simulator needs torch's CPU build: run scripts/setup --simulator"
    if shutil.which("g++") is None:
        return "the simulator needs a C++20 compiler: install g++"
    return None


def build() -> Path:
    """The folder that holds both libraries."""
    import fcntl  # which Windows lacks

    torch, cuda_headers = _package("torch"), _package("triton") / "backends/nvidia/include"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpusim"
    # The predefined macros name the compiler's version and this CPU's features.
    toolchain = _compiler("-march=native", "-dM", "-E", "-xc++", os.devnull)
    salt = _digest(toolchain, Path(__file__), *sorted(SOURCE.rglob("*.h")))
    torch_salt = _digest(str(torch), torch / "version.py")
    driver = {
        source: cache / f"{_digest(salt, source)}.o"
        for source in sorted([*SOURCE.glob("emulator/**/*.cpp"), *SOURCE.glob("driver/*.cpp")])
    }
    device = {
        source: cache / f"{_digest(salt, torch_salt, source)}.o"
        for source in sorted(SOURCE.glob("device/*.cpp"))
    }
    folder = cache / _digest(*map(str, [*driver.values(), *device.values()]))
    folder.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / DEVICE_LIBRARY).exists():
            return folder
        print("Building the GPU simulator, which takes a minute or two.", file=sys.stderr)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            jobs = [
                pool.submit(_make, target, [*_COMMON_FLAGS, *flags, "-c", source])
                for objects, flags in (
                    (device, ("-O1", "-isystem", torch / "include")),
                    (driver, (*_EMULATOR_FLAGS, "-isystem", cuda_headers)),
                )
                for source, target in objects.items()
            ]
            for job in jobs:
                job.result()
        # Triton's launcher asks for this name, and gets the library that is already loaded.
        soname = f"-Wl,-soname,{DRIVER_LIBRARY}"
        _make(folder / DRIVER_LIBRARY, ["-shared", *driver.values(), soname])
        with_torch = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
        _make(
            folder / DEVICE_LIBRARY,
            ["-shared", *device.values(), folder / DRIVER_LIBRARY, *with_torch],
        )
    return folder


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ImportError(f"the simulator needs {name}")
    return Path(spec.origin).parent


def _digest(*parts: str | Path) -> str:
    contents = (part.read_bytes() if isinstance(part, Path) else part.encode() for part in parts)
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]


def _make(target: Path, arguments: Sequence[str | Path]) -> None:
    if not target.exists():
        # An interrupted build must leave nothing that looks finished.
        draft = target.with_name(f"{target.name}.draft")
        _compiler(*arguments, "-o", draft)
        draft.replace(target)


def _compiler(*arguments: str | Path) -> str:
    return subprocess.check_output(["g++", *arguments], text=True)
