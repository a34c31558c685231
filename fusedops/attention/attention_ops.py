"""Attention over packed keys and over a paged cache: one op, with or without a page table."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops.attention import reference
from fusedops.attention.call import NUM_TENSORS, SCHEMA, split_call
from fusedops.attention.call_checks import check_call, check_call_values
from fusedops.attention.checks import FP8, check_cache_dtype, key_reach
from fusedops.attention.plan import PLAN_SCHEMA, AttentionPlan, check_plan_values, plan_arguments
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import Gradient, Op, gradient_refusal, register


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
    """Attention over sequences packed end to end, with gradients for q, k, v and the sinks.

    Query i of a sequence stands at p = i + len_k - len_q, so masks align bottom-right. Rows past
    the last sequence are padding, with output 0, lse -inf and gradient 0.

    Args:
        q: [Tq, Hq, D]. Head h reads KV head h // (Hq / Hkv). D and Dv are at most 256.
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
    out, lse = _attention(
        autocast(q), autocast(k), autocast(v), sinks, alibi_slopes, None, None,
        cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k, None,
        scale, softcap, *key_reach(causal, window), batch_invariant,
    )  # fmt: skip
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
    """Attention of packed queries over a paged cache: prefill, chunks and decode in one batch.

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
    args = (
        autocast(q), k_cache, v_cache, sinks, alibi_slopes, k_scale, v_scale,
        cu_seqlens_q, seqlens_k, page_table,
        scale, softcap, *key_reach(causal, window), batch_invariant,
    )  # fmt: skip
    out, lse = _attention(*args) if plan is None else _planned(*args, *plan_arguments(plan, args))
    return (out, lse) if return_lse else out


def _fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = q.shape[:2]
    return q.new_empty(*rows, v.shape[-1]), q.new_empty(rows, dtype=torch.float32)


def _check_planned_values(*args: Any) -> None:
    check_call_values(*args)
    call, (summary, *_) = split_call(args)
    check_plan_values(call, summary)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call, _ = split_call(inputs)
    frozen = {"alibi_slopes": call.alibi_slopes, "k_scale": call.k_scale, "v_scale": call.v_scale}
    if call.k.dtype in FP8:
        frozen |= {"an fp8 k_cache": call.k, "an fp8 v_cache": call.v}
    for name, tensor in frozen.items():
        if tensor is not None and tensor.requires_grad:
            raise gradient_refusal("attention", name)
    ctx.options = call[NUM_TENSORS:]
    ctx.save_for_backward(*call[:NUM_TENSORS], *output)


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, out, lse = ctx.saved_tensors
    needed = ctx.needs_input_grad
    grads = _attention_backward(
        *tensors, *ctx.options, out, lse, grad_out, grad_lse, needed[1] or needed[2]
    )
    return tuple(grads[index] if is_needed else None for index, is_needed in enumerate(needed))


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    call, (*_, with_keys) = split_call(args)
    like = call.q, call.k if with_keys else None, call.v if with_keys else None, call.sinks
    return tuple(call.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in like)


def _flops(over_keys: int, over_values: int, *args: Any) -> int:
    """Of every pair in a sequence, masked or not, as torch counts for its own attention."""
    call, _ = split_call(args)
    q, lengths, table = call.q, call.key_lengths, call.page_table
    if type(lengths) is Tensor and not lengths.is_meta:
        len_k = lengths.diff() if table is None else lengths
        pairs = int((call.cu_seqlens_q.diff().long() * len_k).sum())
    elif table is None:  # with no values to read, as if the sequences were alike
        pairs = q.shape[0] * call.k.shape[0] // torch.sym_max(call.batch, 1)
    else:
        pairs = q.shape[0] * table.shape[1] * call.k.shape[1]
    return 2 * pairs * q.shape[1] * (over_keys * q.shape[2] + over_values * call.v.shape[-1])


_attention = register(
    Op(
        f"_attention({SCHEMA}) -> (Tensor, Tensor)",
        reference=reference.attention,
        kernel="fusedops.attention.kernels.forward:attention",
        fake=_fake,
        check=check_call,
        check_values=check_call_values,
        gradient=Gradient(_save, _backward),
        flops=partial(_flops, 1, 1),
    )
)

_planned = register(
    Op(
        f"_planned_attention({SCHEMA}, {PLAN_SCHEMA}) -> (Tensor, Tensor)",
        reference=reference.attention,
        kernel="fusedops.attention.kernels.planned:planned_attention",
        fake=_fake,
        check=check_call,
        check_values=_check_planned_values,
        gradient=Gradient(_save, _backward),
        flops=partial(_flops, 1, 1),
    )
)

# The gradients of q, k, v and the sinks. Those that aren't computed are empty.
_attention_backward = register(
    Op(
        f"_attention_backward({SCHEMA}, Tensor out, Tensor lse, Tensor grad_out, Tensor grad_lse,"
        " bool with_keys) -> (Tensor, Tensor, Tensor, Tensor)",
        reference=reference.attention_backward,
        kernel="fusedops.attention.kernels.backward:attention_backward",
        fake=_fake_backward,
        # The scores again, and the gradients of q and the weights; then those of k and v.
        flops=lambda *args: _flops(2 + args[-1], 1 + args[-1], *args),
    )
)
