"""Launches a kernel: on a GPU, in the interpreter, or into a sink that compiles it."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor

from fusedops.runtime.devices import INTERPRETER, DeviceFacts, query_gpu
from fusedops.runtime.launch_cache import launch_on_gpu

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
    if first.is_cuda:
        launch_on_gpu(first.get_device(), kernel, grid, args, options)
    elif first.is_meta and (sink := launch_sink.get()):
        sink.take(kernel, grid, args, options)
    else:
        from fusedops.runtime.interpreter import interpret

        interpret(kernel, grid, *args, **options)


def gemm_options(config: Any) -> dict[str, int]:
    """Launch options for a pipelined GEMM loop of up to 8 warps, from its config."""
    # Left to itself, ptxas may spill in order to fit one more program on an SM.
    return {"num_warps": config.num_warps, "num_stages": config.num_stages, "maxnreg": 255}
