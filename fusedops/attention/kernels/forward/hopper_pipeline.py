"""What the Hopper kernel's producer and consumers share: rings of buffers, and the list of work."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusedops.attention.kernels.common.operands import Operands, Sizes, Spec
from fusedops.attention.kernels.common.varlen import (
    Sequence,
    block_ranges,
    first_tile_of,
    keys_of_tile,
    load_sequence,
    tile_and_head,
)

NUM_CONSUMERS = gl.constexpr(2)  # warp groups
CONSUMER_ROWS = gl.constexpr(64)  # wgmma's M
WARP_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # of 32 values, one per lane


@gluon.constexpr_function
def row_major_layout(head_dim: int) -> gl.BlockedLayout:
    """For global memory: each thread of a warp group takes 16 adjacent bytes of a row."""
    return gl.BlockedLayout([1, 8], [256 // head_dim, head_dim // 8], [4, 1], [1, 0])


@gluon.jit
def pinned(x: gl.tensor) -> gl.tensor:
    """A copy of an int32. LLVM won't hoist what depends on it out of loops, and then spill it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, False, 1)


class Ring(NamedTuple):
    """Shared-memory buffers that the producer fills in turn. Step n uses buffer n % stages."""

    buffers: gl.shared_memory_descriptor  # [stages, ...]
    is_full: gl.shared_memory_descriptor  # one mbarrier for each stage
    is_free: gl.shared_memory_descriptor


class Pipeline(NamedTuple):
    k: Ring
    v: Ring
    work_ids: Ring  # the Q tiles that the producer has drawn
    turns: gl.shared_memory_descriptor  # one mbarrier for each consumer


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(buffers: gl.shared_memory_descriptor) -> Ring:
    STAGES: gl.constexpr = buffers.shape[0]
    return Ring(buffers, make_barriers(STAGES, 1), make_barriers(STAGES, NUM_CONSUMERS))


@gluon.jit
def stage_and_phase(ring: Ring, step: gl.tensor) -> gl.tuple:
    STAGES: gl.constexpr = ring.buffers.shape[0]
    unsigned = gl.to_tensor(step).to(gl.uint32)  # which divides in one shift
    return (unsigned % STAGES).to(gl.int32), (unsigned // STAGES % 2).to(gl.int32)


@gluon.jit
def wait_until_free(ring: Ring, step: gl.tensor) -> gl.tuple:
    """For the producer: this step's buffer, and the mbarrier to signal once it is filled."""
    stage, phase = stage_and_phase(ring, step)
    # A new mbarrier counts as having finished phase 1, so the first lap doesn't wait.
    mbarrier.wait(ring.is_free.index(stage), 1 - phase)
    return ring.buffers.index(stage), ring.is_full.index(stage)


@gluon.jit
def wait_until_full(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    stage, phase = stage_and_phase(ring, step)
    mbarrier.wait(ring.is_full.index(stage), phase)
    return ring.buffers.index(stage)


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    stage, _ = stage_and_phase(ring, step)
    mbarrier.arrive(ring.is_free.index(stage), count=1)


class Work(NamedTuple):
    """One Q tile of one KV head, and the key blocks that it sees."""

    seq: Sequence
    first_row: gl.tensor
    kv_head: gl.tensor
    first_key: gl.tensor
    end_key: gl.tensor
    first_block: gl.tensor
    first_full: gl.tensor  # the blocks in [first_full, end_full) need no mask
    end_full: gl.tensor
    end_block: gl.tensor


@gluon.jit
def find_work(
    work_id: gl.tensor, num_work: gl.tensor, operands: Operands, sizes: Sizes, spec: Spec
) -> Work:
    """As `find_query_tile`, but by bisection, so that no warp waits for another."""
    tile, kv_head = tile_and_head(work_id, num_work, spec)
    seq_idx, end_seq, first_tile = 0, sizes.batch + 1, 0
    while end_seq - seq_idx > 1:
        middle = (seq_idx + end_seq) // 2
        its_first_tile = first_tile_of(
            operands.cu_seqlens_q, middle, sizes.batch, sizes.num_tokens, spec.GQA_GROUP,
            spec.BLOCK_M,
        )
        if its_first_tile <= tile:
            seq_idx, first_tile = middle, its_first_tile
        else:
            end_seq = middle
    seq, first_row = load_sequence(operands, sizes, seq_idx), (tile - first_tile) * spec.BLOCK_M
    first_key, end_key, first_unmasked, end_unmasked = keys_of_tile(seq, first_row, sizes, spec)
    first, first_full, end_full, end = block_ranges(
        first_key, end_key, first_unmasked, end_unmasked, spec.BLOCK_N, spec.SLIDING_WINDOW
    )
    # A tile that sees no key takes one block, wholly masked, and so needs no path of its own.
    end = gl.maximum(end, first + 1)
    return Work(seq, first_row, kv_head, first_key, end_key, first, first_full, end_full, end)
