"""The launch cache, which finds a launch's compiled kernel faster than `kernel[grid](...)` does.

Its key is Triton's own specialisation of the arguments: dtypes, alignments and constants. No size
is in it, so a new token count finds the entry that the last one left. It holds no tensor.
"""

import contextvars
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops.runtime import compat
from fusedops.runtime.compiler import compile_kernel


class LaunchCache:
    """One kernel's binaries on one GPU, which must be the current one."""

    def __init__(self, kernel: Any, gpu: int) -> None:
        self.kernel, self.gpu = kernel, gpu
        self.bind = compat.argument_binder(kernel, gpu)
        self.launchers: dict[Hashable, Callable[..., None]] = {}

    def launch(self, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        values, specialisation, compile_options = self.bind(*args, **options)
        key = (*specialisation, *compile_options.items())
        launcher = self.launchers.get(key)
        if launcher is None:
            launcher = self.launchers[key] = _load(compile_kernel(self.kernel, args, options))
        launcher((*grid, 1, 1)[:3], compat.current_raw_stream(self.gpu), values.values())


class _ThreadState(threading.local):
    has_context = False


_thread = _ThreadState()
# By the kernel's id, which is quicker to hash. Each entry keeps its kernel, and so that id, alive.
_CACHES: dict[tuple[int, int], LaunchCache] = {}


def launch_on_gpu(
    gpu: int, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    if compat.current_gpu() != gpu:
        # Triton launches on the current GPU, wherever the tensors are.
        with torch.cuda.device(gpu):
            return launch_on_gpu(gpu, kernel, grid, args, options)
    if not _thread.has_context:
        # Triton encodes TMA descriptors before it binds a CUDA context. This call binds one.
        torch.cuda.is_current_stream_capturing()
        _thread.has_context = True
    cache = _CACHES.get((id(kernel), gpu))
    if cache is None:
        cache = _CACHES[id(kernel), gpu] = LaunchCache(kernel, gpu)
    cache.launch(grid, args, options)


def _load(compiled: Any) -> Callable[..., None]:
    launcher = compat.direct_launcher(compiled)
    needs_scratch = getattr(compiled.metadata, "global_scratch_size", 0)
    return partial(_launch_with_scratch, launcher) if needs_scratch else launcher


def _launch_with_scratch(launcher: Callable[..., None], *args: Any) -> None:
    """TMA descriptors are made in global memory. The allocator is set for this launch alone."""
    import triton

    context = contextvars.copy_context()
    context.run(triton.set_allocator, _allocate_scratch)
    context.run(launcher, *args)


def _allocate_scratch(size: int, alignment: int, stream: int) -> Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")
