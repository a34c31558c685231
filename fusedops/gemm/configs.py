"""Tile sizes for the quantizer, the W4A4 GEMM and the gated GEMM."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.formats.int4 import FLOAT_SCALES
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable


@dataclass(frozen=True)
class GemmConfig:
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    split_k: int = 1
    group_m: int = 8  # the L2 swizzle: tiles of M that run together, and so share the weights
    widen: str = ""  # "int8" or "fp8": unpack the weights into scratch first
    tma: bool = False  # for widened weights


def round_m(m: int) -> int:
    """The class of M that configs are keyed by."""
    return 256 if m >= 1024 else clamp(next_power_of_2(m), 16, 128)


def _fitted(tile: tuple[int, int, int, int], facts: DeviceFacts, split_k: int = 1) -> GemmConfig:
    m, n, warps, stages = tile
    # BLOCK_K is 256. The weights go on to registers, and need one buffer fewer on every card.
    weight_bytes = n * (128 + 4)
    spare_bytes = 0 if facts.uses_mma_sync else weight_bytes
    stages = facts.stages_that_fit(256 * m + weight_bytes, stages, -spare_bytes)
    return GemmConfig(m, n, warps, stages, split_k)


def even_splits(k: int) -> list[int]:
    """The split-K factors that give every program the same number of K steps, at least two."""
    return [1, *(n for n in range(2, 9) if k % (256 * n) == 0 and k >= 512 * n)]


def choose_split_k(tiles: int, k: int, facts: DeviceFacts) -> int:
    """The least even split that gives the SMs one and a half programs each."""
    choices = even_splits(k)
    return next((each for each in choices if 2 * tiles * each >= 3 * facts.num_sms), choices[-1])


def unsplit_config(m: int, float_scales: int, facts: DeviceFacts) -> GemmConfig:
    if m < 128:
        # Bound by reading the weights: narrow tiles spread them over many SMs.
        return _fitted((m, 64, 4, 4), facts)
    if float_scales:
        # An int32 accumulator stays in registers beside the fp32 one.
        return _fitted((64, 128, 8, 3), facts)
    if facts.has_tensor_memory:
        # Triton 3.8 keeps the unpacked weights there too: 576 of 512 columns at M = 128.
        return _fitted((64, 128, 8, 3), facts)
    # Unpacking is paid once per weight tile, so a tile grows along M.
    return _fitted((m if facts.has_wgmma else 128, 128, 8, 3), facts)


def _widened(float_scales: int) -> GemmConfig:
    # Float scales keep a second accumulator in registers.
    return GemmConfig(128, 128 if float_scales else 256, 8, 4, widen="int8")


def _rule(m: int, n: int, k: int, float_scales: int, facts: DeviceFacts) -> GemmConfig:
    if m == 256 and facts.has_tensor_memory and not float_scales:
        # Tiles that unpack are only 64 rows tall here, so unpacking would bound the loop.
        return _widened(float_scales)
    config = unsplit_config(m, float_scales, facts)
    if m >= 128:
        return config
    return replace(config, split_k=choose_split_k(ceil_div(n, config.block_n), k, facts))


def _alternatives(
    m: int, n: int, k: int, float_scales: int, facts: DeviceFacts
) -> Iterator[GemmConfig]:
    if m < 128:
        split_k = _rule(m, n, k, float_scales, facts).split_k
        for tile in ((m, 64, 4, 6), (m, 128, 8, 4), (m, 32, 2, 6)):
            yield _fitted(tile, facts, split_k)
        for split_k in (1, even_splits(k)[-1]):
            yield _fitted((m, 64, 4, 4), facts, split_k)
    else:
        tiles = [(128, 256, 8, 3), (128, 128, 8, 2), (128, 128, 4, 2), (128, 64, 4, 3)]
        yield from (
            _fitted(tile, facts) for tile in ([(128, 128, 8, 3)] if float_scales else tiles)
        )
    if m == 256:
        packed = unsplit_config(m, float_scales, facts)
        yield from (replace(packed, group_m=group_m) for group_m in (8, 2, 32))
    # On Hopper, integer scales have the persistent GEMM instead.
    if m == 256 and (facts.has_tensor_memory or (facts.has_wgmma and float_scales)):
        widened = _widened(float_scales)
        yield from (widened, replace(widened, tma=True))
        if float_scales:
            yield from (replace(widened, widen="fp8", tma=tma) for tma in (False, True))


gemm_config = Tunable("w4a4_gemm", _rule, _alternatives)


def config_for(m: int, w: PackedWeight, facts: DeviceFacts) -> GemmConfig:
    n, k = w.shape[0], w.columns
    return gemm_config(round_m(m), n, k, int(w.format == FLOAT_SCALES), facts)


@dataclass(frozen=True)
class S4Config:
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    s4: bool = True  # False leaves the call to the int8 kernel


def _s4_rule(n: int, k: int, float_scales: int, facts: DeviceFacts) -> S4Config:
    # Float scales keep a second accumulator in registers.
    return S4Config(128, 128, 8 if float_scales else 4, 4)


def _s4_alternatives(n: int, k: int, float_scales: int, facts: DeviceFacts) -> Iterator[S4Config]:
    yield S4Config(64, 128, 4, 4) if float_scales else S4Config(256, 128, 8, 4)
    yield replace(_s4_rule(n, k, float_scales, facts), s4=False)


s4_config = Tunable("w4a4_s4_gemm", _s4_rule, _s4_alternatives)


def s4_config_for(w: PackedWeight, facts: DeviceFacts) -> S4Config:
    return s4_config(w.shape[0], w.columns, int(w.format == FLOAT_SCALES), facts)


def uses_s4(m: int, w: PackedWeight, act_bits: int, facts: DeviceFacts) -> bool:
    """Whether a call runs on int4 tensor cores. Up to 64 tokens, memory is the bound instead.

    A code times an integer scale needs 8 bits. In groups under 128, applying the float scales
    takes longer than the int8 instruction does.
    """
    has_s4 = facts.is_nvidia and facts.capability in (80, 86, 87, 89)
    has_bare_codes = w.group_size == (128 if w.format == FLOAT_SCALES else None)
    return has_s4 and has_bare_codes and act_bits == 4 and m > 64 and s4_config_for(w, facts).s4


def quantizer_warps(block_features: int) -> int:
    return clamp(block_features // 1024, 1, 16)


@dataclass(frozen=True)
class GatedConfig:
    block_m: int
    block_n: int  # gate and up rows together
    block_k: int
    num_warps: int
    num_stages: int


def _gated(
    m: int, n: int, row_bytes: int, stages: int, itemsize: int, facts: DeviceFacts
) -> GatedConfig:
    stages = facts.stages_that_fit((m + n) * row_bytes, stages)
    return GatedConfig(m, n, row_bytes // itemsize, clamp(n // 16, 2, 8), stages)


def _gated_rule(m: int, n: int, k: int, itemsize: int, facts: DeviceFacts) -> GatedConfig:
    if n < 64 * facts.num_sms:
        return _gated(m, 32, 256, 5, itemsize, facts)  # narrow and deep, to reach more SMs
    # Small buffers keep all of a layer's programs resident, so that no last wave runs part empty.
    return _gated(m, 64, 128, 5 if m == 16 else 4 if m == 32 else 3, itemsize, facts)


def _gated_alternatives(
    m: int, n: int, k: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GatedConfig]:
    for tile in ((64, 256, 4), (128, 128, 4), (32, 512, 3)):
        yield _gated(m, *tile, itemsize, facts)


gated_config = Tunable("gated_linear", _gated_rule, _gated_alternatives)


def gated_config_for(m: int, weight: Tensor, facts: DeviceFacts) -> GatedConfig:
    return gated_config(min(round_m(m), 64), *weight.shape, weight.itemsize, facts)
