"""Tiles and the choice of algorithm. Ranks must agree on both, so no tuned table overrides them."""

from dataclasses import dataclass

from fusedops.runtime.sizes import clamp, next_power_of_2

ALGORITHMS = ("auto", "one_shot", "two_shot", "multimem", "collective")
MAX_RANKS = 8
MAX_PROGRAMS = 128
# A barrier's flag has 28 bits for the number of tokens.
MAX_TOKENS = 2**24
# A wait is bounded by counting polls. On a GPU one is a round trip to L2 and two barriers, which
# is an estimate; the interpreter sleeps in each.
POLLS_PER_SECOND = {"cuda": 1_500_000, "cpu": 600}


@dataclass(frozen=True)
class ExchangeConfig:
    block_rows: int
    num_warps: int


def exchange_config(hidden: int, algorithm: str) -> ExchangeConfig:
    """One-shot is bound by latency, and spreads its few rows. The others need bytes in flight."""
    tile, values_per_thread = (2048, 8) if algorithm == "one_shot" else (4096, 8)
    block_hidden = next_power_of_2(hidden)
    block_rows = clamp(tile // block_hidden, 1, 16)
    warps = block_rows * block_hidden // (32 * values_per_thread)
    return ExchangeConfig(block_rows, clamp(warps, 1, 16))


def prefers_one_shot(nbytes: int, world_size: int) -> bool:
    """One-shot saves a barrier, and reads W - 1 copies where two-shot moves 2 (W - 1) / W.

    A barrier is taken to cost what 1 MiB over NVLink does.
    """
    return nbytes * (world_size - 1) * (world_size - 2) <= 2**20 * world_size
