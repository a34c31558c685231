"""Tile sizes for the grouped GEMMs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable

# Kernels hold one value per expert in registers.
MAX_EXPERTS = 1024


_STORED_AS = {
    **{"m": "rows", "n": "columns", "k": "depth", "group_m": "band"},
    **{"block_m": "block_rows", "block_n": "block_columns", "block_k": "block_depth"},
}


@dataclass(frozen=True)
class GroupedConfig:
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    group_m: int = 8  # the L2 swizzle: tiles of M that run together, and so share the weights
    tma: bool = False
    persistent: bool = False  # one program per SM, which loops over tiles
    warp_specialize: bool = False  # where both operands come by TMA


def tokens_per_warp(num_experts: int) -> int:
    """The router's tile. It runs one warp per program, so that its reductions need no barrier."""
    return clamp(256 // next_power_of_2(num_experts), 1, 32)


def choose_block_m(num_rows: int, num_experts: int, num_tokens: int) -> int:
    """The BLOCK_M that configs are keyed by.

    An expert that overflows its tile has its weights read again, so there is room for every token
    of a batch of up to 64, and beyond that for twice an expert's share.
    """
    share = ceil_div(num_rows, max(num_experts, 1))
    rows = num_tokens if num_tokens <= 64 else max(2 * share, 64)
    return clamp(next_power_of_2(rows), 16, 128)


def _fitted(
    tile: tuple[int, int, int, int, int], itemsize: int, facts: DeviceFacts
) -> GroupedConfig:
    m, n, k, warps, stages = tile
    stage_bytes = (m + n) * k * itemsize
    return GroupedConfig(m, n, k, warps, facts.stages_that_fit(stage_bytes, stages))


def _rule(m: int, n: int, k: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    if itemsize == 4:
        # True fp32 runs on CUDA cores, with both operands in registers.
        tile = (m, 128, 64, 8, 3) if m == 16 else (min(m, 64), 128, 32, 8, 3)
    elif m < 64:
        # Bound by reading the weights: narrow tiles spread few experts over many SMs.
        tile = (m, 64, 128, 4, 4)
    elif m == 64:
        tile = (m, 128, 64, 4, 4)
    else:
        tile = (m, 256 if facts.has_wgmma else 128, 64, 8, 4)
    return _fitted(tile, itemsize, facts)


def _alternatives(
    m: int, n: int, k: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GroupedConfig]:
    if m < 64:
        tiles = [(64, 256, 4, 3), (128, 128, 4, 4), (32, 256, 2, 4), (64, 64, 4, 6)]
    else:
        tiles = [(128, 64, 4, 3), (128, 128, 8, 3), (256, 64, 8, 3), (128, 64, 8, 5)]
    if itemsize == 2:
        for tile in tiles:
            yield _fitted((m, *tile), itemsize, facts)
    rule = _rule(m, n, k, itemsize, facts)
    if (m, itemsize) == (128, 2):
        yield from (replace(rule, group_m=group_m) for group_m in (2, 32))
        yield replace(rule, persistent=True)
    if itemsize == 2 and facts.has_wgmma:
        yield replace(rule, tma=True)
    if (m, itemsize) == (128, 2) and facts.has_wgmma:
        yield replace(rule, tma=True, persistent=True)
        # Triton adds the warps: one group loads, and two multiply.
        yield replace(rule, tma=True, warp_specialize=True, num_warps=4, num_stages=3)


grouped_config = Tunable("grouped_gemm", _rule, _alternatives, _STORED_AS)


def _activation_grad_rule(
    m: int, n: int, k: int, itemsize: int, facts: DeviceFacts
) -> GroupedConfig:
    """The activation gradient's tile, which is smaller because its epilogue is heavy."""
    if itemsize == 4:
        return _fitted((min(m, 32), 64, 32, 8, 3), itemsize, facts)
    return _fitted((m, 128, 64, 8, 4) if m == 128 else (m, 64, 128, 4, 3), itemsize, facts)


def _activation_grad_alternatives(
    m: int, n: int, k: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GroupedConfig]:
    if (m, itemsize) == (128, 2):
        for tile in ((128, 256, 64, 8, 3), (64, 128, 64, 4, 4), (128, 128, 128, 8, 3)):
            yield _fitted(tile, itemsize, facts)


activation_grad_config = Tunable(
    "moe_activation_grad", _activation_grad_rule, _activation_grad_alternatives, _STORED_AS
)


def _weight_grad_rule(m: int, n: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    """A tile of the gradient, whose K is an expert's tokens."""
    if itemsize == 4:
        return _fitted((64, 64, 16, 4, 3), itemsize, facts)
    return _fitted((128, 256 if facts.has_wgmma else 128, 64, 8, 3), itemsize, facts)


def _weight_grad_alternatives(
    m: int, n: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GroupedConfig]:
    if itemsize == 2:
        for tile in ((128, 256, 64, 8, 4), (128, 128, 64, 4, 3), (128, 128, 32, 8, 4)):
            yield _fitted(tile, itemsize, facts)


weight_grad_config = Tunable(
    "moe_weight_grad", _weight_grad_rule, _weight_grad_alternatives, _STORED_AS
)
