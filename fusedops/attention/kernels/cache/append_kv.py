"""Copies keys and values into their slots of the KV cache."""

import triton
import triton.language as tl

from fusedops.attention.call import CacheWrite
from fusedops.attention.configs import heads_per_program, streaming_warps
from fusedops.attention.kernels.common.heads import copy_to_cache, find_slot, per_head, token_heads
from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.sizes import ceil_div


@triton.jit(do_not_specialize=["num_pages", "page_size"])
def append_kv_kernel(
    k: tl.tuple, v: tl.tuple, k_cache: tl.tuple, v_cache: tl.tuple, slots: tl.tuple,
    k_scale: tl.tuple | None, v_scale: tl.tuple | None, num_pages: tl.tensor, page_size: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HEAD_DIM_V: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    slot = find_slot(slots, token, num_pages, page_size)
    copy_to_cache(k, k_cache, k_scale, token, slot, heads, HEADS, HEAD_DIM)
    copy_to_cache(v, v_cache, v_scale, token, slot, heads, HEADS, HEAD_DIM_V)


def append_kv(write: CacheWrite) -> None:
    k, v, k_cache, v_cache, slots, k_scale, v_scale = write
    num_pages, page_size, heads, head_dim = k_cache.shape
    device_facts(k).check_supports("k_cache", k_cache.dtype)
    block_heads = heads_per_program(heads, head_dim)
    launch(
        append_kv_kernel,
        (k.shape[0], ceil_div(heads, block_heads)),
        token_heads(k), token_heads(v), strided(k_cache), strided(v_cache), strided(slots),
        per_head(k_scale), per_head(v_scale), num_pages, page_size,
        HEADS=heads, HEAD_DIM=head_dim, HEAD_DIM_V=v.shape[2],
        BLOCK_HEADS=block_heads,
        num_warps=streaming_warps(block_heads * head_dim),
    )
