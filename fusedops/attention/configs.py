"""Tile sizes for attention forward, RoPE and cache writes."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusedops.runtime.devices import KIB, DeviceFacts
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
    one_pass: bool = False  # backward's dK/dV kernel also adds up dQ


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


def pointer_config(
    max_rows: int, head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    """Forward's config without TMA. `max_rows` comes from `choose_block_m`.

    A tile is (BLOCK_M, BLOCK_N, warps, stages).
    """
    width = max(head_dim, head_dim_v)
    if width > 256:
        is_roomy = itemsize == 2 and facts.shared_bytes > 128 * KIB
        tile = (min(max_rows, 32), 32, 8, 3) if is_roomy else (16, 16, 8, 2)
    elif itemsize == 4:
        # True fp32 runs on CUDA cores, with both operands in registers.
        tile = (min(max_rows, 32), 32 if width <= 64 else 16, 8, 2)
    elif max_rows == 128 and (facts.has_wgmma or width <= 128):
        tile = (128, 64, 8, 3)  # the addresses of 128 keys would spill
    elif width <= 128:
        tile = (max_rows, 64, 4, 3)
    else:
        tile = (min(max_rows, 64), 32, 8, 3)  # wide heads need eight warps' registers
    return _fitted(tile, head_dim, head_dim_v, itemsize, facts)


def _rule(
    max_rows: int, head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    config = pointer_config(max_rows, head_dim, head_dim_v, itemsize, facts)
    # The simulator can't run sm_100's code, so there the tuner must check TMA on the card.
    if config.block_m < 128 or not facts.has_wgmma:
        return config
    return _tma_config(head_dim, head_dim_v, itemsize, facts)


def _tma_config(
    head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    # TMA frees the registers that 128 keys need. On sm_100 their scores would spill.
    keys = 128 if facts.has_wgmma and max(head_dim, head_dim_v) <= 128 else 64
    return replace(_fitted((128, keys, 8, 3), head_dim, head_dim_v, itemsize, facts), tma=True)


def _alternatives(
    max_rows: int, head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> Iterator[AttentionConfig]:
    """The most promising come first."""
    key = max_rows, head_dim, head_dim_v, itemsize, facts
    width, is_hopper_prefill = max(head_dim, head_dim_v), max_rows == 128 and facts.has_wgmma
    if itemsize == 4 or width > 256:
        return
    yield (by_pointers := pointer_config(*key))
    if by_pointers.block_m == 128 and facts.has_tensor_memory:
        by_tma = _tma_config(head_dim, head_dim_v, itemsize, facts)
        yield from (by_tma, replace(by_tma, head_major=True))
    if width > 128:
        yield from [AttentionConfig(128, 16, 8, 4)] * is_hopper_prefill
        return
    if max_rows == 128:
        yield from (replace(config, head_major=True) for config in (_rule(*key), by_pointers))
    if is_hopper_prefill:
        yield replace(by_pointers, tma=True)
    tiles = {
        16: [(16, 64, 4, 4), (16, 128, 4, 3), (16, 32, 2, 4), (16, 64, 2, 3)],
        64: [(64, 64, 4, 2), (64, 128, 4, 2), (32, 64, 4, 3)],
        128: [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 4), (64, 64, 4, 3), (64, 64, 4, 2)],
    }
    for tile in tiles[max_rows]:
        yield _fitted(tile, head_dim, head_dim_v, itemsize, facts)


# Head sizes come padded.
attention_config = Tunable("attention", _rule, _alternatives)


@dataclass(frozen=True)
class HopperConfig:
    """For the warp-specialised kernel, whose Q tiles have 128 rows."""

    block_n: int
    kv_stages: int
    q_stages: int
    head_major: bool = False

    @functools.cached_property
    def tile(self) -> AttentionConfig:
        return AttentionConfig(128, self.block_n, 4, self.kv_stages, head_major=self.head_major)


def _hopper_rule(head_dim: int, facts: DeviceFacts) -> HopperConfig:
    return HopperConfig(*{64: (128, 3, 2), 128: (128, 2, 2), 256: (64, 2, 1)}[head_dim])


def _hopper_alternatives(head_dim: int, facts: DeviceFacts) -> Iterator[HopperConfig]:
    yield replace(_hopper_rule(head_dim, facts), head_major=True)
    if head_dim == 128:
        yield HopperConfig(128, kv_stages=3, q_stages=1)


hopper_config = Tunable("hopper_attention", _hopper_rule, _hopper_alternatives)


def _planned_rule(
    max_rows: int, head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    if (max_rows, itemsize, max(head_dim, head_dim_v)) == (64, 2, 128):
        # Four warps can't hold the loop over items beside the addresses of 64 keys.
        return _fitted((64, 32, 4, 5), head_dim, head_dim_v, itemsize, facts)
    if (max_rows, itemsize, max(head_dim, head_dim_v)) == (64, 2, 256):
        return _fitted((64, 16, 8, 4), head_dim, head_dim_v, itemsize, facts)
    return pointer_config(max_rows, head_dim, head_dim_v, itemsize, facts)


def _planned_alternatives(
    max_rows: int, head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> Iterator[AttentionConfig]:
    others = _alternatives(max_rows, head_dim, head_dim_v, itemsize, facts)
    return (
        config
        for config in others
        if config.block_n <= PLAN_KEYS and not (config.tma or config.head_major)
    )


planned_config = Tunable("planned_attention", _planned_rule, _planned_alternatives)


def _mla_rule(
    max_rows: int,
    latent_dim: int,
    rope_dim: int,
    itemsize: int,
    is_planned: bool,
    facts: DeviceFacts,
) -> AttentionConfig:
    """`max_rows` is 16 or 32. The registers hold no taller acc of 512 latent features."""
    if itemsize == 4 or facts.shared_bytes < 96 * KIB:
        return AttentionConfig(16, 16, 8, 1 + (facts.shared_bytes > 128 * KIB))
    warps = 4 if max_rows == 16 else 8
    if facts.shared_bytes < 128 * KIB:
        return AttentionConfig(max_rows, 16, warps, 3)
    if is_planned and warps == 4:
        # Four warps can't hold the loop over items beside the addresses of 32 keys.
        return AttentionConfig(max_rows, 16, warps, 5)
    return AttentionConfig(max_rows, 32, warps, 3)


def _mla_alternatives(
    max_rows: int,
    latent_dim: int,
    rope_dim: int,
    itemsize: int,
    is_planned: bool,
    facts: DeviceFacts,
) -> Iterator[AttentionConfig]:
    if itemsize == 2 and facts.shared_bytes > 128 * KIB:
        for keys, warps, stages in ((32, 4, 3), (64, 8, 3), (32, 8, 4)):
            if warps * 4 >= max_rows:
                yield AttentionConfig(max_rows, keys, warps, stages)


mla_config = Tunable("mla", _mla_rule, _mla_alternatives)

# The warp-specialised MLA kernel has nothing to tune: Q and two blocks of keys fill shared memory.
HOPPER_MLA_TILE = AttentionConfig(64, 64, 4, 2)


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
