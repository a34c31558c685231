"""FlashAttention-2's three calls, with its signatures and meanings. Change one import:

    from fusedops.integrations.flash_attn import flash_attn_func

Dropout raises. `max_seqlen_*` and `num_splits` are accepted and not needed. So is `deterministic`:
gradients of unpaged keys always are.
"""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from fusedops.attention.ops import append_kv, packed_attention, paged_attention, rope
from fusedops.runtime.checks import check_shape

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is [B, Sq, Hq, D], and k and v are [B, Sk, Hkv, D].

    With ``return_attn_probs`` it returns (out, lse [B, Hq, Sq], None).
    """
    _refuse_dropout(dropout_p)
    check_shape("q", q, B=None, Sq=None, Hq=None, D=None)
    check_shape("k", k, B=q.shape[0], Sk=None, Hkv=None, D=None)
    check_shape("v", v, B=q.shape[0], Sk=k.shape[1], Hkv=None, D=None)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    queries, keys, values = (x.flatten(0, 1) for x in (q, k, v))
    out, lse = packed_attention(queries, keys, values, _boundaries(q), _boundaries(k), **options)
    out = out.unflatten(0, q.shape[:2])
    return (out, _flash_lse(lse.unflatten(0, q.shape[:2])), None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q is [Tq, Hq, D], and k and v are [Tk, Hkv, D], or paged caches with a ``block_table``.

    With ``return_attn_probs`` it returns (out, lse [Hq, Tq], None).
    """
    _refuse_dropout(dropout_p)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is None:
        out, lse = packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        lengths = cu_seqlens_k.diff()
        out, lse = paged_attention(q, k, v, block_table, cu_seqlens_q, lengths, **options)
    return (out, _flash_lse(lse), None) if return_attn_probs else out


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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Rotate and append ``k`` and ``v`` [B, Snew, Hkv, D] at ``cache_seqlens``, then attend.

    q is [B, Sq, Hq, D]. The caches are [any batch, S, Hkv, D], or paged with a ``block_table``.
    With ``return_softmax_lse`` it returns (out, lse [B, Hq, Sq]).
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
    table = block_table
    if table is None:
        if cache_batch_idx is None and len(k_cache) < batch:
            raise ValueError(f"k_cache has {len(k_cache)} rows, expected at least q's {batch}")
        # Each sequence's row of the cache is one page.
        table = (_arange(batch, q) if cache_batch_idx is None else cache_batch_idx)[:, None]
    lengths = cache_seqlens
    if not isinstance(lengths, Tensor):
        length = table.shape[1] * page_size if lengths is None else lengths
        lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    check_shape("cache_seqlens", lengths, B=batch)

    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    queries = q.flatten(0, 1)
    if k is not None and v is not None:
        check_shape("k", k, B=batch, Snew=None, Hkv=None, D=None)
        positions = lengths[:, None] + _arange(k.shape[1], q)
        keys = k.flatten(0, 1)
        if rotary_cos is not None and rotary_sin is not None:
            # Without a mask, FlashAttention puts every query where the first new key is.
            is_masked = causal or options["window"] != (-1, -1)
            q_positions = lengths[:, None] + _arange(q.shape[1], q) * is_masked
            queries, keys = (
                rope(
                    x,
                    x[:, :0],
                    at.flatten(),
                    rotary_cos,
                    rotary_sin,
                    interleaved=rotary_interleaved,
                )[0]
                for x, at in ((queries, q_positions), (keys, positions))
            )
        append_kv(keys, v.flatten(0, 1), k_cache, v_cache, _slots(table, positions, page_size))
        lengths = lengths + k.shape[1]
    if cache_leftpad is not None:
        # Keys that start anywhere are pages of one.
        table = (table * page_size + cache_leftpad[:, None]) + _arange(page_size, q)
        k_cache, v_cache = (x.reshape(-1, 1, *x.shape[2:]) for x in (k_cache, v_cache))
        lengths = lengths - cache_leftpad

    out, lse = paged_attention(queries, k_cache, v_cache, table, _boundaries(q), lengths, **options)
    out = out.unflatten(0, q.shape[:2])
    return (out, _flash_lse(lse.unflatten(0, q.shape[:2]))) if return_softmax_lse else out


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise NotImplementedError(
            f"dropout_p is {dropout_p}, and attention dropout isn't supported"
        )


def _options(
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
) -> dict[str, Any]:
    return {
        "causal": causal,
        "scale": scale,
        "window": tuple(max(reach, -1) for reach in window),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": slopes,
        "return_lse": True,
    }


def _arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _boundaries(x: Tensor) -> Tensor:
    return _arange(x.shape[0] + 1, x) * x.shape[1]


def _slots(table: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """A token past the end of its sequence's pages is skipped, and spoils no other sequence."""
    entries = (positions // page_size).long()
    pages = table.gather(1, entries.clamp(0, table.shape[1] - 1)).long()
    slots = pages * page_size + positions % page_size
    return slots.masked_fill(entries >= table.shape[1], -1).flatten()


def _flash_lse(lse: Tensor) -> Tensor:
    """Heads before queries, and +inf for a row with no keys."""
    return rearrange(lse.masked_fill(lse.isneginf(), torch.inf), "... s h -> ... h s").contiguous()
