"""What the experts' GEMMs on Hopper share: the ring of operands, and the consumers' loop.

A producer fills the ring, and three warp groups each multiply 64 rows of the left operand by the
same 256 columns of the right. A group that has no rows leaves the tensor cores to the others, so an
expert's rows are padded only to a multiple of 64, while up to 192 share each load of the weights.
Tiles therefore differ in cost, and programs draw them from a counter.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedops.runtime.arguments import strided
from fusedops.runtime.gluon_names import reinterpret, tma_load
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.rings import (
    NamedBarriers,
    acquire,
    acquire_all,
    make_barriers,
    release,
    release_all,
    stage_and_phase,
    stage_of,
)
from fusedops.runtime.tile_queue import (
    TileQueue,
    announce,
    make_tile_queue,
    pack_fields,
    take_entry,
    unpack_fields,
)
from fusedops.runtime.wgmma import mma_layout, row_major_layout

BLOCK = gl.constexpr(64)  # the side of a block of shared memory, and a step along K
BLOCK_BYTES = gl.constexpr(2 * 64 * 64)
GROUPS = gl.constexpr(3)
BLOCK_M, BLOCK_N = gl.constexpr(192), gl.constexpr(256)
RIGHT_BLOCKS = gl.constexpr(4)
STAGES = gl.constexpr(4)  # which fill shared memory
BLOCK_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16))
GATHER_LAYOUT = gl.constexpr(row_major_layout(64, 4))


class Tile(NamedTuple):
    """Up to [BLOCK_M, BLOCK_N] results."""

    num_rows: gl.tensor  # 0 once no tile is left
    first_row: gl.tensor
    pid_n: gl.tensor
    expert: gl.tensor
    steps: gl.tensor  # along K. With none, the results are zeros.


class Loads(NamedTuple):
    """How the operands reach shared memory, and lie there."""

    GATHERS: gl.constexpr  # one comes by cp.async, from four warps. Otherwise one warp starts TMA.
    LEFT_IS_K_MAJOR: gl.constexpr
    RIGHT_IS_K_MAJOR: gl.constexpr
    EPILOGUE_STEPS: gl.constexpr  # further stages of a tile, which hold its epilogue's inputs


class Pipeline(NamedTuple):
    left: gl.shared_memory_descriptor  # [STAGES * GROUPS, BLOCK, BLOCK]
    right: gl.shared_memory_descriptor  # [STAGES * RIGHT_BLOCKS, BLOCK, BLOCK]
    is_full: gl.shared_memory_descriptor
    tiles: TileQueue


@gluon.jit
def make_pipeline(dtype: gl.constexpr, loads: Loads) -> Pipeline:
    return Pipeline(
        gl.allocate_shared_memory(dtype, [STAGES * GROUPS, BLOCK, BLOCK], BLOCK_LAYOUT),
        gl.allocate_shared_memory(dtype, [STAGES * RIGHT_BLOCKS, BLOCK, BLOCK], BLOCK_LAYOUT),
        make_barriers(STAGES, 1 + 128 * loads.GATHERS),  # TMA's, and each thread's cp.async
        make_tile_queue(GROUPS),
    )


@gluon.constexpr_function
def _free_barriers(gathers: bool) -> NamedBarriers:
    threads = 128 * GROUPS.value + (128 if gathers else 32)
    return NamedBarriers(gl.constexpr(8), STAGES, gl.constexpr(threads))


@gluon.jit
def unpack_tile(entry: gl.tensor) -> Tile:
    return Tile(*unpack_fields(entry, 5))


# The producer


@gluon.jit
def start_step(pipeline: Pipeline, step: gl.tensor, loads: Loads) -> gl.tuple:
    """Wait until a step's stage is free. Returns it, and the mbarrier that its loads signal."""
    acquire(_free_barriers(loads.GATHERS), step)
    stage = stage_of(step, STAGES)
    return stage, pipeline.is_full.index(stage)


@gluon.jit
def end_step(is_full: gl.shared_memory_descriptor, loads: Loads) -> None:
    if loads.GATHERS:
        async_copy.mbarrier_arrive(is_full, increment_count=False)


@gluon.jit
def expect_blocks(
    is_full: gl.shared_memory_descriptor, num_rows: gl.tensor, OTHERS: gl.constexpr,
    PER_GROUP: gl.constexpr,
) -> None:
    """TMA will bring PER_GROUP blocks for each group that has rows, and OTHERS besides."""
    for group in gl.static_range(GROUPS):
        is_last = (num_rows - 1).to(gl.uint32) // BLOCK == group
        mbarrier.expect(is_full, (OTHERS + PER_GROUP * (group + 1)) * BLOCK_BYTES, pred=is_last)


@gluon.constexpr_function
def _array_of(box: gl.block_type, num_blocks: int) -> list[int]:
    return [num_blocks * BLOCK_BYTES.value // box.nbytes, *box.shape]


@gluon.jit
def load_box(
    source: gl.base_value, corner: gl.tuple, is_full: gl.shared_memory_descriptor,
    blocks: gl.shared_memory_descriptor, index: gl.tensor, pred: gl.tensor = True,
) -> None:
    """Load by TMA into `blocks`, seen as an array of the descriptor's boxes."""
    LAYOUT: gl.constexpr = source.layout
    boxes = reinterpret(blocks, _array_of(source.block_type, blocks.shape[0]), LAYOUT)
    tma_load(source, corner, is_full, boxes.index(index), pred=pred)


@gluon.jit
def load_tokens(
    assignment_of_row: gl.tensor, first_row: gl.tensor, num_rows: gl.tensor, TOP_K: gl.constexpr
) -> gl.tensor:
    """The tokens of a block of sorted rows. Those past `num_rows` get token 0."""
    rows = gl.arange(0, BLOCK, gl.SliceLayout(1, GATHER_LAYOUT))[:, None]
    assignments = gl.load(assignment_of_row + first_row + rows, rows < num_rows, other=0)
    return (assignments.to(gl.uint32) // TOP_K).to(gl.int32)


@gluon.jit
def block_columns() -> gl.tensor:
    return gl.arange(0, BLOCK, gl.SliceLayout(0, GATHER_LAYOUT))[None, :]


@gluon.jit
def token_pointers(matrix: gl.tuple, tokens: gl.tensor, first_column: gl.tensor) -> gl.tensor:
    """A block's pointers, from 32-bit offsets. As pointers, rows would take two registers each."""
    pointer, row_stride = matrix
    offsets = tokens * row_stride + (first_column >> 3) + (block_columns() >> 3)
    addresses = gl.inline_asm_elementwise(
        "mad.wide.s32 $0, $1, 16, $2;", "=l,r,l", [offsets, pointer.to(gl.int64)], gl.int64, True, 1
    )
    return gl.max_contiguous(gl.multiple_of(addresses.to(pointer.dtype), [16, 16]), [1, 8])


@gluon.jit
def run_producer(
    pipeline: Pipeline, produce: gl.constexpr, inputs: gl.tuple, spec: gl.tuple, loads: Loads
) -> None:
    count = produce(pipeline, inputs, spec, loads)  # of the tiles that it announced
    announce(pipeline.tiles, count, pack_fields((0,)))
    acquire_all(_free_barriers(loads.GATHERS))


# The consumers


@gluon.jit
def wait_for_step(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    stage, phase = stage_and_phase(step, STAGES)
    mbarrier.wait(pipeline.is_full.index(stage), phase)
    return stage


@gluon.jit
def release_step(step: gl.tensor, loads: Loads) -> None:
    release(_free_barriers(loads.GATHERS), step)


@gluon.jit
def multiply(
    pipeline: Pipeline, first_step: gl.tensor, end_step: gl.tensor, loads: Loads,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """One group's [64, BLOCK_N]. While it waits for a step, the others fill the tensor cores."""
    # ptxas refuses a wgmma of 256 columns in a kernel that starts with 128 registers.
    acc = gl.zeros([BLOCK, BLOCK_N], gl.float32, mma_layout(BLOCK_N // 2))
    if loads.RIGHT_IS_K_MAJOR:
        rights = reinterpret(pipeline.right, [STAGES, BLOCK_N, BLOCK], BLOCK_LAYOUT)
    else:
        rights = reinterpret(pipeline.right, [STAGES, BLOCK, BLOCK_N], BLOCK_LAYOUT)
    for step in range(first_step, end_step):
        stage = wait_for_step(pipeline, step)
        if loads.GATHERS:
            fence_async_shared()  # wgmma reads by another proxy than cp.async wrote by
        left, right = pipeline.left.index(stage * GROUPS + GROUP), rights.index(stage)
        pending = warpgroup_mma(
            left if loads.LEFT_IS_K_MAJOR else left.permute([1, 0]),
            right.permute([1, 0]) if loads.RIGHT_IS_K_MAJOR else right, acc, is_async=True,
        )
        acc = warpgroup_mma_wait(0, deps=(pending,))
        release_step(step, loads)
    return acc


@gluon.jit
def consume(
    pipeline: Pipeline, epilogue: gl.constexpr, arguments: gl.tuple, spec: gl.tuple, loads: Loads,
    GROUP: gl.constexpr,
) -> None:
    release_all(_free_barriers(loads.GATHERS))
    count, step = gl.to_tensor(0), gl.to_tensor(0)
    entry = take_entry(pipeline.tiles, count)
    while unpack_tile(entry).num_rows > 0:
        end = step + unpack_tile(entry).steps
        if unpack_tile(entry).num_rows > BLOCK * GROUP:
            acc = multiply(pipeline, step, end, loads, GROUP)
            tile = unpack_tile(entry)
            own = Tile(
                tile.num_rows - BLOCK * GROUP, tile.first_row + BLOCK * GROUP, tile.pid_n,
                tile.expert, tile.steps,
            )
            if loads.EPILOGUE_STEPS:
                epilogue(acc, own, arguments, spec, pipeline, end, loads, GROUP)
            else:
                epilogue(acc, own, arguments, spec)
        else:
            for idle_step in range(step, end + loads.EPILOGUE_STEPS):
                wait_for_step(pipeline, idle_step)
                release_step(idle_step, loads)
        count, step = count + 1, end + loads.EPILOGUE_STEPS
        entry = take_entry(pipeline.tiles, count)


@gluon.jit
def run_partitions(
    dtype: gl.constexpr, produce: gl.constexpr, inputs: gl.tuple, epilogue: gl.constexpr,
    outputs: gl.tuple, spec: gl.tuple, loads: Loads,
) -> None:
    """A kernel's body. `produce` announces each tile and loads it, and `epilogue` stores it."""
    pipeline = make_pipeline(dtype, loads)
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (pipeline, epilogue, outputs, spec, loads, 0)),
            (consume, (pipeline, epilogue, outputs, spec, loads, 1)),
            (consume, (pipeline, epilogue, outputs, spec, loads, 2)),
            (run_producer, (pipeline, produce, inputs, spec, loads)),
        ],
        [4, 4, 4 if loads.GATHERS else 1], [160, 160, 32],  # the workers' warps and registers
    )


def gathered(matrix: Tensor) -> tuple[Tensor, int]:
    """`token_pointers`' argument, whose stride counts in 16 bytes."""
    return matrix, matrix.stride(0) // 8


def launch_persistent(kernel: Any, most_tiles: int, offsets: Tensor, *args: Any) -> None:
    """Launch a kernel whose first argument is the counter from which it draws tiles."""
    counter = offsets.new_zeros(1, dtype=torch.int32)
    programs = min(most_tiles, device_facts(offsets).num_sms)
    launch(kernel, (programs,), counter, strided(offsets), *args, num_warps=4, maxnreg=128)
