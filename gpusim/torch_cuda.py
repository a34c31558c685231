"""Supplies the functions behind `torch.cuda` that torch's CPU build leaves out."""

import ctypes
import itertools
import os
import uuid
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from gpusim import native
from gpusim.cards import Card
from gpusim.graphs import CUDAGraph

_C: Any = torch._C
# Benchmarks fill the L2 several times over, and the simulator has none to flush.
_L2_BYTES = 2**16


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._utils._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index))

    @property
    def cuda_stream(self) -> int:
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, **_: bool) -> "Event":
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def elapsed_time(self, end: torch.Event) -> float:
        """A constant, so that timing code can run and no figure can pass for a measurement."""
        return 1000.0


def install(card: Card) -> None:
    for name, function in _bindings(card).items():
        setattr(_C, name, function)
    cuda: Any = torch.cuda
    cuda._cudart = SimpleNamespace()  # torch only checks that it is there
    # Two functions, since dynamo keeps a handler for each.
    cuda._exchange_device = lambda index: _exchange_device(index)
    cuda._maybe_exchange_device = lambda index: _exchange_device(index)
    cuda._get_device_properties = partial(_properties, card)
    cuda.default_generators = (torch.default_generator,) * _num_gpus()
    cuda.device_count = _num_gpus  # torch's own would ask the real driver's NVML
    cuda.mem_get_info = cuda.memory.mem_get_info = lambda device=None: (
        card.memory_bytes - _memory_use()[0],
        card.memory_bytes,
    )
    cuda.Stream = cuda.streams.Stream = Stream
    cuda.Event = cuda.streams.Event = Event
    cuda.CUDAGraph = cuda.graphs.CUDAGraph = CUDAGraph
    cuda.graphs._graph_pool_handle = partial(next, zip(itertools.repeat(0), itertools.count(1)))
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: CUDAGraph.capturing is not None
    storage: Any = torch.UntypedStorage
    storage.__new__ = _new_storage
    _C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
    # Inductor's own launcher is part of the CUDA build, so it has to use Triton's.
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"


def _bindings(card: Card) -> dict[str, Callable[..., Any]]:
    def identity(stream: torch.Stream) -> tuple[int, int, int]:
        return stream.stream_id, stream.device_index, stream.device_type

    def memory_stats(device: int) -> dict[str, Any]:
        use = {"all": dict(zip(("current", "peak"), _memory_use(), strict=True))}
        return {"allocated_bytes": use, "reserved_bytes": use}

    def nothing(*_: Any) -> None:
        pass

    return {
        "_cuda_init": nothing,
        "_cuda_getDeviceCount": _num_gpus,
        "_cuda_getDevice": lambda: _C._accelerator_getDeviceIndex(),
        "_cuda_setDevice": _exchange_device,
        "_cuda_getArchFlags": lambda: f"sm_{card.major}{card.minor}",
        "_cuda_synchronize": lambda: _C._accelerator_synchronizeDevice(0),
        "_cuda_getCurrentStream": lambda index: identity(_C._accelerator_getStream(index)),
        "_cuda_getCurrentRawStream": lambda index: _C._accelerator_getStream(index).stream_id,
        "_cuda_getDefaultStream": lambda index: (0, *identity(Stream(index))[1:]),
        "_cuda_setStream": lambda **fields: _C._accelerator_setStream(Stream(**fields)),
        "_cuda_set_sync_debug_mode": _exchange_sync_debug_mode,
        "_cuda_get_sync_debug_mode": _sync_debug_mode,
        "_cuda_memoryStats": memory_stats,
        "_cuda_resetPeakMemoryStats": lambda device: _memory_use(resets_peak=True),
        "_cuda_emptyCache": nothing,
        "_cuda_sleep": nothing,
        "_host_emptyCache": nothing,
        "_cuda_clearCublasWorkspaces": nothing,
    }


def _num_gpus() -> int:
    return int(os.environ["GPUSIM_GPUS"])


def _exchange_device(index: int) -> int:
    return _C._accelerator_exchangeDevice(index) if index >= 0 else -1


def _new_storage(cls: type, *args: Any, device: Any = None, **options: Any) -> Any:
    """torch's own constructor knows the cuda allocator only in the CUDA build."""
    if device is None or torch.device(device).type != "cuda":
        return _C.StorageBase.__new__(cls, *args, device=device, **options)
    return torch.empty(*args or [0], dtype=torch.uint8, device=device).untyped_storage()


def _exchange_sync_debug_mode(mode: int) -> int:
    return native.device().gpusim_exchange_sync_debug_mode(ctypes.c_int64(mode))


def _sync_debug_mode() -> int:
    _exchange_sync_debug_mode(mode := _exchange_sync_debug_mode(0))
    return mode


def _memory_use(resets_peak: bool = False) -> tuple[int, ...]:
    """The bytes allocated now, and at most."""
    use = (ctypes.c_int64 * 2)()
    native.call("memory_use", use, resets_peak)
    return tuple(use)


def _properties(card: Card, index: int) -> SimpleNamespace:
    return SimpleNamespace(
        name=card.name,
        gcnArchName=card.name,
        uuid=uuid.UUID(int=index),
        major=card.major,
        minor=card.minor,
        multi_processor_count=card.num_sms,
        total_memory=card.memory_bytes,
        L2_cache_size=_L2_BYTES,
        shared_memory_per_block=48 * 2**10,
        shared_memory_per_block_optin=card.shared_bytes_per_block,
        shared_memory_per_multiprocessor=card.shared_bytes_per_sm,
        max_threads_per_multi_processor=card.threads_per_sm,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=32,
    )
