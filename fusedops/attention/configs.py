"""Tile sizes for attention, RoPE and cache writes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable

MAX_SPLITS = 128
# A plan cuts keys at multiples of this, which every tile size that runs one must divide.
PLAN_KEYS = 64
# Below this, a split's partial result and its merge cost more than the split saves.
MIN_KEYS_PER_SPLIT = 256


@dataclass(frozen=True)
class AttentionConfig:
    block_m: int  # (token, query head) pairs of one KV head
    block_n: int  # keys
    num_warps: int
    num_stages: int
    tma: bool = False  # for the keys that need no mask
    # The heaviest causal tiles always go first: of all heads, or of one KV head after another,
    # whose keys then stay in L2.
    head_major: bool = False


_STORED_AS = {
    "max_rows": "rows",
    "head_dim_v": "value_dim",
    "block_m": "block_rows",
    "block_n": "block_keys",
    "head_major": "by_head",
}


def choose_block_m(num_rows: int, batch: int) -> int:
    """The BLOCK_M that suits a batch's mean sequence: decode, short chunks, or prefill."""
    mean_rows = ceil_div(num_rows, max(batch, 1))
    return 16 if mean_rows <= 16 else 64 if mean_rows <= 64 else 128


def padded_head_dim(head_dim: int) -> int:
    """Tiles are powers of two, and a GEMM's K is at least 16."""
    return max(16, next_power_of_2(head_dim))


def _fitted(
    tile: tuple[int, int, int, int],
    head_dim: int,
    head_dim_v: int,
    itemsize: int,
    facts: DeviceFacts,
) -> AttentionConfig:
    """A config with as many of the tile's stages as fit in shared memory."""
    rows, keys, warps, stages = tile
    stage_bytes = keys * (head_dim + head_dim_v) * itemsize
    query_bytes = rows * head_dim * itemsize
    return AttentionConfig(
        rows, keys, warps, facts.stages_that_fit(stage_bytes, stages, query_bytes)
    )


def _rule(
    max_rows: int, head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    """`max_rows` comes from `choose_block_m`. A tile is (BLOCK_M, BLOCK_N, warps, stages)."""
    wide_heads = max(head_dim, head_dim_v) > 128
    keys = 32 if wide_heads else 64  # 128 would spill
    if itemsize == 4:
        # True fp32 runs on CUDA cores, with both operands in registers.
        tile = (min(max_rows, 32), 32 if max(head_dim, head_dim_v) <= 64 else 16, 8, 2)
    elif max_rows == 128 and (facts.has_wgmma or not wide_heads):
        tile = (max_rows, 16, 8, 4) if wide_heads else (max_rows, keys, 8, 3)
    else:
        # Wide heads need eight warps' registers.
        tile = (min(max_rows, 64), keys, 8 if wide_heads else 4, 3)
    return _fitted(tile, head_dim, head_dim_v, itemsize, facts)


def _alternatives(
    max_rows: int, head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> Iterator[AttentionConfig]:
    tiles = {
        16: [(16, 64, 4, 4), (16, 128, 4, 3), (16, 32, 2, 4), (16, 64, 2, 3)],
        64: [(64, 64, 4, 2), (64, 128, 4, 2), (32, 64, 4, 3)],
        128: [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 4), (64, 64, 4, 3), (64, 64, 4, 2)],
    }
    if itemsize == 2 and max(head_dim, head_dim_v) <= 128:
        for tile in tiles[max_rows]:
            yield _fitted(tile, head_dim, head_dim_v, itemsize, facts)
        rule = _rule(max_rows, head_dim, head_dim_v, itemsize, facts)
        if max_rows == 128:
            yield replace(rule, head_major=True)
        if max_rows == 128 and facts.has_wgmma:
            # Descriptors free the registers that 128 keys need.
            for keys, stages in ((64, 3), (128, 2), (128, 3)):
                yield replace(rule, block_n=keys, num_stages=stages, tma=True)


# Head sizes come padded.
attention_config = Tunable("attention", _rule, _alternatives, _STORED_AS)


def _planned_rule(
    max_rows: int, head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    if (max_rows, itemsize, max(head_dim, head_dim_v)) == (64, 2, 128):
        # Four warps can't hold the loop over items beside the addresses of 64 keys.
        return _fitted((64, 32, 4, 5), head_dim, head_dim_v, itemsize, facts)
    if (max_rows, itemsize, max(head_dim, head_dim_v)) == (64, 2, 256):
        return _fitted((64, 16, 8, 4), head_dim, head_dim_v, itemsize, facts)
    return _rule(max_rows, head_dim, head_dim_v, itemsize, facts)


def _planned_alternatives(
    max_rows: int, head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> Iterator[AttentionConfig]:
    others = _alternatives(max_rows, head_dim, head_dim_v, itemsize, facts)
    return (
        config
        for config in others
        if config.block_n <= PLAN_KEYS and not (config.tma or config.head_major)
    )


planned_config = Tunable("planned_attention", _planned_rule, _planned_alternatives, _STORED_AS)


def _backward_alternatives(
    tiles: list[tuple[int, int, int, int]],
    head_dim: int,
    head_dim_v: int,
    itemsize: int,
    facts: DeviceFacts,
) -> Iterator[AttentionConfig]:
    if itemsize == 2 and max(head_dim, head_dim_v) <= 128 and facts.has_wgmma:
        yield from (AttentionConfig(*tile) for tile in tiles)


def _query_grad_rule(
    head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    if itemsize == 4:
        return AttentionConfig(16, 16, 8, 2)
    if max(head_dim, head_dim_v) > 128:
        return AttentionConfig(64, 32, 8, 2) if facts.has_wgmma else AttentionConfig(32, 16, 4, 2)
    return AttentionConfig(128, 32, 8, 4) if facts.has_wgmma else AttentionConfig(64, 32, 4, 2)


def _key_grad_rule(
    head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    """The two gradients of a tile of keys stay in registers, and the queries stream past."""
    if itemsize == 4:
        return AttentionConfig(16, 16, 8, 2)
    if max(head_dim, head_dim_v) > 128:
        return AttentionConfig(32, 32, 8, 2 if facts.has_wgmma else 1)
    return AttentionConfig(32, 128, 8, 3) if facts.has_wgmma else AttentionConfig(32, 64, 8, 2)


query_grad_config = Tunable(
    "attention_query_grad",
    _query_grad_rule,
    partial(_backward_alternatives, [(128, 64, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3)]),
    _STORED_AS,
)
key_grad_config = Tunable(
    "attention_key_grad",
    _key_grad_rule,
    partial(_backward_alternatives, [(64, 128, 8, 2), (64, 128, 8, 3), (32, 64, 4, 3)]),
    _STORED_AS,
)


def choose_num_splits(
    busy_programs: int, max_keys: int, config: AttentionConfig, facts: DeviceFacts
) -> int:
    """How many ways to split the keys (split-KV), when the Q tiles alone would leave SMs idle."""
    # Two decode programs fit on an SM, and two waves of them even out ragged lengths.
    wanted = facts.num_sms * (4 if config.block_m == 16 else 1)
    most = clamp(max_keys // MIN_KEYS_PER_SPLIT, 1, MAX_SPLITS)
    return clamp(wanted // max(busy_programs, 1), 1, most)


def heads_per_program(num_heads: int, head_dim: int) -> int:
    """For kernels that stream one token's heads: up to 4,096 values per program."""
    return clamp(4096 // next_power_of_2(head_dim), 1, next_power_of_2(num_heads))


def streaming_warps(num_values: int) -> int:
    """Few enough that each thread still moves 128 bits at a time."""
    return clamp(num_values // 256, 1, 4)
