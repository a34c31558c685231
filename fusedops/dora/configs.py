"""Tile sizes for DoRA's norm."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable


@dataclass(frozen=True)
class DoraNormConfig:
    block_n: int
    block_rank: int
    block_k: int
    num_warps: int
    num_stages: int


def _fitted(
    tile: tuple[int, int, int, int], rank: int, weight_size: int, factor_size: int,
    facts: DeviceFacts,
) -> DoraNormConfig:  # fmt: skip
    n, largest_rank, k, warps = tile
    block_rank = clamp(next_power_of_2(rank), 16, largest_rank)
    stage_bytes = (n * weight_size + block_rank * factor_size) * k
    return DoraNormConfig(n, block_rank, k, warps, facts.stages_that_fit(stage_bytes, 3))


def _rule(rank: int, weight_size: int, factor_size: int, facts: DeviceFacts) -> DoraNormConfig:
    # True fp32 runs on CUDA cores, with both operands in registers.
    tile = (64, 64, 16, 4) if factor_size == 4 else (64, 128, 64, 4)
    return _fitted(tile, rank, weight_size, factor_size, facts)


def _alternatives(
    rank: int, weight_size: int, factor_size: int, facts: DeviceFacts
) -> Iterator[DoraNormConfig]:
    if weight_size == factor_size == 2:
        yield _fitted((128, 128, 64, 8), rank, weight_size, factor_size, facts)


dora_norm_config = Tunable("dora_norm", _rule, _alternatives)
