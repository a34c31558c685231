"""Tile sizes for the quantizer and the W4A4 GEMM."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable


@dataclass(frozen=True)
class GemmConfig:
    block_tokens: int
    block_channels: int
    num_warps: int
    num_stages: int
    splits: int = 1  # of the depth
    band: int = 8  # token tiles that run together, and so share the weights through L2
    widen: str = ""  # "int8" or "fp8": unpack the weights into scratch first
    tma: bool = False  # for widened weights


def token_class(num_tokens: int) -> int:
    return 256 if num_tokens >= 1024 else clamp(next_power_of_2(num_tokens), 16, 128)


def _fitted(tile: tuple[int, int, int, int], facts: DeviceFacts, splits: int = 1) -> GemmConfig:
    tokens, channels, warps, stages = tile
    # A step is 256 features. The weights go on to registers, and need one buffer fewer.
    weight_bytes = channels * (128 + 4)
    stages = facts.stages_that_fit(256 * tokens + weight_bytes, stages, -weight_bytes)
    return GemmConfig(tokens, channels, warps, stages, splits)


def _even_splits(depth: int) -> list[int]:
    """Those that leave each program the same whole number of steps, and at least two."""
    return [1, *(n for n in range(2, 9) if depth % (256 * n) == 0 and depth >= 512 * n)]


def unsplit_config(tokens: int, float_scales: int, facts: DeviceFacts) -> GemmConfig:
    if tokens < 128:
        # Bound by reading the weights: narrow tiles spread them over many SMs.
        return _fitted((tokens, 64, 4, 4), facts)
    if float_scales:
        # A tile of integers stays in registers beside the tile of floats.
        return _fitted((64, 128, 8, 3), facts)
    if facts.has_tensor_memory:
        # Triton 3.8 keeps the unpacked weights there too: 576 of 512 columns at 128 tokens.
        return _fitted((64, 128, 8, 3), facts)
    # Unpacking is paid once a weight tile, so a tile grows along tokens.
    return _fitted((tokens if facts.has_wgmma else 128, 128, 8, 3), facts)


def _rule(
    tokens: int, channels: int, depth: int, float_scales: int, facts: DeviceFacts
) -> GemmConfig:
    config = unsplit_config(tokens, float_scales, facts)
    if tokens >= 128:
        return config
    tiles, choices = ceil_div(channels, config.block_channels), _even_splits(depth)
    enough = (n for n in choices if 2 * tiles * n >= 3 * facts.num_sms)
    return replace(config, splits=next(enough, choices[-1]))


def _alternatives(
    tokens: int, channels: int, depth: int, float_scales: int, facts: DeviceFacts
) -> Iterator[GemmConfig]:
    if tokens < 128:
        splits = _rule(tokens, channels, depth, float_scales, facts).splits
        for tile in ((tokens, 64, 4, 6), (tokens, 128, 8, 4), (tokens, 32, 2, 6)):
            yield _fitted(tile, facts, splits)
        for splits in (1, _even_splits(depth)[-1]):
            yield _fitted((tokens, 64, 4, 4), facts, splits)
    else:
        tiles = [(128, 256, 8, 3), (128, 128, 8, 2), (128, 128, 4, 2), (128, 64, 4, 3)]
        yield from (
            _fitted(tile, facts) for tile in ([(128, 128, 8, 3)] if float_scales else tiles)
        )
    if tokens == 256:
        rule = _rule(tokens, channels, depth, float_scales, facts)
        yield from (replace(rule, band=band) for band in (2, 32))
    if tokens >= 128 and facts.has_tensor_memory and not float_scales:
        # These fit before Triton 3.8.
        taller = _fitted((128, 128, 8, 3), facts)
        yield from (replace(taller, band=band) for band in ((8, 2, 32) if tokens == 256 else (8,)))
    if tokens == 256 and facts.has_wgmma:
        # Float scales keep a second tile of sums in registers.
        widened = GemmConfig(128, 128 if float_scales else 256, 8, 4, widen="int8")
        yield from (widened, replace(widened, tma=True))
        if float_scales:
            yield from (replace(widened, widen="fp8", tma=tma) for tma in (False, True))


gemm_config = Tunable("w4a4_gemm", _rule, _alternatives)


def quantizer_warps(block_features: int) -> int:
    return clamp(block_features // 1024, 1, 16)
