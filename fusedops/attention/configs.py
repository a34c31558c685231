"""Tile sizes for attention, RoPE and cache writes."""

import functools
from dataclasses import dataclass

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2

MAX_SPLITS = 128
# Below this, a split's partial result and its merge cost more than the split saves.
MIN_KEYS_PER_SPLIT = 256


@dataclass(frozen=True)
class AttentionConfig:
    block_rows: int  # (token, query head) pairs of one KV head
    block_keys: int
    num_warps: int
    num_stages: int


def row_class(num_rows: int, batch: int) -> int:
    """The tile height that suits a batch's mean sequence: decode, short chunks, or prefill."""
    mean_rows = ceil_div(num_rows, max(batch, 1))
    return 16 if mean_rows <= 16 else 64 if mean_rows <= 64 else 128


def padded_head_dim(head_dim: int) -> int:
    """Tiles are powers of two, and a product is at least 16 deep."""
    return max(16, next_power_of_2(head_dim))


@functools.cache
def attention_config(
    rows: int, head_dim: int, value_dim: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    head_dim, value_dim = padded_head_dim(head_dim), padded_head_dim(value_dim)
    wide_heads = max(head_dim, value_dim) > 128
    if itemsize == 4:
        # True fp32 runs on CUDA cores, with both operands in registers.
        rows, keys, warps, stages = min(rows, 32), 16 if wide_heads else 32, 8, 2
    elif rows == 128 and (facts.has_wgmma or not wide_heads):
        # 128 keys a tile would spill.
        keys, warps, stages = 32 if wide_heads else 64, 8, 3
    else:
        rows, keys, warps, stages = min(rows, 64), 32 if wide_heads else 64, 4, 3
    stage_bytes = keys * (head_dim + value_dim) * itemsize
    query_bytes = rows * head_dim * itemsize
    return AttentionConfig(
        rows, keys, warps, facts.stages_that_fit(stage_bytes, stages, query_bytes)
    )


def num_splits(
    busy_programs: int, max_keys: int, config: AttentionConfig, facts: DeviceFacts
) -> int:
    """Into how many spans to cut the keys, when the query tiles alone would leave SMs idle."""
    # Two decode programs fit on an SM, and two waves of them even out ragged lengths.
    wanted = facts.num_sms * (4 if config.block_rows == 16 else 1)
    most = clamp(max_keys // MIN_KEYS_PER_SPLIT, 1, MAX_SPLITS)
    return clamp(wanted // max(busy_programs, 1), 1, most)


def heads_per_program(num_heads: int, head_dim: int) -> int:
    """For kernels that stream one token's heads: up to 4,096 values a program."""
    return clamp(4096 // next_power_of_2(head_dim), 1, next_power_of_2(num_heads))


def streaming_warps(num_values: int) -> int:
    """Few enough that each thread still moves 128 bits at a time."""
    return clamp(num_values // 256, 1, 4)
