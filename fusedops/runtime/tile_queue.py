"""Gluon device code by which a persistent kernel's producer names each tile to its consumers.

A tile is up to 32 int32 fields. It travels as one vector with a field in each lane, so that it
takes one register while the accumulators have the rest.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusedops.runtime.gluon_names import sync_warps
from fusedops.runtime.rings import make_barriers, stage_and_phase
from fusedops.runtime.wgmma import one_per_thread

_DEPTH = gl.constexpr(2)


class TileQueue(NamedTuple):
    entries: gl.shared_memory_descriptor  # [_DEPTH, 32]
    is_full: gl.shared_memory_descriptor
    is_free: gl.shared_memory_descriptor


@gluon.jit
def make_tile_queue(CONSUMERS: gl.constexpr) -> TileQueue:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    entries = gl.allocate_shared_memory(gl.int32, [_DEPTH, 32], layout)
    return TileQueue(entries, make_barriers(_DEPTH, 1), make_barriers(_DEPTH, CONSUMERS))


@gluon.jit
def draw_tile(counter: gl.tensor) -> gl.tensor:
    """The next number that no program has had. Each starts with its own id, and `counter` at 0."""
    return gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")


@gluon.jit
def _lanes() -> gl.tensor:
    return gl.arange(0, 32, one_per_thread(gl.num_warps()))


@gluon.jit
def pack_fields(fields: gl.tuple) -> gl.tensor:
    entry = gl.zeros_like(_lanes())
    for i in gl.static_range(len(fields)):
        entry = gl.where(_lanes() == i, fields[i], entry)
    return entry


@gluon.jit
def unpack_fields(entry: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    """The reductions leave the fields, which can't be negative, in uniform registers."""
    fields: gl.tuple = ()
    for i in gl.static_range(COUNT):
        fields += (gl.max(gl.where(_lanes() == i, entry, 0), axis=0),)
    return fields


@gluon.jit
def announce(queue: TileQueue, count: gl.tensor, entry: gl.tensor) -> None:
    """Name this program's tile number `count`."""
    slot, phase = stage_and_phase(count, _DEPTH)
    mbarrier.wait(queue.is_free.index(slot), 1 - phase)
    queue.entries.index(slot).store(entry)
    sync_warps()
    mbarrier.arrive(queue.is_full.index(slot))


@gluon.jit
def take_entry(queue: TileQueue, count: gl.tensor) -> gl.tensor:
    slot, phase = stage_and_phase(count, _DEPTH)
    mbarrier.wait(queue.is_full.index(slot), phase)
    entry = queue.entries.index(slot).load(one_per_thread(gl.num_warps()))
    sync_warps()
    mbarrier.arrive(queue.is_free.index(slot))
    return entry
