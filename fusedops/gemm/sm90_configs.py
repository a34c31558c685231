"""Which calls Hopper's persistent GEMM takes, and its tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.formats.fp8 import FP8
from fusedops.gemm.formats.int4 import FLOAT_SCALES, INTEGER_SCALES
from fusedops.gemm.formats.mxfp4 import MXFP4
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.formats.uint4 import UINT4, UINT4_FP32_SCALES
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable

BLOCK_M = 128
# Longer calls share this class. One column of its tiles fills an H100, so it never splits K.
MOST_TOKENS = 16384
_WEIGHT_ONLY_FORMATS = (UINT4, UINT4_FP32_SCALES, INTEGER_SCALES, FLOAT_SCALES, MXFP4)
_NARROW_FORMATS = (INTEGER_SCALES, FP8)


@dataclass(frozen=True)
class PersistentConfig:
    # Wide, because a channel's codes are fewer bytes to load than a token's activations.
    block_n: int = 256
    split_k: int = 1
    group_m: int = 16  # the L2 swizzle: tiles of M that run together, and so share the weights


def suits_persistent_gemm(
    m: int, w: PackedWeight, act_bits: int, dtype: torch.dtype, facts: DeviceFacts
) -> bool:
    """Whether it can multiply `m` rows by this weight, into a result of `dtype`."""
    if m < BLOCK_M or not facts.has_wgmma or dtype.itemsize != 2 or not w.codes.numel():
        return False
    # TMA moves the weight, and the result's rows, in whole 16 bytes.
    suits_tma = w.shape[-2] % 8 == w.codes.data_ptr() % 16 == w.group_scales.data_ptr() % 16 == 0
    return suits_tma and w.format in (_WEIGHT_ONLY_FORMATS if act_bits == 16 else _NARROW_FORMATS)


def _estimated_time(
    config: PersistentConfig, m: int, n: int, k: int, x_bits: int, facts: DeviceFacts
) -> float:
    """In units of the time that the tensor cores take for a wide tile's K block of 8-bit values."""
    jobs = ceil_div(m, BLOCK_M) * ceil_div(n, config.block_n) * config.split_k
    size = 1.0 if config.block_n == 256 else 0.6  # a narrow tile loads more for each product
    main_loop = k // K_BLOCK // config.split_k * x_bits / 8
    # Each split's sums go through L2 in fp32, at about 50 bytes a clock.
    reduction = 2.5 * config.split_k * (config.split_k > 1)
    return ceil_div(jobs, facts.num_sms) * size * (main_loop + reduction + 2)


def _ranked(
    m: int, n: int, k: int, x_bits: int, widest: int, facts: DeviceFacts
) -> list[PersistentConfig]:
    tiles = ceil_div(m, BLOCK_M) * ceil_div(n, 256)
    splits = [1, *(s for s in (2, 4) if k % (K_BLOCK * s) == 0 and tiles * s <= facts.num_sms)]
    configs = (PersistentConfig(width, s) for s in splits for width in range(widest, 0, -128))
    return sorted(configs, key=lambda config: _estimated_time(config, m, n, k, x_bits, facts))


def _rule(
    m: int, n: int, k: int, x_bits: int, w_bits: int, widest: int, facts: DeviceFacts
) -> PersistentConfig:
    return _ranked(m, n, k, x_bits, widest, facts)[0]


def _alternatives(
    m: int, n: int, k: int, x_bits: int, w_bits: int, widest: int, facts: DeviceFacts
) -> Iterator[PersistentConfig]:
    best, *others = _ranked(m, n, k, x_bits, widest, facts)
    yield from others[:2]
    if m > 4 * BLOCK_M:
        yield replace(best, group_m=4)


persistent_config = Tunable("persistent_gemm", _rule, _alternatives)


def round_tokens(m: int) -> int:
    """The class of M that configs and trials are keyed by."""
    return clamp(next_power_of_2(m), BLOCK_M, MOST_TOKENS)


def persistent_config_for(
    m: int, w: PackedWeight, act_bits: int, facts: DeviceFacts
) -> PersistentConfig:
    x_bits = max(act_bits, 8)  # 4-bit activations are multiplied as int8
    key = round_tokens(m), w.shape[0], w.columns, x_bits, w.bits, _widest_tile(w)
    return persistent_config(*key, facts)


def experts_config(w: PackedWeight) -> PersistentConfig:
    """Experts have tiles enough. A small swizzle keeps those that run together on few weights."""
    return PersistentConfig(_widest_tile(w), group_m=8)


def _widest_tile(w: PackedWeight) -> int:
    """FP8 in small groups has too few registers for a wide tile."""
    return 128 if w.format == FP8 and w.group_size in (32, 64) else 256
