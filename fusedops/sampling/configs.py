"""The sampler's tile. It sets the order of the acc, so it depends on the vocabulary alone."""

from fusedops.runtime.sizes import clamp, next_power_of_2

GREEDY_BELOW = 1e-5  # as in vLLM
# Of Chris Wellons's "lowbias32" integer hash.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)


def block_and_warps(vocab_size: int) -> tuple[int, int]:
    block = clamp(next_power_of_2(vocab_size), 256, 2048)
    return block, block // 256
