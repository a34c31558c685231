"""The tensors that describe one step's tokens to the model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from fusedops.attention.ops import AttentionPlan

MAX_EXPANDED_KEYS = 2**18  # in one step, which bounds the memory that expanding them takes


class PlanKey(NamedTuple):
    """What an attention plan depends on besides the batch. Layers with equal keys share a plan."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: tuple[int, int] | None
    group: int = 0  # whose page table shows the shared prefixes; a windowed plan reads none
    is_latent: bool = False


class Expansion(NamedTuple):
    """Which sequences latent attention expands into whole heads: those with long chunks."""

    slots: Tensor  # in the KV cache, of all those sequences' keys
    cu_seqlens_k: Tensor  # [B + 1] among those keys, in which the other sequences have none
    other_rows: Tensor  # the other sequences' tokens
    other_cu_seqlens_q: Tensor  # [B + 1] among those rows


class StateBatch(NamedTuple):
    """Where the sequences' recurrent states are. Those at the front with one token each decode."""

    decode_slots: Tensor  # -1 for the rows that pad a CUDA graph's batch
    prefill_slots: Tensor  # of the other sequences
    prefill_cu_seqlens: Tensor  # among their tokens


class Batch(NamedTuple):
    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    cu_seqlens_q: Tensor  # [B + 1]
    seqlens_k: Tensor  # [B]
    logit_rows: Tensor  # the tokens whose logits are wanted
    slots: Sequence[Tensor]  # [T] for each group of layers: where a token goes in the KV cache
    page_tables: Sequence[Tensor]  # [B, max_pages] for each group
    plans: Mapping[PlanKey, AttentionPlan]
    expansion: Expansion | None = None
    states: StateBatch | None = None  # with None, sequences start from zeros and leave no state


class LayerCache(NamedTuple):
    """One layer's KV cache. Layers of other groups use other pages of the same tensors.

    A linear attention layer has a pool [slots, ...] for each of its `state_shapes` instead.
    """

    tensors: tuple[Tensor, ...]  # [pages, page_size, ...] for each of its block's `cache_shapes`
    group: int = 0
