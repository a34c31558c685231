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
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedops.attention.configs import HopperConfig
from fusedops.attention.kernels.common.kv_tiles import (
    KvView,
    clamp_page_ids,
    load_page_id,
    may_read,
    view_kv,
)
from fusedops.attention.kernels.common.operands import Operands, Sizes, Spec, head_starts
from fusedops.attention.kernels.common.scores import LOG2_E, NEG_INF
from fusedops.attention.kernels.forward.online_softmax import Softmax, finish_softmax, rescale
from fusedops.attention.kernels.forward.plan_items import item_at, unpack_outputs
from fusedops.attention.kernels.forward.sm90_tiles import (
    GROUP_ROWS,
    NUM_ROW_FIELDS,
    Found,
    Tile,
    TileRows,
    describe_tile_rows,
    lane_of,
    load_tile,
    planned_tile,
    rows_of,
    search_tile,
    store_tile,
)
from fusedops.runtime.arguments import constant
from fusedops.runtime.gluon_names import cp_async, reinterpret, tma_load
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
    store_accumulator,
)

BOX_WIDTH = gl.constexpr(64)  # features in one TMA copy, which fill a swizzled row
BOX_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4))
_MMA_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
_PLAIN_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_PIECE_ROWS = gl.constexpr(16)  # that one round of cp.async copies. No page has fewer.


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


@gluon.jit
def copy_rows(
    buffer: gl.shared_memory_descriptor, first_row: gl.tensor, starts: gl.tensor, mask: gl.tensor,
    spec: Spec,
) -> None:
    """Start to copy the heads at `starts` into a tile's rows by cp.async, with zeros where masked.

    A tile lies in shared memory as columns of BOX_WIDTH features, one after another.
    """
    PIECES: gl.constexpr = buffer.shape[0] // _PIECE_ROWS
    COLUMNS: gl.constexpr = buffer.shape[1] // BOX_WIDTH
    pieces = reinterpret(buffer, [COLUMNS * PIECES, _PIECE_ROWS, BOX_WIDTH], _MMA_LAYOUT)
    lanes = gl.arange(0, BOX_WIDTH, gl.SliceLayout(0, starts.type.layout.parent))[None, :]
    for column in gl.static_range(COLUMNS):
        offs_d = column * BOX_WIDTH + lanes
        piece = pieces.index(column * PIECES + first_row // _PIECE_ROWS)
        cp_async(piece, starts[:, None] + offs_d, mask[:, None] & (offs_d < spec.HEAD_DIM))


@gluon.jit
def signal_copies(is_full: gl.shared_memory_descriptor) -> None:
    """Wait for this partition's cp.async, and hand what it wrote to wgmma.

    The proxy fence stands here, so that the consumers' loop needs none.
    """
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    mbarrier.arrive(is_full, count=1)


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
    lanes = gl.arange(0, _PIECE_ROWS, gl.SliceLayout(1, row_major_layout(BOX_WIDTH, 2)))
    for row in range(0, spec.BLOCK_M, _PIECE_ROWS):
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
    acquire(staging.TILES, count)
    end = gl.zeros([32], gl.int32, one_per_thread(2))
    buffer_of(pipeline.tiles, count).store(end)
    mbarrier.arrive(barrier_of(pipeline.tiles, count), count=1)
    for later in gl.static_range(1, staging.TILES.COUNT):
        acquire(staging.TILES, count + later)


@gluon.jit
def next_tile(tiles: Ring, count: gl.tensor) -> Tile:
    wait_until_full(tiles, count)
    return load_tile(buffer_of(tiles, count))


# The loaders


@gluon.jit
def load_pages(kv: KvView, start: gl.tensor, spec: Spec, staging: Staging) -> gl.tensor:
    """Lane i gets the page of a block's box i."""
    pages = gl.arange(0, 32, one_per_thread(1))  # unused if packed
    if spec.PAGE_SIZE != 0:
        keys = start + pages * staging.BOX_KEYS
        mask = keys < gl.minimum(start + spec.BLOCK_N, kv.end)
        pages = load_page_id(kv, keys, mask, spec).to(gl.int32)
    return pages


@gluon.jit
def copy_boxes(
    buffer: gl.shared_memory_descriptor, is_full: gl.shared_memory_descriptor,
    descriptor: gl.base_value, tile: Tile, pages: gl.tensor, start: gl.tensor, spec: Spec,
    staging: Staging,
) -> None:
    """Start to load a block of keys by TMA. A page outside the cache reads as zeros."""
    BOXES: gl.constexpr = spec.BLOCK_N // staging.BOX_KEYS
    COLUMNS: gl.constexpr = staging.BLOCK_D // BOX_WIDTH
    boxes = reinterpret(buffer, [COLUMNS * BOXES, 1, 1, staging.BOX_KEYS, BOX_WIDTH], BOX_LAYOUT)
    mbarrier.expect(is_full, COLUMNS * BOXES * descriptor.block_type.nbytes)
    for box in gl.static_range(BOXES):
        key = start + box * staging.BOX_KEYS
        page, slot = 0, tile.k_start + key
        if spec.PAGE_SIZE != 0:
            page, slot = lane_of(pages, box), (key.to(gl.uint32) % spec.PAGE_SIZE).to(gl.int32)
        for column in gl.static_range(COLUMNS):
            corner = [page, tile.kv_head, slot, column * BOX_WIDTH]
            tma_load(descriptor, corner, is_full, boxes.index(column * BOXES + box))


@gluon.jit
def copy_with_mask(
    buffer: gl.shared_memory_descriptor, kv: KvView, pages: gl.tensor, start: gl.tensor, spec: Spec,
    staging: Staging,
) -> None:
    """Start to load a block of V by cp.async, with zeros for the keys that can't be read."""
    pointer, page_stride, slot_stride, _ = kv.v
    lanes = gl.arange(0, _PIECE_ROWS, gl.SliceLayout(1, row_major_layout(BOX_WIDTH, 1)))
    for row in range(0, spec.BLOCK_N, _PIECE_ROWS):
        keys = start + row + lanes
        if spec.PAGE_SIZE == 0:
            offsets = keys.to(gl.int64) * page_stride
        else:
            page = clamp_page_ids(lane_of(pages, row // staging.BOX_KEYS), kv)
            slots = (keys.to(gl.uint32) % spec.PAGE_SIZE).to(gl.int64)
            offsets = page * page_stride + slots * slot_stride
        copy_rows(buffer, row, pointer + offsets, may_read(kv, keys, spec), spec)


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
            pages = load_pages(kv, start, spec, staging)
            acquire(free, step)
            buffer, is_full = buffer_of(ring, step), barrier_of(ring, step)
            # TMA has no mask. The softmax's hides any score, but a P of zero hides no NaN in V.
            if IS_V and (start < first) | (start + spec.BLOCK_N > end):
                copy_with_mask(buffer, kv, pages, start, spec, staging)
                signal_copies(is_full)
            else:
                copy_boxes(buffer, is_full, descriptor, tile, pages, start, spec, staging)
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
def softmax_of_block(
    row_max: gl.tensor, scores: gl.tensor, rows: TileRows, n_block: gl.tensor, scale: gl.tensor,
    spec: Spec, MASKED: gl.constexpr,
) -> gl.tuple:
    """The `Softmax` of one block, P, and the factor that rescales what came before it."""
    if MASKED:
        # Bits 1 and 2 of a column are the thread's own. With those moved to the other side, each
        # score takes one comparison with a constant.
        columns = gl.arange(0, spec.BLOCK_N, gl.SliceLayout(0, scores.type.layout))[None, :]
        offset = n_block * spec.BLOCK_N + (columns & 6)
        is_visible = (columns & ~6) < rows.end_key[:, None] - offset
        if spec.SLIDING_WINDOW:
            is_visible &= (columns & ~6) >= rows.first_key[:, None] - offset
        scores = gl.where(is_visible, scores, NEG_INF)
    row_max, p, alpha = rescale(row_max, scores, scale * LOG2_E, gl.float16, MASKED)
    sums = gl.sum(gl.sum(p.reshape([GROUP_ROWS, spec.BLOCK_N // 8, 4, 2]), 3), 1)
    return Softmax(sums, row_max), p, alpha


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
def store_results(
    outputs: gl.tuple, acc: gl.tensor, softmax: Softmax, rows: TileRows, is_partial: gl.tensor,
    operands: Operands, spec: Spec,
) -> None:
    row_sum = gl.convert_layout(gl.sum(softmax.row_sum, 1), softmax.row_max.type.layout)
    sinks = None
    if operands.sinks is not None:
        sinks = rows.sinks.to(gl.float32, bitcast=True)
    out_scale, lse = finish_softmax(Softmax(row_sum, softmax.row_max), sinks, operands.scale, spec)
    acc, out_rows = scale_rows(acc, out_scale), rows.out_rows
    if len(outputs) > 2 and is_partial != 0:
        gl.store(outputs[3] + out_rows, lse, out_rows >= 0)
        store_accumulator(outputs[2], out_rows, acc, spec.HEAD_DIM)
    else:
        gl.store(outputs[1] + out_rows, lse, out_rows >= 0)
        store_accumulator(outputs[0], out_rows, acc, spec.HEAD_DIM)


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
    q = gl.allocate_shared_memory(dtype, [2 * TILES, GROUP_ROWS, staging.BLOCK_D], _MMA_LAYOUT)
    tiles = make_ring(gl.allocate_shared_memory(gl.int32, [TILES, 32], _PLAIN_LAYOUT), TILES)
    pipeline = Pipeline(
        tiles,
        gl.allocate_shared_memory(gl.int32, ROWS_SHAPE, _PLAIN_LAYOUT),
        make_ring(q, TILES),
        make_ring(gl.allocate_shared_memory(dtype, KV_SHAPE, _MMA_LAYOUT), staging.K.COUNT),
        make_ring(gl.allocate_shared_memory(dtype, KV_SHAPE, _MMA_LAYOUT), staging.V.COUNT),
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
