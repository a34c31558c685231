"""Tile sizes for the grouped products."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable


@dataclass(frozen=True)
class GroupedConfig:
    block_rows: int
    block_columns: int
    block_depth: int
    num_warps: int
    num_stages: int


def row_class(num_rows: int, num_experts: int) -> int:
    """A tile height with room for an expert that gets twice its share.

    An expert that overflows its tile has its weights read again.
    """
    return clamp(next_power_of_2(2 * ceil_div(num_rows, max(num_experts, 1))), 16, 128)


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


grouped_config = Tunable("grouped_gemm", _rule, _alternatives)
