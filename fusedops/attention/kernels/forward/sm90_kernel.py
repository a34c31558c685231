"""Attention forward for Hopper, in Gluon, after FlashAttention-3 (Shah et al., 2024).

The grid is persistent, with one program per SM. A program has five partitions:

- The scheduler finds the next Q tile, describes it (sm90_tiles.py) and gathers its Q.
- Two loaders stream the tile's K and V into shared memory by TMA, from the last block to the first.
- Two consumer warp groups each run the online softmax for 64 of the tile's rows.

Two things keep the tensor cores busy during a softmax. A consumer starts the next QK^T together
with the previous P @ V, also from one tile to the next, and computes the softmax while the latter
runs. And the consumers take turns to start their GEMMs (ping-pong), so that one's GEMMs cover the
rest of the other's softmax.
"""

import functools
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedops.attention.configs import HopperConfig
from fusedops.attention.kernels.common.kv_tiles import (
    view_kv,
)
from fusedops.attention.kernels.common.operands import Operands, Sizes, Spec, head_starts
from fusedops.attention.kernels.common.scores import NEG_INF
from fusedops.attention.kernels.forward.online_softmax import Softmax
from fusedops.attention.kernels.forward.plan_items import item_at, unpack_outputs
from fusedops.attention.kernels.forward.sm90_loads import (
    BOX_WIDTH,
    MMA_LAYOUT,
    PIECE_ROWS,
    copy_boxes,
    copy_rows,
    copy_with_mask,
    load_pages,
    locate_boxes,
    signal_copies,
)
from fusedops.attention.kernels.forward.sm90_softmax import softmax_of_block, store_results
from fusedops.attention.kernels.forward.sm90_tiles import (
    GROUP_ROWS,
    NUM_ROW_FIELDS,
    PLAIN_LAYOUT,
    Found,
    Tile,
    TileRows,
    describe_tile_rows,
    end_tiles,
    make_tile_ring,
    next_tile,
    planned_tile,
    rows_of,
    search_tile,
    store_tile,
)
from fusedops.runtime.arguments import constant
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
    release,
    release_all,
    stage_of,
    wait_until_full,
)
from fusedops.runtime.wgmma import (
    MEAN_REGISTERS,
    mma_layout,
    one_per_thread,
    pack_pairs,
    pairs_as_operand,
    row_major_layout,
    scale_rows,
    start_product,
)


class Staging(NamedTuple):
    """The compile-time constants that only this kernel has."""

    BLOCK_D: gl.constexpr  # the head size, padded
    BOX_KEYS: gl.constexpr  # in one TMA copy, which can't cross a page
    KEY_ALIGNMENT: gl.constexpr  # of a tile's first block
    TILES: NamedBarriers  # a tile's description and its Q are released together
    K: NamedBarriers
    V: NamedBarriers
    TURNS: NamedBarriers  # one for each consumer


@functools.cache
def staging_for(config: HopperConfig, block_d: int, box_keys: int, is_paged: bool) -> Staging:
    first, barriers = 6, []  # Triton takes the first two, and one for each worker partition
    # How many barriers, and the warps that meet at each.
    for count, warps in ((config.q_stages, 12), *[(config.kv_stages, 9)] * 2, (2, 8)):
        barriers.append(NamedBarriers(*map(constant, (first, count, 32 * warps))))
        first += count
    assert first <= 16
    sizes = block_d, box_keys, box_keys if is_paged else 1
    return Staging._make([*map(constant, sizes), *barriers])


class Pipeline(NamedTuple):
    tiles: Ring
    rows: gl.shared_memory_descriptor  # each tile's `TileRows`, which are full when it is
    q: Ring  # a buffer for each tile and consumer, and an mbarrier for each tile
    k: Ring
    v: Ring
    # For `keep_order`. ptxas would release K after the softmax, and wait for P @ V before it.
    after_release: gl.shared_memory_descriptor
    after_softmax: gl.shared_memory_descriptor


# The scheduler


@gluon.jit
def publish(
    found: Found, count: gl.tensor, pipeline: Pipeline, entries: gl.tensor | None,
    operands: Operands, sizes: Sizes, spec: Spec, staging: Staging,
) -> None:
    """Describe this program's tile number `count`, and load its Q."""
    acquire(staging.TILES, count)
    stage = stage_of(count, staging.TILES.COUNT)
    store_tile(buffer_of(pipeline.tiles, count), found.tile)
    for group in range(2):
        offs_m = group * GROUP_ROWS + gl.arange(0, GROUP_ROWS, one_per_thread(2))
        described = describe_tile_rows(found, offs_m, entries, operands, sizes, spec)
        for i in gl.static_range(NUM_ROW_FIELDS):
            pipeline.rows.index((2 * stage + group) * NUM_ROW_FIELDS + i).store(described[i])
    mbarrier.arrive(barrier_of(pipeline.tiles, count), count=1)

    # GQA packs any number of heads into the rows, which is why TMA doesn't load them.
    lanes = gl.arange(0, PIECE_ROWS, gl.SliceLayout(1, row_major_layout(BOX_WIDTH, 2)))
    for row in range(0, spec.BLOCK_M, PIECE_ROWS):
        rows = rows_of(found, row + lanes, entries, sizes, spec)
        q = pipeline.q.buffers.index(2 * stage + row // GROUP_ROWS)
        copy_rows(q, row % GROUP_ROWS, head_starts(operands.q, rows), rows.mask, spec)
    signal_copies(pipeline.q.is_full.index(stage))


@gluon.jit
def schedule(
    pipeline: Pipeline, work: gl.tuple, entries: gl.tensor | None, operands: Operands, sizes: Sizes,
    spec: Spec, staging: Staging,
) -> None:
    count, worker, num_workers = 0, gl.program_id(0), gl.num_programs(0)
    if entries is not None:
        workers, items = work
        for index in range(gl.load(workers + worker), gl.load(workers + worker + 1)):
            item = item_at(items, index)
            found = planned_tile(item, entries, operands, sizes, staging.KEY_ALIGNMENT, spec)
            publish(found, count, pipeline, entries, operands, sizes, spec, staging)
            count += 1
    else:
        # The heaviest tiles come first. The second wave is dealt out in reverse, because all
        # programs would draw it at once. The rest are drawn from a counter.
        counters, num_work = work
        work_id = worker
        while work_id < num_work:
            found = search_tile(work_id, num_work, operands, sizes, staging.KEY_ALIGNMENT, spec)
            seq, first_row = found.source
            if first_row < seq.seqlen_q * spec.GQA_GROUP:
                publish(found, count, pipeline, entries, operands, sizes, spec, staging)
                count += 1
            if work_id < num_workers:
                work_id = 2 * num_workers - 1 - worker
            else:
                work_id = 2 * num_workers + gl.atomic_add(counters, 1, sem="relaxed")
        if gl.atomic_add(counters + 1, 1, sem="acq_rel") == num_workers - 1:
            gl.store(counters, 0)
            gl.store(counters + 1, 0)
    end_tiles(pipeline.tiles, staging.TILES, count)


# The loaders


@gluon.jit
def load(
    tiles: Ring, ring: Ring, free: NamedBarriers, descriptor: gl.base_value,
    operands: Operands, sizes: Sizes, spec: Spec, staging: Staging, IS_V: gl.constexpr,
) -> None:
    release_all(staging.TILES)
    count, step = gl.to_tensor(0), gl.to_tensor(0)
    tile = next_tile(tiles, count)
    while tile.num_blocks > 0:
        release(staging.TILES, count)
        first, end = tile.origin + tile.first_readable, tile.origin + tile.end_readable
        kv = view_kv(operands, sizes, tile.seq_idx, tile.k_start, tile.kv_head, first, end)
        for n_block in range(tile.num_blocks - 1, -1, -1):
            start = tile.origin + n_block * spec.BLOCK_N
            pages = load_pages(kv, start, spec, staging.BOX_KEYS)
            acquire(free, step)
            buffer, is_full = buffer_of(ring, step), barrier_of(ring, step)
            # TMA has no mask. The softmax's hides any score, but a P of zero hides no NaN in V.
            if IS_V and (start < first) | (start + spec.BLOCK_N > end):
                copy_with_mask(buffer, kv, pages, start, spec, staging.BOX_KEYS)
                signal_copies(is_full)
            else:
                places = locate_boxes(pages, tile.k_start + start, spec, staging.BOX_KEYS)
                copy_boxes(buffer, is_full, descriptor, places, tile.kv_head, 0)
            step += 1
        count += 1
        tile = next_tile(tiles, count)
    acquire_all(free)


# The consumers


class State(NamedTuple):
    """The loop runs one GEMM behind: P has yet to be multiplied by its block of V."""

    acc: gl.tensor  # [64, BLOCK_D]
    packed_p: gl.tensor  # [64, BLOCK_N / 2]
    softmax: Softmax  # its sums are [64, 4], one for each thread that shares a row
    step: gl.tensor  # in the K and V rings, of the block that P belongs to


@gluon.jit
def take_rows(
    pipeline: Pipeline, tile: Tile, count: gl.tensor, spec: Spec, staging: Staging,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """This consumer's `TileRows` and its Q. After the last tile they are stale, and go unused."""
    own = 2 * stage_of(count, staging.TILES.COUNT) + GROUP
    fields: gl.tuple = ()
    for i in gl.static_range(NUM_ROW_FIELDS):
        buffer = pipeline.rows.index(own * NUM_ROW_FIELDS + i)
        fields += (buffer.load(gl.SliceLayout(1, mma_layout(spec.BLOCK_N))),)
    wait_until_full(pipeline.q, count, tile.num_blocks > 0)
    return TileRows(*fields), pipeline.q.buffers.index(own)


@gluon.jit
def start_qk(
    pipeline: Pipeline, q: gl.shared_memory_descriptor, step: gl.tensor, staging: Staging,
    GROUP: gl.constexpr,
) -> gl.base_value:
    """Wait for this consumer's turn, and start Q @ K^T. The caller has waited for K."""
    acquire(staging.TURNS, GROUP)
    return start_product(q, buffer_of(pipeline.k, step).permute((1, 0)))


@gluon.jit
def start_pv(pipeline: Pipeline, state: State, staging: Staging, GROUP: gl.constexpr) -> gl.tuple:
    """Start P @ V, and pass the turn on. Return the pending result and its operand P."""
    wait_until_full(pipeline.v, state.step)
    p = pairs_as_operand(state.packed_p, pipeline.v.buffers.dtype, staging.BLOCK_D)
    pending = warpgroup_mma(p, buffer_of(pipeline.v, state.step), state.acc, is_async=True)
    release(staging.TURNS, 1 - GROUP)
    return pending, p


@gluon.jit
def first_softmax(
    qk: gl.tensor, rows: TileRows, tile: Tile, scale: gl.tensor, spec: Spec
) -> gl.tuple:
    """Of a tile's last block, which goes first, and is the one that most often needs a mask."""
    no_max = gl.full((GROUP_ROWS,), NEG_INF, gl.float32, gl.SliceLayout(1, qk.type.layout))
    softmax, p, _ = softmax_of_block(no_max, qk, rows, tile.num_blocks - 1, scale, spec, True)
    return softmax, p


@gluon.jit
def inner_loop(
    state: State, pipeline: Pipeline, q: gl.shared_memory_descriptor, rows: TileRows,
    first_block: gl.tensor, end_block: gl.tensor, scale: gl.tensor, spec: Spec, staging: Staging,
    GROUP: gl.constexpr, MASKED: gl.constexpr,
) -> State:
    """Fold in the key blocks of [first_block, end_block), from the last to the first."""
    for n_block in range(end_block - 1, first_block - 1, -1):
        step = state.step + 1
        wait_until_full(pipeline.k, step)
        pending_qk = start_qk(pipeline, q, step, staging, GROUP)
        pending_pv, p = start_pv(pipeline, state, staging, GROUP)
        qk = warpgroup_mma_wait(1, deps=(pending_qk,))  # [64, BLOCK_N]; P @ V goes on
        release(staging.K, step)
        keep_order(pipeline.after_release)
        block, next_p, alpha = softmax_of_block(
            state.softmax.row_max, qk, rows, n_block, scale, spec, MASKED
        )
        sums = scale_rows(state.softmax.row_sum, alpha) + block.row_sum
        keep_order(pipeline.after_softmax)
        acc, _ = warpgroup_mma_wait(0, deps=(pending_pv, p))
        release(staging.V, state.step)
        packed_p = pack_pairs(next_p, p.dtype)
        state = State(scale_rows(acc, alpha), packed_p, Softmax(sums, block.row_max), step)
    return state


@gluon.jit
def consume(
    outputs: gl.tuple, pipeline: Pipeline, operands: Operands, spec: Spec, staging: Staging,
    GROUP: gl.constexpr,
) -> None:
    release_all(staging.TILES)
    release_all(staging.K)
    release_all(staging.V)
    if GROUP == 1:
        release(staging.TURNS, 0)
    scale = operands.scale
    dtype: gl.constexpr = pipeline.k.buffers.dtype
    zeros = gl.zeros((GROUP_ROWS, staging.BLOCK_D), gl.float32, mma_layout(staging.BLOCK_D))
    count, step = gl.to_tensor(0), gl.to_tensor(0)
    tile = next_tile(pipeline.tiles, count)
    if tile.num_blocks > 0:
        rows, q = take_rows(pipeline, tile, count, spec, staging, GROUP)
        wait_until_full(pipeline.k, step)
        pending_qk = start_qk(pipeline, q, step, staging, GROUP)
        release(staging.TURNS, 1 - GROUP)
        qk = warpgroup_mma_wait(0, deps=(pending_qk,))
        release(staging.K, step)
        softmax, next_p = first_softmax(qk, rows, tile, scale, spec)
        packed_p = pack_pairs(next_p, dtype)
        while tile.num_blocks > 0:
            # The rest of the causal diagonal, the full blocks, and then the window's left edge.
            last = tile.num_blocks - 1
            first_full = gl.minimum(tile.first_full, last)
            end_full = gl.minimum(tile.end_full, last)
            state = State(zeros, packed_p, softmax, step)
            state = inner_loop(
                state, pipeline, q, rows, end_full, last, scale, spec, staging, GROUP, True
            )
            state = inner_loop(
                state, pipeline, q, rows, first_full, end_full, scale, spec, staging, GROUP, False
            )
            if spec.SLIDING_WINDOW:
                state = inner_loop(
                    state, pipeline, q, rows, 0, first_full, scale, spec, staging, GROUP, True
                )
            release(staging.TILES, count)

            # This tile's last P @ V runs with the next tile's first QK^T. After the last tile that
            # product is of stale buffers, and goes unused.
            done, done_rows, count, step = tile, rows, count + 1, state.step + 1
            tile = next_tile(pipeline.tiles, count)
            rows, q = take_rows(pipeline, tile, count, spec, staging, GROUP)
            wait_until_full(pipeline.k, step, tile.num_blocks > 0)
            pending_qk = start_qk(pipeline, q, step, staging, GROUP)
            pending_pv, p = start_pv(pipeline, state, staging, GROUP)
            qk = warpgroup_mma_wait(1, deps=(pending_qk,))
            if tile.num_blocks > 0:
                release(staging.K, step)
            keep_order(pipeline.after_release)
            softmax, next_p = first_softmax(qk, rows, tile, scale, spec)
            keep_order(pipeline.after_softmax)
            acc, _ = warpgroup_mma_wait(0, deps=(pending_pv, p))
            release(staging.V, state.step)
            packed_p = pack_pairs(next_p, dtype)
            store_results(outputs, acc, state.softmax, done_rows, done.is_partial, operands, spec)
    if GROUP == 0:
        acquire(staging.TURNS, 0)  # so that the program leaves no barrier half reached


@gluon.jit(do_not_specialize=[*Sizes._fields, "num_work"])
def attention_hopper_kernel(
    buffers: gl.tuple,  # out [Tq, Hq, D] and lse [Tq, Hq]; with a plan, its partial results too
    k_desc: gl.base_value, v_desc: gl.base_value,  # [pages, Hkv, page_size, D]
    work: gl.tuple,  # a plan's workers, items and entries, or else two zeroed counters
    num_work: gl.tensor,  # the pairs of a Q tile and a KV head; with a plan, its partial rows
    operands: Operands, spec: Spec, staging: Staging,
    batch: gl.tensor, num_tokens: gl.tensor, num_pages: gl.tensor, max_keys: gl.tensor,
    table_stride: gl.tensor, window_left: gl.tensor, window_right: gl.tensor,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    if len(work) == 1:
        outputs, source, entries = buffers, (work[0], num_work), None
    else:
        outputs = unpack_outputs(buffers, num_work, spec.HEAD_DIM)
        source, entries = (work[0], work[1]), work[2]
    dtype: gl.constexpr = buffers[0].dtype.element_ty
    TILES: gl.constexpr = staging.TILES.COUNT
    ROWS_SHAPE: gl.constexpr = [2 * TILES * NUM_ROW_FIELDS, GROUP_ROWS]
    KV_SHAPE: gl.constexpr = [staging.K.COUNT, spec.BLOCK_N, staging.BLOCK_D]
    q = gl.allocate_shared_memory(dtype, [2 * TILES, GROUP_ROWS, staging.BLOCK_D], MMA_LAYOUT)
    tiles = make_tile_ring(TILES)
    pipeline = Pipeline(
        tiles,
        gl.allocate_shared_memory(gl.int32, ROWS_SHAPE, PLAIN_LAYOUT),
        make_ring(q, TILES),
        make_ring(gl.allocate_shared_memory(dtype, KV_SHAPE, MMA_LAYOUT), staging.K.COUNT),
        make_ring(gl.allocate_shared_memory(dtype, KV_SHAPE, MMA_LAYOUT), staging.V.COUNT),
        make_barriers(1, 1), make_barriers(1, 1),
    )
    CONSUMER_REGISTERS: gl.constexpr = 232 if staging.BLOCK_D == 256 else 224
    PRODUCER_REGISTERS: gl.constexpr = 3 * MEAN_REGISTERS - 2 * CONSUMER_REGISTERS
    gl.warp_specialize(
        [
            (consume, (outputs, pipeline, operands, spec, staging, 0)),
            (consume, (outputs, pipeline, operands, spec, staging, 1)),
            (schedule, (pipeline, source, entries, operands, sizes, spec, staging)),
            (load, (tiles, pipeline.k, staging.K, k_desc, operands, sizes, spec, staging, 0)),
            (load, (tiles, pipeline.v, staging.V, v_desc, operands, sizes, spec, staging, 1)),
        ],
        [4, 2, 1, 1],  # the warps and the registers of all but the first
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
    )
