"""The grouped product with warps that load and warps that multiply.

On Hopper, Triton splits the warps only for one loop with no branch or reduction around it. So a
small launch finds the tiles beforehand.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.kernels.operands import Operands, Spec, find_tile
from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import launch, product_options


@triton.jit(do_not_specialize=["num_rows"])
def list_tiles_kernel(tiles: tl.tensor, offsets: tl.tuple, num_rows: tl.tensor, spec: Spec) -> None:
    expert, first_row, end_row, first = find_tile(offsets, num_rows, 0, tl.num_programs(0), spec)
    entry = tiles + 8 * tl.program_id(0)
    # A spare tile, or one past the last expert, takes one step and drops it.
    is_product = (first_row < end_row) & (expert < spec.EXPERTS)
    tl.store(entry, tl.where(is_product, expert * spec.COLUMNS + first, 0))
    tl.store(entry + 1, first_row)
    tl.store(entry + 2, end_row)
    tl.store(entry + 3, first)
    tl.store(entry + 4, tl.where(is_product, spec.DEPTH, 0))
    tl.store(entry + 5, first_row)


@triton.jit(do_not_specialize=["num_rows"])
def grouped_gemm_specialized_kernel(
    x: tl.tuple, w: tl.tensor, tiles: tl.tensor, y: tl.tensor, num_rows: tl.tensor, spec: Spec
) -> None:
    inputs = tl.make_tensor_descriptor(
        x[0], [num_rows, spec.DEPTH], [x[1], 1], [spec.BLOCK_ROWS, spec.BLOCK_DEPTH]
    )
    weights = tl.make_tensor_descriptor(
        w, [spec.EXPERTS * spec.COLUMNS, spec.DEPTH], [spec.DEPTH, 1],
        [spec.BLOCK_COLUMNS, spec.BLOCK_DEPTH],
    )
    entry = tiles + 8 * tl.program_id(0)
    w_row, first_row, end_row = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    sums = tl.zeros((spec.BLOCK_ROWS, spec.BLOCK_COLUMNS), tl.float32)
    end = tl.load(entry + 4)
    for depth in tl.range(0, tl.maximum(end, 1), spec.BLOCK_DEPTH, warp_specialize=True):
        sums = tl.dot(inputs.load([first_row, depth]), tl.trans(weights.load([w_row, depth])), sums)
    # A copy of its own. Triton moves a descriptor's coordinate on by half a tile for the second
    # group, wherever that value is used, and halves the range too: these rows would move twice.
    rows = tl.load(entry + 5) + tl.arange(0, spec.BLOCK_ROWS)[:, None]
    first = tl.multiple_of(tl.load(entry + 3), spec.BLOCK_COLUMNS)
    columns = first + tl.arange(0, spec.BLOCK_COLUMNS)[None, :]
    targets = y + rows.to(tl.int64) * spec.COLUMNS + columns
    tl.store(targets, tl.where(end > 0, sums, 0.0), (rows < end_row) & (columns < spec.COLUMNS))


def multiply_specialized(operands: Operands, offsets: Tensor, y: Tensor, num_tiles: int) -> None:
    """For contiguous weights and no bias."""
    tiles = y.new_empty(num_tiles, 8, dtype=torch.int32)
    launch(list_tiles_kernel, (num_tiles,), tiles, strided(offsets), len(y), operands.spec)
    launch(
        grouped_gemm_specialized_kernel, (num_tiles,),
        operands.x, operands.w[0], tiles, y, len(y), operands.spec,
        **product_options(operands.config),
    )
