"""Gluon device code for rings of shared-memory buffers between a kernel's warp-specialised parts.

Step n uses buffer n % stages. The producer signals an mbarrier when a buffer is full. Consumers
hand it back through a named barrier, because `mbarrier.arrive` first syncs the whole partition,
while `bar.arrive` lets each warp go on.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Ring(NamedTuple):
    buffers: gl.shared_memory_descriptor  # [stages, ...]
    is_full: gl.shared_memory_descriptor  # one mbarrier for each stage


class NamedBarriers(NamedTuple):
    """A range of the 16 hardware barriers. Triton itself takes two, and one for each worker."""

    FIRST: gl.constexpr
    COUNT: gl.constexpr
    THREADS: gl.constexpr  # of the producer and all the consumers


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(buffers: gl.shared_memory_descriptor, STAGES: gl.constexpr) -> Ring:
    return Ring(buffers, make_barriers(STAGES, 1))


@gluon.jit
def stage_and_phase(step: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    unsigned = gl.to_tensor(step).to(gl.uint32)  # which divides by a power of two in one shift
    return (unsigned % STAGES).to(gl.int32), (unsigned // STAGES % 2).to(gl.int32)


@gluon.jit
def stage_of(step: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    return stage_and_phase(step, STAGES)[0]


@gluon.jit
def buffer_of(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.buffers.index(stage_of(step, ring.is_full.shape[0]))


@gluon.jit
def barrier_of(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.is_full.index(stage_of(step, ring.is_full.shape[0]))


@gluon.jit
def wait_until_full(ring: Ring, step: gl.tensor, pred: gl.tensor = True) -> None:
    stage, phase = stage_and_phase(step, ring.is_full.shape[0])
    mbarrier.wait(ring.is_full.index(stage), phase, pred)


@gluon.jit
def _named_barrier(VERB: gl.constexpr, barriers: NamedBarriers, step: gl.tensor) -> None:
    index = barriers.FIRST + stage_of(step, barriers.COUNT)
    TEXT: gl.constexpr = f"bar.{VERB} $1, {barriers.THREADS}; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(TEXT, "=r,r", [index], gl.int32, is_pure=False, pack=1)


@gluon.jit
def release(barriers: NamedBarriers, step: gl.tensor) -> None:
    """Say that this warp is done with a step's buffer. It doesn't block."""
    _named_barrier("arrive", barriers, step)


@gluon.jit
def acquire(barriers: NamedBarriers, step: gl.tensor) -> None:
    """Wait until every consumer has released a step's buffer."""
    _named_barrier("sync", barriers, step)


@gluon.jit
def release_all(barriers: NamedBarriers) -> None:
    """A consumer starts with this, so that the producer's first lap finds the buffers free."""
    for stage in gl.static_range(barriers.COUNT):
        release(barriers, stage)


@gluon.jit
def acquire_all(barriers: NamedBarriers) -> None:
    """A producer ends with this, so that the program leaves no barrier half reached."""
    for stage in gl.static_range(barriers.COUNT):
        acquire(barriers, stage)


@gluon.jit
def keep_order(idle_barrier: gl.shared_memory_descriptor) -> None:
    """Wait on an mbarrier that nothing signals. That ends at once, but ptxas moves no barrier or
    wgmma wait across its branch.

    Triton syncs the warps between two waits on one mbarrier, so each place needs its own.
    """
    mbarrier.wait(idle_barrier.index(0), 1)


@gluon.jit
def pinned(x: gl.tensor) -> gl.tensor:
    """A copy of an int32. LLVM won't hoist what depends on it out of loops, and then spill it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, False, 1)
