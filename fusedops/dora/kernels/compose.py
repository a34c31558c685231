"""DoRA's composition, in one pass each way. Backward sums in a fixed order, with no atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.kernels.gating import elementwise_tile
from fusedops.dora.call import ComposeCall, ComposeGrads, empty_grads
from fusedops.norm.kernels.column_sum import column_sum
from fusedops.runtime.arguments import as_matrix, strided, strided_or_none
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tiles import load_rows, load_vector

# A program reads its columns' three vectors once, so it takes several rows of a narrow tile.
_TILE_VALUES, _MAX_COLUMNS = 2048, 256
_PROGRAMS_PER_SM = 4  # in backward, whose programs each write a row of partial sums


@triton.jit
def load_scales(
    magnitude: tl.tuple, norm: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """The scale less 1, and 1 / norm. The difference is exact where the scale is near 1."""
    norms = load_vector(norm, columns, columns < WIDTH)
    inverse = tl.where(norms == 0.0, 0.0, 1.0 / tl.where(norms == 0.0, 1.0, norms))
    return (load_vector(magnitude, columns, columns < WIDTH) - norms) * inverse, inverse


@triton.jit(do_not_specialize=["num_rows"])
def dora_compose_kernel(
    base: tl.tuple, lora: tl.tuple, magnitude: tl.tuple, norm: tl.tuple, bias: tl.tuple | None,
    dropped_base: tl.tuple | None, y: tl.tensor, num_rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = elementwise_tile(num_rows, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    bases = load_rows(base, rows, columns, mask)  # [BLOCK_ROWS, BLOCK_COLUMNS]
    loras = load_rows(lora, rows, columns, mask)
    rescaled = bases if dropped_base is None else load_rows(dropped_base, rows, columns, mask)
    if bias is not None:
        rescaled -= load_vector(bias, columns[None, :], columns[None, :] < WIDTH)
    excess, _ = load_scales(magnitude, norm, columns[None, :], WIDTH)
    change = loras + excess * (rescaled + loras)
    tl.store(y + rows[:, None] * WIDTH + columns[None, :], bases + change, mask)


@triton.jit(do_not_specialize=["num_rows"])
def dora_compose_backward_kernel(
    grad_y: tl.tuple, rescaled: tl.tuple, lora: tl.tuple, magnitude: tl.tuple, norm: tl.tuple,
    bias: tl.tuple | None, grad_lora: tl.tensor, grad_dropped: tl.tensor | None,
    partial_magnitude: tl.tensor, partial_bias: tl.tensor | None, num_rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    split, in_width = tl.program_id(1).to(tl.int64), columns[None, :] < WIDTH
    excess, inverse = load_scales(magnitude, norm, columns[None, :], WIDTH)  # [1, BLOCK_COLUMNS]
    biases = 0.0 if bias is None else load_vector(bias, columns[None, :], in_width)
    projections = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    totals = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)

    for first_row in range(split * BLOCK_ROWS, num_rows, tl.num_programs(1) * BLOCK_ROWS):
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        mask = (rows < num_rows)[:, None] & in_width
        grads = load_rows(grad_y, rows, columns, mask)  # [BLOCK_ROWS, BLOCK_COLUMNS]
        bases = load_rows(rescaled, rows, columns, mask)
        loras = load_rows(lora, rows, columns, mask)
        offsets = rows[:, None] * WIDTH + columns[None, :]
        tl.store(grad_lora + offsets, grads + excess * grads, mask)
        if grad_dropped is not None:
            tl.store(grad_dropped + offsets, excess * grads, mask)
        projections += grads * (bases - biases + loras)
        if bias is not None:
            totals += grads

    own = split * WIDTH + columns[None, :]
    tl.store(partial_magnitude + own, tl.sum(projections, 0, keep_dims=True) * inverse, in_width)
    if bias is not None:
        tl.store(partial_bias + own, -excess * tl.sum(totals, 0, keep_dims=True), in_width)


def _tile(width: int) -> dict[str, int]:
    columns = clamp(next_power_of_2(width), 16, _MAX_COLUMNS)
    return {"WIDTH": width, "BLOCK_ROWS": _TILE_VALUES // columns, "BLOCK_COLUMNS": columns}


def _vectors(call: ComposeCall) -> tuple[Any, ...]:
    return strided(call.magnitude), strided(call.norm), strided_or_none(call.bias)


def dora_compose(call: ComposeCall) -> Tensor:
    y = call.base.new_empty(call.base.shape)
    num_rows, width = y.shape[:-1].numel(), y.shape[-1]
    tile = _tile(width)
    launch(
        dora_compose_kernel,
        (ceil_div(num_rows, tile["BLOCK_ROWS"]) * ceil_div(width, tile["BLOCK_COLUMNS"]),),
        as_matrix(call.base), as_matrix(call.lora), *_vectors(call),
        None if call.dropped_base is None else as_matrix(call.dropped_base), y, num_rows, **tile,
    )
    return y


def dora_compose_backward(grad_y: Tensor, call: ComposeCall) -> ComposeGrads:
    grads = empty_grads(call)
    if grad_y.numel() == 0:
        return ComposeGrads._make(grad.zero_() for grad in grads)
    num_rows, width = grad_y.shape[:-1].numel(), grad_y.shape[-1]
    tile = _tile(width)
    column_tiles = ceil_div(width, tile["BLOCK_COLUMNS"])
    resident = device_facts(grad_y).num_sms * _PROGRAMS_PER_SM
    num_splits = clamp(resident // column_tiles, 1, ceil_div(num_rows, tile["BLOCK_ROWS"]))
    partial_magnitude = grad_y.new_empty(num_splits, width, dtype=torch.float32)
    partial_bias = None if call.bias is None else torch.empty_like(partial_magnitude)
    launch(
        dora_compose_backward_kernel,
        (column_tiles, num_splits),
        as_matrix(grad_y), as_matrix(call.rescaled), as_matrix(call.lora), *_vectors(call),
        grads.lora, None if call.dropped_base is None else grads.dropped_base,
        partial_magnitude, partial_bias, num_rows, **tile,
    )
    if partial_bias is not None:
        grads = grads._replace(bias=column_sum(partial_bias, torch.float32))
    return grads._replace(magnitude=column_sum(partial_magnitude, torch.float32))
