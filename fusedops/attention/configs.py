"""Tile sizes for attention, RoPE and cache writes."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable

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


def _fitted(
    tile: tuple[int, int, int, int],
    head_dim: int,
    value_dim: int,
    itemsize: int,
    facts: DeviceFacts,
) -> AttentionConfig:
    rows, keys, warps, stages = tile
    stage_bytes = keys * (head_dim + value_dim) * itemsize
    query_bytes = rows * head_dim * itemsize
    return AttentionConfig(
        rows, keys, warps, facts.stages_that_fit(stage_bytes, stages, query_bytes)
    )


def _rule(
    rows: int, head_dim: int, value_dim: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    wide_heads = max(head_dim, value_dim) > 128
    keys = 32 if wide_heads else 64  # 128 would spill
    if itemsize == 4:
        # True fp32 runs on CUDA cores, with both operands in registers.
        tile = (min(rows, 32), 32 if max(head_dim, value_dim) <= 64 else 16, 8, 2)
    elif rows == 128 and (facts.has_wgmma or not wide_heads):
        tile = (rows, keys, 8, 3)
    else:
        tile = (min(rows, 64), keys, 4, 3)
    return _fitted(tile, head_dim, value_dim, itemsize, facts)


def _alternatives(
    rows: int, head_dim: int, value_dim: int, itemsize: int, facts: DeviceFacts
) -> Iterator[AttentionConfig]:
    tiles = {
        16: [(16, 64, 4, 4), (16, 128, 4, 3), (16, 32, 2, 4), (16, 64, 2, 3)],
        64: [(64, 64, 4, 2), (64, 128, 4, 2), (32, 64, 4, 3)],
        128: [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 4), (64, 64, 4, 3), (64, 64, 4, 2)],
    }
    if itemsize == 2 and max(head_dim, value_dim) <= 128:
        for tile in tiles[rows]:
            yield _fitted(tile, head_dim, value_dim, itemsize, facts)


# Head sizes come padded.
attention_config = Tunable("attention", _rule, _alternatives)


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
