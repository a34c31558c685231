"""Captures and replays decode steps as CUDA graphs."""

import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops.engine.parallel.group import TpGroup
from fusedops.engine.running.staging import StagingBuffer
from fusedops.runtime.backends import runs_kernels
from fusedops.runtime.sizes import next_power_of_2

# A step bound to its input buffer. It returns the logits and the sampled tokens.
Forward = Callable[[], tuple[Tensor, Tensor]]
_MAX_ROWS = 512  # beyond this a step is long enough to hide its launches


def bucket_of(rows: int) -> int:
    """Return the batch size that a decode step is padded to, or 0 if it runs eagerly."""
    if rows > _MAX_ROWS:
        return 0
    step = min(next_power_of_2(rows), 16 if rows <= 128 else 32)
    return rows + -rows % step


class DecodeGraphs:
    """Cache of CUDA graphs, keyed by a step's shapes.

    A graph is captured when its shapes first come, and kept only if it matches the eager step.
    Without a GPU the same buffers are refilled, and the function is called again.
    """

    def __init__(self, device: torch.device, tp_group: TpGroup | None) -> None:
        self.device, self.tp_group = device, tp_group
        self.is_enabled = True
        self._replays: dict[Hashable, tuple[Tensor, Callable[[], Tensor]]] = {}
        self._pool: Any = None  # one for all, since they never run together
        self._stream: Any = None
        self._captured: list[torch.cuda.CUDAGraph] = []

    def close(self) -> None:
        """Free the graphs. NCCL can't destroy a communicator while one holds its calls."""
        for graph in self._captured:
            graph.reset()
        self._captured.clear()
        self._replays.clear()

    def run(
        self,
        key: Hashable,
        staged: StagingBuffer,
        bind: Callable[[Tensor], Forward],
        make_trial: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Run a step and return its sampled tokens, which the next run may overwrite.

        Checking a new graph runs the step twice. A step that updates states in place can't bear
        that, so `make_trial` rewrites its input buffer into that of a step that leaves them alone.
        """
        key = key, staged.shapes, runs_kernels(self.device)
        if key in self._replays:
            buffer, replay = self._replays[key]
            staged.send(self.device, into=buffer)
            return replay()
        buffer = staged.send(self.device)
        forward = bind(buffer)
        if self.device.type != "cuda":
            self._replays[key] = buffer, lambda: forward()[1]
            return forward()[1]
        if not runs_kernels(self.device):  # the references read lengths on the host
            return forward()[1]
        prepare = partial(make_trial, buffer) if make_trial else lambda: None
        prepare()
        logits, tokens = forward()  # which also compiles the kernels
        prepare()
        try:
            self._replays[key] = buffer, self._capture(forward, logits)
        except RuntimeError as error:
            self.is_enabled = False
            warnings.warn(f"fusedops goes on without CUDA graphs: {error}", stacklevel=2)
        if make_trial is None:
            return tokens
        staged.send(self.device, into=buffer)
        return self._replays[key][1]() if key in self._replays else forward()[1]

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
        self._raise_on_any_rank(failure)
        # The step runs a second time, and writes the same KV to the same slots.
        logits.fill_(torch.nan)
        graph.replay()
        is_same = torch.allclose(logits, expected, 2**-6, 2**-6, equal_nan=True)
        self._raise_on_any_rank(
            None if is_same else "a replay gave other logits than the eager step"
        )

        def replay() -> Tensor:
            graph.replay()
            return tokens

        return replay

    def _raise_on_any_rank(self, failure: str | None) -> None:
        """Raise on every rank if any has failed, since all must replay or none."""
        if failure := self.tp_group.first_error(failure) if self.tp_group else failure:
            raise RuntimeError(failure)
