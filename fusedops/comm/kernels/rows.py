"""Device code for tiles of whole rows, which every algorithm shares."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.norm.kernels.statistics import rstd
from fusedops.runtime.tiles import load_rows, load_vector


class Operands(NamedTuple):
    """A call's tensors. `reduced` is the new residual. A plain AllReduce has only it and `x`."""

    x: tl.tuple
    residual: tl.tuple | None
    weight: tl.tuple | None
    y: tl.tensor
    reduced: tl.tensor
    eps: tl.tensor
    end: None = None  # see `runtime.launch.launch`


class Spec(NamedTuple):
    HIDDEN: tl.constexpr
    BLOCK_ROWS: tl.constexpr
    BLOCK_HIDDEN: tl.constexpr


class Tile(NamedTuple):
    rows: tl.tensor  # [BLOCK_ROWS]
    offsets: tl.tensor  # [BLOCK_ROWS, BLOCK_HIDDEN], in a contiguous matrix
    mask: tl.tensor


@triton.jit
def tile_at(first_row: tl.tensor, end_row: tl.tensor, spec: Spec) -> Tile:
    rows, columns = first_row + tl.arange(0, spec.BLOCK_ROWS), tl.arange(0, spec.BLOCK_HIDDEN)
    mask = (rows < end_row)[:, None] & (columns < spec.HIDDEN)[None, :]
    return Tile(rows, rows[:, None].to(tl.int64) * spec.HIDDEN + columns[None, :], mask)


@triton.jit
def load_tile(matrix: tl.tuple, tile: Tile, spec: Spec) -> tl.tensor:
    return load_rows(matrix, tile.rows, tl.arange(0, spec.BLOCK_HIDDEN), tile.mask)


@triton.jit
def sum_over_ranks(buffers: tl.tuple, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Sum a tile in fp32 and in rank order, so that every rank gets the same bits."""
    # All loads go out before the first use: each takes microseconds.
    parts: tl.tuple = ()
    for rank in tl.static_range(len(buffers)):
        parts += (tl.load(buffers[rank] + offsets, mask, other=0.0, cache_modifier=".cg"),)
    reduced = parts[0].to(tl.float32)
    for rank in tl.static_range(1, len(buffers)):
        reduced += parts[rank].to(tl.float32)
    return reduced


@triton.jit
def add_residual(acc: tl.tensor, operands: Operands, tile: Tile, spec: Spec) -> tl.tensor:
    """Add the residual and round, since the rounded sum is all that backward and peers see."""
    if operands.residual is not None:
        acc += load_tile(operands.residual, tile, spec)
    return acc.to(operands.reduced.dtype.element_ty)


@triton.jit
def nan_unless(is_healthy: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(is_healthy, values.to(tl.float32), float("nan")).to(values.dtype)


@triton.jit
def normalised(reduced: tl.tensor, operands: Operands, spec: Spec) -> tl.tensor:
    columns = tl.arange(0, spec.BLOCK_HIDDEN)[None, :]
    weight = load_vector(operands.weight, columns, columns < spec.HIDDEN)
    values = reduced.to(tl.float32)
    y = values * rstd(values * values, operands.eps, spec.HIDDEN) * weight
    return y.to(operands.y.dtype.element_ty)


@triton.jit
def store_results(reduced: tl.tensor, operands: Operands, tile: Tile, spec: Spec) -> None:
    tl.store(operands.reduced + tile.offsets, reduced, tile.mask)
    if operands.y is not None:
        tl.store(operands.y + tile.offsets, normalised(reduced, operands, spec), tile.mask)
