"""Tile sizes for the grouped products."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable

# Kernels hold one value an expert in registers.
MAX_EXPERTS = 1024


@dataclass(frozen=True)
class GroupedConfig:
    block_rows: int
    block_columns: int
    block_depth: int
    num_warps: int
    num_stages: int
    band: int = 8  # row tiles that run together, and so share the weights through L2
    tma: bool = False
    persistent: bool = False  # a program an SM, which loops over tiles
    warp_specialize: bool = False  # where both operands come by TMA


def tokens_per_warp(num_experts: int) -> int:
    """Routing runs one warp a program: its chain of reductions then needs no barrier."""
    return clamp(256 // next_power_of_2(num_experts), 1, 32)


def row_class(num_rows: int, num_experts: int, num_tokens: int) -> int:
    """A tile height. An expert that overflows its tile has its weights read again, so there is
    room for every token of a batch of up to 64, and beyond that for twice an expert's share.
    """
    share = ceil_div(num_rows, max(num_experts, 1))
    rows = num_tokens if num_tokens <= 64 else max(2 * share, 64)
    return clamp(next_power_of_2(rows), 16, 128)


def _fitted(
    tile: tuple[int, int, int, int, int], itemsize: int, facts: DeviceFacts
) -> GroupedConfig:
    rows, columns, depth, warps, stages = tile
    stage_bytes = (rows + columns) * depth * itemsize
    return GroupedConfig(rows, columns, depth, warps, facts.stages_that_fit(stage_bytes, stages))


def _rule(rows: int, columns: int, depth: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    if itemsize == 4:
        # True fp32 runs on CUDA cores, with both operands in registers.
        tile = (rows, 128, 64, 8, 3) if rows == 16 else (min(rows, 64), 128, 32, 8, 3)
    elif rows < 64:
        # Bound by reading the weights: narrow tiles spread few experts over many SMs.
        tile = (rows, 64, 128, 4, 4)
    elif rows == 64:
        tile = (rows, 128, 64, 4, 4)
    else:
        tile = (rows, 256 if facts.has_wgmma else 128, 64, 8, 4)
    return _fitted(tile, itemsize, facts)


def _alternatives(
    rows: int, columns: int, depth: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GroupedConfig]:
    if rows < 64:
        tiles = [(64, 256, 4, 3), (128, 128, 4, 4), (32, 256, 2, 4), (64, 64, 4, 6)]
    else:
        tiles = [(128, 64, 4, 3), (128, 128, 8, 3), (256, 64, 8, 3), (128, 64, 8, 5)]
    if itemsize == 2:
        for tile in tiles:
            yield _fitted((rows, *tile), itemsize, facts)
    rule = _rule(rows, columns, depth, itemsize, facts)
    if (rows, itemsize) == (128, 2):
        yield from (replace(rule, band=band) for band in (2, 32))
        yield replace(rule, persistent=True)
    if itemsize == 2 and facts.has_wgmma:
        yield replace(rule, tma=True)
    if (rows, itemsize) == (128, 2) and facts.has_wgmma:
        yield replace(rule, tma=True, persistent=True)
        # Triton adds the warps: one group loads, and two multiply.
        yield replace(rule, tma=True, warp_specialize=True, num_warps=4, num_stages=3)


grouped_config = Tunable("grouped_gemm", _rule, _alternatives)


def _activation_grad_rule(
    rows: int, columns: int, depth: int, itemsize: int, facts: DeviceFacts
) -> GroupedConfig:
    """Its epilogue is heavy, so the tile is smaller."""
    if itemsize == 4:
        return _fitted((min(rows, 32), 64, 32, 8, 3), itemsize, facts)
    return _fitted((rows, 128, 64, 8, 4) if rows == 128 else (rows, 64, 128, 4, 3), itemsize, facts)


def _activation_grad_alternatives(
    rows: int, columns: int, depth: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GroupedConfig]:
    if (rows, itemsize) == (128, 2):
        for tile in ((128, 256, 64, 8, 3), (64, 128, 64, 4, 4), (128, 128, 128, 8, 3)):
            yield _fitted(tile, itemsize, facts)


activation_grad_config = Tunable(
    "moe_activation_grad", _activation_grad_rule, _activation_grad_alternatives
)


def _weight_grad_rule(rows: int, columns: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    """A tile of the gradient, whose depth is an expert's tokens."""
    if itemsize == 4:
        return _fitted((64, 64, 16, 4, 3), itemsize, facts)
    return _fitted((128, 256 if facts.has_wgmma else 128, 64, 8, 3), itemsize, facts)


def _weight_grad_alternatives(
    rows: int, columns: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GroupedConfig]:
    if itemsize == 2:
        for tile in ((128, 256, 64, 8, 4), (128, 128, 64, 4, 3), (128, 128, 32, 8, 4)):
            yield _fitted(tile, itemsize, facts)


weight_grad_config = Tunable("moe_weight_grad", _weight_grad_rule, _weight_grad_alternatives)
