"""`torch.cuda.CUDAGraph` on the simulated device. The recording itself is in driver/machine.cpp."""

import ctypes
import traceback
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from gpusim import native


def current_stream_id() -> int:
    return torch.accelerator.current_stream().stream_id


class CUDAGraph:
    capturing: ClassVar["CUDAGraph | None"] = None
    alive: ClassVar[weakref.WeakSet["CUDAGraph"]] = weakref.WeakSet()

    def __init__(self, keep_graph: bool = False) -> None:
        self._handle = ctypes.c_void_p()
        self._pool = (0, id(self))
        self.collectives: list[Any] = []  # as C callbacks, which must outlive the recording
        CUDAGraph.alive.add(self)

    def capture_begin(self, pool: tuple[int, int] | None = None, **_: Any) -> None:
        native.call("begin_capture", current_stream_id())
        CUDAGraph.capturing, self._pool = self, pool or self._pool

    def capture_end(self) -> None:
        CUDAGraph.capturing = None
        native.call("end_capture", ctypes.byref(self._handle))
        self._destroy = weakref.finalize(self, native.call, "destroy_graph", self._handle)

    def replay(self) -> None:
        if not self._handle:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        native.call("replay", self._handle, current_stream_id())

    def reset(self) -> None:
        if self._handle:
            self._destroy()
        self._handle = ctypes.c_void_p()
        self.collectives.clear()

    def pool(self) -> tuple[int, int]:
        return self._pool

    def record_collective(self, run: Callable[[], Any]) -> None:
        def has_failed() -> int:
            try:
                run()
            except Exception:  # which can't pass through C
                traceback.print_exc()
                return True
            return False

        self.collectives.append(ctypes.CFUNCTYPE(ctypes.c_int)(has_failed))
        native.call("submit", current_stream_id(), self.collectives[-1])
