"""A communicator's state. Ops find it by name, since a compiler may copy the tensors they take."""

import itertools
import warnings
import weakref
import zlib
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch

from fusedops.comm.configs import MAX_PROGRAMS, MAX_RANKS, POLLS_PER_SECOND, prefers_one_shot
from fusedops.comm.memory import Regions
from fusedops.comm.ranks import RankFailure, Ranks, absent
from fusedops.runtime import compat

_LINKS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()

Layout = TypeVar("Layout")


@dataclass(eq=False)
class Link(Generic[Layout]):
    """What every kind of communicator has: the ranks, their memory, and the first failure."""

    MUST_AGREE: ClassVar[str]  # what ranks must have in common in a call, for the error

    ranks: Ranks
    max_tokens: int
    hidden: int
    dtype: torch.dtype
    device: torch.device
    timeout: float
    max_programs: int
    regions: Layout | None = None
    obstacle: str | None = None  # why there are no `regions`
    host_failure: str | None = None
    has_warned: bool = False

    def __post_init__(self) -> None:
        # On the device, so that a graph's replay goes on counting.
        self.rounds = torch.zeros(MAX_PROGRAMS, dtype=torch.int64, device=self.device)
        # 0, or 1 + the first rank that a kernel missed, + MAX_RANKS if it made another call.
        self.failure = torch.zeros(1, dtype=torch.int32, device=self.device)
        # Kernels also store it in the host's memory, where it is read with no wait for the device.
        is_gpu = self.device.type == "cuda"
        self.failure_on_host = torch.zeros(
            1, dtype=torch.int32, device="cpu" if is_gpu else self.device, pin_memory=is_gpu
        )
        self._stream: torch.cuda.Stream | None = None  # of the last call
        self.name = f"link {next(_NUMBERS)}"
        _LINKS[self.name] = self

    @classmethod
    def named(cls, name: str) -> Self:
        if name not in _LINKS:
            raise ValueError("comm is closed, expected an open one")
        return _LINKS[name]

    @property
    def max_polls(self) -> int:
        """The timeout, as a kernel counts it."""
        polls = self.timeout * POLLS_PER_SECOND["cpu" if self.device.type == "cpu" else "cuda"]
        return int(min(polls + 1, 2**62))

    def warn_of_fallback(self, collective: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"fusedops uses torch's {collective}: {self.obstacle}", stacklevel=3)

    def out_of_step(self, rank: int) -> str:
        return f"rank {rank} made another call: its {self.MUST_AGREE} or its options differ"

    def meet(self, call: object, timeout: float | None = None) -> None:
        """Check on the hosts that all ranks make the same call, or raise `RankFailure`.

        gloo would abort the process over a message of another size, and name no missing rank.
        """
        own = torch.tensor([signature_of(call)], device="cpu")
        for rank, other in enumerate(self.ranks.gather(own, timeout or self.timeout)):
            if not torch.equal(other, own):
                raise RankFailure(self.out_of_step(rank))

    def begin_call(self) -> None:
        """Raise if an earlier call is known to have failed. It doesn't wait for the device."""
        if self.device.type == "meta":
            return
        if fault := self._describe(int(self.failure_on_host)):
            raise RankFailure(f"on rank {self.ranks.rank}: {fault}")
        if self.device.type == "cuda":
            self._follow_last_call()

    def fault(self) -> str | None:
        """Describe the first failure, or return None. It waits for the device."""
        return self.host_failure or self._describe(int(self.failure))

    def _describe(self, code: int) -> str | None:
        if self.host_failure or not code:
            return self.host_failure
        has_come, rank = divmod(code - 1, MAX_RANKS)
        return self.out_of_step(rank) if has_come else absent(rank, self.timeout)

    def _follow_last_call(self) -> None:
        """Calls share their buffers, so one on another stream must not overtake the last."""
        last = self._stream
        if last is not None and last.cuda_stream == compat.current_raw_stream(self.device.index):
            return
        if not torch.cuda.is_current_stream_capturing():
            self._stream = torch.cuda.current_stream(self.device)
            if last is not None:
                self._stream.wait_stream(last)

    def close(self) -> None:
        _LINKS.pop(self.name, None)
        self.regions = None
        self.ranks.close()


@dataclass(eq=False)
class AllReduceLink(Link[Regions]):
    MUST_AGREE = "number of tokens"

    has_multimem: bool = False
    gradients_compared: int = 0

    def resolve(self, algorithm: str, tokens: int, is_sharded: bool = False) -> str:
        """The algorithm that "auto" stands for, which is the same on every rank."""
        if algorithm != "auto":
            return algorithm
        if self.ranks.size == 1:
            return "collective"  # nothing to exchange
        if self.regions is None:
            self.warn_of_fallback("all_reduce")
            return "collective"
        nbytes = tokens * self.hidden * self.dtype.itemsize
        is_small = not is_sharded and prefers_one_shot(nbytes, self.ranks.size)
        return "one_shot" if is_small else "two_shot"


def signature_of(call: object) -> int:
    """A hash of `call`'s repr that fits an int32, and is the same in every process."""
    return zlib.crc32(repr(call).encode()) >> 1


def share_of(tokens: int, rank: int, world_size: int) -> slice:
    """A rank's tokens, as `torch.tensor_split` cuts them, with no branch to guard on."""
    start = sum((tokens + world_size - 1 - earlier) // world_size for earlier in range(rank))
    return slice(start, start + (tokens + world_size - 1 - rank) // world_size)
