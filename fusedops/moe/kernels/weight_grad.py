"""Each expert's matrix gradient, left.T @ right over its rows. An empty expert gets zeros."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.configs import weight_grad_config
from fusedops.runtime.launch import as_matrix, device_facts, launch, product_options, strided
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import banded_tile, load_clamped

_BAND = tl.constexpr(8)


@triton.jit
def rows_of_expert(offsets: tl.tuple, expert: tl.tensor, num_rows: tl.tensor) -> tl.tuple:
    start = load_clamped(offsets, expert - 1, expert > 0, 0, num_rows)
    return start, load_clamped(offsets, expert, expert >= 0, start, num_rows)


@triton.jit
def load_steps(
    matrix: tl.tuple, rows: tl.tensor, is_row: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    pointer, row_stride = matrix
    pointers = pointer + rows[:, None].to(tl.int64) * row_stride + columns[None, :]
    return tl.load(pointers, is_row[:, None] & (columns < SIZE)[None, :], other=0.0)


@triton.jit(do_not_specialize=["num_rows"])
def weight_grad_kernel(
    left: tl.tuple, right: tl.tuple, offsets: tl.tuple, slot_of_row: tl.tensor, grad: tl.tensor,
    num_rows: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    GATHER: tl.constexpr, TOP_K: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_STEP: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    row_tile, column_tile = banded_tile(tl.num_programs(0) // COLUMN_TILES, COLUMN_TILES, _BAND)
    down = row_tile * BLOCK_HEIGHT + tl.arange(0, BLOCK_HEIGHT)
    across = column_tile * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    start, end = rows_of_expert(offsets, expert, num_rows)

    steps = tl.arange(0, BLOCK_STEP)
    slots = steps
    # Slots are fetched one step ahead. Fetched in step, they would cost a pipeline stage.
    if GATHER is not None:
        slots = tl.load(slot_of_row + start + steps, start + steps < end, other=0)
    sums = tl.zeros((BLOCK_HEIGHT, BLOCK_WIDTH), tl.float32)
    for first in range(start, end, BLOCK_STEP):
        rows = first + steps
        tokens = slots // TOP_K
        a = load_steps(left, tokens if GATHER == "left" else rows, rows < end, down, HEIGHT)
        b = load_steps(right, tokens if GATHER == "right" else rows, rows < end, across, WIDTH)
        if GATHER is not None:
            slots = tl.load(slot_of_row + rows + BLOCK_STEP, rows + BLOCK_STEP < end, other=0)
        sums = tl.dot(tl.trans(a), b, sums, input_precision=PRECISION)

    targets = grad + (expert.to(tl.int64) * HEIGHT + down[:, None]) * WIDTH + across[None, :]
    tl.store(targets, sums, (down < HEIGHT)[:, None] & (across < WIDTH)[None, :])


def weight_grad(
    left: Tensor,
    right: Tensor,
    offsets: Tensor,
    gather: str | None = None,
    slot_of_row: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    """`gather` names the operand, if any, whose rows are tokens rather than sorted slots."""
    height, width = left.shape[1], right.shape[1]
    grad = left.new_empty(len(offsets), height, width)
    config = weight_grad_config(height, width, left.element_size(), device_facts(left))
    tiles = ceil_div(height, config.block_rows) * ceil_div(width, config.block_columns)
    launch(
        weight_grad_kernel,
        (tiles, len(offsets)),
        as_matrix(left), as_matrix(right), strided(offsets), slot_of_row, grad,
        len(right if gather == "left" else left),
        HEIGHT=height, WIDTH=width, GATHER=gather, TOP_K=top_k, PRECISION=dot_precision(left.dtype),
        BLOCK_HEIGHT=config.block_rows, BLOCK_WIDTH=config.block_columns,
        BLOCK_STEP=config.block_depth, **product_options(config),
    )
    return grad
