"""Tile sizes for the quantizer and the W4A4 GEMM."""

import functools
from dataclasses import dataclass

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import clamp, next_power_of_2


@dataclass(frozen=True)
class GemmConfig:
    block_tokens: int
    block_channels: int
    num_warps: int
    num_stages: int


def token_class(num_tokens: int) -> int:
    return 256 if num_tokens >= 1024 else clamp(next_power_of_2(num_tokens), 16, 128)


@functools.cache
def gemm_config(tokens: int, facts: DeviceFacts) -> GemmConfig:
    if tokens < 128:
        # Bound by reading the weights: narrow tiles spread them over many SMs.
        channels, warps, stages = 64, 4, 4
    else:
        # Unpacking is paid once a weight tile, so a tile grows along tokens.
        tokens, channels, warps, stages = tokens if facts.has_wgmma else 128, 128, 8, 3
    # A step is 256 features. The weights go on to registers, and need one buffer fewer.
    weight_bytes = channels * (128 + 4)
    stages = facts.stages_that_fit(256 * tokens + weight_bytes, stages, -weight_bytes)
    return GemmConfig(tokens, channels, warps, stages)


def quantizer_warps(block_features: int) -> int:
    return clamp(block_features // 1024, 1, 16)
