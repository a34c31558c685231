"""Attention over packed keys and over a paged KV cache: one op, with or without a page table."""

from typing import Any

import torch
from torch import Tensor

from fusedops.attention import reference
from fusedops.attention.call import AttentionCall, AttentionGrads, PlanTables
from fusedops.attention.call_checks import check_call, check_call_values
from fusedops.attention.checks import FP8, check_cache_dtype, window_bounds
from fusedops.attention.plan import AttentionPlan, check_plan_values, tables_for_call
from fusedops.runtime.gradients import Gradient, Grads, refuse_gradients
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import register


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
) -> Any:
    """Varlen attention over sequences packed end to end, with gradients for q, k, v and sinks.

    Query i of a sequence stands at p = i + seqlen_k - seqlen_q, so masks align bottom-right. Rows
    past the last sequence are padding, with output 0, lse -inf and gradient 0.

    Args:
        q: [Tq, Hq, D]. Hq is a multiple of Hkv (GQA). D and Dv are at most 256.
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
    out, lse = _attention(call)
    return (out, lse) if return_lse else out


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
) -> Any:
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
    out, lse = _attention(call) if plan is None else _planned(call, tables_for_call(plan, call))
    return (out, lse) if return_lse else out


def _fake(call: AttentionCall) -> tuple[Tensor, Tensor]:
    q, rows = call.q, call.q.shape[:2]
    return q.new_empty(*rows, call.v.shape[-1]), q.new_empty(rows, dtype=torch.float32)


def _check_planned_values(call: AttentionCall, plan: PlanTables) -> None:
    check_call_values(call)
    check_plan_values(call, plan)


def _save(
    result: tuple[Tensor, Tensor], call: AttentionCall, plan: PlanTables | None = None
) -> tuple[AttentionCall, Tensor, Tensor]:
    frozen = {"alibi_slopes": call.alibi_slopes, "k_scale": call.k_scale, "v_scale": call.v_scale}
    if call.k.dtype in FP8:
        frozen |= {"an fp8 k_cache": call.k, "an fp8 v_cache": call.v}
    refuse_gradients("attention", frozen)
    out, lse = result
    return call, out, lse


def _backward(
    call: AttentionCall,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    needed: set[str],
) -> Grads:
    needs_kv = "k" in needed or "v" in needed
    return _attention_backward(call, out, lse, grad_out, grad_lse, needs_kv)._asdict()


def _fake_backward(
    call: AttentionCall,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    needs_kv: bool,
) -> AttentionGrads:
    like = call.q, call.k if needs_kv else None, call.v if needs_kv else None, call.sinks
    return AttentionGrads(
        *(call.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in like)
    )


def _flops(call: AttentionCall, gemms_over_d: int = 1, gemms_over_dv: int = 1) -> int:
    """The FLOPs of every query-key pair, masked or not, as torch counts for its own attention."""
    q, lengths, table = call.q, call.key_lengths, call.page_table
    if type(lengths) is Tensor and not lengths.is_meta:
        seqlens_k = lengths.diff() if table is None else lengths
        pairs = int((call.cu_seqlens_q.diff().long() * seqlens_k).sum())
    elif table is None:  # with no values to read, as if the sequences were alike
        pairs = q.shape[0] * call.k.shape[0] // torch.sym_max(call.batch, 1)
    else:
        pairs = q.shape[0] * table.shape[1] * call.k.shape[1]
    return 2 * pairs * q.shape[1] * (gemms_over_d * q.shape[2] + gemms_over_dv * call.v.shape[-1])


_attention = register(
    Op(
        "_attention",
        reference.attention,
        [Implementation("fusedops.attention.kernels.forward:attention")],
        fake=_fake,
        check=check_call,
        check_values=check_call_values,
        flops=_flops,
        gradient=Gradient(_save, _backward),
    )
)

_planned = register(
    Op(
        "_planned_attention",
        reference.planned_attention,
        [Implementation("fusedops.attention.kernels.planned:planned_attention")],
        fake=lambda call, plan: _fake(call),
        check=lambda call, plan: check_call(call),
        check_values=_check_planned_values,
        flops=lambda call, plan: _flops(call),
        gradient=Gradient(_save, _backward),
    )
)

_attention_backward = register(
    Op(
        "_attention_backward",
        reference.attention_backward,
        [Implementation("fusedops.attention.kernels.backward:attention_backward")],
        fake=_fake_backward,
        # QK^T, dP and dQ; then dK and dV.
        flops=lambda call, out, lse, grad_out, grad_lse, needs_kv: _flops(
            call, 2 + needs_kv, 1 + needs_kv
        ),
        is_backward=True,
    )
)
