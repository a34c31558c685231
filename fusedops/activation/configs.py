"""Tile sizes for elementwise activations."""

import functools
from dataclasses import dataclass

from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2

_TILE = 2048  # two 128-bit loads of 16-bit values for each thread of four warps


@dataclass(frozen=True)
class ActivationConfig:
    block_rows: int
    block_columns: int

    def grid(self, num_rows: int, width: int) -> tuple[int]:
        return (ceil_div(num_rows, self.block_rows) * ceil_div(width, self.block_columns),)


@functools.cache
def activation_config(width: int) -> ActivationConfig:
    """The widest tile that leaves no ragged edge, but at least 512 bytes of a long enough row."""
    largest_divisor = width & -width
    block_columns = min(clamp(largest_divisor, 256, _TILE), next_power_of_2(width))
    return ActivationConfig(_TILE // block_columns, block_columns)
