"""An expert communicator's state, and what lies where in its peer memory."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.comm.configs import MAX_RANKS
from fusedops.comm.link import Link
from fusedops.comm.memory import FLAG_BYTES, region_bytes
from fusedops.moe.configs import MAX_EXPERTS
from fusedops.moe.parallel.configs import MIN_BLOCK_M

# Each rank sends each rank one offset per expert, and one more.
OFFSETS_PER_ROUND = MAX_EXPERTS + MAX_RANKS
NUM_LAUNCH_COUNTERS = 4


class ExpertRegions(NamedTuple):
    """Views of each rank's memory. A rank's rows are its own assignments, sorted by expert."""

    flags: tuple[Tensor, ...]  # as the barrier's
    # Written by peers: [2, W, E / W + 1], where this rank's experts lie in each rank's rows.
    expert_offsets: tuple[Tensor, ...]
    # Written by peers: [W, max_tokens k], the token in each of those rows.
    token_lists: tuple[Tensor, ...]
    tokens: tuple[Tensor, ...]  # [max_tokens, H], read by peers
    results: tuple[Tensor, ...]  # [max_tokens k, H] by row, written by peers


@dataclass(eq=False)
class ExpertLink(Link[ExpertRegions]):
    MUST_AGREE = "experts' shapes"

    top_k: int = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        # The launch's own counters, then one per row tile. A launch leaves them zero.
        count = NUM_LAUNCH_COUNTERS + self.max_rows // MIN_BLOCK_M + MAX_EXPERTS
        self.counters = torch.zeros(count, dtype=torch.int32, device=self.device)

    @property
    def max_rows(self) -> int:
        """The most assignments that can come to this rank's experts: all those of every rank."""
        return self.ranks.size * self.max_tokens * self.top_k

    @property
    def peer_bytes(self) -> int:
        return sum(region_bytes(*region) for region in self._region_sizes())

    def regions_of(self, memories: list[Tensor]) -> ExpertRegions:
        sizes = self._region_sizes()
        bounds = pairwise(accumulate((region_bytes(*region) for region in sizes), initial=0))
        return ExpertRegions._make(
            tuple(memory[start:end].view(dtype) for memory in memories)
            for (start, end), (_, dtype) in zip(bounds, sizes, strict=True)
        )

    def resolve(self, algorithm: str) -> str:
        """What "auto" stands for in a call that either could run. It is the same on every rank."""
        if algorithm != "auto":
            return algorithm
        if self.ranks.size == 1:
            return "all_to_all"  # which is then `fused_moe`. One rank has had no trial.
        if self.regions is None:
            self.warn_of_fallback("all_to_all")
            return "all_to_all"
        return "fused"

    def _region_sizes(self) -> list[tuple[int, torch.dtype]]:
        assignments = self.max_tokens * self.top_k
        return [
            (FLAG_BYTES // 8, torch.int64),
            (2 * OFFSETS_PER_ROUND, torch.int32),
            (self.max_rows, torch.int32),
            (self.max_tokens * self.hidden, self.dtype),
            (assignments * self.hidden, self.dtype),
        ]
