"""Tile sizes for the quantizer and the W4A4 GEMM."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable


@dataclass(frozen=True)
class GemmConfig:
    block_tokens: int
    block_channels: int
    num_warps: int
    num_stages: int


def token_class(num_tokens: int) -> int:
    return 256 if num_tokens >= 1024 else clamp(next_power_of_2(num_tokens), 16, 128)


def _fitted(tile: tuple[int, int, int, int], facts: DeviceFacts) -> GemmConfig:
    tokens, channels, warps, stages = tile
    # A step is 256 features. The weights go on to registers, and need one buffer fewer.
    weight_bytes = channels * (128 + 4)
    stages = facts.stages_that_fit(256 * tokens + weight_bytes, stages, -weight_bytes)
    return GemmConfig(tokens, channels, warps, stages)


def _rule(tokens: int, channels: int, depth: int, facts: DeviceFacts) -> GemmConfig:
    if tokens < 128:
        # Bound by reading the weights: narrow tiles spread them over many SMs.
        return _fitted((tokens, 64, 4, 4), facts)
    # Unpacking is paid once a weight tile, so a tile grows along tokens.
    return _fitted((tokens if facts.has_wgmma else 128, 128, 8, 3), facts)


def _alternatives(
    tokens: int, channels: int, depth: int, facts: DeviceFacts
) -> Iterator[GemmConfig]:
    if tokens < 128:
        tiles = [(tokens, 64, 4, 6), (tokens, 128, 8, 4), (tokens, 32, 2, 6)]
    else:
        tiles = [(128, 256, 8, 3), (128, 128, 8, 2), (128, 128, 4, 2), (128, 64, 4, 3)]
    return (_fitted(tile, facts) for tile in tiles)


gemm_config = Tunable("w4a4_gemm", _rule, _alternatives)


def quantizer_warps(block_features: int) -> int:
    return clamp(block_features // 1024, 1, 16)
