"""The fused kernel's tiles. Ranks need not agree on them."""

from collections.abc import Iterator
from dataclasses import replace

from fusedops.moe.configs import GroupedConfig, grouped_config
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.sizes import next_power_of_2
from fusedops.runtime.tuning import Tunable

ALGORITHMS = ("auto", "fused", "all_to_all")
# With these, a row's index among all the ranks' assignments fits in an int32.
MAX_TOKENS, MAX_TOP_K = 2**20, 64
MIN_BLOCK_M = 16
# A task pulls this many columns of a row tile, so that even a few tiles keep many loads in flight.
PULL_COLUMNS = 1024


def _rule(m: int, n: int, k: int, itemsize: int, facts: DeviceFacts) -> GroupedConfig:
    """`fused_moe`'s tile. Tasks are drawn one by one, so no loop over tiles can be flattened."""
    return replace(grouped_config.rule(m, n, k, itemsize, facts), persistent=False)


def _alternatives(
    m: int, n: int, k: int, itemsize: int, facts: DeviceFacts
) -> Iterator[GroupedConfig]:
    """The two GEMMs share a launch, so they keep the rule's BLOCK_M, warps and stages."""
    config = _rule(m, n, k, itemsize, facts)
    if itemsize == 2 and (facts.has_wgmma or facts.has_tensor_memory):
        yield replace(config, tma=not config.tma)


expert_parallel_config = Tunable("expert_parallel", _rule, _alternatives)


def programs_per_sm(config: GroupedConfig) -> int:
    """A second program on an SM loads while the first waits, or stores its tile.

    Where it doesn't fit, it starts last and finds no task.
    """
    return 2 if config.num_warps <= 4 else 1


def token_tile(hidden: int, num_warps: int) -> tuple[int, int]:
    """The tokens and columns that a task publishes or combines: 16 values per thread."""
    values = 16 * 32 * num_warps
    columns = min(next_power_of_2(max(hidden, 32)), values)
    return values // columns, columns
