"""flash-attn's function for decoding and chunked prefill on a KV cache."""

from typing import Literal, overload

import torch
from torch import Tensor

from fusedops.attention.ops import append_kv, paged_attention
from fusedops.integrations.flash_attn._convert import (
    WindowSize,
    arange_like,
    attention_options,
    flash_lse,
    rotate,
    uniform_cu_seqlens,
)
from fusedops.runtime.checks import check_shape


# fmt: off
@overload
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = ..., v: Tensor | None = ...,
    rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ...,
    cache_seqlens: int | Tensor | None = ..., cache_batch_idx: Tensor | None = ...,
    cache_leftpad: Tensor | None = ..., block_table: Tensor | None = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: WindowSize = ...,
    softcap: float = ..., rotary_interleaved: bool = ..., alibi_slopes: Tensor | None = ...,
    num_splits: int = ..., return_softmax_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = ..., v: Tensor | None = ...,
    rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ...,
    cache_seqlens: int | Tensor | None = ..., cache_batch_idx: Tensor | None = ...,
    cache_leftpad: Tensor | None = ..., block_table: Tensor | None = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: WindowSize = ...,
    softcap: float = ..., rotary_interleaved: bool = ..., alibi_slopes: Tensor | None = ...,
    num_splits: int = ..., *, return_softmax_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = ..., v: Tensor | None = ...,
    rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ...,
    cache_seqlens: int | Tensor | None = ..., cache_batch_idx: Tensor | None = ...,
    cache_leftpad: Tensor | None = ..., block_table: Tensor | None = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: WindowSize = ...,
    softcap: float = ..., rotary_interleaved: bool = ..., alibi_slopes: Tensor | None = ...,
    num_splits: int = ..., return_softmax_lse: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of q [B, Sq, Hq, D] over a KV cache, after appending new keys and values to it.

    ``k`` and ``v`` [B, Snew, Hkv, D] are written at ``cache_seqlens``, after RoPE if its tables are
    given. The caches are [any batch, S, Hkv, D], or paged with a ``block_table``. With
    ``return_softmax_lse`` it returns (out, lse [B, Hq, Sq]).
    """
    check_shape("q", q, B=None, Sq=None, Hq=None, D=None)
    check_shape("k_cache", k_cache, B_or_pages=None, S=None, Hkv=None, D=None)
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table goes with neither cache_batch_idx nor cache_leftpad")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k, v and cache_seqlens must all be given to append")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin go together, and with new k and v")

    batch, page_size = q.shape[0], k_cache.shape[1]
    page_table = block_table
    if page_table is None:
        if cache_batch_idx is None and len(k_cache) < batch:
            raise ValueError(f"k_cache has {len(k_cache)} rows, expected at least q's {batch}")
        # Each sequence's row of the cache is one page.
        page_table = (arange_like(batch, q) if cache_batch_idx is None else cache_batch_idx)[
            :, None
        ]
    seqlens_k = cache_seqlens
    if not isinstance(seqlens_k, Tensor):
        length = page_table.shape[1] * page_size if seqlens_k is None else seqlens_k
        seqlens_k = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    check_shape("cache_seqlens", seqlens_k, B=batch)

    options = attention_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if k is not None and v is not None:
        check_shape("k", k, B=batch, Snew=None, Hkv=None, D=None)
        k_positions = seqlens_k[:, None] + arange_like(k.shape[1], q)
        if rotary_cos is not None and rotary_sin is not None:
            # Without a mask, FlashAttention puts every query at the first new key's position.
            is_masked = options["causal"] or options["window"] != (-1, -1)
            q_positions = seqlens_k[:, None] + arange_like(q.shape[1], q) * is_masked
            q = rotate(q, q_positions, rotary_cos, rotary_sin, rotary_interleaved)
            k = rotate(k, k_positions, rotary_cos, rotary_sin, rotary_interleaved)
        slots = _slot_mapping(page_table, k_positions, page_size)
        append_kv(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots)
        seqlens_k = seqlens_k + k.shape[1]
    if cache_leftpad is not None:
        # With a page size of 1, a sequence can start at any slot.
        page_table = page_table * page_size + cache_leftpad[:, None] + arange_like(page_size, q)
        k_cache, v_cache = (x.reshape(-1, 1, *x.shape[2:]) for x in (k_cache, v_cache))
        seqlens_k = seqlens_k - cache_leftpad

    out, lse = paged_attention(
        q.flatten(0, 1), k_cache, v_cache, page_table, uniform_cu_seqlens(q), seqlens_k,
        return_lse=True, **options,
    )  # fmt: skip
    out = out.unflatten(0, q.shape[:2])
    return (out, flash_lse(lse.unflatten(0, q.shape[:2]))) if return_softmax_lse else out


def _slot_mapping(page_table: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """Map positions to cache slots, and to -1 past a sequence's last page, so as to spoil none."""
    entries = (positions // page_size).long()
    pages = page_table.gather(1, entries.clamp(0, page_table.shape[1] - 1)).long()
    slots = pages * page_size + positions % page_size
    return slots.masked_fill(entries >= page_table.shape[1], -1).flatten()
