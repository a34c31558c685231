"""Chooses the config and the number of KV splits for one call of attention forward."""

from fusedops.attention.call import AttentionCall
from fusedops.attention.checks import FP8
from fusedops.attention.configs import (
    HOPPER_TILES,
    AttentionConfig,
    attention_config,
    choose_block_m,
    choose_num_splits,
    padded_head_dim,
    pointer_config,
)
from fusedops.runtime.arguments import suits_tma
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div

MAX_KEYS = 2**30


def head_class(call: AttentionCall) -> tuple[int, int, int]:
    """The padded D and Dv, and the bytes per value: what every attention config is keyed by."""
    head_dim, head_dim_v = call.q.shape[2], call.v.shape[-1]
    return padded_head_dim(head_dim), padded_head_dim(head_dim_v), call.q.element_size()


def max_keys_of(call: AttentionCall) -> int:
    """The most keys that one sequence could have."""
    k, table = call.k, call.page_table
    return min(len(k) if table is None or not len(k) else table.shape[1] * k.shape[1], MAX_KEYS)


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


def wants_hopper_kernel(facts: DeviceFacts, call: AttentionCall) -> bool:
    return choose_tiling(call, facts, may_warp_specialize=True)[0].warp_specialize


def choose_tiling(
    call: AttentionCall, facts: DeviceFacts, may_warp_specialize: bool = False
) -> tuple[AttentionConfig, int]:
    if call.batch_invariant:
        # Both set the order of the sums, so neither may depend on the batch.
        return attention_config(64, *head_class(call), facts), 1
    key = choose_block_m(rows_per_kv_head(call), call.batch), *head_class(call), facts
    config = attention_config(*key)
    if config.warp_specialize:
        suits = may_warp_specialize and _suits_hopper_kernel(call)
        if suits and num_splits_for(call, config, facts) == 1:
            return config, 1
        config = attention_config.fall_back(*key)
    if config.tma and not _gains_from_tma(call, config):
        attention_config.fall_back(*key)
        config = pointer_config(*key)
    return config, num_splits_for(call, config, facts)


def rows_per_kv_head(call: AttentionCall) -> int:
    return len(call.q) * (call.q.shape[1] // call.k.shape[-2])


def num_splits_for(call: AttentionCall, config: AttentionConfig, facts: DeviceFacts) -> int:
    num_tokens, max_keys = len(call.q), max_keys_of(call)
    num_tiles = max(ceil_div(rows_per_kv_head(call), config.block_m), min(call.batch, num_tokens))
    if call.window_left >= 0:
        max_keys = min(max_keys, call.window_left + num_tokens)
    return choose_num_splits(num_tiles * call.k.shape[-2], max_keys, config, facts)


def _gains_from_tma(call: AttentionCall, config: AttentionConfig) -> bool:
    # Registers must convert fp8, and clear a page's unused slots. Wide heads have none to spare.
    would_spill = call.k.dtype in FP8 or (call.page_table is not None and call.v.shape[-1] > 192)
    return not would_spill and can_use_tma(call, config.block_n)


def _suits_hopper_kernel(call: AttentionCall) -> bool:
    head_dim = call.q.shape[2]
    return (
        head_dim == call.v.shape[-1]
        and head_dim in HOPPER_TILES
        and call.k.dtype == call.q.dtype
        and call.softcap is None
        and call.alibi_slopes is None
        # Its copies move 16 bytes at a time, and Triton knows only of multiples of 16 values.
        and all(suits_tma(x) and not any(s % 16 for s in x.stride()[:-1]) for x in (call.k, call.v))
    )
