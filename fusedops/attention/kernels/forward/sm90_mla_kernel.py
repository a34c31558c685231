"""MLA decode for Hopper, in Gluon. The split of the work follows FlashMLA (Li and Liu, 2025).

A program takes 64 query rows. Their fp32 output of 512 features is too large for one warp group's
registers, so each of two consumers holds a half. They own the blocks of 64 keys in turn. The owner
computes a block's scores and softmax, and hands P to the other through shared memory. Each then
multiplies P by its own half of the latents, so no product is done twice. A consumer's round is:

1. Start Q @ K^T of its own block.
2. Start P @ V of the block before, which was the other's.
3. Compute its own block's softmax while that runs, and hand it over.
4. Run P @ V of its own block, while the other begins its round.

Q and two blocks of keys fill shared memory. To make up for so short a ring, each half of a block is
loaded again as soon as its consumer has finished with it, by a loader of its own. Q @ K^T waits for
64 features at a time, and begins with those that were freed first.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedops.attention.kernels.common.kv_tiles import view_kv
from fusedops.attention.kernels.common.operands import Operands, Sizes, Spec
from fusedops.attention.kernels.common.scores import NEG_INF
from fusedops.attention.kernels.forward.online_softmax import Softmax
from fusedops.attention.kernels.forward.plan_items import unpack_outputs
from fusedops.attention.kernels.forward.sm90_loads import (
    BOX_WIDTH,
    MMA_LAYOUT,
    column_of,
    copy_boxes,
    copy_with_mask,
    load_pages,
    locate_boxes,
    signal_copies,
)
from fusedops.attention.kernels.forward.sm90_mla_tiles import (
    MlaTile,
    Queries,
    next_mla_tile,
    schedule,
)
from fusedops.attention.kernels.forward.sm90_softmax import (
    softmax_of_block,
    store_results,
    thread_sums,
)
from fusedops.attention.kernels.forward.sm90_tiles import (
    GROUP_ROWS,
    PLAIN_LAYOUT,
    TileRows,
    make_tile_ring,
)
from fusedops.runtime.arguments import constant
from fusedops.runtime.gluon_names import sync_warps
from fusedops.runtime.rings import (
    NamedBarriers,
    Ring,
    acquire,
    acquire_all,
    barrier_of,
    buffer_of,
    keep_order,
    make_barriers,
    make_ring,
    pinned,
    release,
    release_all,
    wait_until_full,
)
from fusedops.runtime.tiles import pdl_wait
from fusedops.runtime.wgmma import (
    MEAN_REGISTERS,
    as_operand,
    mma_layout,
    scale_rows,
    start_product,
)

_HALF = gl.constexpr(256)  # latent features of one consumer
_COLUMNS = gl.constexpr(_HALF.value // BOX_WIDTH.value)  # in a half
_SUMS_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class Barriers(NamedTuple):
    TILE: NamedBarriers
    HALVES: gl.tuple  # for each consumer and its loader, one for each stage
    HANDOVER: NamedBarriers  # one for each consumer to wait at


def _named(first: int, count: int, warps: int) -> NamedBarriers:
    return NamedBarriers(*map(constant, (first, count, 32 * warps)))


# Triton takes the first two, and one for each worker partition.
BARRIERS = Barriers(_named(6, 1, 11), (_named(7, 2, 5), _named(9, 2, 5)), _named(11, 2, 8))


class Half(NamedTuple):
    """A ring of half the latents. Stage s always holds a block that consumer s owns."""

    buffers: gl.shared_memory_descriptor  # [2, BLOCK_N, _HALF]
    is_full: gl.tuple  # for each column of BOX_WIDTH features, an mbarrier for each stage


class Handover(NamedTuple):
    """What a block's owner gives the other consumer. They take turns, so one buffer serves both."""

    p: gl.shared_memory_descriptor
    alpha: gl.shared_memory_descriptor
    row_max: gl.shared_memory_descriptor
    row_sum: gl.shared_memory_descriptor


class Pipeline(NamedTuple):
    queries: Queries
    halves: gl.tuple
    rope: Ring  # a stage is released with its owner's half
    handover: Handover
    after_softmax: gl.shared_memory_descriptor  # for `keep_order`


@gluon.jit
def make_half(dtype: gl.constexpr, spec: Spec) -> Half:
    is_full: gl.tuple = ()
    for _ in gl.static_range(_COLUMNS):
        is_full += (make_barriers(2, 1),)
    return Half(gl.allocate_shared_memory(dtype, [2, spec.BLOCK_N, _HALF], MMA_LAYOUT), is_full)


@gluon.jit
def load(
    pipeline: Pipeline, descriptors: gl.tuple, operands: Operands, sizes: Sizes, spec: Spec,
    barriers: Barriers, GROUP: gl.constexpr,
) -> None:
    """Stream one consumer's half of the latents, and the rotated features of its own blocks."""
    BOX_KEYS: gl.constexpr = descriptors[0].block_type.shape[2]
    half = pipeline.halves[GROUP]
    release_all(barriers.TILE)
    count = gl.to_tensor(0)
    tile = next_mla_tile(pipeline.queries, count)
    while tile.num_blocks > 0:
        release(barriers.TILE, count)
        kv_head = gl.to_tensor(0)
        kv = view_kv(operands, sizes, tile.seq_idx, 0, kv_head, tile.first_key, tile.end_key)
        for step in range(tile.num_blocks):
            # The last block goes first, since it alone needs a mask.
            start = tile.first_key + (tile.num_blocks - 1 - step) * spec.BLOCK_N
            pages = load_pages(kv, start, spec, BOX_KEYS)
            places, stage = locate_boxes(pages, start, spec, BOX_KEYS), step & 1
            acquire(barriers.HALVES[GROUP], stage)
            if stage == GROUP:
                rope, is_full = buffer_of(pipeline.rope, GROUP), barrier_of(pipeline.rope, GROUP)
                copy_boxes(rope, is_full, descriptors[1], places, 0, 0)
            buffer = half.buffers.index(stage)
            # TMA has no mask. The softmax's hides any score, but a P of zero hides no NaN in V.
            if start + spec.BLOCK_N > tile.end_key:
                copy_with_mask(buffer, kv, pages, start, spec, BOX_KEYS, GROUP * _HALF)
                signal_copies(half.is_full[0].index(stage))
                for i in gl.static_range(1, _COLUMNS):
                    mbarrier.arrive(half.is_full[i].index(stage), count=1)
            else:
                for i in gl.static_range(_COLUMNS):
                    copy_boxes(
                        column_of(buffer, i), half.is_full[i].index(stage), descriptors[0], places,
                        0, GROUP * _HALF + i * BOX_WIDTH,
                    )
        count += 1
        tile = next_mla_tile(pipeline.queries, count)
    acquire_all(barriers.HALVES[GROUP])


@gluon.jit
def operand_at(
    buffers: gl.shared_memory_descriptor, STAGE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """With a plain index, the 72 wgmma descriptors of Q @ K^T would leave the loop and spill."""
    return buffers.index(pinned(gl.to_tensor(STAGE)))


@gluon.jit
def continue_qk(
    pending: gl.base_value, pipeline: Pipeline, lap: gl.tensor, GROUP: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.base_value:
    """Add one half of the latents to the scores, each column as it arrives."""
    q, half = operand_at(pipeline.queries.latent.buffers, 0), pipeline.halves[HALF]
    keys = operand_at(half.buffers, GROUP)
    for i in gl.static_range(_COLUMNS):
        mbarrier.wait(half.is_full[i].index(GROUP), lap & 1)
        k = column_of(keys, i).permute((1, 0))
        pending = warpgroup_mma(column_of(q, HALF * _COLUMNS + i), k, pending, is_async=True)
    return pending


@gluon.jit
def start_qk(pipeline: Pipeline, lap: gl.tensor, GROUP: gl.constexpr) -> gl.base_value:
    """Start Q @ K^T on what this consumer's loader brings. It has owned `lap` blocks before."""
    mbarrier.wait(pipeline.rope.is_full.index(GROUP), lap & 1)
    k = operand_at(pipeline.rope.buffers, GROUP).permute((1, 0))
    pending = start_product(operand_at(pipeline.queries.rope.buffers, 0), k)
    return continue_qk(pending, pipeline, lap, GROUP, GROUP)


@gluon.jit
def take_over(
    acc: gl.tensor, like: Softmax, handover: Handover, barriers: Barriers, GROUP: gl.constexpr
) -> gl.tuple:
    """Wait for the other's softmax. Return `acc`, rescaled to it, and the `Softmax` so far."""
    acquire(barriers.HANDOVER, GROUP)
    rows: gl.constexpr = like.row_max.type.layout
    softmax = Softmax(handover.row_sum.load(like.row_sum.type.layout), handover.row_max.load(rows))
    return scale_rows(acc, handover.alpha.load(rows)), softmax


@gluon.jit
def start_others_pv(acc: gl.tensor, pipeline: Pipeline, GROUP: gl.constexpr) -> gl.base_value:
    """It needs no wait for V, since the other has waited for that as its K."""
    v = pipeline.halves[GROUP].buffers.index(1 - GROUP)
    return warpgroup_mma(pipeline.handover.p, v, acc, is_async=True)


@gluon.jit
def finish_block(
    acc: gl.tensor, softmax: Softmax, p: gl.tensor, alpha: gl.tensor, pipeline: Pipeline,
    barriers: Barriers, GROUP: gl.constexpr,
) -> gl.tensor:
    """Hand over the softmax of this consumer's own block, and add its P @ V to `acc`."""
    handover = pipeline.handover
    p = p.to(handover.p.dtype)
    sync_warps()  # until now, another warp's wgmma may have been reading the previous P
    handover.p.store(p)
    handover.alpha.store(alpha)
    handover.row_max.store(softmax.row_max)
    handover.row_sum.store(softmax.row_sum)
    fence_async_shared()
    release(barriers.HANDOVER, 1 - GROUP)
    p, v = as_operand(p, _HALF), pipeline.halves[GROUP].buffers.index(GROUP)
    pending = warpgroup_mma(p, v, scale_rows(acc, alpha), is_async=True)
    acc, _ = warpgroup_mma_wait(0, deps=(pending, p))
    release(barriers.HALVES[GROUP], GROUP)
    return acc


@gluon.jit
def describe_rows(tile: MlaTile, spec: Spec) -> TileRows:
    """The results of a row's KV splits lie side by side."""
    heads = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, mma_layout(spec.BLOCK_N)))
    zeros = gl.zeros_like(heads)
    end_key = zeros + (tile.end_key - tile.first_key)
    return TileRows(tile.out_row + heads * gl.num_programs(1), zeros, end_key, zeros)


@gluon.jit
def attend(
    tile: MlaTile, lap: gl.tensor, pipeline: Pipeline, scale: gl.tensor, spec: Spec,
    barriers: Barriers, GROUP: gl.constexpr,
) -> gl.tuple:
    """A tile's `acc` and `Softmax`, and the new `lap`. Consumer 0 owns the even steps."""
    rows = describe_rows(tile, spec)
    acc = gl.zeros((GROUP_ROWS, _HALF), gl.float32, mma_layout(_HALF))
    no_max = gl.full((GROUP_ROWS,), NEG_INF, gl.float32, rows.end_key.type.layout)
    if GROUP == 0:
        pending_qk = continue_qk(start_qk(pipeline, lap, GROUP), pipeline, lap, GROUP, 1)
        qk = warpgroup_mma_wait(0, deps=(pending_qk,))
        last = tile.num_blocks - 1
        softmax, first_p, first_alpha = softmax_of_block(no_max, qk, rows, last, scale, spec, True)
        acc = finish_block(acc, softmax, first_p, first_alpha, pipeline, barriers, GROUP)
        lap += 1
    else:
        # Nothing is in flight. Without this, ptxas adds a wait in the middle of every Q @ K^T.
        acc = warpgroup_mma_wait(0, deps=(acc,))
        no_scores = gl.zeros((GROUP_ROWS, spec.BLOCK_N), gl.float32, mma_layout(spec.BLOCK_N))
        softmax = Softmax(thread_sums(no_scores), no_max)
    for _step in range(2 - GROUP, tile.num_blocks, 2):
        pending_qk = start_qk(pipeline, lap, GROUP)
        acc, before = take_over(acc, softmax, pipeline.handover, barriers, GROUP)
        pending_qk = continue_qk(pending_qk, pipeline, lap, GROUP, 1 - GROUP)
        pending_pv = start_others_pv(acc, pipeline, GROUP)
        qk = warpgroup_mma_wait(1, deps=(pending_qk,))  # [64, BLOCK_N]; P @ V goes on
        block, p, alpha = softmax_of_block(before.row_max, qk, rows, 0, scale, spec, False)
        softmax = Softmax(scale_rows(before.row_sum, alpha) + block.row_sum, block.row_max)
        keep_order(pipeline.after_softmax)
        acc = warpgroup_mma_wait(0, deps=(pending_pv,))
        release(barriers.HALVES[GROUP], 1 - GROUP)
        acc = finish_block(acc, softmax, p, alpha, pipeline, barriers, GROUP)
        lap += 1
    if (tile.num_blocks & 1) == GROUP:  # the last step was the other's
        acc, softmax = take_over(acc, softmax, pipeline.handover, barriers, GROUP)
        acc = warpgroup_mma_wait(0, deps=(start_others_pv(acc, pipeline, GROUP),))
        release(barriers.HALVES[GROUP], 1 - GROUP)
    return acc, softmax, lap


@gluon.jit
def consume(
    outputs: gl.tuple, pipeline: Pipeline, operands: Operands, spec: Spec, barriers: Barriers,
    GROUP: gl.constexpr,
) -> None:
    # Both store the lse, which is the same to the bit.
    own: gl.tuple = ()
    for i in gl.static_range(0, len(outputs), 2):
        own += (outputs[i] + GROUP * _HALF, outputs[i + 1])
    release_all(barriers.TILE)
    release_all(barriers.HALVES[GROUP])
    count, lap = gl.to_tensor(0), gl.to_tensor(0)
    tile = next_mla_tile(pipeline.queries, count)
    while tile.num_blocks > 0:
        wait_until_full(pipeline.queries.rope, count)
        wait_until_full(pipeline.queries.latent, count)
        acc, softmax, lap = attend(tile, lap, pipeline, operands.scale, spec, barriers, GROUP)
        release(barriers.TILE, count)  # which also frees the handover for the next tile
        store_results(own, acc, softmax, describe_rows(tile, spec), tile.is_partial, operands, spec)
        count += 1
        tile = next_mla_tile(pipeline.queries, count)


@gluon.jit(do_not_specialize=[*Sizes._fields, "partial_rows"])
def mla_hopper_kernel(
    buffers: gl.tuple,  # out [Tq, Hq, splits, C] and lse; with a plan, its partial results too
    q_desc: gl.base_value, q_rope_desc: gl.base_value,  # [Tq, 1, Hq, C or R]
    k_desc: gl.base_value, k_rope_desc: gl.base_value,  # [pages, 1, page_size, C or R]
    plan: gl.tuple,  # its workers, items and entries, or nothing
    partial_rows: gl.tensor, operands: Operands, spec: Spec, barriers: Barriers,
    PARTS: gl.constexpr,  # tiles in one of the plan's
    batch: gl.tensor, num_tokens: gl.tensor, num_pages: gl.tensor, max_keys: gl.tensor,
    table_stride: gl.tensor, window_left: gl.tensor, window_right: gl.tensor,
    USE_PDL: gl.constexpr,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    outputs = buffers
    if len(plan) > 0:
        outputs = unpack_outputs(buffers, partial_rows, spec.HEAD_DIM)
    dtype: gl.constexpr = k_desc.dtype
    queries = Queries(
        make_tile_ring(1),
        make_ring(gl.allocate_shared_memory(dtype, [1, GROUP_ROWS, 2 * _HALF], MMA_LAYOUT), 1),
        make_ring(gl.allocate_shared_memory(dtype, [1, GROUP_ROWS, BOX_WIDTH], MMA_LAYOUT), 1),
    )
    handover = Handover(
        gl.allocate_shared_memory(dtype, [GROUP_ROWS, spec.BLOCK_N], MMA_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], PLAIN_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], PLAIN_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [GROUP_ROWS, 4], _SUMS_LAYOUT),
    )
    rope = make_ring(gl.allocate_shared_memory(dtype, [2, spec.BLOCK_N, BOX_WIDTH], MMA_LAYOUT), 2)
    halves = make_half(dtype, spec), make_half(dtype, spec)
    pipeline = Pipeline(queries, halves, rope, handover, make_barriers(1, 1))
    q_descs, k_descs = (q_desc, q_rope_desc), (k_desc, k_rope_desc)
    CONSUMER_REGISTERS: gl.constexpr = 224
    PRODUCER_REGISTERS: gl.constexpr = 3 * MEAN_REGISTERS - 2 * CONSUMER_REGISTERS
    pdl_wait(USE_PDL)
    gl.warp_specialize(
        [
            (consume, (outputs, pipeline, operands, spec, barriers, 0)),
            (consume, (outputs, pipeline, operands, spec, barriers, 1)),
            (schedule, (queries, q_descs, plan, operands, sizes, spec, barriers.TILE, PARTS)),
            (load, (pipeline, k_descs, operands, sizes, spec, barriers, 0)),
            (load, (pipeline, k_descs, operands, sizes, spec, barriers, 1)),
        ],
        [4, 1, 1, 1],  # the warps and the registers of all but the first
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
    )
