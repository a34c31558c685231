"""Memory that every rank can address, and what lies where in it."""

import mmap
import os
import socket
import uuid
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.comm.configs import MAX_PROGRAMS, MAX_RANKS
from fusedops.comm.peer_atomics import why_no_peer_atomics
from fusedops.comm.ranks import Ranks
from fusedops.runtime import compat
from fusedops.runtime.sizes import ceil_div

FLAG_BYTES = 2 * MAX_PROGRAMS * MAX_RANKS * 8


class NoPeerMemory(Exception):
    """The ranks can't safely use one another's memory. All raise it, with the same reason."""


class Regions(NamedTuple):
    """AllReduce's views of each rank's memory."""

    flags: tuple[Tensor, ...]  # int64 [2, programs, ranks]
    inputs: tuple[Tensor, ...]  # the partial sums that two-shot reads
    # One-shot's two buffers. Two-shot's results, which may be fp32, use the same bytes: a peer
    # writes them only after a barrier, which no rank reaches before its last call is over.
    scratch: dict[torch.dtype, tuple[Tensor, ...]]
    multicast: tuple[int, int] | None  # addresses of `inputs` and `scratch` on all ranks at once


def bytes_needed(values: int, dtype: torch.dtype) -> int:
    return FLAG_BYTES + 3 * region_bytes(values, dtype)


def regions_of(memories: list[Tensor], dtype: torch.dtype, multicast: int = 0) -> Regions:
    scratch_start = FLAG_BYTES + (len(memories[0]) - FLAG_BYTES) // 3

    def views(start: int, end: int | None, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return tuple(memory[start:end].view(dtype) for memory in memories)

    return Regions(
        views(0, FLAG_BYTES, torch.int64),
        views(FLAG_BYTES, scratch_start, dtype),
        {each: views(scratch_start, None, each) for each in (dtype, torch.float32)},
        (multicast + FLAG_BYTES, multicast + scratch_start) if multicast else None,
    )


def share_memory(ranks: Ranks, nbytes: int, device: torch.device) -> tuple[list[Tensor], int]:
    """Allocate and map every rank's bytes, which begin with zeroed flags. All ranks call it.

    It also returns their multicast address, or 0.
    """
    if ranks.size == 1:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        memory[:FLAG_BYTES] = 0
        return [memory], 0
    if ranks.size > MAX_RANKS:
        raise NoPeerMemory(f"there are {ranks.size} ranks, and the kernels take {MAX_RANKS}")
    if len(set(ranks.exchange(socket.gethostname()))) > 1:
        raise NoPeerMemory("the ranks are on several nodes")
    if device.type == "cuda":
        return _between_gpus(ranks, nbytes, device)
    return _between_processes(ranks, nbytes), 0


def region_bytes(values: int, dtype: torch.dtype) -> int:
    """The size of a region, rounded up so that the next is aligned."""
    return ceil_div(values * dtype.itemsize, 512) * 512


def _agree(ranks: Ranks, complaint: str | None) -> None:
    if reason := ranks.first_complaint(complaint):
        raise NoPeerMemory(reason)


def _between_processes(ranks: Ranks, nbytes: int) -> list[Tensor]:
    """Share CPU memory by memfd, which only its owner reaches and no crash leaves behind."""
    _agree(ranks, None if hasattr(os, "memfd_create") else "sharing memory needs Linux")
    name = f"fusedops-{uuid.uuid4().hex}"
    with open(os.memfd_create(name), "r+b") as own:
        os.fchmod(own.fileno(), 0o600)
        own.truncate(nbytes)
        places = ranks.exchange([f"/proc/{os.getpid()}/fd/{own.fileno()}", name])
        memories, complaint = [], None
        try:
            for path, expected in places:
                # In another container the same process id is someone else's.
                if expected not in os.readlink(path):
                    raise OSError(f"{path} is not that rank's memory")
                with open(path, "r+b") as file:
                    mapped = mmap.mmap(file.fileno(), nbytes)
                memories.append(torch.frombuffer(mapped, dtype=torch.uint8))
        except OSError as error:
            complaint = f"a peer's memory can't be opened ({error})"
        _agree(ranks, complaint)
    return memories


def _between_gpus(ranks: Ranks, nbytes: int, device: torch.device) -> tuple[list[Tensor], int]:
    _agree(ranks, why_no_peer_atomics(ranks, device))
    complaint = None
    try:
        own = compat.empty_symmetric(nbytes, device)
        own[:FLAG_BYTES] = 0
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        complaint = f"symmetric memory can't be allocated ({error})"
    # A rank that has failed would leave the others waiting in the rendezvous.
    _agree(ranks, complaint)
    try:
        handle = compat.rendezvous_symmetric(own, ranks.group)
        memories = [handle.get_buffer(r, (nbytes,), torch.uint8) for r in range(ranks.size)]
        memories[ranks.rank] = own  # which keeps the allocation and its mappings alive
    except RuntimeError as error:
        complaint = f"the GPUs can't map one another's memory ({error})"
    _agree(ranks, complaint)
    return memories, handle.multicast_ptr
