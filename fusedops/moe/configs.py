"""Tile sizes for the grouped products."""

import functools
from dataclasses import dataclass

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2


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


@functools.cache
def grouped_config(rows: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    if itemsize == 4:
        # True fp32 runs on CUDA cores, with both operands in registers.
        rows, columns, depth, warps, stages = min(rows, 64), 128, 32, 8, 3
    elif rows < 64:
        # Bound by reading the weights: narrow tiles spread few experts over many SMs.
        columns, depth, warps, stages = 64, 128, 4, 4
    elif rows == 64:
        columns, depth, warps, stages = 128, 64, 4, 4
    else:
        columns, depth, warps, stages = 256 if facts.has_wgmma else 128, 64, 8, 4
    stage_bytes = (rows + columns) * depth * itemsize
    return GroupedConfig(rows, columns, depth, warps, facts.stages_that_fit(stage_bytes, stages))
