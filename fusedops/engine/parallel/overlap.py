"""Splits a step into two micro-batches, so that one computes while the other communicates.

This is TokenWeave's wave-aware split.
"""

from collections.abc import Sequence

from fusedops.engine.scheduling.scheduler import Chunk
from fusedops.runtime.sizes import ceil_div

_BLOCK_M, _BLOCK_N = 128, 256  # cuBLAS's usual tile for large GEMMs on Hopper

GemmShape = tuple[int, int]  # N and K


def split_step(
    chunks: list[Chunk], gemms: Sequence[GemmShape], num_sms: int | None, min_tokens: int | None
) -> list[list[Chunk]]:
    """Return the step whole, or as two micro-batches. `gemms` are one layer's, on this rank."""
    if min_tokens is None:
        return [chunks]
    num_tokens = sum(end - start for _, start, end, _ in chunks)
    split = find_split(num_tokens, gemms, num_sms) if num_tokens >= min_tokens else None
    return [chunks] if split is None else split_chunks(chunks, split)


def find_split(num_tokens: int, gemms: Sequence[GemmShape], num_sms: int | None) -> int | None:
    """Return the first micro-batch's token count, or None if no split is free.

    The largest GEMM must gain no wave. Of such splits, take the one that costs the other GEMMs
    least, and then the nearest to the middle. A CPU has no SMs, and no waves.
    """
    if num_sms is None:
        return num_tokens // 2 or None

    def added_waves(split: int, n: int) -> int:
        def waves(m: int) -> int:
            return ceil_div(ceil_div(m, _BLOCK_M) * ceil_div(n, _BLOCK_N), num_sms)

        return waves(split) + waves(num_tokens - split) - waves(num_tokens)

    def cost(split: int) -> tuple[int, int]:
        return sum(added_waves(split, n) * k for n, k in gemms), abs(2 * split - num_tokens)

    largest_n, _ = max(gemms, key=lambda shape: shape[0] * shape[1])
    # A smaller micro-batch would hide little of the larger one's AllReduce.
    splits = (m for m in range(0, num_tokens, _BLOCK_M) if num_tokens <= 4 * m <= 3 * num_tokens)
    return min((m for m in splits if not added_waves(m, largest_n)), key=cost, default=None)


def split_chunks(chunks: list[Chunk], split: int) -> list[list[Chunk]]:
    """Divide the chunks after `split` tokens, which may fall inside one.

    That is safe because in each layer the first micro-batch's KV is cached before the second's
    attention reads it.
    """
    first, second = [], []
    for sequence, start, end, is_last in chunks:
        middle = min(start + max(split, 0), end)
        if middle > start:
            first.append((sequence, start, middle, is_last and middle == end))
        if middle < end:
            second.append((sequence, middle, end, is_last))
        split -= end - start
    return [first, second]
