"""Zeroed counters, through which a launch's programs coordinate with no memset before it.

A kernel must leave its counters zero, and touch them only after its PDL wait. Launches that can
overlap never share any: each stream has its own, and so has each launch in a CUDA graph, which may
be replayed on any stream.
"""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fusedops.runtime import compat

MAX_COUNTERS = 4096
_BLOCK = 2**18  # counters that are allocated at once: 1 MiB
_ALIGNMENT = 4  # counters. Triton compiles anew for a pointer that isn't 16-byte aligned.


class _Reserve:
    """One GPU's counters. None is ever freed, since a graph may hold its address."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._num_left = 0  # of the last block
        self._of_stream: dict[int, Tensor] = {}

    def for_stream(self, gpu: int) -> Tensor:
        # A capture can't add a block, so the eager calls before it keep one half empty.
        if self._num_left < _BLOCK // 2:
            # torch.compile sends this thread's allocations to a pool that it later reuses.
            with ThreadPoolExecutor(1) as other_thread:
                self._blocks.append(other_thread.submit(_zeroed_block, gpu).result())
            self._num_left = _BLOCK
        stream = compat.current_raw_stream(gpu)
        if stream not in self._of_stream:
            self._of_stream[stream] = self._take(MAX_COUNTERS)
        return self._of_stream[stream]

    def for_graph(self, like: Tensor, count: int) -> Tensor:
        count += -count % _ALIGNMENT
        if count > self._num_left:
            return like.new_zeros(count, dtype=torch.int32)  # the graph gains a memset
        return self._take(count)

    def _take(self, count: int) -> Tensor:
        self._num_left -= count
        return self._blocks[-1][self._num_left : self._num_left + count]


_RESERVES = defaultdict[int, _Reserve](_Reserve)
_LOCK = threading.Lock()


def zeroed_counters(like: Tensor, count: int) -> Tensor:
    """At least `count` int32 zeros on `like`'s device, for the next launch."""
    if not like.is_cuda or count > MAX_COUNTERS:
        return like.new_zeros(count, dtype=torch.int32)
    gpu = like.get_device()
    if compat.current_gpu() != gpu:
        with torch.cuda.device(gpu):
            return zeroed_counters(like, count)
    with _LOCK:
        if torch.cuda.is_current_stream_capturing():
            return _RESERVES[gpu].for_graph(like, count)
        return _RESERVES[gpu].for_stream(gpu)


def _zeroed_block(gpu: int) -> Tensor:
    """Zeros that every stream can already see. The wait is for no other work."""
    stream = torch.cuda.Stream(gpu, priority=-1)
    with torch.cuda.stream(stream):
        block = torch.zeros(_BLOCK, dtype=torch.int32, device=stream.device)
    stream.record_event().synchronize()
    return block
