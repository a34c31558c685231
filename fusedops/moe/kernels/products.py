"""Device code that multiplies one tile of a grouped product."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.gemm.kernels.products import multiply_quantized
from fusedops.moe.kernels.operands import Spec
from fusedops.runtime.tiles import load_vector


class Tile(NamedTuple):
    """Pointers follow `rows` and `columns`. Descriptors start at the first of each."""

    expert: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor  # of x
    is_row: tl.tensor
    first_column: tl.tensor  # within a half, if the columns are two halves
    columns: tl.tensor
    is_column: tl.tensor


@triton.jit
def describe_weights(w: tl.tuple, spec: Spec, HALVES: tl.constexpr) -> tl.tuple:
    """`w`, or under TMA a descriptor alone. With two halves, a tile is a block from each."""
    if not spec.TMA:
        described = w
    elif spec.DEPTH_STRIDE == 1:
        WIDTH: tl.constexpr = spec.COLUMNS // HALVES
        described = (tl.make_tensor_descriptor(
            w[0], [spec.EXPERTS, HALVES, WIDTH, spec.DEPTH],
            [w[1], WIDTH * spec.COLUMN_STRIDE, spec.COLUMN_STRIDE, 1],
            [1, HALVES, spec.BLOCK_COLUMNS // HALVES, spec.BLOCK_DEPTH],
        ),)
    else:
        described = (tl.make_tensor_descriptor(
            w[0], [spec.EXPERTS, spec.DEPTH, spec.COLUMNS], [w[1], spec.DEPTH_STRIDE, 1],
            [1, spec.BLOCK_DEPTH, spec.BLOCK_COLUMNS],
        ),)
    return described


@triton.jit
def load_inputs(x: tl.tuple, tile: Tile, depth: tl.tensor, spec: Spec) -> tl.tensor:
    if len(x) == 1:
        inputs = x[0].load([tile.first_row, depth])
    else:
        steps, mask = depth + tl.arange(0, spec.BLOCK_DEPTH)[None, :], True
        if spec.DEPTH % spec.BLOCK_DEPTH != 0:
            mask = steps < spec.DEPTH
        # Spare rows repeat the first, so that they need no mask.
        rows = tl.where(tile.is_row, tile.rows, 0)[:, None].to(tl.int64)
        inputs = tl.load(x[0] + rows * x[1] + steps, mask, other=0.0)
    return inputs


@triton.jit
def load_weights(w: tl.tuple, tile: Tile, depth: tl.tensor, spec: Spec) -> tl.tensor:
    """[columns, depth]."""
    if spec.TMA and spec.DEPTH_STRIDE == 1:
        weights = w[0].load([tile.expert, 0, tile.first_column, depth])
        weights = tl.reshape(weights, (spec.BLOCK_COLUMNS, spec.BLOCK_DEPTH))
    elif spec.TMA:
        weights = w[0].load([tile.expert, depth, tile.first_column])
        weights = tl.trans(tl.reshape(weights, (spec.BLOCK_DEPTH, spec.BLOCK_COLUMNS)))
    else:
        steps, columns, mask = tl.arange(0, spec.BLOCK_DEPTH)[None, :], tile.columns[:, None], True
        if spec.COLUMNS % spec.BLOCK_COLUMNS != 0:
            mask = tile.is_column[:, None]
        if spec.DEPTH % spec.BLOCK_DEPTH != 0:
            mask &= depth + steps < spec.DEPTH
        # 32-bit offsets inside one expert save a quarter of the loop.
        if spec.COLUMNS * spec.COLUMN_STRIDE + spec.DEPTH * spec.DEPTH_STRIDE >= 2**31:
            steps, columns, depth = steps.to(tl.int64), columns.to(tl.int64), depth.to(tl.int64)
        pointer = w[0] + tile.expert.to(tl.int64) * w[1] + depth * spec.DEPTH_STRIDE
        offsets = columns * spec.COLUMN_STRIDE + steps * spec.DEPTH_STRIDE
        weights = tl.load(pointer + offsets, mask, other=0.0)
    return weights


@triton.jit
def multiply_floats(x: tl.tuple, w: tl.tuple, tile: Tile, spec: Spec) -> tl.tensor:
    # wgmma wants 64 rows on its left. With fewer tokens than that, the weights go there.
    WEIGHTS_LEFT: tl.constexpr = spec.BLOCK_ROWS < 64
    if WEIGHTS_LEFT:
        sums = tl.zeros((spec.BLOCK_COLUMNS, spec.BLOCK_ROWS), tl.float32)
    else:
        sums = tl.zeros((spec.BLOCK_ROWS, spec.BLOCK_COLUMNS), tl.float32)
    # Always DEPTH. Told so, LLVM would unroll a short loop whole, and spill.
    for depth in range(0, spec.DEPTH - tl.minimum(tile.first_row, 0), spec.BLOCK_DEPTH):
        inputs, weights = load_inputs(x, tile, depth, spec), load_weights(w, tile, depth, spec)
        if WEIGHTS_LEFT:
            sums = tl.dot(weights, tl.trans(inputs), sums, input_precision=spec.PRECISION)
        else:
            sums = tl.dot(inputs, tl.trans(weights), sums, input_precision=spec.PRECISION)
    if WEIGHTS_LEFT:
        sums = tl.trans(sums)
    return sums


@triton.jit
def multiply_codes(x: tl.tuple, w: tl.tuple, tile: Tile, spec: Spec) -> tl.tensor:
    # Spare rows and columns repeat the first, so that the loop needs no mask.
    expert, rows, columns = tile.expert, tl.where(tile.is_row, tile.rows, 0), tile.columns
    if spec.COLUMNS % spec.BLOCK_COLUMNS != 0:
        columns = tl.where(tile.is_column, columns, 0)
    sums = multiply_quantized(
        x, rows, w, expert, columns, 0, spec.COLUMNS, spec.DEPTH, spec.INT4_GROUP, 1
    )
    w_scales = tl.load(w[1] + expert.to(tl.int64) * spec.COLUMNS + columns)
    return tl.trans(sums.to(tl.float32) * w_scales[:, None] * tl.load(x[1] + rows)[None, :])


@triton.jit
def multiply_tile(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, tile: Tile, spec: Spec
) -> tl.tensor:
    """x[rows] @ w[expert, columns].T + bias[expert, columns], in fp32."""
    if spec.INT4_GROUP == 0:
        product = multiply_floats(x, w, tile, spec)
    else:
        product = multiply_codes(x, w, tile, spec)
    if bias is not None:
        pointer, expert_stride, stride = bias
        vector = (pointer + tile.expert.to(tl.int64) * expert_stride, stride)
        product += load_vector(vector, tile.columns, tile.is_column)[None, :]
    return product
