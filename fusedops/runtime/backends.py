"""The choice between an op's Triton kernel and its PyTorch reference."""

import contextlib
import functools
import importlib.util
import os
import threading
from collections.abc import Iterator

import torch

from fusedops.runtime.checks import check_choice
from fusedops.runtime.devices import gpu_index
from fusedops.runtime.readiness import gpu_supports_kernels, prepare_triton

BACKENDS = ("auto", "triton", "reference")

# The open `backend` blocks, the latest last. Not thread-local: autograd runs backward on threads
# of its own. Blocks on two threads may end in any order, so each removes its own entry.
_open_blocks: dict[object, str] = {}
_blocks_lock = threading.Lock()
_chosen: str | None = None


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run every op in this process on one backend, overriding ``FUSEDOPS_BACKEND``.

    ``"auto"`` runs compiled Triton kernels on CUDA tensors and the reference on the others.
    ``"triton"`` also runs the kernels on CPU tensors, in a slow, bounds-checked interpreter.
    ``"reference"`` runs plain PyTorch everywhere. So does a GPU older than sm_80, with a warning.
    """
    global _chosen
    check_choice("backend", name, BACKENDS)
    block = object()
    try:
        with _blocks_lock:
            _chosen = _open_blocks[block] = name
        yield
    finally:
        with _blocks_lock:
            _open_blocks.pop(block, None)
            _chosen = next(reversed(_open_blocks.values()), None)


def current_backend() -> str:
    if _chosen is not None:
        return _chosen
    name = os.environ.get("FUSEDOPS_BACKEND") or "auto"
    if name != "auto":
        check_choice("FUSEDOPS_BACKEND", name, BACKENDS)
    return name


def runs_kernels(device: torch.device) -> bool:
    """Whether ops on `device` run Triton kernels. Raises if they should and can't."""
    name = current_backend()
    on_gpu = device.type == "cuda"
    if name == "reference" or (name == "auto" and not on_gpu):
        return False
    if not on_gpu and device.type != "cpu":
        raise ValueError(f"the triton backend runs on cuda and cpu tensors, not on {device.type}")
    if not has_triton():
        raise ImportError(
            "Triton is not installed: install it, or set FUSEDOPS_BACKEND=reference to run "
            "plain PyTorch"
        )
    if on_gpu:
        if not gpu_supports_kernels(gpu_index(device)):
            return False
        prepare_triton(gpu_index(device))
    return True


def describe_backend(device: torch.device) -> str:
    if not runs_kernels(device):
        return "reference"
    return "triton" if device.type == "cuda" else "triton (interpreted)"


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
