"""Attention over packed keys and over a paged KV cache: one op, with or without a page table.

The op is defined in flash_ops.py, and its kernels are in kernels/forward and kernels/backward.
"""

from typing import Literal, overload

from torch import Tensor

from fusedops.attention import flash_ops
from fusedops.attention.call import AttentionCall
from fusedops.attention.checks import check_cache_dtype, window_bounds
from fusedops.attention.plan import AttentionPlan, tables_for_call
from fusedops.runtime.precision import autocast


# fmt: off
@overload
def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = ..., *,
    causal: bool, scale: float | None = ..., window: tuple[int, int] | None = ...,
    softcap: float | None = ..., sinks: Tensor | None = ..., alibi_slopes: Tensor | None = ...,
    batch_invariant: bool = ..., return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = ..., *,
    causal: bool, scale: float | None = ..., window: tuple[int, int] | None = ...,
    softcap: float | None = ..., sinks: Tensor | None = ..., alibi_slopes: Tensor | None = ...,
    batch_invariant: bool = ..., return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = ..., *,
    causal: bool, scale: float | None = ..., window: tuple[int, int] | None = ...,
    softcap: float | None = ..., sinks: Tensor | None = ..., alibi_slopes: Tensor | None = ...,
    batch_invariant: bool = ..., return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Varlen attention over sequences packed end to end, with gradients for q, k, v and sinks.

    Query i of a sequence stands at p = i + seqlen_k - seqlen_q, so masks align bottom-right. Rows
    past the last sequence are padding, with output 0, lse -inf and gradient 0.

    Args:
        q: [Tq, Hq, D]. Hq is a multiple of Hkv (GQA). D and Dv are at most 512.
        k: [Tk, Hkv, D].
        v: [Tk, Hkv, Dv].
        cu_seqlens_q: [B + 1], where each sequence's queries start and the last one's end.
        cu_seqlens_k: [B + 1], the same for the keys; ``cu_seqlens_q`` by default.
        causal: hide the keys after p.
        scale: multiplies q . k; D ** -0.5 by default.
        window: (left, right) shows keys p - left to p + right inclusive; -1 is unbounded.
        softcap: turns a scaled score s into softcap * tanh(s / softcap).
        sinks: [Hq], one more logit in each row's softmax, which has no value.
        alibi_slopes: [Hq] or [B, Hq]; slope * |p - j| is taken off key j's score, last.
        batch_invariant: make a sequence's bits independent of its batch, at a cost in speed.
        return_lse: also return each row's log-sum-exp, sink included: [Tq, Hq], fp32.

    Returns:
        [Tq, Hq, Dv] in ``q``'s dtype, or that and ``lse``.
    """
    window_left, window_right = window_bounds(causal, window)
    call = AttentionCall(
        q=autocast(q), k=autocast(k), v=autocast(v), sinks=sinks, alibi_slopes=alibi_slopes,
        k_scale=None, v_scale=None, cu_seqlens_q=cu_seqlens_q,
        key_lengths=cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k, page_table=None,
        scale=scale, softcap=softcap, window_left=window_left, window_right=window_right,
        batch_invariant=batch_invariant,
    )  # fmt: skip
    out, lse = flash_ops.attention(call)
    return (out, lse) if return_lse else out


# fmt: off
@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, cu_seqlens_q: Tensor,
    seqlens_k: Tensor, *, causal: bool, plan: AttentionPlan | None = ...,
    k_scale: Tensor | None = ..., v_scale: Tensor | None = ..., scale: float | None = ...,
    window: tuple[int, int] | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ..., batch_invariant: bool = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, cu_seqlens_q: Tensor,
    seqlens_k: Tensor, *, causal: bool, plan: AttentionPlan | None = ...,
    k_scale: Tensor | None = ..., v_scale: Tensor | None = ..., scale: float | None = ...,
    window: tuple[int, int] | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ..., batch_invariant: bool = ..., return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, cu_seqlens_q: Tensor,
    seqlens_k: Tensor, *, causal: bool, plan: AttentionPlan | None = ...,
    k_scale: Tensor | None = ..., v_scale: Tensor | None = ..., scale: float | None = ...,
    window: tuple[int, int] | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    alibi_slopes: Tensor | None = ..., batch_invariant: bool = ..., return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    *,
    causal: bool,
    plan: AttentionPlan | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a paged KV cache, for any mix of prefill, chunked prefill and decode.

    The queries, options and results are as in `packed_attention`. A cache's gradient has its
    shape, and a page that sequences share gets the sum of theirs. An fp8 cache has none.

    Args:
        k_cache, v_cache: [pages, page_size, Hkv, D or Dv], in ``q``'s dtype or fp8.
        page_table: [B, max_pages]. Entries past a sequence's length, or wholly behind its
            window, are never followed.
        seqlens_k: [B], including the new tokens, which are already in the cache.
        plan: from `plan_attention`, for this batch. It changes the result by rounding alone.
        k_scale, v_scale: fp32, scalar or [Hkv], for an fp8 cache.
    """
    if page_table is None:
        raise TypeError("page_table is None, expected a tensor")
    check_cache_dtype("q", q, k_cache)
    window_left, window_right = window_bounds(causal, window)
    call = AttentionCall(
        q=autocast(q), k=k_cache, v=v_cache, sinks=sinks, alibi_slopes=alibi_slopes,
        k_scale=k_scale, v_scale=v_scale, cu_seqlens_q=cu_seqlens_q,
        key_lengths=seqlens_k, page_table=page_table,
        scale=scale, softcap=softcap, window_left=window_left, window_right=window_right,
        batch_invariant=batch_invariant,
    )  # fmt: skip
    if plan is None:
        out, lse = flash_ops.attention(call)
    else:
        out, lse = flash_ops.planned_attention(call, tables_for_call(plan, call))
    return (out, lse) if return_lse else out
