"""Two-shot, after TokenWeave: each rank reduces its share of the rows and sends it to all.

With a sharded residual it sends the normalised rows. Otherwise it sends the new residual, which
each rank normalises for itself, so that either way one matrix crosses the links and not two.

Nothing needs a second buffer. Inputs are read only between the barriers, and so are results
written; a rank reaches the first barrier only when its last call is over.
"""

import triton
import triton.language as tl

from fusedops.comm.kernels import multimem
from fusedops.comm.kernels.barrier import Call, Signals, barrier, begin
from fusedops.comm.kernels.rows import (
    Operands,
    Spec,
    Tile,
    add_residual,
    load_tile,
    nan_unless,
    normalised,
    store_results,
    sum_over_ranks,
    tile_at,
)


@triton.jit
def share_of(num_rows: tl.tensor, rank: tl.tensor, WORLD: tl.constexpr) -> tl.tuple:
    least, extra = num_rows // WORLD, num_rows % WORLD
    return rank * least + tl.minimum(rank, extra), (rank + 1) * least + tl.minimum(rank + 1, extra)


@triton.jit
def tile_in_share(
    row: tl.tensor, num_rows: tl.tensor, rank: tl.tensor, WORLD: tl.constexpr, spec: Spec
) -> Tile:
    first, end = share_of(num_rows, rank, WORLD)
    return tile_at(first + row, tl.minimum(end, num_rows), spec)


@triton.jit
def stage_tiles(
    row: tl.tensor, first_owner: tl.tensor, operands: Operands, own_input: tl.tensor,
    num_rows: tl.tensor, spec: Spec, WORLD: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:
    staged: tl.tuple = ()
    for index in tl.static_range(AT_ONCE):
        tile = tile_in_share(row, num_rows, first_owner + index, WORLD, spec)
        staged += (load_tile(operands.x, tile, spec).to(own_input.dtype.element_ty),)
    for index in tl.static_range(AT_ONCE):
        tile = tile_in_share(row, num_rows, first_owner + index, WORLD, spec)
        tl.store(own_input + tile.offsets, staged[index], tile.mask)


@triton.jit
def finish_tiles(
    row: tl.tensor, first_owner: tl.tensor, operands: Operands, own_results: tl.tensor,
    num_rows: tl.tensor, is_healthy: tl.tensor, spec: Spec, WORLD: tl.constexpr,
    AT_ONCE: tl.constexpr, SHARDED: tl.constexpr,
) -> None:
    arrived: tl.tuple = ()
    for index in tl.static_range(AT_ONCE):
        tile = tile_in_share(row, num_rows, first_owner + index, WORLD, spec)
        arrived += (tl.load(own_results + tile.offsets, tile.mask, 0.0, cache_modifier=".cg"),)
    for index in tl.static_range(AT_ONCE):
        tile = tile_in_share(row, num_rows, first_owner + index, WORLD, spec)
        if SHARDED:
            tl.store(operands.y + tile.offsets, nan_unless(is_healthy, arrived[index]), tile.mask)
        else:
            store_results(nan_unless(is_healthy, arrived[index]), operands, tile, spec)


@triton.jit
def reduce_tile(
    row: tl.tensor, operands: Operands, inputs: tl.tuple, results: tl.tuple,
    multicast: tl.tuple | None, call: Call, is_healthy: tl.tensor, spec: Spec,
    SHARDED: tl.constexpr,
) -> None:
    first, end = share_of(call.num_rows, call.rank, len(inputs))
    # The memory of a rank that has died may be gone.
    remote_end = tl.where(is_healthy, end, 0)
    tile = tile_at(first + row, remote_end, spec)
    if multicast is None:
        acc = sum_over_ranks(inputs, tile.offsets, tile.mask)
    else:
        DTYPE: tl.constexpr = inputs[0].dtype.element_ty
        acc = multimem.load_sums(multicast[0], tile.rows, remote_end, DTYPE, spec)
    if SHARDED:
        own = tile_at(row, end - first, spec)
        reduced = nan_unless(is_healthy, add_residual(acc, operands, own, spec))
        tl.store(operands.reduced + own.offsets, reduced, own.mask)
        result = normalised(reduced, operands, spec)
    else:
        result = add_residual(acc, operands, tile, spec)
    if multicast is None:
        for rank in tl.static_range(len(results)):
            tl.store(results[rank] + tile.offsets, result, tile.mask)
    else:
        multimem.store_to_all(multicast[1], tile.rows, remote_end, result, spec)


@triton.jit(do_not_specialize=Call._fields)
def two_shot_kernel(
    operands: Operands, inputs: tl.tuple, own_input: tl.tensor | None, results: tl.tuple,
    own_results: tl.tensor, multicast: tl.tuple | None, signals: Signals, spec: Spec,
    SHARDED: tl.constexpr,
    rank: tl.tensor, num_rows: tl.tensor, signature: tl.tensor, max_polls: tl.tensor,
) -> None:
    """Reduce-scatter, then all-gather. A program takes the same rows of every rank's share.

    `own_input` is the staging buffer, or None if `x` is already in it.
    """
    WORLD: tl.constexpr = len(inputs)
    # Few SMs take part, so a local copy keeps several shares' tiles in flight. Eight would spill.
    AT_ONCE: tl.constexpr = WORLD if WORLD <= 4 else (WORLD + 1) // 2
    call = Call(rank, num_rows, signature, max_polls)
    round, is_healthy = begin(signals)
    start, step = tl.program_id(0) * spec.BLOCK_ROWS, tl.num_programs(0) * spec.BLOCK_ROWS
    longest = tl.cdiv(num_rows, WORLD)
    if own_input is not None:
        for row in range(start, tl.where(is_healthy, longest, 0), step):
            for owner in range(0, WORLD, AT_ONCE):
                stage_tiles(row, owner, operands, own_input, num_rows, spec, WORLD, AT_ONCE)

    is_healthy = barrier(signals, call, round, is_healthy)
    if multicast is not None:
        multimem.fence_aliases()
    for row in range(start, longest, step):
        reduce_tile(row, operands, inputs, results, multicast, call, is_healthy, spec, SHARDED)
    if multicast is not None:
        multimem.fence_aliases()
    is_healthy = barrier(signals, call, round + 1, is_healthy)

    for row in range(start, longest, step):
        for owner in range(0, WORLD, AT_ONCE):
            finish_tiles(
                row, owner, operands, own_results, num_rows, is_healthy, spec, WORLD, AT_ONCE,
                SHARDED,
            )
