"""Attention and RoPE as a textbook writes them, apart from the library's own reference."""

from itertools import accumulate, pairwise

import torch

from tests.support import ints, randn

OPTIONS = {
    "window": lambda: {"window": (70, 0)},
    "two-sided": lambda: {"window": (3, 90), "causal": False},
    "huge-window": lambda: {"window": (2**40, 2**31 - 1), "causal": False},
    "softcap": lambda: {"softcap": 1.5},
    "loose-softcap": lambda: {"softcap": 50.0},
    "sinks": lambda: {"sinks": randn(4, std=3)},
    "alibi": lambda: {"alibi_slopes": randn(4).abs() / 8, "causal": False},
    "negative-scale": lambda: {"scale": -0.3},
    "zero-scale": lambda: {"scale": 0.0},
}


def plain_attention(
    q, k, v, *, causal, scale=None, window=None, softcap=None, sinks=None, alibi_slopes=None
):
    """One sequence, with matmuls in the inputs' dtype and the softmax in fp32."""
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scale = q.shape[2] ** -0.5 if scale is None else scale
    scores = torch.einsum("qhd,khd->hqk", q, k).to(wide) * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    keys, queries = (torch.arange(len(x), device=q.device) for x in (k, q))
    ahead = keys - (queries + len(k) - len(q))[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(wide)[:, None, None] * ahead.abs()
    left, right = window or (-1, -1)
    hidden = (ahead > 0) & causal | (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(wide)[:, None, None].expand(-1, len(q), 1)], dim=-1)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)[..., : len(k)]
    lse = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf)
    return torch.einsum("hqk,khd->qhd", weights.to(q.dtype), v), lse.T


def with_padding(results, q):
    """Join the sequences' outputs and lse, and fill the rows past them."""
    out, lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    missing = len(q) - len(out)
    return (
        torch.cat([out, out.new_zeros(missing, *out.shape[1:])]),
        torch.cat([lse, lse.new_full((missing, lse.shape[1]), -torch.inf)]),
    )


def plain_paged(q, k_cache, v_cache, page_table, cu_seqlens_q, seqlens_k, **options):
    starts, page_size = cu_seqlens_q.tolist(), k_cache.shape[1]
    results = []
    for index, length in enumerate(seqlens_k.tolist()):
        pages = page_table[index, : -(-length // page_size)]
        k, v = (cache[pages].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        results.append(plain_attention(q[starts[index] : starts[index + 1]], k, v, **options))
    return with_padding(results, q)


def plain_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, alibi_slopes=None, **options):
    spans = zip(*(pairwise(cu.tolist()) for cu in (cu_seqlens_q, cu_seqlens_k)), strict=True)
    results = []
    for index, ((a, b), (c, d)) in enumerate(spans):
        is_batched = alibi_slopes is not None and alibi_slopes.ndim == 2
        slopes = alibi_slopes[index] if is_batched else alibi_slopes
        results.append(plain_attention(q[a:b], k[c:d], v[c:d], alibi_slopes=slopes, **options))
    return with_padding(results, q)


def packed_inputs(lengths, heads=(4, 2), dims=(32, 32), dtype=torch.float32, padding=0):
    starts = [[0, *accumulate(side)] for side in zip(*lengths, strict=True)]
    q = randn(starts[0][-1] + padding, heads[0], dims[0], dtype=dtype)
    k, v = (randn(starts[1][-1] + padding, heads[1], dim, dtype=dtype) for dim in dims)
    return q, k, v, *map(ints, starts)


def paged_inputs(
    lengths, heads=(4, 2), dims=(32, 32), page_size=16, dtype=torch.float32, padding=0
):
    """From (queries, keys) pairs. Unused slots are NaN, and unused table entries are invalid."""
    q_lengths, k_lengths = zip(*lengths, strict=True)
    counts = [-(-length // page_size) for length in k_lengths]
    order = torch.randperm(sum(counts) + 2).tolist()
    caches = [randn(len(order), page_size, heads[1], dim, dtype=dtype) for dim in dims]
    table, unused = [], torch.ones(len(order), page_size, dtype=torch.bool)
    for count, length in zip(counts, k_lengths, strict=True):
        pages = [order.pop() for _ in range(count)]
        table.append(pages + [2**30] * (max(counts) + 1 - count))
        unused[pages] = (torch.arange(count * page_size) >= length).view(count, page_size)
    for cache in caches:
        cache[unused] = torch.nan
    q = randn(sum(q_lengths) + padding, heads[0], dims[0], dtype=dtype)
    return q, *caches, ints(table), ints([0, *accumulate(q_lengths)]), ints(k_lengths)


def plain_rope(x, positions, cos, sin, interleaved=False):
    cos, sin = (table[positions, None].to(x.dtype) for table in (cos, sin))
    rotated, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    a, b = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, dim=-1)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], dim=-1)
