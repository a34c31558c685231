"""Attention, RoPE and cache writes in plain PyTorch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.attention.call import AttentionCall
from fusedops.norm.reference import rms_norm
from fusedops.runtime.precision import widen
from fusedops.runtime.sizes import ceil_div

# Queries go a run at a time, so that memory stays linear in tokens.
_QUERIES_AT_ONCE = 256


class Run(NamedTuple):
    """Neighbouring queries of one sequence, and the keys that any of them sees."""

    rows: slice
    positions: range
    keys: range
    pages: Tensor
    within_pages: slice  # the keys, among the slots of those pages


def attention(*args: Any) -> tuple[Tensor, Tensor]:
    call = AttentionCall(*args)
    q = widen(call.q)
    out = call.q.new_zeros(*q.shape[:2], call.v.shape[-1])
    lse = q.new_full(q.shape[:2], -torch.inf)
    for run in runs(call):
        k = _read_cache(call.k, run, call.k_scale)
        v = _read_cache(call.v, run, call.v_scale)
        out[run.rows], lse[run.rows] = attend(call, run, q[run.rows], k, v)
    return out, lse


def runs(call: AttentionCall) -> Iterator[Run]:
    page_size = call.k.shape[1]
    starts = call.cu_seqlens_q.tolist()
    for sequence, len_k in enumerate(call.seqlens_k.tolist()):
        end = starts[sequence + 1]
        for row in range(starts[sequence], end, _QUERIES_AT_ONCE):
            rows = slice(row, min(row + _QUERIES_AT_ONCE, end))
            positions = range(rows.start - end + len_k, rows.stop - end + len_k)
            first_key = max(positions.start - call.left, 0) if call.left >= 0 else 0
            end_key = min(positions.stop + call.right, len_k) if call.right >= 0 else len_k
            keys = range(first_key, max(first_key, end_key))
            first_page, skipped = divmod(first_key, page_size)
            end_page = ceil_div(keys.stop, page_size) if keys else first_page
            pages = call.page_table[sequence, first_page:end_page]
            yield Run(rows, positions, keys, pages, slice(skipped, skipped + len(keys)))


def attend(call: AttentionCall, run: Run, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """One run's output and log-sum-exp."""
    num_queries, q_heads, head_dim = q.shape
    num_keys, kv_heads, value_dim = v.shape
    # [Hkv, its query heads' rows, keys]
    products = torch.bmm(q.transpose(0, 1).reshape(kv_heads, -1, head_dim), k.permute(1, 2, 0))
    scores = _scores(call, run, products.view(q_heads, num_queries, num_keys))
    lse = scores.logsumexp(-1, keepdim=True)
    # An empty row's softmax is 0 / 0, and its answer is 0.
    weights = scores.softmax(-1).masked_fill(lse.isneginf(), 0)[..., :num_keys]
    out = torch.bmm(weights.reshape(products.shape), v.transpose(0, 1))
    return out.view(q_heads, num_queries, value_dim).transpose(0, 1), lse[..., 0].T


def _scores(call: AttentionCall, run: Run, products: Tensor) -> Tensor:
    """[Hq, queries, keys], with the sink as one more key."""
    scores = products * call.softmax_scale
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    # A run's keys are those that some query sees, so a lone query needs no mask.
    if len(run.positions) > 1 or call.alibi_slopes is not None:
        ahead = _arange(run.keys, scores) - _arange(run.positions, scores)[:, None]
        if call.alibi_slopes is not None:
            scores = scores - widen(call.alibi_slopes)[:, None, None] * ahead.abs()
        if call.left >= 0:
            scores = scores.masked_fill(ahead < -call.left, -torch.inf)
        if call.right >= 0:
            scores = scores.masked_fill(ahead > call.right, -torch.inf)
    if call.sinks is not None:
        sinks = call.sinks.to(scores.dtype)[:, None, None].expand(-1, len(run.positions), 1)
        scores = torch.cat([scores, sinks], dim=-1)
    return scores


def _read_cache(cache: Tensor, run: Run, scale: Tensor | None) -> Tensor:
    values = widen(cache.index_select(0, run.pages).flatten(0, 1)[run.within_pages])
    return values if scale is None else values * scale.reshape(-1, 1)


def _arange(span: range, like: Tensor) -> Tensor:
    return torch.arange(span.start, span.stop, device=like.device)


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
