"""Device code for signals between ranks, and a barrier between their programs of the same id.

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
    failure_on_host: tl.tensor


class Call(NamedTuple):
    """A call's scalars. Kernels take them one by one, since Triton specialises inside a tuple."""

    rank: tl.tensor
    num_rows: tl.tensor
    signature: tl.tensor  # of what the ranks must agree on
    max_polls: tl.tensor


@triton.jit
def has_no_failure(signals: Signals) -> tl.tensor:
    # Atomic, so that one thread reads for all: warps that disagreed would hang at a barrier.
    return tl.atomic_or(signals.failure, 0, sem="relaxed") == 0


@triton.jit
def report_failure(signals: Signals, code: tl.tensor) -> None:
    """Keep the first failure. The host's copy takes a plain store, since PCIe has no atomics."""
    earlier = tl.atomic_cas(signals.failure, 0, code, sem="relaxed")
    tl.store(signals.failure_on_host, code, earlier == 0)


@triton.jit
def begin(signals: Signals) -> tl.tuple:
    """This program's next round, and whether no call has failed."""
    is_healthy = has_no_failure(signals)
    return tl.load(signals.rounds + tl.program_id(0)) + 1, is_healthy


@triton.jit
def peer_pointers(buffers: tl.tuple, ranks: tl.tensor) -> tl.tensor:
    """For each of `ranks`, the start of that rank's buffer."""
    # As integers, since AMD's compiler can't choose between pointers.
    addresses = tl.zeros(ranks.shape, tl.int64)
    for peer in tl.static_range(len(buffers)):
        addresses = tl.where(ranks == peer, buffers[peer].to(tl.int64), addresses)
    return tl.multiple_of(addresses.to(buffers[0].dtype), 16)


@triton.jit
def flags_at(round: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """The offset of a channel's flags, which are one per rank, in this round's set."""
    return ((round & 1) * _PROGRAMS + channel) * _RANKS


@triton.jit
def signal_ranks(signals: Signals, call: Call, round: tl.tensor, channel: tl.tensor) -> None:
    """Stamp this rank's flag on every rank. A `debug_barrier` must follow the writes before it."""
    lanes = tl.arange(0, _RANKS)
    # One instruction for all peers, since each release waits for the writes before it.
    targets = peer_pointers(signals.flags, lanes) + flags_at(round, channel) + call.rank
    stamp = (round << 32) | call.signature
    tl.atomic_xchg(targets, stamp, lanes < len(signals.flags), "release", "sys")


@triton.jit
def wait_for_ranks(signals: Signals, call: Call, round: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """Whether every rank's stamp came in time. If not, the first bad rank is the failure."""
    WORLD: tl.constexpr = len(signals.flags)
    lanes = tl.arange(0, _RANKS)
    flags = signals.own_flags + flags_at(round, channel) + lanes
    stamp = (round << 32) | call.signature
    bad_rank, polls = 0, tl.zeros((), tl.int64)
    while (bad_rank < _RANKS) & (polls < call.max_polls):
        seen = tl.atomic_or(flags, 0, None, "acquire", "sys")
        verdicts = tl.where((seen ^ stamp) >> 32 != 0, lanes, _RANKS + lanes)
        bad_rank = tl.min(tl.where((seen != stamp) & (lanes < WORLD), verdicts, 2 * _RANKS))
        polls += 1
    if bad_rank != 2 * _RANKS:
        report_failure(signals, bad_rank + 1)
    return bad_rank == 2 * _RANKS


@triton.jit
def barrier(signals: Signals, call: Call, round: tl.tensor, is_healthy: tl.tensor) -> tl.tensor:
    """Wait for every rank, and return whether all came. If so, their earlier writes are visible."""
    # One thread releases, after this, what all of them wrote.
    tl.debug_barrier()
    if is_healthy:
        signal_ranks(signals, call, round, tl.program_id(0))
        is_healthy = wait_for_ranks(signals, call, round, tl.program_id(0))
    tl.debug_barrier()
    tl.store(signals.rounds + tl.program_id(0), round)
    return is_healthy
