"""The warp-specialised grouped GEMM: producer warps load, and consumer warps multiply.

On Hopper, Triton splits the warps only for one loop with no branch or reduction around it. So a
small launch finds the tiles beforehand.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.kernels.mainloop import input_descriptor
from fusedops.moe.kernels.operands import Operands, Spec
from fusedops.moe.kernels.outputs import zero_tail
from fusedops.moe.kernels.schedule import find_tile, load_schedule
from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import gemm_options, launch
from fusedops.runtime.tiles import row_pointers

_ENTRY_SIZE = tl.constexpr(8)


class TileEntry(NamedTuple):
    """Pointers to the fields of one tile's entry in the list."""

    w_row: tl.tensor  # in the weights seen as [E * N, K]
    first_row: tl.tensor
    end_row: tl.tensor
    first_column: tl.tensor
    k: tl.tensor  # 0 for a spare tile
    # A copy for the epilogue. Triton moves a descriptor's coordinate on by half a tile for the
    # second consumer, wherever that value is used, and halves the range too: rows would move twice.
    first_stored_row: tl.tensor


@triton.jit
def own_entry(tiles: tl.tensor) -> TileEntry:
    return TileEntry(*row_pointers(tiles + _ENTRY_SIZE * tl.program_id(0), 0, 6))


@triton.jit(do_not_specialize=["num_rows"])
def list_tiles_kernel(
    tiles: tl.tensor, offsets: tl.tuple, y: tl.tensor, num_rows: tl.tensor, spec: Spec
) -> None:
    schedule, entry = load_schedule(offsets, num_rows, spec), own_entry(tiles)
    zero_tail(y, tl.max(schedule.ends), num_rows, spec)
    # A spare tile takes one step of the first, and stores no row.
    has_work = tl.program_id(0) < schedule.num_tiles
    index = tl.where(has_work, tl.program_id(0), 0)
    expert, first_row, end_row, first = find_tile(schedule, index, spec)
    tl.store(entry.w_row, expert * spec.N + first)
    tl.store(entry.first_row, first_row)
    tl.store(entry.end_row, tl.where(has_work, end_row, 0))
    tl.store(entry.first_column, first)
    tl.store(entry.k, tl.where(has_work, spec.K, 0))
    tl.store(entry.first_stored_row, first_row)


@triton.jit(do_not_specialize=["num_rows"])
def grouped_gemm_specialized_kernel(
    x: tl.tuple, w: tl.tensor, tiles: tl.tensor, y: tl.tensor, num_rows: tl.tensor, spec: Spec
) -> None:
    inputs = input_descriptor(x, num_rows, spec)
    weights = tl.make_tensor_descriptor(
        w, [spec.EXPERTS * spec.N, spec.K], [spec.K, 1],
        [spec.BLOCK_N, spec.BLOCK_K],
    )
    entry = own_entry(tiles)
    w_row, first_row = tl.load(entry.w_row), tl.load(entry.first_row)
    end_row = tl.load(entry.end_row)
    acc = tl.zeros((spec.BLOCK_M, spec.BLOCK_N), tl.float32)
    end = tl.load(entry.k)
    for k in tl.range(0, tl.maximum(end, 1), spec.BLOCK_K, warp_specialize=True):
        acc = tl.dot(inputs.load([first_row, k]), tl.trans(weights.load([w_row, k])), acc)
    rows = tl.load(entry.first_stored_row) + tl.arange(0, spec.BLOCK_M)[:, None]
    first = tl.multiple_of(tl.load(entry.first_column), spec.BLOCK_N)
    columns = first + tl.arange(0, spec.BLOCK_N)[None, :]
    targets = y + rows.to(tl.int64) * spec.N + columns
    tl.store(targets, acc, (rows < end_row) & (columns < spec.N))


def launch_specialized(operands: Operands, offsets: Tensor, y: Tensor) -> None:
    """Run the GEMM into `y`. The weights must be contiguous, and there is no bias."""
    num_tiles = operands.count_tiles(len(y))
    tiles = y.new_empty(num_tiles, _ENTRY_SIZE.value, dtype=torch.int32)
    launch(list_tiles_kernel, (num_tiles,), tiles, strided(offsets), y, len(y), operands.spec)
    launch(
        grouped_gemm_specialized_kernel, (num_tiles,),
        operands.x, operands.w[0], tiles, y, len(y), operands.spec,
        **gemm_options(operands.config),
    )
