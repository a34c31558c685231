"""The arguments of the attention ops, by name. Each op's schema is derived from these."""

from typing import NamedTuple

from torch import Tensor

from fusedops.runtime.schema import MutableTensor


class AttentionCall(NamedTuple):
    """One call of packed (varlen) or paged attention."""

    q: Tensor  # [Tq, Hq, D]
    k: Tensor  # [Tk, Hkv, D] if packed, and the KV cache's [pages, page_size, Hkv, D] if paged
    v: Tensor
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    cu_seqlens_q: Tensor
    key_lengths: Tensor  # cu_seqlens_k if packed, and seqlens_k if paged
    page_table: Tensor | None  # None if packed
    scale: float | None
    softcap: float | None
    window_left: int  # how far a query sees from its own position; -1 is unbounded
    window_right: int  # 0 under a causal mask
    batch_invariant: bool

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[2] ** -0.5 if self.scale is None else self.scale

    @property
    def batch(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1


class PlanTables(NamedTuple):
    """An `AttentionPlan`'s tensors. `schedule.Schedule` describes them."""

    summary: Tensor
    workers: Tensor
    items: Tensor
    entries: Tensor
    merges: Tensor
    tile_rows: int


class AttentionGrads(NamedTuple):
    """Backward's results. Those that are not computed are empty."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor


class MergeParts(NamedTuple):
    """Attention's results over two disjoint sets of keys."""

    out_a: Tensor
    lse_a: Tensor
    out_b: Tensor
    lse_b: Tensor


class CacheWrite(NamedTuple):
    """New keys and values, and where they go in the KV cache."""

    k: Tensor
    v: Tensor
    k_cache: MutableTensor
    v_cache: MutableTensor
    slots: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None


class RopeTables(NamedTuple):
    positions: Tensor
    cos: Tensor
    sin: Tensor


class QkNorm(NamedTuple):
    """A per-head RMSNorm of q and k. None leaves that tensor as it is."""

    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float
