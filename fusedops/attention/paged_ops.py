"""Attention over a paged cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedops.attention import reference
from fusedops.attention.call import SCHEMA, AttentionCall
from fusedops.attention.checks import (
    check_boundaries,
    check_cache_dtype,
    check_caches,
    check_head_sizes,
    check_heads,
    check_indices,
    check_score_options,
    key_reach,
)
from fusedops.runtime.checks import check_values_in_range, host_values
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import Op, register


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    *,
    causal: bool,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attention of packed queries over a paged cache: prefill, chunks and decode in one batch.

    Query i of a sequence stands at p = i + len_k - len_q, so masks align bottom-right. Rows past
    the last sequence are padding, with output 0 and lse -inf.

    Args:
        q: [Tq, Hq, D]. Head h reads KV head h // (Hq / Hkv). D and Dv are at most 256.
        k_cache, v_cache: [pages, page_size, Hkv, D or Dv], in ``q``'s dtype or fp8.
        page_table: [B, max_pages]. Entries past a sequence's length, or wholly behind its
            window, are never followed.
        cu_seqlens_q: [B + 1], where each sequence's queries start and the last one's end.
        seqlens_k: [B], including the new tokens, which are already in the cache.
        causal: hide the keys after p.
        k_scale, v_scale: fp32, scalar or [Hkv], for an fp8 cache.
        scale: multiplies q . k; D ** -0.5 by default.
        window: (left, right) shows keys p - left to p + right inclusive; -1 is unbounded.
        softcap: turns a scaled score s into softcap * tanh(s / softcap).
        sinks: [Hq], one more logit in each row's softmax, which has no value.
        alibi_slopes: [Hq]; slope * |p - j| is taken off key j's score, last.
        batch_invariant: make a sequence's bits independent of its batch, at a cost in speed.
        return_lse: also return each row's log-sum-exp, sink included: [Tq, Hq], fp32.

    Returns:
        [Tq, Hq, Dv] in ``q``'s dtype, or that and ``lse``.
    """
    check_cache_dtype("q", q, k_cache)
    out, lse = _paged_attention(
        autocast(q), k_cache, v_cache, cu_seqlens_q, page_table, seqlens_k, k_scale, v_scale,
        sinks, alibi_slopes, scale, softcap, *key_reach(causal, window), batch_invariant,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def _check(*args: Any) -> None:
    call = AttentionCall(*args)
    check_caches(call.k, call.v, call.k_scale, call.v_scale)
    _, _, kv_heads, head_dim = call.k.shape
    check_heads("q", call.q, Tq=None, Hq=None, D=head_dim)
    check_head_sizes(call.q.shape[1], kv_heads, head_dim, call.v.shape[3])
    check_indices("page_table", call.page_table, B=None, max_pages=None)
    batch = call.page_table.shape[0]
    check_indices("cu_seqlens_q", call.cu_seqlens_q, B_plus_1=batch + 1)
    check_indices("seqlens_k", call.seqlens_k, B=batch)
    check_score_options(call.q.shape[1], call.softcap, call.sinks, call.alibi_slopes)


def _check_values(*args: Any) -> None:
    call = AttentionCall(*args)
    num_pages, page_size = call.k.shape[:2]
    max_pages = call.page_table.shape[1]
    starts, lengths = host_values(call.cu_seqlens_q), host_values(call.seqlens_k)
    check_boundaries("cu_seqlens_q", starts, call.q.shape[0])
    check_values_in_range("seqlens_k", lengths, 0, max_pages * page_size)
    page_starts = np.arange(max_pages) * page_size
    followed = page_starts < lengths[:, None]
    if call.left >= 0:
        first_keys = lengths - np.diff(starts) - call.left
        followed &= page_starts + page_size > first_keys[:, None]
    check_values_in_range("page_table", host_values(call.page_table)[followed], 0, num_pages - 1)


def _fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = q.shape[:2]
    return q.new_empty(*rows, v.shape[-1]), q.new_empty(rows, dtype=torch.float32)


_paged_attention = register(
    Op(
        f"_paged_attention({SCHEMA}) -> (Tensor, Tensor)",
        reference=reference.attention,
        kernel="fusedops.attention.kernels.forward:attention",
        fake=_fake,
        check=_check,
        check_values=_check_values,
    )
)
