"""The TP group: the collectives that tensor-parallel ranks run together.

Every rank gets bit-equal logits, so all of them schedule and sample alike with no driver rank.
"""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from fusedops.checkpoints.sharding import Shard
from fusedops.comm.ops import Communicator, all_reduce_rms_norm, link_of


def join_ranks(world_size: int, device: torch.device) -> tuple[Shard, torch.device]:
    """Return this rank's shard and device, starting the process group if the script has not."""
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


class TpGroup:
    """The ranks that share one model, and the collectives between them."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.shard = Shard(comm.rank, comm.world_size)
        self._link = link_of(comm)
        self._comm_stream: torch.cuda.Stream | None = None
        # While two micro-batches overlap: an event for each partial sum that awaits its AllReduce.
        self._ready: deque[torch.cuda.Event] | None = None

    def minimum(self, value: int) -> int:
        """Return the smallest of the ranks' values."""
        return min(self._link.ranks.exchange(value))

    def first_error(self, error: str | None) -> str | None:
        """Return the lowest rank's error on every rank, so that all take the same branch."""
        return self._link.ranks.first_complaint(error)

    @property
    def failure_flag(self) -> Tensor:
        """The kernels' failure code for `check`. It is copied to the host with a step's tokens."""
        return self._link.failure

    def check(self, failure_code: int) -> None:
        """Raise if a rank has stopped or is out of step."""
        if failure_code or self._link.host_failure:
            self.comm.check()

    def check_same(self, what: str, value: object) -> None:
        """Raise unless all ranks have the same value, or they would add up unrelated sums."""
        digests = self._link.ranks.exchange(hashlib.sha256(repr(value).encode()).hexdigest())
        for rank, digest in enumerate(digests):
            if digest != digests[0]:
                raise ValueError(f"rank {rank} has other {what} than rank 0, expected the same")

    def partial_sum_buffer(self, num_tokens: int) -> Tensor | None:
        """The peer buffer for a row-parallel GEMM's output. Micro-batches can't share it."""
        return self.comm.buffer(num_tokens) if self._ready is None else None

    def record_partial_sum(self) -> None:
        """Mark the point on the compute stream that the next AllReduce has to wait for."""
        if self._ready is not None and self._comm_stream is not None:
            self._ready.append(torch.cuda.current_stream().record_event())

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, as the fused kernel's residual: it needs no second collective."""
        with self._on_comm_stream() as outputs:
            zeros, ones = torch.zeros_like(x), x.new_ones(x.shape[1])
            _, total = all_reduce_rms_norm(x, zeros, ones, self.comm)
            outputs.append(total)
        return total

    def all_reduce_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Run the fused AllReduce + RMSNorm. Two-shot leaves the residual sharded by token."""
        is_sharded = self._link.resolve("auto", len(x)) == "two_shot"
        with self._on_comm_stream() as outputs:
            residual = torch.zeros_like(x) if residual is None else residual
            y, residual = all_reduce_rms_norm(
                x, residual, weight, self.comm, eps, sharded_residual=is_sharded
            )
            outputs.append(y)
        return y, residual

    def all_gather_columns(self, part: Tensor) -> Tensor:
        """Concatenate every rank's [T, N] into [T, world_size * N]."""
        if not len(part):
            return part.repeat(1, self.comm.world_size)
        if part.is_cpu:
            self.comm.check()
            return torch.cat(self._link.ranks.gather(part, self._link.timeout), dim=1)
        parts = part.new_empty(self.comm.world_size, *part.shape)
        # torch 2.13 renamed it.
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(parts.flatten(0, 1), part)
        return parts.transpose(0, 1).flatten(1)

    @contextlib.contextmanager
    def overlapping(self) -> Iterator[None]:
        """Run each AllReduce on a second stream, waiting only for its own micro-batch's GEMM."""
        if self._comm_stream is None and self.comm.device.type == "cuda":
            # High priority, so that it takes SMs as the other micro-batch's tiles finish.
            self._comm_stream = torch.cuda.Stream(self.comm.device, priority=-1)
        self._ready = deque()
        try:
            yield
        finally:
            self._ready = None

    @contextlib.contextmanager
    def _on_comm_stream(self) -> Iterator[list[Tensor]]:
        """Yield a list, for the new tensors that the compute stream goes on to read."""
        outputs: list[Tensor] = []
        if not self._ready or self._comm_stream is None:
            yield outputs
            return
        compute_stream = torch.cuda.current_stream()
        self._comm_stream.wait_event(self._ready.popleft())
        with torch.cuda.stream(self._comm_stream):
            yield outputs
        compute_stream.wait_stream(self._comm_stream)
        for tensor in outputs:
            tensor.record_stream(compute_stream)
