"""Launches a kernel: on a GPU, in the interpreter, or into a sink that compiles or records it."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from fusedops.runtime import compat
from fusedops.runtime.devices import INTERPRETER, DeviceFacts, query_gpu

Grid = tuple[int, ...]


class LaunchSink(Protocol):
    """Takes the launches that are made on meta tensors, as if they were for the GPU `facts`."""

    facts: DeviceFacts

    def take(
        self, kernel: Any, grid: Grid, args: tuple[Any, ...], options: dict[str, Any]
    ) -> None: ...


launch_sink = contextvars.ContextVar[LaunchSink | None]("fusedops_launch_sink", default=None)


@contextlib.contextmanager
def send_meta_launches_to(sink: LaunchSink) -> Iterator[None]:
    token = launch_sink.set(sink)
    try:
        yield
    finally:
        launch_sink.reset(token)


def device_facts(tensor: Tensor) -> DeviceFacts:
    """The GPU to choose tiles for."""
    if tensor.is_cuda:
        return query_gpu(tensor.get_device())
    if tensor.is_meta and (sink := launch_sink.get()):
        return sink.facts
    return INTERPRETER


def launch(kernel: Any, grid: Grid, *args: Any, **options: Any) -> None:
    """Run `kernel[grid](*args, **options)` where its first tensor lives.

    A tuple argument that mixes plain values with tuples of a pointer and its strides must end with
    None. Triton 3.6 otherwise loses a stride of 1 when the kernel passes the tuple on.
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
    if first.is_meta and (sink := launch_sink.get()):
        sink.take(kernel, grid, args, options)
    else:
        bind_launch(kernel, grid, options, first.device)(*args)


def bind_launch(
    kernel: Any, grid: Grid, options: dict[str, Any], device: torch.device
) -> Callable[..., None]:
    """A function that launches `kernel` on its positional arguments.

    Every call of it must bring the same dtypes, integers and pointer alignments.
    """
    if device.type == "cuda":
        return _GpuLaunch(kernel, grid, options, device.index)
    from fusedops.runtime.interpreter import interpret

    return partial(interpret, kernel, grid, **options)


def gemm_options(config: Any) -> dict[str, int]:
    """Launch options for a pipelined GEMM loop of up to 8 warps, from its config."""
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    if not getattr(config, "warp_specialize", False):  # which shares out the registers itself
        # Left to itself, ptxas may spill in order to fit one more program on an SM.
        options["maxnreg"] = 255
    return options


class _GpuLaunch:
    """A launch that looks up its compiled kernel once. `kernel[grid](...)` does so each time."""

    def __init__(self, kernel: Any, grid: Grid, options: dict[str, Any], gpu: int) -> None:
        self.kernel, self.grid, self.options, self.gpu = kernel, (*grid, 1, 1)[:3], options, gpu
        self._run: Callable[..., None] | None = None

    def __call__(self, *args: Any) -> None:
        if compat.current_gpu() != self.gpu:
            # Triton launches on the current GPU, wherever the tensors are.
            with torch.cuda.device(self.gpu):
                return self(*args)
        run = self._run or self._load(args)
        run(*args, *self._keyword_values, stream=compat.current_raw_stream(self.gpu))

    def _load(self, args: tuple[Any, ...]) -> Callable[..., None]:
        compiled = compat.compile_kernel(self.kernel, args, self.options)
        self._keyword_values = [self.options[name] for name in self.kernel.arg_names[len(args) :]]
        run = compiled[self.grid]
        if getattr(compiled.metadata, "global_scratch_size", 0):
            run = partial(_run_with_scratch, run)
        # For AMD, Triton also specialises on the size of each tensor's storage.
        self._run = run if query_gpu(self.gpu).is_nvidia else None
        return run


def _run_with_scratch(run: Callable[..., None], *args: Any, stream: int) -> None:
    """TMA descriptors are made in global memory. The allocator is set for this launch alone."""
    import triton

    context = contextvars.copy_context()
    context.run(triton.set_allocator, _allocate_scratch)
    context.run(run, *args, stream=stream)


def _allocate_scratch(size: int, alignment: int, stream: int) -> Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")
