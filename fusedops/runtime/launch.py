"""The one way to launch a kernel: on a GPU, in the interpreter, or into the offline compiler."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from fusedops.runtime.devices import INTERPRETER, DeviceFacts, query_gpu


class OfflineCompiler(Protocol):
    facts: DeviceFacts

    def compile(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None: ...


_offline_compiler: OfflineCompiler | None = None


def offline_compiler() -> OfflineCompiler | None:
    return _offline_compiler


@contextlib.contextmanager
def send_meta_launches_to(compiler: OfflineCompiler) -> Iterator[None]:
    global _offline_compiler
    previous, _offline_compiler = _offline_compiler, compiler
    try:
        yield
    finally:
        _offline_compiler = previous


def device_facts(tensor: Tensor) -> DeviceFacts:
    """The GPU to choose tiles for."""
    if tensor.is_cuda:
        return query_gpu(tensor.get_device())
    if tensor.is_meta and _offline_compiler is not None:
        return _offline_compiler.facts
    return INTERPRETER


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel[grid](*args, **options)` where its first tensor lives.

    A tuple that mixes plain values with tuples that hold a constant, such as a stride of 1, must
    end with None. Triton 3.6 otherwise loses those constants when a kernel passes it on.
    """
    if 0 in grid:
        return
    # Stated, because Triton's default depends on its version.
    options.setdefault("enable_fp_fusion", True)
    first = args[0]
    while isinstance(first, tuple):
        first = first[0]
    if "maxnreg" in options and not device_facts(first).is_nvidia:
        del options["maxnreg"]
    if first.is_cuda:
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(first.get_device()):
            kernel[grid](*args, **options)
    elif first.is_meta and _offline_compiler is not None:
        _offline_compiler.compile(kernel, grid, *args, **options)
    else:
        from fusedops.runtime.interpreter import interpret

        interpret(kernel, grid, *args, **options)


def product_options(config: Any) -> dict[str, int]:
    """Launch options for a pipelined product of up to 8 warps, from its config."""
    # Left to itself, ptxas may spill in order to fit one more program on an SM.
    return {"num_warps": config.num_warps, "num_stages": config.num_stages, "maxnreg": 255}


def strided(tensor: Tensor) -> tuple[Any, ...]:
    """A kernel argument that unpacks to the pointer and each stride."""
    return (tensor, *tensor.stride())


def strided_or_none(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else strided(tensor)


def dense_rows(tensor: Tensor) -> Tensor:
    """`tensor` with a last stride of 1, copied only if it has another."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def as_matrix(tensor: Tensor) -> tuple[Tensor, int]:
    """A kernel argument for [..., N] seen as a matrix: the pointer and the row stride."""
    matrix = dense_rows(tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1]))
    return matrix, matrix.stride(0)
