"""An attention call on noise, of about the sizes of a real one, for a first-use trial."""

import math

import numpy as np
import torch
from torch import Tensor

from fusedops.attention.call import AttentionCall, MlaCall, PlanTables
from fusedops.attention.plan import plan_attention, tables_for_call
from fusedops.attention.tiling import MAX_KEYS, max_keys_of, page_size_of
from fusedops.runtime.sizes import ceil_div, clamp
from fusedops.runtime.trials import MAX_BYTES

_MAX_TOKENS, MAX_HISTORY = 16384, 4096
MAX_MLA_TOKENS = 256
_TILE_ROWS = _TILE_KEYS = 128
_PAGE_STEP = 48  # a multiple of 16, none of whose multiples is a power of two


def noise_like(
    generator: torch.Generator,
    call: AttentionCall,
    plan: PlanTables | None,
    max_bytes: int = MAX_BYTES // 2,
    min_keys: int = 0,
) -> tuple[AttentionCall, PlanTables | None]:
    """It keeps the call's heads, pages and options. The lengths are on the GPU, so it guesses.

    Its q takes at most an eighth of `max_bytes`, and its k and v less than a third each. Within
    that and the window, earlier keys bring its keys up to `min_keys`.
    """
    q, k = call.q, call.k
    _, q_heads, head_dim = q.shape
    kv_heads, budget = k.shape[-2], max_bytes // 8 // (head_dim * q.itemsize)  # in heads
    max_keys = max(budget // kv_heads, 1)
    num_tokens = clamp(budget // q_heads, 1, min(q.shape[0], _MAX_TOKENS))
    has_one_page_each = page_size_of(call) == MAX_KEYS
    page_size = _PAGE_STEP if has_one_page_each else page_size_of(call) or 1
    if 2 * page_size > max_keys:
        page_size = math.gcd(page_size, _TILE_KEYS)  # which is copied in the same pieces
    # Fewer tokens make fewer sequences, since shorter ones would favour another kernel.
    batch = call.batch * num_tokens // max(q.shape[0], 1)
    batch = max(min(batch, num_tokens // 16, max_keys // (2 * page_size)), 1)
    if call.page_table is None:
        history = (k.shape[0] - q.shape[0]) // max(call.batch, 1)
    else:
        history = max_keys_of(call) - ceil_div(q.shape[0], max(call.batch, 1))
    wanted = ceil_div(min_keys - num_tokens, batch)
    if call.window_left >= 0:
        wanted = min(wanted, call.window_left)
    history = clamp(max(min(history, MAX_HISTORY), wanted), 0, max_keys // (2 * batch))
    # Uneven lengths, which end inside tiles and pages.
    starts = (np.linspace(0, 1, batch + 1) ** 1.5 * num_tokens).astype(np.int64)
    seqlens_k = np.diff(starts) + history

    def normal(*shape: int, like: Tensor = q) -> Tensor:
        return like.new_empty(shape).normal_(generator=generator)

    key_lengths, table = np.append(0, seqlens_k.cumsum()), None
    kv_shape = [int(key_lengths[-1])]
    if call.page_table is not None:
        if has_one_page_each:
            page_size = ceil_div(int(seqlens_k.max()), _PAGE_STEP) * _PAGE_STEP
        counts = -(-seqlens_k // page_size)
        # A table of one column may compile to another kernel, so it has one only if the call's has.
        columns = 1 if has_one_page_each else max(counts.max(), 2)
        pages = (counts.cumsum() - counts)[:, None] + np.arange(columns)
        key_lengths, kv_shape = seqlens_k, [int(counts.sum()), page_size]
        table = _indices(kv_shape[0] - 1 - pages, call.page_table)
    noise = call._replace(
        q=normal(num_tokens, q_heads, head_dim),
        k=normal(*kv_shape, kv_heads, head_dim),
        v=normal(*kv_shape, kv_heads, head_dim),
        sinks=None if call.sinks is None else normal(q_heads, like=call.sinks),
        cu_seqlens_q=_indices(starts, call.cu_seqlens_q),
        key_lengths=_indices(key_lengths, call.key_lengths),
        page_table=table,
        scale=None,
    )
    if plan is None or table is None:
        return noise, None
    # Room for a tile's worth of further tokens gives the plan the tallest tiles, as the call's has.
    noise_plan = plan_attention(
        table, noise.cu_seqlens_q, noise.key_lengths, num_q_heads=q_heads, num_kv_heads=kv_heads,
        head_dim=head_dim, page_size=page_size, causal=False,
        window=(call.window_left, call.window_right), max_tokens=num_tokens + batch + _TILE_ROWS,
    )  # fmt: skip
    return noise, tables_for_call(noise_plan, noise)


def mla_noise_like(
    generator: torch.Generator,
    mla: MlaCall,
    plan: PlanTables | None,
    max_bytes: int = MAX_BYTES // 4,
) -> tuple[MlaCall, PlanTables | None]:
    """A decode step with the call's heads and pages, and as many tokens to a sequence.

    Its q and its cache together take about `max_bytes` at most.
    """
    q, call = mla.q_latent, mla.without_rope()
    heads, dims = q.shape[1], [q.shape[2], mla.q_rope.shape[2]]
    budget = max_bytes * 2 // 3 // (sum(dims) * q.itemsize)  # in keys, or in Q's heads
    num_tokens = clamp(budget // 4 // heads, 1, min(q.shape[0], MAX_MLA_TOKENS))
    batch = clamp(call.batch * num_tokens // q.shape[0], 1, num_tokens)
    max_keys = clamp(max_keys_of(call), 1, min(MAX_HISTORY, budget // batch))
    page_size, has_one_page_each = mla.latent_cache.shape[1], page_size_of(call) == MAX_KEYS
    if has_one_page_each:
        page_size = ceil_div(max_keys, _PAGE_STEP) * _PAGE_STEP
    elif 4 * page_size > budget // batch:
        page_size = math.gcd(page_size, _TILE_KEYS)  # which is copied in the same pieces
    # Uneven lengths, which end inside blocks and pages.
    seqlens_k = max_keys - 37 * np.arange(1, batch + 1) % ceil_div(max_keys, 4)
    count = ceil_div(max_keys, page_size)
    # A table of one column may compile to another kernel, so it has one only if the call's has.
    pages = count * np.arange(batch)[:, None] + np.arange(1 if has_one_page_each else max(count, 2))

    def parts(*shape: int) -> list[Tensor]:
        return q.new_empty(*shape, sum(dims)).normal_(generator=generator).split(dims, -1)

    indices = (
        _indices(batch * count - 1 - pages, mla.page_table),
        _indices(np.arange(batch + 1) * num_tokens // batch, mla.cu_seqlens_q),
        _indices(seqlens_k, mla.seqlens_k),
    )
    (q_latent, q_rope), (latents, ropes) = parts(num_tokens, heads), parts(batch * count, page_size)
    noise = MlaCall(
        q_latent, q_rope, latents, ropes, None, *indices, sum(dims) ** -0.5, mla.causal
    )  # fmt: skip
    if plan is None:
        return noise, None
    # Room for further tokens gives the plan tiles as tall as the call's.
    noise_plan = plan_attention(
        *indices, num_q_heads=heads, num_kv_heads=1, head_dim=dims[0], page_size=page_size,
        causal=mla.causal, max_tokens=num_tokens + plan.tile_rows // heads,
    )  # fmt: skip
    return noise, tables_for_call(noise_plan, noise.without_rope())


def _indices(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like.device, like.dtype)
