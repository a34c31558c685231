"""Attention, RoPE and cache writes in plain PyTorch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.attention.call import AttentionCall, split_call
from fusedops.norm.reference import rms_norm
from fusedops.runtime.precision import widen
from fusedops.runtime.sizes import ceil_div

# Queries go a run at a time, so that memory stays linear in tokens.
_QUERIES_AT_ONCE = 256


class Run(NamedTuple):
    """Neighbouring queries of one sequence, and the keys that any of them sees."""

    sequence: int
    rows: slice
    positions: range
    keys: range
    pages: Tensor | None  # that hold the keys; None if they are packed
    slots: slice  # the keys, among those pages' slots or the packed rows


def attention(*args: Any) -> tuple[Tensor, Tensor]:
    call, _plan = split_call(args)
    q = widen(call.q)
    out = call.q.new_zeros(*q.shape[:2], call.v.shape[-1])
    lse = q.new_full(q.shape[:2], -torch.inf)
    for run in _runs(call):
        k, v = _read(call.k, run, call.k_scale), _read(call.v, run, call.v_scale)
        products = torch.bmm(_by_kv_head(q[run.rows], len(k)), k.mT)
        weights, run_lse = _softmax(call, run, _capped(call, products))
        out[run.rows] = _by_token(torch.bmm(weights, v), len(run.positions))
        lse[run.rows] = run_lse.T
    return out, lse


def attention_backward(*args: Any) -> tuple[Tensor, ...]:
    call, (_out, _lse, grad_out, grad_lse, with_keys) = split_call(args)
    grad_q = widen(call.q.new_zeros(call.q.shape))
    grad_k, grad_v = (grad_q.new_zeros(x.shape if with_keys else 0) for x in (call.k, call.v))
    grad_sinks = grad_q.new_zeros(0 if call.sinks is None else len(call.sinks))
    for run in _runs(call):
        k, v = _read(call.k, run, call.k_scale), _read(call.v, run, call.v_scale)
        q, run_grad_out, run_grad_lse = (
            _by_kv_head(widen(x[run.rows]), len(k)) for x in (call.q, grad_out, grad_lse[..., None])
        )
        scores = _capped(call, q @ k.mT)
        weights, lse = _softmax(call, run, scores)
        grad_weights = run_grad_out @ v.mT
        baseline = (weights * grad_weights).sum(-1, keepdim=True) - run_grad_lse
        grad_products = weights * (grad_weights - baseline) * call.softmax_scale
        if call.softcap is not None:
            grad_products *= 1 - (scores / call.softcap).square()
        grad_q[run.rows] = _by_token(grad_products @ k, len(run.positions))
        if with_keys:
            _add_to_keys(grad_k, run, grad_products.mT @ q)
            _add_to_keys(grad_v, run, weights.mT @ run_grad_out)
        if call.sinks is not None:
            sink_weights = (call.sinks[:, None] - lse).exp().masked_fill(lse.isneginf(), 0)
            grad_sinks -= (sink_weights * baseline.view(lse.shape)).sum(-1)
    like = call.q, call.k if with_keys else None, call.v if with_keys else None, call.sinks
    grads = zip((grad_q, grad_k, grad_v, grad_sinks), like, strict=True)
    return tuple(grad.to(call.q.dtype if x is None else x.dtype) for grad, x in grads)


def _runs(call: AttentionCall) -> Iterator[Run]:
    starts, lengths = call.cu_seqlens_q.tolist(), call.key_lengths.tolist()
    for sequence in range(call.batch):
        end, len_k = starts[sequence + 1], lengths[sequence]
        if call.page_table is None:
            len_k = lengths[sequence + 1] - lengths[sequence]
        for row in range(starts[sequence], end, _QUERIES_AT_ONCE):
            rows = slice(row, min(row + _QUERIES_AT_ONCE, end))
            positions = range(rows.start - end + len_k, rows.stop - end + len_k)
            first_key = max(positions.start - call.left, 0) if call.left >= 0 else 0
            end_key = min(positions.stop + call.right, len_k) if call.right >= 0 else len_k
            keys = range(first_key, max(first_key, end_key))
            pages, first_slot = None, lengths[sequence] + first_key
            if call.page_table is not None:
                first_page, first_slot = divmod(first_key, call.k.shape[1])
                end_page = ceil_div(keys.stop, call.k.shape[1]) if keys else first_page
                pages = call.page_table[sequence, first_page:end_page]
            slots = slice(first_slot, first_slot + len(keys))
            yield Run(sequence, rows, positions, keys, pages, slots)


def _capped(call: AttentionCall, products: Tensor) -> Tensor:
    scores = products * call.softmax_scale
    return scores if call.softcap is None else call.softcap * torch.tanh(scores / call.softcap)


def _softmax(call: AttentionCall, run: Run, capped: Tensor) -> tuple[Tensor, Tensor]:
    """The keys' weights, shaped like `capped`, and the [Hq, queries] log-sum-exp."""
    q_heads, num_queries, num_keys = call.q.shape[1], len(run.positions), len(run.keys)
    scores = capped.view(q_heads, num_queries, num_keys)
    # A run's keys are those that some query sees, so a lone query needs no mask.
    if num_queries > 1 or call.alibi_slopes is not None:
        ahead = _arange(run.keys, scores) - _arange(run.positions, scores)[:, None]
        if call.alibi_slopes is not None:
            slopes = widen(call.alibi_slopes).expand(call.batch, q_heads)[run.sequence]
            scores = scores - slopes[:, None, None] * ahead.abs()
        if call.left >= 0:
            scores = scores.masked_fill(ahead < -call.left, -torch.inf)
        if call.right >= 0:
            scores = scores.masked_fill(ahead > call.right, -torch.inf)
    if call.sinks is not None:
        sinks = call.sinks.to(scores.dtype)[:, None, None].expand(-1, num_queries, 1)
        scores = torch.cat([scores, sinks], dim=-1)
    lse = scores.logsumexp(-1, keepdim=True)
    # An empty row's softmax is 0 / 0, and its answer is 0.
    weights = scores.softmax(-1).masked_fill(lse.isneginf(), 0)[..., :num_keys]
    return weights.reshape(capped.shape), lse[..., 0]


def _read(source: Tensor, run: Run, scale: Tensor | None) -> Tensor:
    """A run's keys or values, as [Hkv, keys, D]."""
    if run.pages is not None:
        source = source.index_select(0, run.pages).flatten(0, 1)
    values = widen(source[run.slots]).transpose(0, 1)
    return values if scale is None else values * scale.reshape(-1, 1, 1)


def _add_to_keys(total: Tensor, run: Run, grads: Tensor) -> None:
    if run.pages is None:
        total[run.slots] += grads.transpose(0, 1)
    else:
        pages = total.new_zeros(len(run.pages), *total.shape[1:])
        pages.flatten(0, 1)[run.slots] = grads.transpose(0, 1)
        total.index_add_(0, run.pages, pages)


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """[queries, Hq, D] as [Hkv, each of its query heads' queries, D]."""
    return x.transpose(0, 1).reshape(kv_heads, -1, x.shape[2])


def _by_token(x: Tensor, num_queries: int) -> Tensor:
    return x.view(-1, num_queries, x.shape[2]).transpose(0, 1)


def _arange(span: range, like: Tensor) -> Tensor:
    return torch.arange(span.start, span.stop, device=like.device)


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    a, share_a, b, share_b = _shares(out_a, lse_a, out_b, lse_b)
    out = (share_a * a + share_b * b).to(out_a.dtype)
    return out.contiguous(), torch.logaddexp(lse_a, lse_b).contiguous()


def merge_attention_backward(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor, ...]:
    a, share_a, b, share_b = _shares(out_a, lse_a, out_b, lse_b)
    pull = (share_a * share_b * grad_out * (a - b)).sum(-1)
    grads = (
        (share_a * grad_out).to(out_a.dtype),
        share_a[..., 0] * grad_lse + pull,
        (share_b * grad_out).to(out_a.dtype),
        share_b[..., 0] * grad_lse - pull,
    )
    return tuple(grad.contiguous() for grad in grads)


def _shares(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, ...]:
    """Each part and its share. An empty part has none, whatever its output holds."""
    lses = torch.stack([lse_a, lse_b])[..., None]
    is_empty = lses.isneginf()
    share_a, share_b = lses.softmax(0).masked_fill(is_empty, 0)
    a, b = widen(torch.stack([out_a, out_b])).masked_fill(is_empty, 0)
    return a, share_a, b, share_b


def rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    inverse: bool,
) -> tuple[Tensor, Tensor]:
    cos, sin = (widen(table.index_select(0, positions))[:, None] for table in (cos, sin))
    if inverse:
        sin = -sin
    half = cos.shape[-1]
    heads = widen(torch.cat([q, k], dim=1))
    if interleaved:
        a, b = heads[..., : 2 * half].unflatten(-1, (half, 2)).unbind(-1)
        parts = [torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2)]
    else:
        a, b = heads[..., :half], heads[..., half : 2 * half]
        parts = [a * cos - b * sin, b * cos + a * sin]
    rotated = torch.cat([*parts, heads[..., 2 * half :]], dim=-1)
    new_q, new_k = (
        part.to(q.dtype, copy=True, memory_format=torch.contiguous_format)
        for part in rotated.split_with_sizes([q.shape[1], k.shape[1]], dim=1)
    )
    return new_q, new_k


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    if -1 in slots.tolist():
        kept = slots >= 0
        k, v, slots = k[kept], v[kept], slots[kept]
    index = (slots // k_cache.shape[1], slots % k_cache.shape[1])
    for values, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if scale is not None:
            values = widen(values) / scale.reshape(-1, 1)
        if cache.element_size() == 1:
            largest = torch.finfo(cache.dtype).max
            values = widen(values).clamp(-largest, largest)
        cache[index] = values.to(cache.dtype)


def norm_rope_append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    q: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
) -> Tensor:
    normed_q = widen(q) if q_weight is None else rms_norm(widen(q), q_weight, eps)
    normed_k = widen(k) if k_weight is None else rms_norm(widen(k), k_weight, eps)
    new_q, new_k = rope(normed_q, normed_k, positions, cos, sin, False, False)
    append_kv(new_k, v, k_cache, v_cache, slots, k_scale, v_scale)
    return new_q.to(q.dtype)
