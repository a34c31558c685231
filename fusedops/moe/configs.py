"""Tile sizes for the grouped GEMMs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable

# Kernels hold one value per expert in registers.
MAX_EXPERTS = 1024
# Rows are numbered in int32, and a tile may reach past the last.
MAX_ROWS = 2**30
MAX_BLOCK_M = 128
# The decode kernels hold every assignment's id in registers.
MAX_DECODE_TOKENS, _MAX_DECODE_TOP_K = 16, 32


@dataclass(frozen=True)
class GroupedConfig:
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    group_m: int = 8  # the L2 swizzle: tiles of M that run together, and so share the weights
    tma: bool = False
    persistent: bool = False  # programs stay on their SM, and loop over tiles
    programs_per_sm: int = 1  # if persistent. With two, one multiplies during the other's epilogue.


def tokens_per_warp(num_experts: int) -> int:
    """The router's tile. It runs one warp per program, so that its reductions need no barrier."""
    return clamp(256 // next_power_of_2(num_experts), 1, 32)


def is_decode(num_tokens: int, top_k: int, num_experts: int) -> bool:
    """Whether the GEMMs' own programs sort the assignments and combine the results."""
    return num_tokens <= MAX_DECODE_TOKENS and 0 < top_k <= _MAX_DECODE_TOP_K and num_experts > 0


def choose_block_experts(num_experts: int) -> int:
    """The length of a vector with one value per expert. A histogram takes at least a warp."""
    return next_power_of_2(max(num_experts, 32))


def choose_block_m(num_rows: int, num_experts: int, num_tokens: int) -> int:
    """The BLOCK_M that configs are keyed by: room for twice an expert's share, or for every token.

    A busier expert takes more tiles. They run together, and so share its weights through L2.
    """
    share = ceil_div(num_rows, max(num_experts, 1))
    return clamp(next_power_of_2(min(2 * share, num_tokens)), 16, MAX_BLOCK_M)


def _fitted(
    tile: tuple[int, int, int, int, int], itemsize: int, facts: DeviceFacts
) -> GroupedConfig:
    m, n, k, warps, stages = tile
    stage_bytes = (m + n) * k * itemsize
    return GroupedConfig(m, n, k, warps, facts.stages_that_fit(stage_bytes, stages))


def _pointer_config(m: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    """One program per tile, with loads through pointers. It takes any tensors."""
    if itemsize == 4:
        # True fp32 runs on CUDA cores, with both operands in registers.
        tile = (m, 128, 64, 8, 3) if m == 16 else (min(m, 64), 128, 32, 8, 3)
    elif m < 64:
        # Bound by reading the weights: narrow tiles spread few experts over many SMs.
        tile = (m, 64, 128, 4, 4)
    elif m == 64:
        tile = (m, 128, 64, 4, 4)
    else:
        # The wider accumulator fits where the operands take no registers.
        tile = (m, 256 if facts.has_wgmma or facts.has_tensor_memory else 128, 64, 8, 4)
    return _fitted(tile, itemsize, facts)


def _rule(m: int, n: int, k: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    config = _pointer_config(m, itemsize, facts)
    # The simulator can't run sm_100's code, so there the tuner must check this one on the card.
    if (m, itemsize) == (128, 2) and facts.has_wgmma:
        return replace(config, tma=True, persistent=True)
    return config


def _alternatives(
    m: int, n: int, k: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GroupedConfig]:
    if itemsize != 2:
        return
    plain = _pointer_config(m, itemsize, facts)
    if facts.has_wgmma or facts.has_tensor_memory:
        if m == 128:
            persistent = replace(plain, tma=True, persistent=True)
            yield persistent
            # Half the tile and half the shared memory, so that two programs fit on an SM.
            yield replace(
                persistent, block_n=128, block_k=32, num_warps=4, num_stages=5, programs_per_sm=2
            )
            yield replace(persistent, group_m=32)
        yield replace(plain, tma=True)
    yield plain
    if m < 64:
        tiles = [(64, 256, 4, 3), (128, 128, 4, 4), (32, 256, 2, 4), (64, 64, 4, 6)]
    else:
        tiles = [(128, 64, 4, 3), (128, 128, 8, 3), (256, 64, 8, 3), (128, 64, 8, 5)]
    for tile in tiles:
        yield _fitted((m, *tile), itemsize, facts)
    if m < 128:
        return
    yield from (replace(plain, group_m=group_m) for group_m in (2, 32))
    yield replace(plain, persistent=True)


grouped_config = Tunable("grouped_gemm", _rule, _alternatives)


def _activation_grad_rule(
    m: int, n: int, k: int, itemsize: int, facts: DeviceFacts
) -> GroupedConfig:
    """The activation gradient's tile, which is smaller because its epilogue is heavy."""
    if itemsize == 4:
        return _fitted((min(m, 32), 64, 32, 8, 3), itemsize, facts)
    return _fitted((m, 128, 64, 8, 4) if m == 128 else (m, 64, 128, 4, 3), itemsize, facts)


def _activation_grad_alternatives(
    m: int, n: int, k: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GroupedConfig]:
    if (m, itemsize) == (128, 2):
        for tile in ((128, 256, 64, 8, 3), (64, 128, 64, 4, 4), (128, 128, 128, 8, 3)):
            yield _fitted(tile, itemsize, facts)


activation_grad_config = Tunable(
    "moe_activation_grad", _activation_grad_rule, _activation_grad_alternatives
)


def _weight_grad_rule(m: int, n: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    """A tile of the gradient, whose K is an expert's tokens."""
    if itemsize == 4:
        return _fitted((64, 64, 16, 4, 3), itemsize, facts)
    return _fitted((128, 256 if facts.has_wgmma else 128, 64, 8, 3), itemsize, facts)


def _weight_grad_alternatives(
    m: int, n: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GroupedConfig]:
    if itemsize == 2:
        for tile in ((128, 256, 64, 8, 4), (128, 128, 64, 4, 3), (128, 128, 32, 8, 4)):
            yield _fitted(tile, itemsize, facts)


weight_grad_config = Tunable("moe_weight_grad", _weight_grad_rule, _weight_grad_alternatives)


def _lora_shrink_rule(m: int, n: int, k: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    """A tile no wider than the rank, which is N. The GEMM is bound by reading its rows."""
    tile = min(m, 64), clamp(next_power_of_2(n), 16, 64), 32 if itemsize == 4 else 128, 4, 3
    return _fitted(tile, itemsize, facts)


lora_shrink_config = Tunable("moe_lora_shrink", _lora_shrink_rule, lambda *key: ())


def _lora_grad_rule(m: int, n: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    """A tile of a factor's gradient, of which one side is the rank."""
    largest, block_k = (64, 16) if itemsize == 4 else (128, 64)
    block_m = clamp(next_power_of_2(m), 64, largest)  # wgmma wants 64 rows
    block_n = clamp(next_power_of_2(n), 16, largest)
    return _fitted((block_m, block_n, block_k, 4, 3), itemsize, facts)


lora_grad_config = Tunable("moe_lora_grad", _lora_grad_rule, lambda *key: ())
