"""Tile sizes for RMSNorm."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable


@dataclass(frozen=True)
class NormConfig:
    block_rows: int
    num_warps: int


def choose_block_hidden(hidden: int, is_backward: bool) -> int:
    """BLOCK_HIDDEN: the whole row if registers hold it, and otherwise a chunk of it."""
    # Triton vectorises only where 16 divides the row. Elsewhere each value has its own address.
    chunk = 8192 if hidden % 16 == 0 else 4096
    widest = chunk if is_backward else 2 * chunk
    return next_power_of_2(hidden) if hidden <= widest else chunk


def _whole_rows(hidden: int, tile: int, values_per_thread: int) -> NormConfig:
    """A tile of about `tile` values that holds whole rows, so short rows are stacked."""
    block_hidden = next_power_of_2(hidden)
    block_rows = clamp(tile // block_hidden, 1, 128)
    return NormConfig(
        block_rows, clamp(block_rows * block_hidden // (32 * values_per_thread), 1, 16)
    )


def _rule(hidden: int, facts: DeviceFacts) -> NormConfig:
    # Two 128-bit loads of 16-bit values per thread.
    return _whole_rows(hidden, 2048, 16)


def _alternatives(hidden: int, facts: DeviceFacts) -> Iterator[NormConfig]:
    for tile, values_per_thread in ((2048, 8), (2048, 32), (8192, 16)):
        yield _whole_rows(hidden, tile, values_per_thread)


norm_config = Tunable("norm", _rule, _alternatives)
