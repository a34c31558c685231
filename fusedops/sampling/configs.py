"""How the sampler cuts up a row. That sets the order of its sums, so only the vocabulary counts."""

from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2

GREEDY_BELOW = 1e-5  # as in vLLM
# Of Chris Wellons's "lowbias32" integer hash.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)
NUM_WARPS = 4
_MAX_SLICES = 64


def block_and_slice(vocab_size: int) -> tuple[int, int]:
    """How many tokens a program loads at once, and how many it takes in all."""
    block = clamp(next_power_of_2(vocab_size), 128, 2048)
    return block, block * ceil_div(vocab_size, block * _MAX_SLICES)
