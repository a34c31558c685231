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


class MlaCall(NamedTuple):
    """One call of multi-head latent attention (MLA)."""

    q_latent: Tensor  # [Tq, Hq, C]
    q_rope: Tensor  # [Tq, Hq, R]
    latent_cache: Tensor  # [pages, page_size, C]
    rope_cache: Tensor  # [pages, page_size, R]
    cache_scale: Tensor | None
    page_table: Tensor
    cu_seqlens_q: Tensor
    seqlens_k: Tensor
    scale: float
    causal: bool

    def without_rope(self) -> AttentionCall:
        """Paged attention with one KV head, whose keys and values are both the latents."""
        latents = self.latent_cache[:, :, None]
        return AttentionCall(
            q=self.q_latent, k=latents, v=latents, sinks=None, alibi_slopes=None,
            k_scale=self.cache_scale, v_scale=self.cache_scale, cu_seqlens_q=self.cu_seqlens_q,
            key_lengths=self.seqlens_k, page_table=self.page_table, scale=self.scale, softcap=None,
            window_left=-1, window_right=0 if self.causal else -1, batch_invariant=False,
        )  # fmt: skip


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
