"""The choice between an op's Triton kernel and its PyTorch reference."""

import contextlib
import functools
import importlib.util
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fusedops.runtime.checks import check_choice
from fusedops.runtime.devices import gpu_index
from fusedops.runtime.readiness import gpu_supports_kernels, prepare_triton

BACKENDS = ("auto", "triton", "reference")


@dataclass(eq=False)
class _Block:
    backend: str
    thread: int


# The open `backend` blocks, the latest last. Not thread-local: autograd runs backward on threads
# of its own. Blocks on two threads may end in any order, so each removes its own entry.
_open_blocks: tuple[_Block, ...] = ()
_blocks_lock = threading.Lock()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run every op in this process on one backend, overriding ``FUSEDOPS_BACKEND``.

    ``"auto"`` runs compiled Triton kernels on CUDA tensors and the reference on the others.
    ``"triton"`` also runs the kernels on CPU tensors, in a slow, bounds-checked interpreter.
    ``"reference"`` runs plain PyTorch everywhere. So does a GPU older than sm_80, with a warning.
    A thread inside a block of its own keeps that block's choice.
    """
    global _open_blocks
    check_choice("backend", name, BACKENDS)
    block = _Block(name, threading.get_ident())
    try:
        with _blocks_lock:
            _open_blocks += (block,)
        yield
    finally:
        with _blocks_lock:
            _open_blocks = tuple(other for other in _open_blocks if other is not block)


def current_backend() -> str:
    if blocks := _open_blocks:
        own = [block for block in blocks if block.thread == threading.get_ident()]
        return (own or blocks)[-1].backend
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
