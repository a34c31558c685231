"""Tile sizes for attention backward. A tile is (BLOCK_M, BLOCK_N, warps, stages)."""

from collections.abc import Iterator
from functools import partial

from fusedops.attention.configs import AttentionConfig
from fusedops.runtime.devices import KIB, DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp
from fusedops.runtime.tuning import Tunable

# Below this, a split's loads of K and V and its atomics cost more than the split saves.
_MIN_ROWS_PER_SPLIT = 512
# The warp-specialised kernel's tile for each head size that it takes.
HOPPER_TILES = {
    64: AttentionConfig(128, 128, 4, 3),
    128: AttentionConfig(64, 128, 4, 3),
    256: AttentionConfig(64, 64, 4, 2),
}
# Those of Hopper's deterministic kernels: for dK and dV, and for dQ.
TWO_PASS_TILES = {
    64: (AttentionConfig(64, 128, 8, 3), AttentionConfig(128, 128, 8, 3)),
    128: (AttentionConfig(64, 128, 8, 2), AttentionConfig(128, 64, 8, 3)),
    256: (AttentionConfig(32, 128, 8, 3), AttentionConfig(128, 32, 8, 3)),
}


def _widest_heads(itemsize: int, facts: DeviceFacts) -> AttentionConfig:
    return AttentionConfig(16, 16, 8, 2 if facts.shared_bytes > 64 * KIB * itemsize else 1)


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
    if max(head_dim, head_dim_v) > 256:
        return _widest_heads(itemsize, facts)
    if itemsize == 4:
        return AttentionConfig(16, 16, 8, 2)
    if max(head_dim, head_dim_v) > 128:
        return AttentionConfig(64, 32, 8, 2) if facts.has_wgmma else AttentionConfig(32, 16, 4, 2)
    return AttentionConfig(128, 32, 8, 4) if facts.has_wgmma else AttentionConfig(64, 32, 4, 2)


def _key_grad_rule(
    head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    """The two gradients of a tile of keys stay in registers, and the queries stream past."""
    if max(head_dim, head_dim_v) > 256:
        return _widest_heads(itemsize, facts)
    if itemsize == 4:
        return AttentionConfig(16, 16, 8, 2)
    if max(head_dim, head_dim_v) > 128:
        return AttentionConfig(32, 32, 8, 2 if facts.has_wgmma else 1)
    return AttentionConfig(32, 128, 8, 3) if facts.has_wgmma else AttentionConfig(32, 64, 8, 2)


query_grad_config = Tunable(
    "attention_query_grad",
    _query_grad_rule,
    partial(_backward_alternatives, [(128, 64, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3)]),
)
key_grad_config = Tunable(
    "attention_key_grad",
    _key_grad_rule,
    partial(_backward_alternatives, [(64, 128, 8, 2), (64, 128, 8, 3), (32, 64, 4, 3)]),
)


def _one_pass_rule(
    head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> AttentionConfig:
    """Each tile of keys adds once to all of dQ, so with few keys per tile two passes cost less."""
    width = max(head_dim, head_dim_v)
    if itemsize == 4 or width > (256 if facts.has_wgmma else 128) or not facts.is_nvidia:
        return _key_grad_rule(head_dim, head_dim_v, itemsize, facts)
    if width == 256 or facts.uses_mma_sync:
        return AttentionConfig(32, 64, 8, 2, one_pass=True)
    return AttentionConfig(64 if width <= 64 else 32, 128, 8, 3, one_pass=True)


def _one_pass_alternatives(
    head_dim: int, head_dim_v: int, itemsize: int, facts: DeviceFacts
) -> Iterator[AttentionConfig]:
    yield _key_grad_rule(head_dim, head_dim_v, itemsize, facts)
    if itemsize == 2 and max(head_dim, head_dim_v) <= 128 and facts.has_wgmma:
        for tile in ((64, 128, 8, 2), (64, 128, 8, 3), (32, 128, 8, 3)):
            yield AttentionConfig(*tile, one_pass=True)


# A config without `one_pass` stands for the two kernels above, each with its own config.
one_pass_config = Tunable("attention_backward", _one_pass_rule, _one_pass_alternatives)


def choose_row_splits(num_tiles: int, rows_per_sequence: int, facts: DeviceFacts) -> int:
    """How many programs share the query rows of one K/V tile in backward."""
    # Causal tiles differ in work, and it takes about three waves for light ones to fill the tail.
    wanted = ceil_div(3 * facts.num_sms, max(num_tiles, 1))
    return clamp(rows_per_sequence // _MIN_ROWS_PER_SPLIT, 1, wanted)


def choose_head_splits(num_blocks: int, gqa_group: int, facts: DeviceFacts) -> int:
    """How many programs of Hopper's kernels share the query heads of a block of keys."""
    # The heaviest causal block has twice the mean work, so it takes two waves to even out.
    divisors = (count for count in range(1, gqa_group + 1) if gqa_group % count == 0)
    return next((count for count in divisors if count * num_blocks >= 2 * facts.num_sms), gqa_group)
