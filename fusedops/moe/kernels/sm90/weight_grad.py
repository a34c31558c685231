"""Each expert's weight gradient, left.T @ right, where K is its rows. An empty one gets zeros.

Both operands must be zero past an expert's last row, since the next expert's may hold a NaN.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusedops.moe.kernels.sm90.epilogues import store_results
from fusedops.moe.kernels.sm90.pipeline import (
    BLOCK,
    BLOCK_BYTES,
    BLOCK_M,
    BLOCK_N,
    GATHER_LAYOUT,
    GROUPS,
    RIGHT_BLOCKS,
    Loads,
    Pipeline,
    Tile,
    block_columns,
    end_step,
    gathered,
    launch_persistent,
    load_box,
    load_tokens,
    run_partitions,
    start_step,
    token_pointers,
)
from fusedops.moe.kernels.weight_grad import rows_of_expert
from fusedops.runtime.arguments import constants
from fusedops.runtime.gluon_names import cp_async
from fusedops.runtime.ragged_tma import ragged_matrix_corner, ragged_matrix_descriptor
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tile_queue import announce, draw_tile, pack_fields
from fusedops.runtime.tiles import swizzle_tile

_GROUP_M = gl.constexpr(8)


class Spec(NamedTuple):
    M: gl.constexpr
    N: gl.constexpr
    GATHER: gl.constexpr  # "left" or "right" if that operand has a row for each token, or ""
    TOP_K: gl.constexpr
    IS_PERMUTED: gl.constexpr  # never: TMA can't reorder the values within a row


@gluon.jit
def load_sorted(
    source: gl.base_value, row: gl.tensor, end: gl.tensor, first: gl.tensor,
    is_full: gl.shared_memory_descriptor, blocks: gl.shared_memory_descriptor, stage: gl.tensor,
    COUNT: gl.constexpr,
) -> None:
    for i in gl.static_range(COUNT):
        corner = ragged_matrix_corner(row, end, first + BLOCK * i)
        load_box(source, corner, is_full, blocks, stage * COUNT + i)


@gluon.jit
def load_gathered(
    matrix: gl.tuple, tokens: gl.tensor, rows_left: gl.tensor, first: gl.tensor,
    blocks: gl.shared_memory_descriptor, stage: gl.tensor, COUNT: gl.constexpr, WIDTH: gl.constexpr,
) -> None:
    pointers = token_pointers(matrix, tokens, first)
    for i in gl.static_range(COUNT):
        mask = gl.arange(0, BLOCK, gl.SliceLayout(1, GATHER_LAYOUT))[:, None] < rows_left
        # Only the last tile can be ragged, and only from this block on.
        if WIDTH % (COUNT * BLOCK) != 0 and (i + 1) * BLOCK > WIDTH % (COUNT * BLOCK):
            mask &= first + block_columns() < WIDTH - BLOCK * i
        cp_async(blocks.index(stage * COUNT + i), pointers + BLOCK * i, mask)


@gluon.jit
def produce(pipeline: Pipeline, inputs: gl.tuple, spec: Spec, loads: Loads) -> gl.tensor:
    counter, offsets, num_experts, num_rows, left, right, assignment_of_row = inputs
    NUM_PID_M: gl.constexpr = (spec.M + BLOCK_M - 1) // BLOCK_M
    NUM_PID_N: gl.constexpr = (spec.N + BLOCK_N - 1) // BLOCK_N
    TILES: gl.constexpr = NUM_PID_M * NUM_PID_N
    count, step, index = gl.to_tensor(0), gl.to_tensor(0), gl.program_id(0)
    while index < num_experts * TILES:
        expert = index // TILES
        pid_m, pid_n = swizzle_tile(index % TILES, NUM_PID_M, NUM_PID_N, _GROUP_M)
        m, n = pid_m * BLOCK_M, pid_n * BLOCK_N
        start, end = rows_of_expert(offsets, expert, num_rows)
        # The consumers see the gradients as one matrix of [E * M, N].
        height, steps = gl.minimum(spec.M - m, BLOCK_M), gl.cdiv(end - start, BLOCK)
        tile = Tile(height, expert * spec.M + m, pid_n, expert, steps)
        announce(pipeline.tiles, count, pack_fields(tile))
        for row in range(start, end, BLOCK):
            if loads.GATHERS:  # they arrive while it waits for a free stage
                tokens = load_tokens(assignment_of_row, row, end - row, spec.TOP_K)
            stage, is_full = start_step(pipeline, step, loads)
            LEFT_BY_TMA: gl.constexpr = GROUPS * (spec.GATHER != "left")
            RIGHT_BY_TMA: gl.constexpr = RIGHT_BLOCKS * (spec.GATHER != "right")
            mbarrier.expect(is_full, (LEFT_BY_TMA + RIGHT_BY_TMA) * BLOCK_BYTES)
            load_sorted(left, row, end, m, is_full, pipeline.left, stage, LEFT_BY_TMA)
            load_sorted(right, row, end, n, is_full, pipeline.right, stage, RIGHT_BY_TMA)
            if spec.GATHER == "left":
                load_gathered(left, tokens, end - row, m, pipeline.left, stage, GROUPS, spec.M)
            elif spec.GATHER == "right":
                blocks = pipeline.right
                load_gathered(right, tokens, end - row, n, blocks, stage, RIGHT_BLOCKS, spec.N)
            end_step(is_full, loads)
            step += 1
        count, index = count + 1, draw_tile(counter)
    return count


@gluon.jit(do_not_specialize=["num_experts", "num_rows"])
def weight_grad_hopper_kernel(
    counter: gl.tensor, offsets: gl.tuple, num_experts: gl.tensor, num_rows: gl.tensor,
    left: gl.base_value, right: gl.base_value, assignment_of_row: gl.tensor | None,
    grad: gl.tensor, spec: Spec, loads: Loads,
) -> None:
    inputs = counter, offsets, num_experts, num_rows, left, right, assignment_of_row
    run_partitions(grad.dtype.element_ty, produce, inputs, store_results, (grad, None), spec, loads)


def weight_grad(
    left: Tensor, right: Tensor, offsets: Tensor, gather: str | None,
    assignment_of_row: Tensor | None, top_k: int,
) -> Tensor:
    m, n = left.shape[1], right.shape[1]
    grad = left.new_empty(len(offsets), m, n)
    operands = (
        gathered(matrix) if side == gather else ragged_matrix_descriptor(matrix, [BLOCK.value] * 2)
        for side, matrix in (("left", left), ("right", right))
    )
    spec = constants(Spec, M=m, N=n, GATHER=gather or "", TOP_K=top_k, IS_PERMUTED=False)
    loads = constants(
        Loads, GATHERS=gather is not None, LEFT_IS_K_MAJOR=False, RIGHT_IS_K_MAJOR=False,
        EPILOGUE_STEPS=0,
    )
    launch_persistent(
        weight_grad_hopper_kernel,
        len(offsets) * ceil_div(m, BLOCK_M.value) * ceil_div(n, BLOCK_N.value),
        offsets, len(offsets), len(right if gather == "left" else left), *operands,
        assignment_of_row, grad, spec, loads,
    )
    return grad
