"""Tile sizes for the fused LM head's GEMMs, and how they divide the tokens and the vocabulary."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp
from fusedops.runtime.tuning import Tunable

# Every BLOCK_M and BLOCK_K divides the first, and every tile size the second.
ROW_ALIGNMENT, COLUMN_ALIGNMENT = 128, 256
# Forward keeps partial sums for each token and split, so their number must not grow with V.
MAX_VOCAB_SPLITS = 128
_MIN_STRIP = 4096
_MAX_K_SPLITS, _MIN_K_PER_SPLIT = 16, 1024
_MIN_CHUNK, _FROZEN_CHUNK, _LONG_CHUNK = 256, 1024, 4096


@dataclass(frozen=True)
class HeadConfig:
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    group_m: int = 16  # the L2 swizzle
    tma: bool = False  # with it, a program's tiles share one pipeline


def padded_sizes(num_tokens: int, hidden: int, vocab_size: int) -> tuple[int, int, int]:
    """R, H and V for the kernels' own buffers: whole tiles of rows, and aligned columns."""
    return _padded(num_tokens, ROW_ALIGNMENT), _padded(hidden, 16), _padded(vocab_size, 128)


def _padded(size: int, alignment: int) -> int:
    return max(ceil_div(size, alignment), 1) * alignment


def _longest_chunk(hidden: int) -> int:
    """Each chunk reads and writes the weight's fp32 sums, so its GEMM must be long beside that."""
    return max(hidden, clamp(2 * hidden, _MIN_CHUNK, _LONG_CHUNK))


def fits_one_chunk(num_tokens: int, hidden: int) -> bool:
    """Whether all the logits' gradient takes no more memory than a chunk and the weight's sums."""
    return num_tokens <= _longest_chunk(hidden) + hidden


def chunk_rows(num_rows: int, hidden: int, needs_weight: bool) -> int:
    """How many rows of the logits' gradient a summed loss holds at once."""
    longest = _longest_chunk(hidden) if needs_weight else min(_longest_chunk(hidden), _FROZEN_CHUNK)
    num_chunks = ceil_div(num_rows, _padded(longest, ROW_ALIGNMENT))
    return _padded(ceil_div(num_rows, max(num_chunks, 1)), ROW_ALIGNMENT)


def strip_width(vocab_size: int, hidden: int) -> int:
    """How many columns of the logits' gradient backward holds at once.

    Each strip reads and writes x's fp32 gradient. At 4 H columns, that traffic equals the strip's.
    """
    width = clamp(vocab_size, 1, max(4 * hidden, _MIN_STRIP))
    return ceil_div(width, COLUMN_ALIGNMENT) * COLUMN_ALIGNMENT


def choose_k_splits(num_tiles: int, strip: int, facts: DeviceFacts) -> int:
    """Split-K for x's gradient: the fewest splits that keep nine SMs in ten busy, or the best."""

    def busy_share(splits: int) -> float:
        waves = num_tiles * splits / facts.num_sms
        return min(waves / math.ceil(waves), 0.9)

    # Many tiles waste little of their last wave, and their sums are large.
    most = min(strip // _MIN_K_PER_SPLIT, 4 * facts.num_sms // num_tiles)
    return max(range(1, clamp(most, 1, _MAX_K_SPLITS) + 1), key=busy_share)


def _fitted(tile: tuple[int, int, int, int, int], itemsize: int, facts: DeviceFacts) -> HeadConfig:
    m, n, k, warps, stages = tile
    return HeadConfig(m, n, k, warps, facts.stages_that_fit((m + n) * k * itemsize, stages))


def pointer_config(itemsize: int, facts: DeviceFacts) -> HeadConfig:
    """Loads through pointers, which take any weight."""
    if itemsize == 4:
        # True fp32 runs on CUDA cores, with both operands in registers.
        return _fitted((64, 64, 16, 8, 3), itemsize, facts)
    return _fitted((128, 128, 64, 8, 4 if facts.has_wgmma else 3), itemsize, facts)


def _tma_config(facts: DeviceFacts) -> HeadConfig:
    return replace(_fitted((128, 256, 64, 8, 4), 2, facts), tma=True)


def _rule(hidden: int, itemsize: int, facts: DeviceFacts) -> HeadConfig:
    # The simulator can't run sm_100's code, so there the tuner must check TMA on the card.
    if itemsize == 2 and facts.has_wgmma:
        return _tma_config(facts)
    return pointer_config(itemsize, facts)


def _alternatives(hidden: int, itemsize: int, facts: DeviceFacts) -> Iterator[HeadConfig]:
    if itemsize != 2:
        return
    if facts.has_wgmma or facts.has_tensor_memory:
        wide = _tma_config(facts)
        yield from (wide, replace(wide, num_stages=3), replace(wide, group_m=8))
        yield replace(wide, block_n=128, num_stages=5)
    yield pointer_config(itemsize, facts)
    if facts.uses_mma_sync:
        for tile in ((128, 256, 32, 8, 4), (128, 128, 32, 4, 4)):
            yield _fitted(tile, itemsize, facts)


# For the GEMMs that compute logits, and for the two that turn their gradient into x's and weight's.
logits_config = Tunable("loss_logits", _rule, _alternatives)
grads_config = Tunable("loss_grads", _rule, _alternatives)
