"""The main loop of one tile of a grouped GEMM."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.gemm.formats.base import INT8_MMA
from fusedops.gemm.kernels.float_mainloop import float_mainloop
from fusedops.gemm.kernels.int8_mainloop import quantized_mainloop
from fusedops.moe.kernels.operands import UNQUANTIZED, Spec
from fusedops.runtime.tiles import add_product, load_vector

_INT8_MMA = tl.constexpr(INT8_MMA)


class Tile(NamedTuple):
    """One tile. Pointers follow `rows` and `columns`, and TMA loads start at the first of each."""

    expert: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor  # [BLOCK_M], of x
    row_mask: tl.tensor
    first_column: tl.tensor  # within a half, if the columns are two halves
    columns: tl.tensor  # [BLOCK_N]
    column_mask: tl.tensor


@triton.jit
def input_descriptor(x: tl.tuple, num_rows: tl.tensor, spec: Spec) -> tl.tensor_descriptor:
    """A tile may run into the next expert's rows, whose results are not stored."""
    pointer, row_stride = x
    return tl.make_tensor_descriptor(
        pointer, [num_rows, spec.K], [row_stride, 1], [spec.BLOCK_M, spec.BLOCK_K]
    )


@triton.jit
def weight_descriptor(w: tl.tuple, spec: Spec, HALVES: tl.constexpr) -> tl.tensor_descriptor:
    """With two halves, a tile takes a block from each."""
    pointer, expert_stride = w
    if spec.STRIDE_K == 1:
        HALF_N: tl.constexpr = spec.N // HALVES
        descriptor = tl.make_tensor_descriptor(
            pointer, [spec.EXPERTS, HALVES, HALF_N, spec.K],
            [expert_stride, HALF_N * spec.STRIDE_N, spec.STRIDE_N, 1],
            [1, HALVES, spec.BLOCK_N // HALVES, spec.BLOCK_K],
        )
    else:
        descriptor = tl.make_tensor_descriptor(
            pointer, [spec.EXPERTS, spec.K, spec.N], [expert_stride, spec.STRIDE_K, 1],
            [1, spec.BLOCK_K, spec.BLOCK_N],
        )
    return descriptor


@triton.jit
def load_x(x: tl.tensor, tile: Tile, k: tl.tensor, spec: Spec, X_BY_TMA: tl.constexpr) -> tl.tensor:
    """Load [BLOCK_M, BLOCK_K] of x, which is a descriptor or a column of pointers to its rows."""
    if X_BY_TMA:
        x_tile = x.load([tile.first_row, k])
    else:
        offs_k, mask = k + tl.arange(0, spec.BLOCK_K)[None, :], True
        if spec.K % spec.BLOCK_K != 0:
            mask = offs_k < spec.K
        x_tile = tl.load(x + offs_k, mask, other=0.0)
    return x_tile


@triton.jit
def load_w(w: tl.tuple, tile: Tile, k: tl.tensor, spec: Spec) -> tl.tensor:
    """Load [BLOCK_N, BLOCK_K] of the expert's weight."""
    if spec.TMA and spec.STRIDE_K == 1:
        w_tile = w.load([tile.expert, 0, tile.first_column, k])
        w_tile = tl.reshape(w_tile, (spec.BLOCK_N, spec.BLOCK_K))
    elif spec.TMA:
        w_tile = w.load([tile.expert, k, tile.first_column])
        w_tile = tl.trans(tl.reshape(w_tile, (spec.BLOCK_K, spec.BLOCK_N)))
    else:
        pointer, expert_stride = w
        offs_k, offs_n, mask = tl.arange(0, spec.BLOCK_K)[None, :], tile.columns[:, None], True
        if spec.N % spec.BLOCK_N != 0:
            mask = tile.column_mask[:, None]
        if spec.K % spec.BLOCK_K != 0:
            mask &= k + offs_k < spec.K
        # 32-bit offsets inside one expert save a quarter of the loop.
        if spec.N * spec.STRIDE_N + spec.K * spec.STRIDE_K >= 2**31:
            offs_k, offs_n, k = offs_k.to(tl.int64), offs_n.to(tl.int64), k.to(tl.int64)
        pointer = pointer + tile.expert.to(tl.int64) * expert_stride + k * spec.STRIDE_K
        offsets = offs_n * spec.STRIDE_N + offs_k * spec.STRIDE_K
        w_tile = tl.load(pointer + offsets, mask, other=0.0)
    return w_tile


@triton.jit
def float_tile(
    x: tl.tuple, w: tl.tuple, tile: Tile, spec: Spec, X_BY_TMA: tl.constexpr
) -> tl.tensor:
    inputs = x
    if not X_BY_TMA:
        # Spare rows repeat the first, so that they need no mask.
        pointer, row_stride = x
        inputs = pointer + tl.where(tile.row_mask, tile.rows, 0)[:, None].to(tl.int64) * row_stride
    # wgmma wants 64 rows on its left. With fewer tokens than that, the weights go there.
    SWAP_AB: tl.constexpr = spec.BLOCK_M < 64
    if SWAP_AB:
        acc = tl.zeros((spec.BLOCK_N, spec.BLOCK_M), tl.float32)
    else:
        acc = tl.zeros((spec.BLOCK_M, spec.BLOCK_N), tl.float32)
    # The bound is always K. Told so, LLVM would unroll a short loop whole, and spill. But Triton
    # flattens a persistent loop only if the bound is the same for every tile.
    end = spec.K if spec.PERSISTENT else spec.K - tl.minimum(tile.first_row, 0)
    for k in range(0, end, spec.BLOCK_K):
        x_tile, w_tile = load_x(inputs, tile, k, spec, X_BY_TMA), load_w(w, tile, k, spec)
        if SWAP_AB:
            acc = add_product(acc, w_tile, tl.trans(x_tile), spec.PRECISION)
        else:
            acc = add_product(acc, x_tile, tl.trans(w_tile), spec.PRECISION)
    if SWAP_AB:
        acc = tl.trans(acc)
    return acc


@triton.jit
def quantized_tile(x: tl.tuple, w: tl.tuple, tile: Tile, spec: Spec) -> tl.tensor:
    # Spare rows and columns repeat the first, so that the loop needs no mask.
    expert, rows, columns = tile.expert, tl.where(tile.row_mask, tile.rows, 0), tile.columns
    if spec.N % spec.BLOCK_N != 0:
        columns = tl.where(tile.column_mask, columns, 0)
    if spec.LOOP == _INT8_MMA:
        acc = quantized_mainloop(  # [BLOCK_N, BLOCK_M]
            x, rows, w, expert, columns, 0, spec.FORMAT, spec.N, spec.K, spec.GROUP_SIZE, SPLIT_K=1
        ).to(tl.float32)
    else:
        acc = float_mainloop(x, rows, w, expert, columns, 0, spec, SPLIT_K=1)
    acc *= tl.load(w.row_scales + expert.to(tl.int64) * spec.N + columns)[:, None]
    if x.row_scales is not None:
        acc *= tl.load(x.row_scales + rows)[None, :]
    return tl.trans(acc)


@triton.jit
def gemm_tile(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, tile: Tile, spec: Spec, X_BY_TMA: tl.constexpr
) -> tl.tensor:
    """x[rows] @ w[expert, columns].T + bias[expert, columns], as fp32 [BLOCK_M, BLOCK_N]."""
    if spec.FORMAT == UNQUANTIZED:
        acc = float_tile(x, w, tile, spec, X_BY_TMA)
    else:
        acc = quantized_tile(x, w, tile, spec)
    if bias is not None:
        pointer, expert_stride, stride = bias
        vector = (pointer + tile.expert.to(tl.int64) * expert_stride, stride)
        acc += load_vector(vector, tile.columns, tile.column_mask)[None, :]
    return acc
