"""What a test can ask of the simulator while it runs."""

import contextlib
import ctypes
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpusim import native

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Launch:
    """One launch, and the bytes that it moved in each allocation, by the allocation's address."""

    kernel: str
    grid: tuple[int, int, int]
    loaded: Counter[int]
    stored: Counter[int]  # atomics count here

    def loaded_from(self, tensor: "Tensor") -> int:
        return self.loaded[tensor.untyped_storage().data_ptr()]

    def stored_to(self, tensor: "Tensor") -> int:
        return self.stored[tensor.untyped_storage().data_ptr()]


_open_counts: list[list[Launch]] = []


@contextlib.contextmanager
def count_launches() -> Iterator[list[Launch]]:
    """The kernels that run in the block, graph replays included. The list is filled at its end."""
    _hand_out_log()
    native.call("set_logging", True)
    _open_counts.append([])
    try:
        yield _open_counts[-1]
    finally:
        _hand_out_log()
        _open_counts.pop()
        native.call("set_logging", bool(_open_counts))


def _hand_out_log() -> None:
    log = ctypes.c_char_p()
    native.call("take_log", ctypes.byref(log))
    for kernel, grid, traffic in map(json.loads, (log.value or b"").splitlines()):
        loaded = Counter({address: nbytes for address, nbytes, _ in traffic})
        stored = Counter({address: nbytes for address, _, nbytes in traffic})
        for launches in _open_counts:
            launches.append(Launch(kernel, tuple(grid), loaded, stored))


@contextlib.contextmanager
def interleaved(seed: int, max_resident: int | None = None) -> Iterator[None]:
    """Start programs in a random order, and switch between them and their warps at random.

    At most `max_resident` programs of a launch run at once, and never more than the card holds.
    """
    if seed < 0 or (max_resident is not None and max_resident < 1):
        raise ValueError("seed must be at least 0, and max_resident at least 1")
    native.call("set_schedule", seed, max_resident or 0)
    try:
        yield
    finally:
        native.call("set_schedule", native.default_seed(), 0)


@contextlib.contextmanager
def concurrent_streams() -> Iterator[None]:
    """Queue the block's kernels, and at its end run all the streams at the same time.

    Kernels that wait for one another can then stand for several GPUs in one process.
    """
    native.call("begin_concurrent_streams")
    try:
        yield
    finally:
        native.call("end_concurrent_streams")


@contextlib.contextmanager
def omitting(opcode: str) -> Iterator[None]:
    """Plant a fault: kernels skip the instructions that begin with `opcode`, as "bar.sync"."""
    native.call("omit", opcode.encode())
    try:
        yield
    finally:
        native.call("omit", b"")
