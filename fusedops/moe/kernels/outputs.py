"""Device code that stores a grouped GEMM's tiles, up to the last row of their expert."""

import triton
import triton.language as tl

from fusedops.moe.kernels.operands import Spec
from fusedops.moe.kernels.pairs import split_pairs
from fusedops.moe.kernels.schedule import Place


@triton.jit
def output_target(
    pointer: tl.tensor, num_rows: tl.tensor, spec: Spec, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """What `store_tile` takes for a [num_rows, WIDTH] matrix: its pointer, or a descriptor.

    A TMA store runs behind the next tile's main loop, but clips only at the edge of its tensor. So
    the descriptor sees the matrix as overlapping windows: window i is the BLOCK_M rows before row
    i. A tile goes into the window that ends where it must stop.
    """
    target = pointer
    if spec.TMA_STORE:
        target = tl.make_tensor_descriptor(
            pointer - spec.BLOCK_M * STRIDE, [num_rows + 1, spec.BLOCK_M, WIDTH],
            [STRIDE, STRIDE, 1], [1, spec.BLOCK_M, spec.BLOCK_N // 2],
        )
    return target


@triton.jit
def store_tile(
    target: tl.tensor, values: tl.tensor, place: Place, first_column: tl.tensor, spec: Spec,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = values.shape[1]
    if not spec.TMA_STORE:
        rows = place.first_row + tl.arange(0, spec.BLOCK_M)[:, None]
        columns = first_column + tl.arange(0, BLOCK)[None, :]
        mask = (rows < place.end_row) & (columns < WIDTH)
        tl.store(target + rows.to(tl.int64) * STRIDE + columns, values, mask)
    elif BLOCK == spec.BLOCK_N:
        # Beside the pipeline's buffers, shared memory has room for half a tile.
        left, right = split_pairs(values, False)
        store_tile(target, left, place, first_column, spec, WIDTH, STRIDE)
        store_tile(target, right, place, first_column + BLOCK // 2, spec, WIDTH, STRIDE)
    else:
        count = tl.minimum(place.end_row - place.first_row, spec.BLOCK_M)
        corner = [place.first_row + count, spec.BLOCK_M - count, first_column]
        target.store(corner, tl.reshape(values.to(target.dtype), (1, spec.BLOCK_M, BLOCK)))


@triton.jit
def zero_tail(y: tl.tensor, first_row: tl.tensor, num_rows: tl.tensor, spec: Spec) -> None:
    """Zero y from `first_row` on. All the launch's programs share the work."""
    BLOCK: tl.constexpr = 2048
    first, end = first_row.to(tl.int64) * spec.N, num_rows.to(tl.int64) * spec.N
    for start in range(first + tl.program_id(0).to(tl.int64) * BLOCK, end,
                       tl.num_programs(0).to(tl.int64) * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(y + offsets, 0.0, offsets < end)
