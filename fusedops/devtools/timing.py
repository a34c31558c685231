"""Times calls on the device: by graph replay, with a cold L2."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], Any]


class HostTimer:
    """By the wall clock: for work on the host, and for rehearsals."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls

    def seconds_per_call(self) -> float:
        start = time.perf_counter()
        for call in self.calls:
            call()
        return (time.perf_counter() - start) / len(self.calls)


class GraphTimer:
    def __init__(self, calls: Sequence[Call]) -> None:
        # The graph holds only addresses, so the calls must keep their tensors alive.
        self.calls = calls
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            calls[0]()
            # A sync inside a capture spoils the stream, and hides its cause. Here it just raises.
            torch.cuda.set_sync_debug_mode("error")
            try:
                for call in calls:
                    call()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            with torch.cuda.graph(self.graph, stream=stream):
                # Kept, so that each call writes memory of its own.
                self.results = [call() for call in calls]
        torch.cuda.current_stream().wait_stream(stream)
        l2_bytes = torch.cuda.get_device_properties().L2_cache_size
        self.filler = torch.zeros(l2_bytes, dtype=torch.float32, device="cuda")

    def seconds_per_call(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Flushed by reading, which leaves no dirty lines for the timed work to write back. It also
        # keeps the GPU busy while the host launches the graph.
        self.filler.sum()
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(self.calls)


def timer_for(calls: Sequence[Call], device: torch.device) -> GraphTimer | HostTimer:
    return GraphTimer(calls) if device.type == "cuda" else HostTimer(calls)


def median_seconds(calls: Sequence[Call], device: torch.device) -> float:
    timer = timer_for(calls, device)
    rounds = 15 if device.type == "cuda" else 1
    return statistics.median(timer.seconds_per_call() for _ in range(rounds))
