"""Tile sizes for RMSNorm."""

import functools
from dataclasses import dataclass

from fusedops.runtime.sizes import clamp, next_power_of_2


@dataclass(frozen=True)
class NormConfig:
    block_rows: int
    block_hidden: int
    num_warps: int


@functools.cache
def norm_config(hidden: int) -> NormConfig:
    """Whole rows, stacked when they are short, with two 128-bit loads of 16-bit values a thread."""
    block_hidden = next_power_of_2(hidden)
    block_rows = clamp(2048 // block_hidden, 1, 128)
    return NormConfig(block_rows, block_hidden, clamp(block_rows * block_hidden // 512, 1, 16))
