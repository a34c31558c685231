"""Tile sizes for elementwise activations."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable


@dataclass(frozen=True)
class ActivationConfig:
    block_rows: int
    block_columns: int

    def grid(self, num_rows: int, width: int) -> tuple[int]:
        return (ceil_div(num_rows, self.block_rows) * ceil_div(width, self.block_columns),)


def _tile_of(values: int, width: int) -> ActivationConfig:
    """The widest tile that leaves no ragged edge, but at least 512 bytes of a long enough row."""
    largest_divisor = width & -width
    block_columns = min(clamp(largest_divisor, 256, values), next_power_of_2(width))
    return ActivationConfig(values // block_columns, block_columns)


def _rule(width: int, facts: DeviceFacts) -> ActivationConfig:
    # Two 128-bit loads of 16-bit values for each thread of four warps.
    return _tile_of(2048, width)


def _alternatives(width: int, facts: DeviceFacts) -> Iterator[ActivationConfig]:
    return (_tile_of(values, width) for values in (1024, 4096))


activation_config = Tunable("activation", _rule, _alternatives)
