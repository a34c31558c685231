"""Each expert's matrix gradient, left.T @ right over its rows. An empty expert gets zeros."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.configs import weight_grad_config
from fusedops.runtime.arguments import as_matrix, strided
from fusedops.runtime.launch import device_facts, launch, product_options
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import banded_tile, load_clamped

_BAND = tl.constexpr(8)


@triton.jit
def rows_of_expert(offsets: tl.tuple, expert: tl.tensor, num_rows: tl.tensor) -> tl.tuple:
    start = load_clamped(offsets, expert - 1, expert > 0, 0, num_rows)
    return start, load_clamped(offsets, expert, expert >= 0, start, num_rows)


@triton.jit
def load_step(
    matrix: tl.tuple, first: tl.tensor, tokens: tl.tensor, is_row: tl.tensor, columns: tl.tensor,
    SIZE: tl.constexpr, IS_GATHERED: tl.constexpr,
) -> tl.tensor:
    pointer, row_stride = matrix
    if IS_GATHERED:
        offsets = tokens.to(tl.int64) * row_stride
    else:
        pointer += first.to(tl.int64) * row_stride
        offsets = tl.arange(0, tokens.shape[0]).to(tl.int64) * row_stride
    mask = is_row
    if SIZE // columns.shape[0] * columns.shape[0] != SIZE:
        mask &= (columns < SIZE)[None, :]
    return tl.load(pointer + offsets[:, None] + columns[None, :], mask, other=0.0)


@triton.jit(do_not_specialize=["num_rows"])
def weight_grad_kernel(
    left: tl.tuple, right: tl.tuple, offsets: tl.tuple, slot_of_row: tl.tensor, grad: tl.tensor,
    num_rows: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    GATHER: tl.constexpr, TOP_K: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_STEP: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    row_tile, column_tile = banded_tile(
        tl.program_id(0), tl.num_programs(0) // COLUMN_TILES, COLUMN_TILES, _BAND
    )
    down = row_tile * BLOCK_HEIGHT + tl.arange(0, BLOCK_HEIGHT)
    across = column_tile * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    start, end = rows_of_expert(offsets, expert, num_rows)

    steps = tl.arange(0, BLOCK_STEP)
    slots = steps
    # Slots are fetched one step ahead. Fetched in step, they would cost a pipeline stage.
    if GATHER is not None:
        slots = tl.load(slot_of_row + start + steps, start + steps < end, other=0)
    sums = tl.zeros((BLOCK_HEIGHT, BLOCK_WIDTH), tl.float32)
    whole_end = end - (end - start) % BLOCK_STEP
    for first in range(start, whole_end, BLOCK_STEP):
        tokens = slots.to(tl.uint32) // TOP_K
        a = load_step(left, first, tokens, True, down, HEIGHT, GATHER == "left")
        b = load_step(right, first, tokens, True, across, WIDTH, GATHER == "right")
        if GATHER is not None:
            later = first + BLOCK_STEP
            slots = tl.load(slot_of_row + later + steps, steps < end - later, other=0)
        sums = tl.dot(tl.trans(a), b, sums, input_precision=PRECISION)
    if whole_end < end:
        tokens, is_row = slots.to(tl.uint32) // TOP_K, (steps < end - whole_end)[:, None]
        a = load_step(left, whole_end, tokens, is_row, down, HEIGHT, GATHER == "left")
        b = load_step(right, whole_end, tokens, is_row, across, WIDTH, GATHER == "right")
        sums = tl.dot(tl.trans(a), b, sums, input_precision=PRECISION)

    targets = grad + (expert.to(tl.int64) * HEIGHT + down[:, None]) * WIDTH + across[None, :]
    tl.store(targets, sums, (down < HEIGHT)[:, None] & (across < WIDTH)[None, :])


def with_fixed_stride(matrix: Tensor) -> tuple[Tensor, Any]:
    """A constant stride becomes an offset inside the load instructions. A view's stride may change
    with the batch, so it stays an argument.
    """
    pointer, row_stride = as_matrix(matrix)
    return pointer, tl.constexpr(row_stride) if row_stride == matrix.shape[1] else row_stride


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
        with_fixed_stride(left), with_fixed_stride(right), strided(offsets), slot_of_row, grad,
        len(right if gather == "left" else left),
        HEIGHT=height, WIDTH=width, GATHER=gather, TOP_K=top_k, PRECISION=dot_precision(left.dtype),
        BLOCK_HEIGHT=config.block_rows, BLOCK_WIDTH=config.block_columns,
        BLOCK_STEP=config.block_depth, **product_options(config),
    )
    return grad
