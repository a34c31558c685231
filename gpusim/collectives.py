"""NCCL and symmetric memory between processes, by way of gloo and shared mappings."""

import functools
import mmap
import os
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpusim.graphs import CUDAGraph

_COLLECTIVES = (
    *("allreduce_", "allgather_", "_allgather_base_", "reduce_scatter_", "_reduce_scatter_base_"),
    *("broadcast_", "alltoall_base_", "barrier"),
)
_LIBRARY = torch.library.Library("c10d", "IMPL")
_C10D: Any = torch._C._distributed_c10d
# By its address, the file behind each symmetric allocation of this process.
_FILES: dict[int, int] = {}


def install() -> None:
    module: Any = dist
    for name in _COLLECTIVES:
        collective = getattr(torch.ops.c10d, name).default
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            _LIBRARY.impl(
                name, functools.partial(_on_host, collective), "CUDA", allow_override=True
            )
    for name in ("init_process_group", "new_group"):
        setattr(module, name, _with_gloo_for_nccl(getattr(dist, name)))
    module.destroy_process_group = _refusing_to_hang(dist.destroy_process_group)
    _C10D._SymmetricMemory = SymmetricMemory


def _on_host(collective: Any, *args: Any) -> Any:
    host_args = tree_map_only(Tensor, torch.ops.gpusim.host_view, args)

    def run() -> None:
        result = collective(*host_args)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()

    if CUDAGraph.capturing is None:
        run()
    else:
        CUDAGraph.capturing.record_collective(run)
    done: Any = torch.futures.Future()
    done.set_result(args[0])
    work = _C10D._create_work_from_future(done).boxed()
    return (args[0], work) if len(collective._schema.returns) == 2 else work


def _with_gloo_for_nccl(make_group: Callable[..., Any]) -> Callable[..., Any]:
    def replaced(value: Any) -> Any:
        return (
            value.replace("nccl", "gloo") if isinstance(value, str) and "/" not in value else value
        )

    @functools.wraps(make_group)
    def wrapper(*args: Any, **options: Any) -> Any:
        return make_group(*map(replaced, args), **{k: replaced(v) for k, v in options.items()})

    return wrapper


def _refusing_to_hang(destroy: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(destroy)
    def wrapper(*args: Any, **options: Any) -> None:
        if any(graph.collectives for graph in CUDAGraph.alive):
            raise RuntimeError(
                "deadlock: NCCL waits to destroy its communicator until every CUDA graph that "
                "holds one of its calls is gone"
            )
        destroy(*args, **options)

    return wrapper


@dataclass
class SymmetricMemory:
    """The part of torch's `_SymmetricMemory` that maps each rank's buffer into every process."""

    buffers: list[Tensor]
    multicast_ptr: int = 0

    @staticmethod
    def empty_strided_p2p(
        size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        like = torch.empty_strided(size, stride, dtype=dtype, device="meta")
        file = os.memfd_create("gpusim")
        os.ftruncate(file, like.untyped_storage().nbytes())
        with torch.cuda.device(device):
            memory = _mapped(file).fill_(0xFF)
        _FILES[memory.data_ptr()] = file
        weakref.finalize(memory.untyped_storage(), os.close, file)
        return memory.view(dtype).as_strided(size, stride)

    @staticmethod
    def rendezvous(tensor: Tensor, group_name: str) -> "SymmetricMemory":
        group = _C10D._resolve_process_group(group_name)
        own = torch.tensor([os.getpid(), _FILES[tensor.data_ptr()]], device="cpu")
        places = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(places, own, group)
        buffers = []
        for process, number in (place.tolist() for place in places):
            with (
                open(f"/proc/{process}/fd/{number}", "r+b") as file,
                torch.cuda.device(tensor.device),
            ):
                buffers.append(_mapped(file.fileno()))
        # No rank may close its file before the others have opened it.
        dist.all_reduce(own, group=group)
        return SymmetricMemory(buffers)

    def get_buffer(self, rank: int, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.buffers[rank].view(dtype)[: torch.Size(size).numel()].view(size)


def _mapped(file: int) -> Tensor:
    return torch.ops.gpusim.peer_view(torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8))
