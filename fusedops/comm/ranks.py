"""The ranks of a process group, and messages between their hosts. Nothing sent is a pickle."""

import json
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_MESSAGE_BYTES = 4096


class RankFailure(RuntimeError):
    """A rank died, came too late, or made another call than this one."""


def absent(rank: int, timeout: float) -> str:
    return f"rank {rank} has stopped, or did not arrive within about {timeout:g} s"


class Ranks:
    def __init__(self, group: Any) -> None:
        self.group: Any = group or (dist.group.WORLD if dist.is_available() else None)
        self.rank, self.size = 0, 1
        if self.group is not None:
            self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        if self.rank < 0:
            raise ValueError("this process is not a member of group")
        if self.size > 1:
            # Connections of our own: the group may be NCCL's, and a timeout closes gloo's.
            store: Any = self.group.get_group_store()  # type: ignore[union-attr]
            number = store.add(f"fusedops/connections/{self.rank}", 1)
            self.patience: float = store.timeout.total_seconds()
            self._gloo: Any = dist.ProcessGroupGloo(
                dist.PrefixStore(f"fusedops/{number}", store), self.rank, self.size, store.timeout
            )

    def close(self) -> None:
        self._gloo = None

    def gather(self, own: Tensor, timeout: float) -> list[Tensor]:
        """Every rank's contiguous CPU tensor of this size. Pairwise, to name a missing rank."""
        parts = [own if rank == self.rank else torch.empty_like(own) for rank in range(self.size)]
        peers = [rank for rank in range(self.size) if rank != self.rank]
        pending = []
        try:
            for peer in peers:
                pending.append((peer, self._gloo.recv([parts[peer]], peer, 0)))
                pending.append((peer, self._gloo.send([own], peer, 0)))
            for peer, work in pending:  # noqa: B007
                work.wait(timedelta(seconds=max(timeout, 0.001)))  # to gloo, 0 is forever
        except RuntimeError as error:
            raise RankFailure(absent(peer, timeout)) from error
        return parts

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's short JSON value. It waits as long as the process group would."""
        if self.size == 1:
            return [message]
        padded = bytearray(json.dumps(message).encode().ljust(_MESSAGE_BYTES))
        assert len(padded) == _MESSAGE_BYTES
        parts = self.gather(torch.frombuffer(padded, dtype=torch.uint8), self.patience)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def first_complaint(self, complaint: str | None) -> str | None:
        """Return the lowest rank's complaint on every rank, so that all take the same branch."""
        each = enumerate(self.exchange(complaint and complaint[:300]))
        return next((f"on rank {rank}, {text}" for rank, text in each if text), None)
