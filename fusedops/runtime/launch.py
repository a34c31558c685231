"""The one way to launch a kernel: on a GPU, in the interpreter, or into the offline compiler."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from fusedops.runtime.devices import INTERPRETER, DeviceFacts, query_gpu


class OfflineCompiler(Protocol):
    facts: DeviceFacts

    def compile(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None: ...


_offline_compiler: OfflineCompiler | None = None

# Unlike the offline compiler it is one thread's, since calls on the others go on meanwhile.
_trace = contextvars.ContextVar[OfflineCompiler | None]("fusedops_trace", default=None)


def offline_compiler() -> OfflineCompiler | None:
    return _trace.get() or _offline_compiler


@contextlib.contextmanager
def tracing(trace: OfflineCompiler) -> Iterator[None]:
    token = _trace.set(trace)
    try:
        yield
    finally:
        _trace.reset(token)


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
    if tensor.is_meta and (compiler := offline_compiler()):
        return compiler.facts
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
    if first.is_meta and (trace := _trace.get()):
        trace.compile(kernel, grid, *args, **options)
    elif first.is_meta and _offline_compiler is not None:
        options.pop("makes_descriptors", None)
        _offline_compiler.compile(kernel, grid, *args, **options)
    elif first.is_cuda and not is_current(first):
        with torch.cuda.device(first.device):
            bound_launch(kernel, grid, options, first.device)(*args)
    else:
        bound_launch(kernel, grid, options, first.device)(*args)


def is_current(tensor: Tensor) -> bool:
    """Triton launches on the current GPU, wherever the tensors are."""
    return tensor.get_device() == torch._C._cuda_getDevice()


def bound_launch(
    kernel: Any, grid: tuple[int, ...], options: dict[str, Any], device: torch.device
) -> Callable[..., Any]:
    """It takes the kernel's other arguments. A GPU must be the current one by then."""
    makes_descriptors = options.pop("makes_descriptors", False)
    if not _is_gpu(device):
        from fusedops.runtime.interpreter import interpret

        return partial(interpret, kernel, grid, **options)
    run = partial(kernel.run, grid=grid, warmup=False, **options)
    if makes_descriptors:
        return lambda *args: contextvars.copy_context().run(_with_scratch, run, args)
    return run


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _with_scratch(run: Any, args: tuple[Any, ...]) -> None:
    """TMA descriptors are made in global memory. The allocator is set for this context alone."""
    import triton

    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    run(*args)


def product_options(config: Any) -> dict[str, int]:
    """Launch options for a pipelined product of up to 8 warps, from its config."""
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    options["makes_descriptors"] = getattr(config, "tma", False)
    if not getattr(config, "warp_specialize", False):  # which shares out the registers itself
        # Left to itself, ptxas may spill in order to fit one more program on an SM.
        options["maxnreg"] = 255
    return options
