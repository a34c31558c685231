"""Hopper's persistent, warp-specialised GEMM for quantized weights: y [M, N] = x [M, K] @ w.T.

One warp loads K blocks by TMA into a ring, and runs on into the next tile while this one is stored.
Two warp groups share each tile, and never wait for each other. The weight's format picks their main
loop. With a list of row tiles, the rows are sorted by expert, and the weight is [E N, K].
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from fusedops.gemm.kernels.decoding import INT4
from fusedops.gemm.kernels.sm90_fp8_mainloop import fp8_mainloop
from fusedops.gemm.kernels.sm90_stages import (
    SCALES_LAYOUT,
    Spec,
    Stages,
    count_turns,
    find_job,
    scale_buffer,
)
from fusedops.gemm.kernels.sm90_w4_mainloop import w4_mainloop
from fusedops.runtime.gluon_names import sync_warps, tma_load
from fusedops.runtime.rings import (
    Ring,
    acquire,
    acquire_all,
    barrier_of,
    buffer_of,
    make_barriers,
    release_all,
)
from fusedops.runtime.tile_scheduler import Tile, count_row_tiles
from fusedops.runtime.tiles import pdl_wait
from fusedops.runtime.tma_epilogue import finish_stores, make_staging, store_tile
from fusedops.runtime.wgmma import one_per_thread


class Pointers(NamedTuple):
    """What the warp groups reach without TMA. All but the first may be None."""

    w_scales: gl.tensor  # [E N]
    x_scales: gl.tensor  # [M]
    x_group_scales: gl.tensor  # [M, groups], of FP8
    bias: gl.tensor  # [E N]
    partials: gl.tensor  # [tiles, SPLIT_K, BLOCK_M BLOCK_N]
    counters: gl.tensor  # [tiles, 4]


@gluon.jit
def producer(
    stages: Stages, x: tma.tensor_descriptor, w: tma.tensor_descriptor,
    scales: tma.tensor_descriptor | None, row_tiles: gl.tensor | None, M: gl.tensor, spec: Spec,
) -> None:
    SCALE_BYTES: gl.constexpr = 4 * spec.SCALE_ROWS * spec.BLOCK_N
    num_pid_m, step = count_row_tiles(row_tiles, M, spec.BLOCK_M), 0
    for turn in range(count_turns(num_pid_m, spec)):
        job = gl.program_id(0) + turn * gl.num_programs(0)
        tile, first_k_block = find_job(job, row_tiles, num_pid_m, M, spec)
        w_row = tile.group * spec.N + tile.first_column
        for k_block in range(first_k_block, first_k_block + spec.K_BLOCKS):
            acquire(spec.EMPTY, step)
            is_full = barrier_of(stages.x, step)
            mbarrier.expect(is_full, x.block_type.nbytes + w.block_type.nbytes + SCALE_BYTES)
            w_corner = w_row, k_block * w.block_type.shape[1]
            tma_load(w, w_corner, is_full, buffer_of(stages.w, step))
            # A word of integer scales covers two K blocks.
            first = k_block // 2 if spec.FORMAT == INT4 else k_block * spec.SCALE_ROWS
            for row in gl.static_range(spec.SCALE_ROWS):
                corner = tile.group * spec.EXPERT_SCALE_ROWS + first + row, tile.first_column
                tma_load(scales, corner, is_full, scale_buffer(stages, step, row, spec))
            tma_load(x, [tile.first_row, 128 * k_block], is_full, buffer_of(stages.x, step))
            step += 1
    acquire_all(spec.EMPTY)


@gluon.jit
def load_vector(
    vector: gl.tensor | None, first: gl.tensor, end: gl.tensor, SIZE: gl.constexpr
) -> gl.tuple:
    """SIZE elements in one register of each thread, as a tuple that is empty without a vector."""
    loaded: gl.tuple = ()
    if vector is not None:
        indices = gl.minimum(first + gl.arange(0, SIZE, one_per_thread(4)), end - 1)
        loaded = (gl.load(vector + indices),)
    return loaded


@gluon.jit
def load_epilogue(
    pointers: Pointers, tile: Tile, row: gl.tensor, column: gl.tensor, ROWS: gl.constexpr,
    COLUMNS: gl.constexpr, spec: Spec,
) -> gl.tuple:
    """A piece's scales and bias. They load before the main loop, so that no epilogue waits."""
    start = tile.group * spec.N
    return (
        load_vector(pointers.w_scales, start + column, start + spec.N, COLUMNS),
        load_vector(pointers.x_scales, row, tile.end_row, ROWS),
        load_vector(pointers.bias, start + column, start + spec.N, COLUMNS),
    )


@gluon.jit
def add_splits(
    acc: gl.tensor, pointers: Pointers, job: gl.tensor, PIECE: gl.constexpr, spec: Spec
) -> gl.tuple:
    """The last split to arrive gets the sum, which doesn't depend on the order of arrival."""
    rows = gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))[:, None]
    columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    # In 8 x 8 blocks, so that each access of a warp is contiguous.
    offsets = rows // 8 * (8 * acc.shape[1]) + rows % 8 * 8 + (columns // 8 * 64 + columns % 8)
    SIZE: gl.constexpr = spec.BLOCK_M * spec.BLOCK_N
    tile, split = job // spec.SPLIT_K, job % spec.SPLIT_K
    partials = pointers.partials + tile * (spec.SPLIT_K * SIZE) + PIECE * acc.numel
    gl.store(partials + split * SIZE + offsets, acc)
    sync_warps()  # one thread arrives for all
    counter = pointers.counters + 4 * tile + PIECE
    is_last = gl.atomic_add(counter, 1, sem="acq_rel") == spec.SPLIT_K - 1
    if is_last:
        gl.store(counter, 0)
        if acc.dtype == gl.int32 or spec.SPLIT_K == 2:  # any order gives the same bits
            for other in range(1, spec.SPLIT_K):
                start = partials + (split + other) % spec.SPLIT_K * SIZE
                acc += gl.load(start + offsets, cache_modifier=".cg")
        else:
            acc = gl.load(partials + offsets, cache_modifier=".cg")
            for other in range(1, spec.SPLIT_K):
                acc += gl.load(partials + other * SIZE + offsets, cache_modifier=".cg")
    return acc, is_last


@gluon.jit
def finish_piece(
    acc: gl.tensor, vectors: gl.tuple, pointers: Pointers, y: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor, job: gl.tensor, place: gl.tuple, PIECE: gl.constexpr,
    IS_TRANSPOSED: gl.constexpr, spec: Spec,
) -> None:
    """Add the splits, apply the row scales and the bias, and store at `place`."""
    is_last = True
    if spec.SPLIT_K > 1:
        acc, is_last = add_splits(acc, pointers, job, PIECE, spec)
    if is_last:
        result = (acc.permute(1, 0) if IS_TRANSPOSED else acc).to(gl.float32)  # [tokens, channels]
        TOKENS: gl.constexpr = gl.SliceLayout(1, result.type.layout)
        CHANNELS: gl.constexpr = gl.SliceLayout(0, result.type.layout)
        w_scales, x_scales, bias = vectors
        result *= gl.convert_layout(w_scales[0], CHANNELS)[None, :]
        if len(x_scales) > 0:
            result *= gl.convert_layout(x_scales[0], TOKENS)[:, None]
        if len(bias) > 0:
            result += gl.convert_layout(bias[0].to(gl.float32), CHANNELS)[None, :]
        store_tile(y, staging, result.to(y.dtype), place[0], place[1], place[2])


@gluon.jit
def consumer(
    stages: Stages, y: tma.tensor_descriptor, staging: gl.shared_memory_descriptor,
    pointers: Pointers, row_tiles: gl.tensor | None, M: gl.tensor, spec: Spec, HALF: gl.constexpr,
) -> None:
    release_all(spec.EMPTY)
    num_pid_m, step = count_row_tiles(row_tiles, M, spec.BLOCK_M), 0
    for turn in range(count_turns(num_pid_m, spec)):
        job = gl.program_id(0) + turn * gl.num_programs(0)
        tile, k_block = find_job(job, row_tiles, num_pid_m, M, spec)
        if stages.x.buffers.dtype == gl.float8e4nv:
            SIDES: gl.constexpr = spec.BLOCK_N // 128
            row = tile.first_row + HALF * 64
            sides: gl.tuple = ()
            for side in gl.static_range(SIDES):
                column = tile.first_column + 128 * side
                sides += (load_epilogue(pointers, tile, row, column, 64, 128, spec),)
            totals = fp8_mainloop(stages, step, k_block, pointers.x_group_scales, tile, HALF, spec)
            for side in gl.static_range(SIDES):
                place = row, tile.end_row, tile.first_column + 128 * side
                finish_piece(
                    totals[side], sides[side], pointers, y, staging, job, place,
                    HALF * SIDES + side, False, spec,
                )
        else:
            WIDTH: gl.constexpr = spec.BLOCK_N // 2
            row, column = tile.first_row, tile.first_column + HALF * WIDTH
            vectors = load_epilogue(pointers, tile, row, column, spec.BLOCK_M, WIDTH, spec)
            acc = w4_mainloop(stages, step, k_block, HALF, spec)
            place = row, tile.end_row, column
            finish_piece(acc, vectors, pointers, y, staging, job, place, HALF, True, spec)
        step += spec.K_BLOCKS
    finish_stores()


@gluon.jit(do_not_specialize=["M"])
def persistent_gemm_kernel(
    pointers: Pointers, row_tiles: gl.tensor | None, x: tma.tensor_descriptor,
    w: tma.tensor_descriptor, scales: tma.tensor_descriptor | None, y: tma.tensor_descriptor,
    M: gl.tensor, spec: Spec, USE_PDL: gl.constexpr,
) -> None:
    x_tiles = gl.allocate_shared_memory(x.dtype, [spec.STAGES] + x.block_type.shape, x.layout)
    w_tiles = gl.allocate_shared_memory(w.dtype, [spec.STAGES] + w.block_type.shape, w.layout)
    scale_tiles = gl.allocate_shared_memory(
        gl.float32 if scales is None else scales.dtype,
        [max(spec.STAGES * spec.SCALE_ROWS, 1), 1, spec.BLOCK_N], SCALES_LAYOUT,
    )
    is_full = make_barriers(spec.STAGES, 1)
    stages = Stages(
        Ring(x_tiles, is_full), Ring(w_tiles, is_full), scale_tiles, make_barriers(1, 1)
    )
    fence_async_shared()
    pdl_wait(USE_PDL)
    gl.warp_specialize(
        [
            (consumer, (stages, y, make_staging(y), pointers, row_tiles, M, spec, 0)),
            (consumer, (stages, y, make_staging(y), pointers, row_tiles, M, spec, 1)),
            (producer, (stages, x, w, scales, row_tiles, M, spec)),
        ],
        [4, 1], [240, 24],
    )
