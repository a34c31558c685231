"""Runs the command again as several ranks on this machine."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from fusedops.engine.placement import choose_device

# The errors that a command reports in one line, with no traceback.
USER_ERRORS = (ValueError, OSError, ImportError, MemoryError, FloatingPointError)


def run_on_ranks(work: Callable[[], None], world_size: int, device: str) -> None:
    """Run `work` on every rank. When one fails the others are ended, and its error is raised."""
    if world_size == 1 or "WORLD_SIZE" in os.environ:  # or torchrun has started them
        return work()
    chosen = choose_device(device)
    if chosen.type == "cuda" and (
        chosen.index is not None or world_size > torch.cuda.device_count()
    ):
        raise ValueError(
            f"tensor_parallel_size is {world_size}, and device {device!r} offers fewer GPUs: "
            "choose them with CUDA_VISIBLE_DEVICES"
        )
    errors = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (work, world_size, chosen.type, Path(folder, "store").as_uri(), errors)
        try:
            mp.spawn(_rank, arguments, world_size)
        except mp.ProcessExitedException as error:
            cause = f"rank {error.error_index} ended with {error.signal_name or error.exit_code}"
            is_killed = error.signal_name or errors.empty()
            raise ChildProcessError(cause if is_killed else errors.get()) from None


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _rank(
    rank: int, work: Callable[[], None], world_size: int, kind: str, store: str, errors: mp.Queue
) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    # The ranks are on one machine, so nothing listens beyond it.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, loopback)
    torch.set_num_threads(max(torch.get_num_threads() // world_size, 1))
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, store, rank=rank, world_size=world_size)
    try:
        work()
    except (*USER_ERRORS, RuntimeError) as error:
        errors.put(str(error)[:2000])
        sys.exit(1)
    dist.destroy_process_group()
