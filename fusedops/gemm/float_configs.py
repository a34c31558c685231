"""Which main loop a GEMM that accumulates in fp32 takes, and its tile sizes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusedops.gemm.configs import choose_split_k, even_splits, round_m
from fusedops.gemm.formats.base import FP4_MMA, FP8_MMA, WEIGHT_ONLY, PackedWeight
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tuning import Tunable

# The fallback of the FP8 and FP4 main loops: it decodes both operands to 16 bits.
PORTABLE = "portable"


@dataclass(frozen=True)
class FloatConfig:
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    split_k: int = 1
    group_m: int = 8  # the L2 swizzle: tiles of M that run together, and so share the weights
    dequantize: bool = False  # into scratch, for cuBLAS


def has_mma(loop: str, facts: DeviceFacts) -> bool:
    """Whether the card has the tensor cores that a main loop is written for."""
    if loop == FP4_MMA:
        # Triton can't yet compile the instruction for sm_121.
        return facts.has_tensor_memory or facts.arch == "sm_120"
    return loop != FP8_MMA or (facts.is_nvidia and facts.capability >= 89)


def quantized_loop(w: PackedWeight, facts: DeviceFacts) -> str:
    """The loop for FP8 or NVFP4 activations."""
    return w.mainloop if has_mma(w.mainloop, facts) else PORTABLE


def _fitted(
    tile: tuple[int, int, int, int, int],
    k: int,
    loop: str,
    x_bits: int,
    w_bits: int,
    facts: DeviceFacts,
) -> FloatConfig:
    m, n, block_k, warps, stages = tile
    block_k = block_k if k % block_k == 0 else 128
    # Scales take about a bit for each value, and decoded activations a buffer of their own.
    stage_bytes = block_k * (m * (x_bits + 1) + n * (w_bits + 1)) // 8
    stages = facts.stages_that_fit(stage_bytes, stages, 2 * m * block_k * (loop == PORTABLE))
    return FloatConfig(m, n, block_k, warps, stages)


def unsplit_config(
    m: int, k: int, loop: str, x_bits: int, w_bits: int, facts: DeviceFacts
) -> FloatConfig:
    m = min(m, 128)
    if x_bits == 32:
        tile = (16, 32, 128, 4, 2)  # true fp32 runs on CUDA cores, with both operands in registers
    elif loop == FP4_MMA and facts.has_tensor_memory:
        tile = (m, 128, 256, 4, 4)  # the instruction has 128 rows
    elif loop == FP4_MMA:
        tile = (m, 128, 256, 8, 3) if m == 128 else (m, 64, 256, 4, 4)
    elif m < 128:
        # Bound by reading the weights: narrow tiles spread them over many SMs.
        tile = (m, 64, 256 if m <= 32 and w_bits == 4 else 128, 4, 4)
    elif loop == FP8_MMA:
        # Two programs fit on an SM, so that one multiplies while the other adds up in fp32.
        tile = (128, 64, 128, 4, 3) if facts.has_wgmma else (128, 128, 128, 8, 3)
    else:
        # Decoding is paid once per weight tile, so a tile grows along M as far as registers allow.
        tile = (128 if facts.has_wgmma and loop == WEIGHT_ONLY else 64, 128, 128, 8, 3)
    return _fitted(tile, k, loop, x_bits, w_bits, facts)


def _rule(
    m: int, n: int, k: int, loop: str, x_bits: int, w_bits: int, facts: DeviceFacts
) -> FloatConfig:
    config = unsplit_config(m, k, loop, x_bits, w_bits, facts)
    if m >= 128:
        # From 1,024 tokens, writing the weights out once costs less than decoding for every tile.
        return replace(config, dequantize=loop == WEIGHT_ONLY and (m == 256 or x_bits == 32))
    return replace(config, split_k=choose_split_k(ceil_div(n, config.block_n), k, facts))


def _alternatives(
    m: int, n: int, k: int, loop: str, x_bits: int, w_bits: int, facts: DeviceFacts
) -> Iterator[FloatConfig]:
    rule = _rule(m, n, k, loop, x_bits, w_bits, facts)
    if x_bits == 32:
        return
    if m < 128:
        yield from (replace(rule, split_k=split_k) for split_k in (1, even_splits(k)[-1]))
        tiles = [(m, 128, 128, 8, 4), (m, rule.block_n, 128, 4, 8)]
    elif loop == FP4_MMA:
        tiles = [(128, 128, 128, 4, 4), (256 if facts.has_tensor_memory else 64, 128, 256, 4, 3)]
    elif loop == FP8_MMA:
        tiles = [(128, 128, 128, 8, 4), (64, 128, 128, 4, 4)]
    else:
        tiles = [(64, 128, 128, 8, 3), (64, 64, 128, 4, 3)]
    for tile in tiles:
        yield replace(_fitted(tile, k, loop, x_bits, w_bits, facts), split_k=rule.split_k)
    if m >= 128 and loop == WEIGHT_ONLY:
        yield replace(rule, dequantize=not rule.dequantize)


float_config = Tunable("float_gemm", _rule, _alternatives)


def float_config_for(
    m: int, w: PackedWeight, loop: str, x_bits: int, facts: DeviceFacts
) -> FloatConfig:
    return float_config(round_m(m), w.shape[0], w.columns, loop, x_bits, w.bits, facts)
