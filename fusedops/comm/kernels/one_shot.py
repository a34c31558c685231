"""One-shot: every rank reads every rank's partial sums, after one barrier."""

import triton
import triton.language as tl

from fusedops.comm.kernels.barrier import Call, Signals, barrier, begin
from fusedops.comm.kernels.rows import (
    Operands,
    Spec,
    add_residual,
    load_tile,
    nan_unless,
    store_results,
    sum_over_ranks,
    tile_at,
)


@triton.jit
def buffer_of(round: tl.tensor, buffer_size: tl.tensor) -> tl.tensor:
    """The offset of this round's half of the double buffer.

    A peer may still be reading the last round's half. It has left the one before, since it came to
    the last barrier. That holds program by program, because a row keeps its program.
    """
    return (round & 1) * buffer_size


@triton.jit(do_not_specialize=Call._fields)
def one_shot_kernel(
    operands: Operands, buffers: tl.tuple, own_buffers: tl.tensor, buffer_size: tl.tensor,
    signals: Signals, spec: Spec,
    rank: tl.tensor, num_rows: tl.tensor, signature: tl.tensor, max_polls: tl.tensor,
) -> None:
    round, is_healthy = begin(signals)
    buffer = buffer_of(round, buffer_size)
    start, step = tl.program_id(0) * spec.BLOCK_ROWS, tl.num_programs(0) * spec.BLOCK_ROWS
    for first_row in range(start, tl.where(is_healthy, num_rows, 0), step):
        tile = tile_at(first_row, num_rows, spec)
        tl.store(own_buffers + buffer + tile.offsets, load_tile(operands.x, tile, spec), tile.mask)

    is_healthy = barrier(signals, Call(rank, num_rows, signature, max_polls), round, is_healthy)

    for first_row in range(start, num_rows, step):
        tile = tile_at(first_row, num_rows, spec)
        # The memory of a rank that has died may be gone.
        acc = sum_over_ranks(buffers, buffer + tile.offsets, tile.mask & is_healthy)  # [rows, H]
        reduced = add_residual(acc, operands, tile, spec)
        store_results(nan_unless(is_healthy, reduced), operands, tile, spec)
