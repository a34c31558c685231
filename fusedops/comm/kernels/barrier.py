"""Device code for a barrier between the programs that have the same id on every rank.

A program stamps its flag on every rank with the round and the call, and waits for their stamps. No
rank gets two rounds ahead, so two sets of flags suffice. Once a rank has missed a peer it stamps
and writes nothing more, so that a latecomer fails too and never reads a later round's data.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.comm.configs import MAX_PROGRAMS, MAX_RANKS

_PROGRAMS = tl.constexpr(MAX_PROGRAMS)
_RANKS = tl.constexpr(MAX_RANKS)


class Signals(NamedTuple):
    flags: tl.tuple  # every rank's
    own_flags: tl.tensor
    rounds: tl.tensor
    failure: tl.tensor


class Call(NamedTuple):
    """A call's scalars. Kernels take them one by one, since Triton specialises inside a tuple."""

    rank: tl.tensor
    num_rows: tl.tensor
    signature: tl.tensor  # of what the ranks must agree on
    max_polls: tl.tensor


@triton.jit
def begin(signals: Signals) -> tl.tuple:
    """This program's next round, and whether no call has failed."""
    # Atomic, so that one thread reads for all: warps that disagreed would hang at a barrier.
    is_healthy = tl.atomic_or(signals.failure, 0, sem="relaxed") == 0
    return tl.load(signals.rounds + tl.program_id(0)) + 1, is_healthy


@triton.jit
def barrier(signals: Signals, call: Call, round: tl.tensor, is_healthy: tl.tensor) -> tl.tensor:
    """Wait for every rank, and return whether all came. If so, their earlier writes are visible."""
    WORLD: tl.constexpr = len(signals.flags)
    lanes = tl.arange(0, _RANKS)
    place = ((round & 1) * _PROGRAMS + tl.program_id(0)) * _RANKS
    stamp = (round << 32) | call.signature
    # One thread releases, after this, what all of them wrote.
    tl.debug_barrier()
    if is_healthy:
        # One instruction for all peers, since each release waits for the writes before it.
        # As integers, since AMD's compiler can't choose between pointers.
        addresses = tl.zeros((_RANKS,), tl.int64)
        for peer in tl.static_range(WORLD):
            addresses = tl.where(lanes == peer, signals.flags[peer].to(tl.int64), addresses)
        targets = addresses.to(tl.pointer_type(tl.int64))
        tl.atomic_xchg(targets + place + call.rank, stamp, lanes < WORLD, "release", "sys")

        bad_rank, polls = 0, tl.zeros((), tl.int64)
        while (bad_rank < _RANKS) & (polls < call.max_polls):
            seen = tl.atomic_or(signals.own_flags + place + lanes, 0, None, "acquire", "sys")
            verdicts = tl.where((seen ^ stamp) >> 32 != 0, lanes, _RANKS + lanes)
            bad_rank = tl.min(tl.where((seen != stamp) & (lanes < WORLD), verdicts, 2 * _RANKS))
            polls += 1
        is_healthy = bad_rank == 2 * _RANKS
        if bad_rank != 2 * _RANKS:
            tl.atomic_cas(signals.failure, 0, bad_rank + 1, sem="relaxed")
    tl.debug_barrier()
    tl.store(signals.rounds + tl.program_id(0), round)
    return is_healthy
