"""Makes the attention plans of vLLM's steps, and keeps those that its CUDA graphs replay."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from fusedops.attention.ops import AttentionPlan, plan_attention
from fusedops.runtime.sizes import ceil_div

Window = tuple[int, int] | None

# vLLM keeps the page table on the GPU, so finding shared prefixes costs a sync. Shorter prefixes
# than this are left to the L2 cache.
MIN_SHARED_KEYS = 512


class PagedBatch(NamedTuple):
    page_table: Tensor
    cu_seqlens_q: Tensor
    seqlens_k: Tensor


@dataclass
class Planner:
    """Plans for layers that differ only in their windows."""

    windows: set[Window]
    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    shares_prefixes: bool
    # By the numbers of sequences and tokens, as vLLM pads them for a graph.
    _graph_plans: dict[tuple[int, int], dict[Window, AttentionPlan]] = field(default_factory=dict)
    _probe: "_SharingProbe" = field(default_factory=lambda: _SharingProbe())

    def has_graph(self, num_sequences: int, num_tokens: int) -> bool:
        return (num_sequences, num_tokens) in self._graph_plans

    def plan(
        self,
        page_table: Tensor,
        cu_seqlens_q: Tensor,
        seqlens_k: Tensor,
        num_tokens: int,
        for_graph: bool,
    ) -> dict[Window, AttentionPlan]:
        """Plan a step, whose page table is on the device and whose lengths are on the host."""
        batch = PagedBatch(self._host_table(page_table, seqlens_k), cu_seqlens_q, seqlens_k)
        shape = len(seqlens_k), num_tokens
        if plans := self._graph_plans.get(shape):
            for plan in plans.values():
                plan.update(*batch)
            return plans
        plans = {
            window: plan_attention(
                *batch, num_q_heads=self.num_q_heads, num_kv_heads=self.num_kv_heads,
                head_dim=self.head_dim, page_size=self.page_size, causal=True, window=window,
                max_tokens=num_tokens, device=page_table.device,
            )
            for window in self.windows
        }  # fmt: skip
        if for_graph:
            self._graph_plans[shape] = plans
        return plans

    def _host_table(self, page_table: Tensor, seqlens_k: Tensor) -> Tensor:
        """The page table if sequences seem to share pages, or else one in which none do."""
        count, width = page_table.shape
        if self.shares_prefixes and None in self.windows:
            saw_sharing = self._probe.saw_sharing()
            self._probe.start(page_table, seqlens_k, self.page_size)
            if saw_sharing and count > 1:
                with gpu_sync_allowed():
                    return page_table[:, : ceil_div(int(seqlens_k.max()), self.page_size) + 1].cpu()
        return torch.arange(count, dtype=torch.int32)[:, None].expand(count, width)


class _SharingProbe:
    """Copies one column of each step's page table to the host, without waiting for it.

    A page that is in the column twice ends a shared prefix. The answer comes a step or two late,
    and decides only whether the whole table is read.
    """

    def __init__(self) -> None:
        self._answer = False
        self._pending: tuple[Tensor, Tensor, torch.cuda.Event | None] | None = None

    def start(self, page_table: Tensor, seqlens_k: Tensor, page_size: int) -> None:
        is_long = seqlens_k >= MIN_SHARED_KEYS
        if is_long.sum() < 2:
            self._answer, self._pending = False, None
        elif self._pending is None:
            column = page_table[:, (MIN_SHARED_KEYS - 1) // page_size]
            pages = column.to("cpu", non_blocking=True, copy=True)
            arrival = torch.cuda.current_stream().record_event() if column.is_cuda else None
            self._pending = pages, is_long, arrival

    def saw_sharing(self) -> bool:
        if self._pending is not None:
            pages, is_long, arrival = self._pending
            if arrival is None or arrival.query():
                self._answer = bool(len(pages[is_long].unique()) < is_long.sum())
                self._pending = None
        return self._answer
