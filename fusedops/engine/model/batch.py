"""The tensors that describe one step's tokens to the model."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from fusedops.attention.ops import AttentionPlan


class PlanKey(NamedTuple):
    """What an attention plan depends on besides the batch. Layers with equal keys share a plan."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: tuple[int, int] | None


class Batch(NamedTuple):
    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T]: where each token goes in the KV cache
    cu_seqlens_q: Tensor  # [B + 1]
    seqlens_k: Tensor  # [B]
    page_table: Tensor  # [B, max_pages]
    logit_rows: Tensor  # the tokens whose logits are wanted
    plans: Mapping[PlanKey, AttentionPlan]


# One layer's KV cache: a [pages, page_size, ...] tensor for each of its block's `cache_shapes`.
LayerCache = tuple[Tensor, ...]
