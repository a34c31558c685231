"""Chooses the config and the number of KV splits for one call of attention forward."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedops.attention.backward_configs import HOPPER_TILES, TWO_PASS_TILES, choose_head_splits
from fusedops.attention.call import AttentionCall, MlaCall, PlanTables
from fusedops.attention.checks import FP8
from fusedops.attention.configs import (
    MIN_KEYS_PER_SPLIT,
    AttentionConfig,
    attention_config,
    choose_block_m,
    choose_num_splits,
    padded_head_dim,
    pointer_config,
)
from fusedops.runtime.arguments import suits_tma
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp

MAX_KEYS = 2**30


def head_class(call: AttentionCall) -> tuple[int, int, int]:
    """The padded D and Dv, and the bytes per value: what every attention config is keyed by."""
    head_dim, head_dim_v = call.q.shape[2], call.v.shape[-1]
    return padded_head_dim(head_dim), padded_head_dim(head_dim_v), call.q.element_size()


def max_keys_of(call: AttentionCall) -> int:
    """The most keys that one sequence could have."""
    k, table = call.k, call.page_table
    count = k.shape[0]
    return min(count if table is None or not count else table.shape[1] * k.shape[1], MAX_KEYS)


def page_size_of(call: AttentionCall) -> int:
    """The page size that kernels compile for, which is 0 for packed keys."""
    if call.page_table is None:
        return 0
    page_size = call.k.shape[1]
    # A cache with one page per sequence may have any length, and shouldn't compile for each.
    return MAX_KEYS if call.page_table.shape[1] == 1 and page_size.bit_count() > 1 else page_size


def can_use_tma(call: AttentionCall, block_n: int) -> bool:
    """TMA reads a whole block of keys from one page."""
    page_size = page_size_of(call)
    has_whole_blocks = page_size < MAX_KEYS and page_size % block_n == 0
    return has_whole_blocks and suits_tma(call.k) and suits_tma(call.v)


def choose_tiling(call: AttentionCall, facts: DeviceFacts) -> tuple[AttentionConfig, int]:
    if call.batch_invariant:
        # Both set the order of the sums, so neither may depend on the batch.
        return attention_config(64, *head_class(call), facts), 1
    key = choose_block_m(rows_per_kv_head(call), call.batch), *head_class(call), facts
    config = attention_config(*key)
    if config.tma and not _gains_from_tma(call, config):
        attention_config.fall_back(*key)
        config = pointer_config(*key)
    return config, num_splits_for(call, config, facts)


def rows_per_kv_head(call: AttentionCall) -> int:
    return call.q.shape[0] * (call.q.shape[1] // call.k.shape[-2])


def num_splits_for(call: AttentionCall, config: AttentionConfig, facts: DeviceFacts) -> int:
    num_tokens, max_keys = call.q.shape[0], max_keys_of(call)
    num_tiles = max(ceil_div(rows_per_kv_head(call), config.block_m), min(call.batch, num_tokens))
    if call.window_left >= 0:
        max_keys = min(max_keys, call.window_left + num_tokens)
    return choose_num_splits(num_tiles * call.k.shape[-2], max_keys, config, facts)


def _gains_from_tma(call: AttentionCall, config: AttentionConfig) -> bool:
    # Registers must convert fp8, and clear a page's unused slots. Wide heads have none to spare.
    would_spill = call.k.dtype in FP8 or (call.page_table is not None and call.v.shape[-1] > 192)
    return not would_spill and can_use_tma(call, config.block_n)


def suits_hopper_kernel(
    facts: DeviceFacts, call: AttentionCall, plan: PlanTables | None = None
) -> bool:
    """Whether the warp-specialised kernel can take a call, and has enough Q tiles to gain."""
    if not facts.has_wgmma or call.batch_invariant:
        return False
    q, k, v = call.q, call.k, call.v
    num_tokens, q_heads, head_dim = q.shape
    num_rows = num_tokens * (q_heads // k.shape[-2])
    if plan is not None:
        is_prefill = plan.tile_rows == 128 and num_tokens > 0
    else:
        # A few Q tiles over many keys are quicker with the portable kernel's KV splits.
        fills_the_gpu = num_tokens * q_heads > 64 * facts.num_sms
        is_prefill = choose_block_m(num_rows, call.batch) == 128 and (
            fills_the_gpu or max_keys_of(call) <= max(2 * num_tokens, 2 * MIN_KEYS_PER_SPLIT)
        )
    return (
        is_prefill
        and q.dtype is k.dtype is not torch.float32
        and 32 < head_dim == v.shape[-1] <= 256
        and call.softmax_scale > 0
        and call.softcap is call.alibi_slopes is call.k_scale is call.v_scale is None
        and (call.page_table is None or k.shape[1] % 16 == 0)
        and num_tokens * q_heads < 2**31
        and has_aligned_heads(q)
        and has_aligned_heads(k)
        and has_aligned_heads(v)
    )


def suits_hopper_backward(facts: DeviceFacts, call: AttentionCall, *rest: Any) -> bool:
    """It adds up dQ with atomics, so it is not for deterministic mode."""
    q, k, v, needs_kv = call.q, call.k, call.v, rest[-1]
    return (
        facts.has_wgmma
        and needs_kv
        and not is_deterministic(call)
        and call.page_table is call.softcap is call.alibi_slopes is None
        and q.dtype is not torch.float32
        and q.shape[2] == v.shape[2] in HOPPER_TILES
        and call.softmax_scale > 0
        # It keeps a whole tile of dQ's sums for each sequence, however short.
        and 64 * call.batch <= q.shape[0] < MAX_KEYS // 4 > k.shape[0]
        and all(map(has_aligned_heads, (q, k, v)))
        and not _needs_row_splits(call, facts)
    )


def _needs_row_splits(call: AttentionCall, facts: DeviceFacts) -> bool:
    """Many rows on few keys, as in cross-attention. Only the portable kernel shares out rows."""
    num_tokens, q_heads, head_dim = call.q.shape
    most_programs = _count_key_blocks(call, HOPPER_TILES[head_dim].block_n) * q_heads
    return num_tokens >= 2 * call.k.shape[0] and most_programs < 2 * facts.num_sms


def _count_key_blocks(call: AttentionCall, block_n: int) -> int:
    """About how many one head of packed keys has."""
    return max(call.k.shape[0] // block_n, call.batch)


def head_splits_for(call: AttentionCall, block_n: int, facts: DeviceFacts) -> int:
    kv_heads = call.k.shape[1]
    num_blocks = _count_key_blocks(call, block_n) * kv_heads
    return choose_head_splits(num_blocks, call.q.shape[1] // kv_heads, facts)


def is_deterministic(call: AttentionCall) -> bool:
    return call.batch_invariant or torch.are_deterministic_algorithms_enabled()


def suits_two_pass_backward(facts: DeviceFacts, call: AttentionCall, *rest: Any) -> bool:
    """Nothing here may depend on the batch, since the choice decides a sequence's bits."""
    q, k, v = call.q, call.k, call.v
    return (
        facts.has_wgmma
        and is_deterministic(call)
        and call.page_table is None
        and q.dtype is not torch.float32
        and q.shape[2] == v.shape[2] in TWO_PASS_TILES
        and q.numel() > 0 < k.numel()
        and q.shape[0] < MAX_KEYS // 4 > k.shape[0]
    )


def suits_hopper_mla(facts: DeviceFacts, mla: MlaCall, plan: PlanTables | None = None) -> bool:
    """Whether the warp-specialised MLA kernel can take a call. Its tile is 64 heads of a token."""
    q, cache = mla.q_latent, mla.latent_cache
    num_tokens, heads, latent_dim = q.shape
    return (
        facts.has_wgmma
        and heads % 64 == 0
        and (latent_dim, mla.q_rope.shape[2]) == (512, 64)
        and q.dtype is cache.dtype is not torch.float32
        and mla.scale > 0
        and cache.shape[1] % 16 == 0
        and num_tokens * heads < 2**31
        and all(map(has_aligned_heads, (q, mla.q_rope, cache, mla.rope_cache)))
    )


def size_class(num_tokens: int, least: int = 256, most: int = 16384) -> int:
    """A power of four above the count. A trial's verdict holds for all that share it."""
    return clamp(4 ** ((num_tokens.bit_length() + 1) // 2), least, most)


def has_aligned_heads(x: Tensor) -> bool:
    """Copies move 16 bytes at a time, and Triton knows only of multiples of 16 values."""
    *strides, last = x.stride()
    is_aligned = math.gcd(x.data_ptr(), x.shape[-1], *strides) % 16 == 0
    return is_aligned and last == 1 and all(strides) and x.numel() > 0


def with_aligned_heads(x: Tensor) -> Tensor:
    return x if has_aligned_heads(x) else x.clone(memory_format=torch.contiguous_format)
