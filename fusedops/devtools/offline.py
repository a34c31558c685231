"""Compiles whatever ops would launch, for a named GPU, on a machine that has none."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from triton.backends.compiler import GPUTarget

from fusedops.devtools.binary import REGISTERS_PER_SM, Binary
from fusedops.runtime import compat
from fusedops.runtime.checks import check_choice
from fusedops.runtime.compiler import compile_kernel
from fusedops.runtime.devices import GRID_LIMITS, KNOWN_DEVICES, DeviceFacts
from fusedops.runtime.launch import Grid, send_meta_launches_to

_TMEM_COLUMNS = 512
_MAX_THREADS = 1024


@contextlib.contextmanager
def compile_for(arch: str | DeviceFacts) -> Iterator[list[Binary]]:
    """Inside the block, ops on meta tensors compile their kernels into the list, and run nothing.

    Each binary is the one that the same call would launch on that GPU.
    """
    if isinstance(arch, str):
        check_choice("arch", arch, KNOWN_DEVICES)
        arch = KNOWN_DEVICES[arch]
    compiler = Compiler(arch)
    with send_meta_launches_to(compiler):
        yield compiler.binaries


class Compiler:
    """A `LaunchSink` that compiles each launch for one GPU."""

    def __init__(self, facts: DeviceFacts) -> None:
        self.facts = facts
        self.binaries: list[Binary] = []

    @contextlib.contextmanager
    def as_tritons_target(self) -> Iterator[None]:
        previous = compat.swap_triton_driver(_StandInDriver(self.facts))
        try:
            yield
        finally:
            compat.swap_triton_driver(previous)

    def take(self, kernel: Any, grid: Grid, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        with self.as_tritons_target():
            compiled = compile_kernel(kernel, args, options)
        binary = Binary(self.facts, compiled, math.prod(grid), _tile_rows(args, options))
        _check_limits(binary, grid)
        self.binaries.append(binary)


class LimitExceeded(ValueError):
    """A kernel compiles, but the card would refuse to load or launch it."""


def _check_limits(binary: Binary, grid: tuple[int, ...]) -> None:
    """What Triton and the driver check only once there is a card."""
    facts, metadata = binary.facts, binary.compiled.metadata
    threads = metadata.num_warps * metadata.target.warp_size
    needs = {
        "bytes of shared memory": (binary.shared_bytes, facts.shared_bytes),
        "columns of tensor memory": (getattr(metadata, "tmem_size", 0) or 0, _TMEM_COLUMNS),
        "threads": (threads, _MAX_THREADS),
    }
    for axis, size, most in zip("xyz", grid, GRID_LIMITS, strict=False):
        needs[f"programs along {axis}"] = size, most
    # A thread has at most 256, so only a large program can run out.
    if facts.is_nvidia and 256 * threads > REGISTERS_PER_SM:
        needs["registers"] = binary.registers_per_program, REGISTERS_PER_SM
    for resource, (needed, available) in needs.items():
        if needed > available:
            raise LimitExceeded(
                f"{binary.name} needs {needed} {resource}, and {facts.arch} has {available}"
            )


def _tile_rows(args: tuple[Any, ...], options: dict[str, Any]) -> int | None:
    for spec in args:
        for name in ("BLOCK_M", "BLOCK_ROWS"):
            if hasattr(spec, name):
                return getattr(spec, name).value
    return options.get("BLOCK_M") or options.get("BLOCK_ROWS") or options.get("BLOCK_TOKENS")


class _StandInDriver:
    """The little that Triton asks of a driver before it loads a binary."""

    def __init__(self, facts: DeviceFacts) -> None:
        self.facts = facts

    def get_current_target(self) -> GPUTarget:
        if self.facts.is_nvidia:
            return GPUTarget("cuda", self.facts.capability, 32)
        return GPUTarget("hip", self.facts.arch, 64)

    def get_current_device(self) -> str:
        # Triton keys each kernel's cache by this, so it must differ from any real device's.
        return f"offline {self.facts.arch}"

    def get_current_stream(self, device: str) -> int:
        return 0
