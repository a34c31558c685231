"""What tensor-parallel ranks do together.

Every rank gets the same logits to the bit, and so schedules and samples alike with no leader.
"""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedops.comm.ops import Communicator, all_reduce_rms_norm
from fusedops.engine.sharding import Shard


def join_ranks(world_size: int, device: torch.device) -> tuple[Shard, torch.device]:
    """This rank, and its device. It starts the process group, if the script has not."""
    if world_size == 1:
        return Shard(), device
    launched = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
    if int(launched) != world_size:
        raise ValueError(
            f"tensor_parallel_size is {world_size}, and {launched} ranks are running: "
            f"start the script with torchrun --nproc-per-node {world_size}"
        )
    if device.type == "cuda":
        if device.index is None:
            index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
            if index >= torch.cuda.device_count():
                raise ValueError(
                    f"tensor_parallel_size is {world_size}, and this machine has "
                    f"{torch.cuda.device_count()} GPUs"
                )
            device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return Shard(dist.get_rank(), world_size), device


class Team:
    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.shard = Shard(comm.rank, comm.world_size)
        self._side_stream: Any = None
        # While two halves overlap: when each partial sum that awaits its norm will be ready.
        self._ready: deque[Any] | None = None

    def least(self, value: int) -> int:
        return min(self.comm._link.ranks.exchange(value))

    def first_complaint(self, complaint: str | None) -> str | None:
        return self.comm._link.ranks.first_complaint(complaint)

    @property
    def failure(self) -> Tensor:
        """For `check`. It travels to the host with a step's tokens."""
        return self.comm._link.failure

    def check(self, failure: int) -> None:
        if failure or self.comm._link.host_failure:
            self.comm.check()

    def check_alike(self, what: str, value: Any) -> None:
        """Ranks that differed would each compute on a part of the other's tokens."""
        digests = self.comm._link.ranks.exchange(hashlib.sha256(repr(value).encode()).hexdigest())
        for rank, digest in enumerate(digests):
            if digest != digests[0]:
                raise ValueError(f"rank {rank} has other {what} than rank 0, expected the same")

    def target(self, tokens: int) -> Tensor | None:
        """Where a block should write its partial sums. Two halves can't share the one buffer."""
        return self.comm.buffer(tokens) if self._ready is None else None

    def produced(self) -> None:
        if self._ready is not None and self._side_stream is not None:
            self._ready.append(torch.cuda.current_stream().record_event())

    def reduce_norm(
        self, x: Tensor, residual: Tensor | None, gain: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        is_sharded = self.comm._link.resolve("auto", len(x)) == "two_shot"
        with self._beside_the_other_half() as reader:
            residual = torch.zeros_like(x) if residual is None else residual
            y, residual = all_reduce_rms_norm(
                x, residual, gain, self.comm, eps, sharded_residual=is_sharded
            )
        if reader is not None:
            y.record_stream(reader)
        return y, residual

    def gather_columns(self, part: Tensor) -> Tensor:
        if not len(part):
            return part.repeat(1, self.comm.world_size)
        if part.is_cpu:
            self.comm.check()
            return torch.cat(self.comm._link.ranks.gather(part, self.comm._link.timeout), dim=1)
        parts = part.new_empty(self.comm.world_size, *part.shape)
        # torch 2.13 renamed it.
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(parts.flatten(0, 1), part)
        return parts.transpose(0, 1).flatten(1)

    @contextlib.contextmanager
    def overlapping(self) -> Iterator[None]:
        """Two halves take turns, and each exchange waits for its own half's product alone."""
        if self._side_stream is None and self.comm.device.type == "cuda":
            # Urgent, so that it takes SMs as the other half's tiles finish.
            self._side_stream = torch.cuda.Stream(self.comm.device, priority=-1)
        self._ready = deque()
        try:
            yield
        finally:
            self._ready = None

    @contextlib.contextmanager
    def _beside_the_other_half(self) -> Iterator[Any]:
        if not self._ready:
            yield None
            return
        main = torch.cuda.current_stream()
        self._side_stream.wait_event(self._ready.popleft())
        with torch.cuda.stream(self._side_stream):
            yield main
        main.wait_stream(self._side_stream)
