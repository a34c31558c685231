"""Replays a decode step from fixed buffers: as a CUDA graph on a GPU."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fusedops.engine.team import Team
from fusedops.engine.transfer import Parcel
from fusedops.runtime.backends import runs_kernels
from fusedops.runtime.sizes import next_power_of_2

# It reads the buffer that it was made for, and returns the logits and the drawn tokens.
Forward = Callable[[], tuple[Tensor, Tensor]]
_MOST_ROWS = 512  # beyond this a step is long enough to hide its launches


def bucket_of(rows: int) -> int:
    """The size that a decode step is padded to; 0 if it runs eagerly."""
    if rows > _MOST_ROWS:
        return 0
    step = min(next_power_of_2(rows), 16 if rows <= 128 else 32)
    return rows + -rows % step


class Graphs:
    """A graph is captured when its shapes first come, and kept only if it matches the eager step.

    Without a GPU the same buffers are refilled, and the function is called again.
    """

    def __init__(self, device: torch.device, team: Team | None) -> None:
        self.device, self.team = device, team
        self.is_enabled = True
        self._replays: dict[Hashable, tuple[Tensor, Callable[[], Tensor]]] = {}
        self._pool: Any = None  # one for all, since they never run together
        self._stream: Any = None
        self._captured: list[torch.cuda.CUDAGraph] = []

    def close(self) -> None:
        """NCCL can't destroy a communicator while a graph holds one of its calls."""
        for graph in self._captured:
            graph.reset()
        self._captured.clear()
        self._replays.clear()

    def run(self, key: Hashable, parcel: Parcel, bind: Callable[[Tensor], Forward]) -> Tensor:
        """The drawn tokens, which the next run may overwrite."""
        key = key, parcel.shapes, runs_kernels(self.device)
        if key in self._replays:
            buffer, replay = self._replays[key]
            parcel.send(self.device, into=buffer)
            return replay()
        buffer = parcel.send(self.device)
        forward = bind(buffer)
        logits, tokens = forward()  # which also compiles the kernels
        if self.device.type != "cuda":
            self._replays[key] = buffer, lambda: forward()[1]
        elif runs_kernels(self.device):  # the references read lengths on the host
            try:
                self._replays[key] = buffer, self._capture(forward, logits)
            except RuntimeError as error:
                self.is_enabled = False
                warnings.warn(f"fusedops goes on without CUDA graphs: {error}", stacklevel=2)
        return tokens

    def _capture(self, forward: Forward, expected: Tensor) -> Callable[[], Tensor]:
        # torch's own capture stream is on whichever GPU captured first.
        self._stream = self._stream or torch.cuda.Stream(self.device)
        self._pool = self._pool if self._replays else torch.cuda.graph_pool_handle()
        graph, failure = torch.cuda.CUDAGraph(), None
        self._captured.append(graph)
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        try:
            # A failed capture doesn't restore the stream by itself.
            with torch.cuda.stream(torch.cuda.current_stream()), capture:
                logits, tokens = forward()
        except RuntimeError as error:
            failure = str(error)
        self._require(failure)
        # The step runs a second time, and writes the same keys to the same slots.
        logits.fill_(torch.nan)
        graph.replay()
        is_same = torch.allclose(logits, expected, 2**-6, 2**-6, equal_nan=True)
        self._require(None if is_same else "a replay gave other logits than the eager step")

        def replay() -> Tensor:
            graph.replay()
            return tokens

        return replay

    def _require(self, failure: str | None) -> None:
        """Ranks must all replay, or none."""
        if failure := self.team.first_complaint(failure) if self.team else failure:
            raise RuntimeError(failure)
