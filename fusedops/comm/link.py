"""A communicator's state. Ops find it by name, since a compiler may copy the tensors they take."""

import itertools
import warnings
import weakref
from dataclasses import dataclass

import torch

from fusedops.comm.configs import MAX_PROGRAMS, MAX_RANKS, prefers_one_shot
from fusedops.comm.memory import Regions
from fusedops.comm.ranks import Ranks, absent, out_of_step

_LINKS: weakref.WeakValueDictionary[str, "Link"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


@dataclass(eq=False)
class Link:
    ranks: Ranks
    max_tokens: int
    hidden: int
    dtype: torch.dtype
    device: torch.device
    timeout: float
    max_programs: int
    regions: Regions | None = None
    obstacle: str | None = None  # why there are no `regions`
    has_multimem: bool = False
    host_failure: str | None = None
    has_warned: bool = False

    def __post_init__(self) -> None:
        # On the device, so that a graph's replay goes on counting.
        self.rounds = torch.zeros(MAX_PROGRAMS, dtype=torch.int64, device=self.device)
        # 0, or 1 + the first rank that a kernel missed, + MAX_RANKS if it made another call.
        self.failure = torch.zeros(1, dtype=torch.int32, device=self.device)
        self.name = f"link {next(_NUMBERS)}"
        _LINKS[self.name] = self

    def resolve(self, algorithm: str, tokens: int, is_sharded: bool = False) -> str:
        """The algorithm that "auto" stands for, which is the same on every rank."""
        if algorithm != "auto":
            return algorithm
        if self.ranks.size == 1:
            return "collective"  # nothing to exchange
        if self.regions is None:
            if not self.has_warned:
                self.has_warned = True
                warnings.warn(f"fusedops uses torch's all_reduce: {self.obstacle}", stacklevel=2)
            return "collective"
        nbytes = tokens * self.hidden * self.dtype.itemsize
        is_small = not is_sharded and prefers_one_shot(nbytes, self.ranks.size)
        return "one_shot" if is_small else "two_shot"

    def fault(self) -> str | None:
        """Describe the first failure, or return None. It waits for the device."""
        if self.host_failure or not (code := int(self.failure)):
            return self.host_failure
        has_come, rank = divmod(code - 1, MAX_RANKS)
        return out_of_step(rank) if has_come else absent(rank, self.timeout)

    def close(self) -> None:
        _LINKS.pop(self.name, None)
        self.regions = None
        self.ranks.close()


def link_named(name: str) -> Link:
    if name not in _LINKS:
        raise ValueError("comm is closed, expected an open Communicator")
    return _LINKS[name]


def share_of(tokens: int, rank: int, world_size: int) -> slice:
    """A rank's tokens, as `torch.tensor_split` cuts them, with no branch to guard on."""
    start = sum((tokens + world_size - 1 - earlier) // world_size for earlier in range(rank))
    return slice(start, start + (tokens + world_size - 1 - rank) // world_size)
