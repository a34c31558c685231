"""QK-norm, RoPE and the KV cache write, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import CacheWrite, QkNorm, RopeTables
from fusedops.attention.configs import heads_per_program, streaming_warps
from fusedops.attention.kernels.common.heads import (
    copy_to_cache,
    find_slot,
    head_pointers,
    load_angles,
    per_head,
    rotate,
    token_heads,
    write_cache,
)
from fusedops.norm.kernels.statistics import rstd
from fusedops.runtime.arguments import as_matrix, strided, strided_or_none
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_vector, pdl_wait


@triton.jit
def norm_and_rotate(
    source: tl.tensor, mask: tl.tensor, weight: tl.tuple | None, eps: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr,
) -> tl.tuple:
    pairs = tl.arange(0, cos.shape[1])[None, :]
    first = tl.load(source + pairs, mask, other=0.0).to(tl.float32)  # [BLOCK_HEADS, D / 2]
    second = tl.load(source + HALF + pairs, mask, other=0.0).to(tl.float32)
    if weight is not None:
        scale = rstd(first * first + second * second, eps, 2 * HALF)
        first = first * scale * load_vector(weight, pairs, pairs < HALF)
        second = second * scale * load_vector(weight, HALF + pairs, pairs < HALF)
    return rotate(first, second, cos, sin)


@triton.jit(do_not_specialize=["num_pages", "page_size", "max_position"])
def norm_rope_append_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, q_out: tl.tensor,
    k_cache: tl.tuple, v_cache: tl.tuple, slots: tl.tuple,
    k_scale: tl.tuple | None, v_scale: tl.tuple | None, num_pages: tl.tensor, page_size: tl.tensor,
    positions: tl.tuple, cos: tl.tuple, sin: tl.tuple, max_position: tl.tensor,
    q_weight: tl.tuple | None, k_weight: tl.tuple | None, eps: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_DIM_V: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    cosines, sines = load_angles(positions, cos, sin, max_position, token, HALF)
    pairs = tl.arange(0, cosines.shape[1])
    Q_BLOCKS: tl.constexpr = (Q_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)

    if tl.program_id(1) < Q_BLOCKS:
        mask = (heads < Q_HEADS)[:, None] & (pairs < HALF)[None, :]
        source = head_pointers(q, token, heads)
        first, second = norm_and_rotate(source, mask, q_weight, eps, cosines, sines, HALF)
        target = q_out + (token * Q_HEADS + heads[:, None]) * (2 * HALF) + pairs[None, :]
        tl.store(target, first, mask)
        tl.store(target + HALF, second, mask)
    else:
        heads -= Q_BLOCKS * BLOCK_HEADS
        slot = find_slot(slots, token, num_pages, page_size)
        mask = (heads < KV_HEADS)[:, None] & (pairs < HALF)[None, :]
        source = head_pointers(k, token, heads)
        first, second = norm_and_rotate(source, mask, k_weight, eps, cosines, sines, HALF)
        copy_to_cache(v, v_cache, v_scale, token, slot, heads, KV_HEADS, HEAD_DIM_V)
        write_cache(k_cache, k_scale, slot, heads, pairs, first, mask, KV_HEADS)
        write_cache(k_cache, k_scale, slot, heads, HALF + pairs, second, mask, KV_HEADS)


def norm_rope_append(write: CacheWrite, q: Tensor, tables: RopeTables, norm: QkNorm) -> Tensor:
    k, v, k_cache, v_cache, slots, k_scale, v_scale = write
    positions, cos, sin = tables
    q_out = q.new_empty(q.shape)
    num_tokens, q_heads, head_dim = q.shape
    num_pages, page_size, kv_heads, head_dim_v = v_cache.shape
    device_facts(k).check_supports("k_cache", k_cache.dtype)
    block_heads = heads_per_program(max(q_heads, kv_heads), 2 * head_dim)
    launch(
        norm_rope_append_kernel,
        (num_tokens, ceil_div(q_heads, block_heads) + ceil_div(kv_heads, block_heads)),
        token_heads(q), token_heads(k), token_heads(v), q_out,
        strided(k_cache), strided(v_cache), strided(slots),
        per_head(k_scale), per_head(v_scale), num_pages, page_size,
        strided(positions), as_matrix(cos), as_matrix(sin), cos.shape[0],
        strided_or_none(norm.q_weight), strided_or_none(norm.k_weight), norm.eps,
        Q_HEADS=q_heads, KV_HEADS=kv_heads, HALF=head_dim // 2, HEAD_DIM_V=head_dim_v,
        BLOCK_HEADS=block_heads, **pdl_options(q, num_tokens),
        num_warps=streaming_warps(block_heads * head_dim // 2),
    )
    return q_out
