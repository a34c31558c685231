"""Whether this machine can run the kernels on its GPU, and what to tell the user if it can't."""

import functools
import os
import shutil
import subprocess
import sysconfig
import warnings
from typing import NoReturn

import torch

from fusedops.runtime import proxy_fences
from fusedops.runtime.devices import query_gpu

_OLDEST_CAPABILITY = 80  # bf16 tensor cores and cp.async came with Ampere
_BLACKWELL = 100


def why_no_gpu() -> str | None:
    """torch's reason for finding no GPU, or None if it finds one."""
    if torch.cuda.is_available():
        return None
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a CPU build raises the first
        return " ".join(str(error).split())
    return "torch finds no CUDA device"


def why_gpu_is_unused() -> str | None:
    """The reason, if this machine has an NVIDIA driver and torch can't use it."""
    is_hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return why_no_gpu() if shutil.which("nvidia-smi") and not is_hidden_on_purpose else None


@functools.cache
def gpu_supports_kernels(index: int) -> bool:
    """Whether GPU `index` is new enough for the kernels. It warns, once, if not."""
    facts = query_gpu(index)
    if facts.is_nvidia and facts.capability < _OLDEST_CAPABILITY:
        warnings.warn(
            f"fusedops' kernels need sm_{_OLDEST_CAPABILITY} or later, and {facts.name} is "
            f"{facts.arch}: running the slower PyTorch references",
            stacklevel=2,
        )
        return False
    return True


@functools.cache
def prepare_triton(index: int) -> None:
    """Check Triton and its C toolchain, before the first launch on GPU `index`."""
    import triton

    if triton.knobs.runtime.interpret:
        raise RuntimeError(
            "TRITON_INTERPRET is set, so Triton can't compile fusedops' kernels for the GPU: "
            "unset it, use CPU tensors, or set FUSEDOPS_BACKEND=reference"
        )
    facts = query_gpu(index)
    is_blackwell = facts.is_nvidia and facts.capability >= _BLACKWELL
    if is_blackwell and proxy_fences.are_left_out():
        raise RuntimeError(
            f"Triton {triton.__version__} leaves out a fence that {facts.arch} needs for right "
            "results: install Triton 3.7.1 (pip install triton==3.7.1), or set "
            "FUSEDOPS_BACKEND=reference"
        )
    if triton.knobs.build.impl is None and (fault := toolchain_fault()):
        # Raised only if Triton has to build, since its cache may hold all that it needs.
        triton.knobs.build.impl = functools.partial(_refuse_to_build, fault)


def toolchain_fault() -> str | None:
    """What is missing for Triton to compile its launcher, which is C, or None."""
    need = "Triton builds a small launcher at its first GPU call, and"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None or shutil.which(compiler) is None:
        missing = f"CC={compiler} doesn't exist" if compiler else "there is no C compiler"
        return f"{need} {missing}: install gcc (apt install gcc), or set CC to a compiler"
    command = [compiler, "-E", "-xc", "-", f"-I{sysconfig.get_path('include')}"]
    if subprocess.run(command, input=b"#include <Python.h>", capture_output=True).returncode:
        python = f"python{sysconfig.get_python_version()}"
        return (
            f"{need} {compiler} can't include Python.h: install {python}-dev with apt, "
            f"or {python}-devel with dnf"
        )
    return None


def _refuse_to_build(fault: str, *_: object) -> NoReturn:
    raise ImportError(fault)
