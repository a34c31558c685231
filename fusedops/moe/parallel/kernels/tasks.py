"""Device code with which one launch's programs share out its tasks, and wait for one another."""

import triton
import triton.language as tl

from fusedops.comm.kernels.barrier import Call, Signals, has_no_failure, report_failure
from fusedops.moe.kernels.operands import Spec
from fusedops.moe.kernels.schedule import Place
from fusedops.moe.parallel.link import NUM_LAUNCH_COUNTERS

# The launch's counters. The two in the middle also name the channels of their flags.
DRAWN, PUBLISHED, RETURNED, LEFT = map(tl.constexpr, range(NUM_LAUNCH_COUNTERS))
_FIRST_TILE_COUNTER = tl.constexpr(NUM_LAUNCH_COUNTERS)
# Past every phase. A program that has met a failure holds this, and so does nothing more.
NO_TASK = tl.constexpr(2**31 - 1)


@triton.jit
def draw_task(counters: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counters + DRAWN, 1, sem="relaxed")


@triton.jit
def ends_phase(counter: tl.tensor, num_done: tl.tensor, num_tasks: tl.tensor) -> tl.tensor:
    """Count this program's tasks of a phase, and return whether they were the last.

    A program does so once per phase, since the fence waits for its stores to reach the peers.
    """
    is_last = num_done < 0
    if num_done > 0:
        tl.debug_barrier()  # one thread releases the stores of all
        earlier = tl.atomic_add(counter, num_done, sem="acq_rel", scope="sys")
        is_last = earlier + num_done == num_tasks
        tl.debug_barrier()
    return is_last


@triton.jit
def tile_counter(counters: tl.tensor, place: Place, spec: Spec) -> tl.tensor:
    """The counter of a row tile's finished tasks: its pulls, and then its gate/up tiles."""
    return counters + _FIRST_TILE_COUNTER + place.first_row // spec.BLOCK_M + place.expert


@triton.jit
def count_task(counter: tl.tensor) -> None:
    tl.debug_barrier()  # one thread releases the stores of all
    tl.atomic_add(counter, 1, sem="release")


@triton.jit
def wait_for_tasks(counter: tl.tensor, count: tl.tensor, signals: Signals, call: Call) -> tl.tensor:
    """Whether `count` tasks were done in time. If so, their stores are visible."""
    is_ready = tl.atomic_add(counter, 0, sem="acquire") >= count
    is_healthy, polls = count > 0, tl.zeros((), tl.int64)
    while (~is_ready) & is_healthy & (polls < call.max_polls):
        # A program that has missed a rank abandons its task.
        is_healthy = has_no_failure(signals)
        is_ready = tl.atomic_add(counter, 0, sem="acquire") >= count
        polls += 1
    if ~is_ready:
        report_failure(signals, call.rank + 1)
    return is_ready


@triton.jit
def zero_counters(counters: tl.tensor, count: tl.tensor) -> None:
    BLOCK: tl.constexpr = 512
    for first in range(0, count, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        tl.store(counters + indices, 0, indices < count)
