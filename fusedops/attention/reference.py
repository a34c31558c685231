"""Attention, RoPE and cache writes in plain PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.attention import cpu_flash
from fusedops.attention.call import (
    AttentionCall,
    AttentionGrads,
    CacheWrite,
    MergeParts,
    MlaCall,
    PlanTables,
    QkNorm,
    RopeTables,
)
from fusedops.norm.reference import rms_norm
from fusedops.runtime.precision import widen
from fusedops.runtime.sizes import ceil_div

# Queries go a run at a time, so that memory stays linear in tokens.
_QUERY_BLOCK = 256


class Run(NamedTuple):
    """Neighbouring queries of one sequence, and the keys that any of them sees."""

    sequence: int
    rows: slice
    positions: range
    keys: range
    pages: Tensor | None  # that hold the keys; None if they are packed
    slots: slice  # the keys, among those pages' slots or the packed rows
    uses_cpu_flash: bool


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    q = call.q
    out = q.new_zeros(*q.shape[:2], call.v.shape[-1])
    lse = widen(q.new_full(q.shape[:2], -torch.inf))
    for run in _runs(call, allows_cpu_flash=True):
        k, v = _read(call.k, run, call.k_scale), _read(call.v, run, call.v_scale)
        if run.uses_cpu_flash:
            result = cpu_flash.attend(call, q[run.rows], k, v, run.positions.start - run.keys.start)
            if isinstance(result, MergeParts):
                result = merge_attention(result)
            out[run.rows], lse[run.rows] = result
        else:
            qk = torch.bmm(_by_kv_head(widen(q[run.rows]), len(k)), k.mT)
            p, run_lse = _softmax(call, run, _scaled_and_capped(call, qk))
            out[run.rows] = _by_token(torch.bmm(p, v), len(run.positions))
            lse[run.rows] = run_lse.T
    return out, lse


def planned_attention(call: AttentionCall, plan: PlanTables) -> tuple[Tensor, Tensor]:
    """A plan changes only the schedule."""
    return attention(call)


def mla_attention(mla: MlaCall) -> tuple[Tensor, Tensor]:
    call = mla.without_rope()
    out = call.q.new_zeros(call.q.shape)
    lse = widen(call.q.new_full(call.q.shape[:2], -torch.inf))
    for run in _runs(call):
        latents, ropes = (
            _read(cache[:, :, None], run, mla.cache_scale)
            for cache in (mla.latent_cache, mla.rope_cache)
        )
        q_latent, q_rope = (_by_kv_head(widen(q[run.rows]), 1) for q in (mla.q_latent, mla.q_rope))
        p, run_lse = _softmax(call, run, mla.scale * (q_latent @ latents.mT + q_rope @ ropes.mT))
        out[run.rows], lse[run.rows] = _by_token(p @ latents, len(run.positions)), run_lse.T
    return out, lse


def planned_mla_attention(mla: MlaCall, plan: PlanTables) -> tuple[Tensor, Tensor]:
    return mla_attention(mla)


def attention_backward(
    call: AttentionCall,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    needs_kv: bool,
) -> AttentionGrads:
    grad_q = widen(call.q.new_zeros(call.q.shape))
    grad_k, grad_v = (grad_q.new_zeros(x.shape if needs_kv else 0) for x in (call.k, call.v))
    grad_sinks = grad_q.new_zeros(0 if call.sinks is None else len(call.sinks))
    for run in _runs(call):
        k, v = _read(call.k, run, call.k_scale), _read(call.v, run, call.v_scale)
        q, do, d_lse = (
            _by_kv_head(widen(x[run.rows]), len(k)) for x in (call.q, grad_out, grad_lse[..., None])
        )
        scores = _scaled_and_capped(call, q @ k.mT)
        p, run_lse = _softmax(call, run, scores)
        dp = do @ v.mT
        delta = (p * dp).sum(-1, keepdim=True) - d_lse
        d_qk = p * (dp - delta) * call.softmax_scale
        if call.softcap is not None:
            d_qk *= 1 - (scores / call.softcap).square()
        grad_q[run.rows] = _by_token(d_qk @ k, len(run.positions))
        if needs_kv:
            _add_to_keys(grad_k, run, d_qk.mT @ q)
            _add_to_keys(grad_v, run, p.mT @ do)
        if call.sinks is not None:
            p_sink = (call.sinks[:, None] - run_lse).exp().masked_fill(run_lse.isneginf(), 0)
            grad_sinks -= (p_sink * delta.view(run_lse.shape)).sum(-1)
    dtype = call.q.dtype
    kv_dtype = call.k.dtype if needs_kv else dtype
    return AttentionGrads(
        grad_q.to(dtype),
        grad_k.to(kv_dtype),
        grad_v.to(kv_dtype),
        grad_sinks.to(dtype if call.sinks is None else call.sinks.dtype),
    )


def _runs(call: AttentionCall, allows_cpu_flash: bool = False) -> Iterator[Run]:
    starts, lengths = call.cu_seqlens_q.tolist(), call.key_lengths.tolist()
    for sequence in range(call.batch):
        end, seqlen_k = starts[sequence + 1], lengths[sequence]
        if call.page_table is None:
            seqlen_k = lengths[sequence + 1] - lengths[sequence]
        is_flash = allows_cpu_flash and cpu_flash.supports(call, end - starts[sequence], seqlen_k)
        block = cpu_flash.QUERY_BLOCK if is_flash else _QUERY_BLOCK
        for row in range(starts[sequence], end, block):
            rows = slice(row, min(row + block, end))
            positions = range(rows.start - end + seqlen_k, rows.stop - end + seqlen_k)
            first_key = max(positions.start - call.window_left, 0) if call.window_left >= 0 else 0
            end_key = (
                min(positions.stop + call.window_right, seqlen_k)
                if call.window_right >= 0
                else seqlen_k
            )
            keys = range(first_key, max(first_key, end_key))
            pages, first_slot = None, lengths[sequence] + first_key
            if call.page_table is not None:
                first_page, first_slot = divmod(first_key, call.k.shape[1])
                end_page = ceil_div(keys.stop, call.k.shape[1]) if keys else first_page
                pages = call.page_table[sequence, first_page:end_page]
            slots = slice(first_slot, first_slot + len(keys))
            yield Run(sequence, rows, positions, keys, pages, slots, is_flash)


def _scaled_and_capped(call: AttentionCall, qk: Tensor) -> Tensor:
    scores = qk * call.softmax_scale
    return scores if call.softcap is None else call.softcap * torch.tanh(scores / call.softcap)


def _softmax(call: AttentionCall, run: Run, capped: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities P, shaped like `capped`, and the [Hq, queries] log-sum-exp."""
    q_heads, num_queries, num_keys = call.q.shape[1], len(run.positions), len(run.keys)
    scores = capped.view(q_heads, num_queries, num_keys)
    # A run's keys are those that some query sees, so a lone query needs no mask.
    if num_queries > 1 or call.alibi_slopes is not None:
        ahead = _arange(run.keys, scores) - _arange(run.positions, scores)[:, None]
        if call.alibi_slopes is not None:
            slopes = widen(call.alibi_slopes).expand(call.batch, q_heads)[run.sequence]
            scores = scores - slopes[:, None, None] * ahead.abs()
        if call.window_left >= 0:
            scores = scores.masked_fill(ahead < -call.window_left, -torch.inf)
        if call.window_right >= 0:
            scores = scores.masked_fill(ahead > call.window_right, -torch.inf)
    if call.sinks is not None:
        sinks = call.sinks.to(scores.dtype)[:, None, None].expand(-1, num_queries, 1)
        scores = torch.cat([scores, sinks], dim=-1)
    lse = scores.logsumexp(-1, keepdim=True)
    # An empty row's softmax is 0 / 0, and its answer is 0.
    p = scores.softmax(-1).masked_fill(lse.isneginf(), 0)[..., :num_keys]
    return p.reshape(capped.shape), lse[..., 0]


def _read(source: Tensor, run: Run, scale: Tensor | None) -> Tensor:
    """A run's keys or values, as [Hkv, keys, D]."""
    if run.pages is not None:
        source = source.index_select(0, run.pages).flatten(0, 1)
    values = widen(source[run.slots]).transpose(0, 1)
    return values if scale is None else values * scale.reshape(-1, 1, 1)


def _add_to_keys(acc: Tensor, run: Run, grads: Tensor) -> None:
    if run.pages is None:
        acc[run.slots] += grads.transpose(0, 1)
    else:
        pages = acc.new_zeros(len(run.pages), *acc.shape[1:])
        pages.flatten(0, 1)[run.slots] = grads.transpose(0, 1)
        acc.index_add_(0, run.pages, pages)


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """[queries, Hq, D] as [Hkv, each of its query heads' queries, D]."""
    return x.transpose(0, 1).reshape(kv_heads, -1, x.shape[2])


def _by_token(x: Tensor, num_queries: int) -> Tensor:
    return x.view(-1, num_queries, x.shape[2]).transpose(0, 1)


def _arange(span: range, like: Tensor) -> Tensor:
    return torch.arange(span.start, span.stop, device=like.device)


def merge_attention(parts: MergeParts) -> tuple[Tensor, Tensor]:
    a, p_a, b, p_b = _weighted_parts(parts)
    out = (p_a * a + p_b * b).to(parts.out_a.dtype)
    return out.contiguous(), torch.logaddexp(parts.lse_a, parts.lse_b).contiguous()


def merge_attention_backward(parts: MergeParts, grad_out: Tensor, grad_lse: Tensor) -> MergeParts:
    a, p_a, b, p_b = _weighted_parts(parts)
    cross = (p_a * p_b * grad_out * (a - b)).sum(-1)
    grads = (
        (p_a * grad_out).to(parts.out_a.dtype),
        p_a[..., 0] * grad_lse + cross,
        (p_b * grad_out).to(parts.out_a.dtype),
        p_b[..., 0] * grad_lse - cross,
    )
    return MergeParts(*(grad.contiguous() for grad in grads))


def _weighted_parts(parts: MergeParts) -> tuple[Tensor, ...]:
    """Each part and its softmax weight. An empty part has none, whatever its output holds."""
    lses = torch.stack([parts.lse_a, parts.lse_b])[..., None]
    is_empty = lses.isneginf()
    p_a, p_b = lses.softmax(0).masked_fill(is_empty, 0)
    a, b = widen(torch.stack([parts.out_a, parts.out_b])).masked_fill(is_empty, 0)
    return a, p_a, b, p_b


def rope(
    q: Tensor, k: Tensor, tables: RopeTables, interleaved: bool, inverse: bool
) -> tuple[Tensor, Tensor]:
    positions, cos, sin = tables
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


def append_kv(write: CacheWrite) -> None:
    k, v, k_cache, v_cache, slots, k_scale, v_scale = write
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


def norm_rope_append(write: CacheWrite, q: Tensor, tables: RopeTables, norm: QkNorm) -> Tensor:
    normed_q, normed_k = (
        widen(x) if weight is None else rms_norm(widen(x), weight, norm.eps)
        for x, weight in ((q, norm.q_weight), (write.k, norm.k_weight))
    )
    new_q, new_k = rope(normed_q, normed_k, tables, interleaved=False, inverse=False)
    append_kv(write._replace(k=new_k))
    return new_q.to(q.dtype)
