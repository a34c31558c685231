"""Dispatch, the experts and combine in one persistent kernel, after FlashMoE.

Programs draw numbered tasks from a counter. In the order of their numbers, the phases are:

1. Publish: copy this rank's tokens into peer memory, tell each owner of experts which of them it
   needs, and signal the ranks.
2. Pull: fetch from their sources the rows that chose this rank's experts.
3. The gate/up GEMM, of each row tile once it has been pulled.
4. The down GEMM, which stores each row at its source. Then signal the ranks again.
5. Combine: add each token's weighted rows.

A task waits only for lower numbers on its own rank, which running programs hold, or for an earlier
phase on any rank. So the launch ends however few of its programs are resident. A rank's call ends
only after every rank's phase 4, so its next call overwrites nothing that a peer has yet to pull.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.comm.kernels.barrier import (
    Call,
    Signals,
    has_no_failure,
    peer_pointers,
    signal_ranks,
    wait_for_ranks,
)
from fusedops.moe.call import SortedAssignments
from fusedops.moe.kernels.combine import combine_tile
from fusedops.moe.kernels.gate_up import Gating, gate_up_tile, load_assignments
from fusedops.moe.kernels.mainloop import Tile, gemm_tile, weight_descriptor
from fusedops.moe.kernels.operands import Spec
from fusedops.moe.kernels.schedule import Place, find_tile
from fusedops.moe.parallel.kernels.dispatch import (
    BLOCK_ROWS,
    RANKS,
    Own,
    Scratch,
    Sizes,
    count_token_tiles,
    merged_schedule,
    offsets_of_round,
    publish_tile,
    pull_tile,
    send_offsets,
    send_rows,
    token_tile,
)
from fusedops.moe.parallel.kernels.tasks import (
    LEFT,
    NO_TASK,
    PUBLISHED,
    RETURNED,
    count_task,
    draw_task,
    ends_phase,
    tile_counter,
    wait_for_tasks,
    zero_counters,
)
from fusedops.runtime.tiles import arrives_last


class Peers(NamedTuple):
    """Every rank's `ExpertRegions`, but for the flags."""

    expert_offsets: tl.tuple
    token_lists: tl.tuple
    tokens: tl.tuple
    results: tl.tuple


@triton.jit
def down_tile(
    place: Place, hidden: tl.tuple, w: tl.tuple, bias: tl.tuple | None, origin_of_row: tl.tensor,
    results: tl.tuple, spec: Spec,
) -> None:
    """A tile of the down GEMM, whose epilogue stores each row in its source's memory."""
    expert, first_row, end_row, first = place
    rows, columns = first_row + tl.arange(0, spec.BLOCK_M), first + tl.arange(0, spec.BLOCK_N)
    tile = Tile(expert, first_row, rows, rows < end_row, first, columns, columns < spec.N)
    # TMA could not read what other programs stored without a proxy fence.
    acc = gemm_tile(hidden, w, bias, tile, spec, X_BY_TMA=False)
    origins = tl.load(origin_of_row + rows, tile.row_mask, other=0)  # [BLOCK_M]
    targets = peer_pointers(results, origins % RANKS) + (origins // RANKS).to(tl.int64) * spec.N
    mask = tile.row_mask[:, None] & tile.column_mask[None, :]
    tl.store(targets[:, None] + columns[None, :], acc, mask)  # [BLOCK_M, BLOCK_N]


@triton.jit
def fill_with_nan(y: tl.tensor, num_tokens: tl.tensor, sizes: Sizes) -> None:
    for index in range(count_token_tiles(num_tokens, sizes)):
        tokens, columns = token_tile(index, sizes)
        mask = (tokens < num_tokens) & (columns < sizes.HIDDEN)
        tl.store(y + tokens * sizes.HIDDEN + columns, float("nan"), mask)


@triton.jit(do_not_specialize=["max_tokens", "num_counters", *Call._fields])
def expert_parallel_kernel(
    x: tl.tuple, pulled: tl.tuple, w_gate_up: tl.tuple, gate_up_bias: tl.tuple | None,
    hidden: tl.tuple, w_down: tl.tuple, down_bias: tl.tuple | None, routing_weights: tl.tuple,
    assignments: SortedAssignments, y: tl.tensor,
    peers: Peers, own: Own, scratch: Scratch, signals: Signals, counters: tl.tensor,
    pull: Spec, gate_up: Spec, down: Spec, gating: Gating, sizes: Sizes,
    max_tokens: tl.tensor, num_counters: tl.tensor,
    rank: tl.tensor, num_rows: tl.tensor, signature: tl.tensor, max_polls: tl.tensor,
) -> None:
    """`pulled` and `hidden` are those of `scratch`, in the form that each GEMM takes its input."""
    call, round = Call(rank, num_rows, signature, max_polls), tl.load(signals.rounds) + 1
    table_start = offsets_of_round(round)
    num_token_tiles = count_token_tiles(num_rows, sizes)
    task = tl.where(has_no_failure(signals), draw_task(counters), NO_TASK)

    # 1. Publish. A rank with no tokens still has the task that sends its offsets.
    start = 1 + tl.cdiv(num_rows * sizes.TOP_K, BLOCK_ROWS)
    end, num_done = start + num_token_tiles, 0
    while task < end:
        if task == 0:
            send_offsets(assignments.offsets, peers.expert_offsets, table_start, rank, pull)
        elif task < start:
            list_start = rank * max_tokens * sizes.TOP_K
            send_rows(task - 1, assignments, peers.token_lists, list_start, pull, sizes)
        else:
            publish_tile(task - start, x, own.own_tokens, num_rows, sizes)
        num_done += 1
        task = draw_task(counters)
    if ends_phase(counters + PUBLISHED, num_done, end):
        signal_ranks(signals, call, round, PUBLISHED)
    if task != NO_TASK:
        task = tl.where(wait_for_ranks(signals, call, round, PUBLISHED), task, NO_TASK)
    tl.debug_barrier()
    table = own.own_offsets + table_start
    schedule = merged_schedule(table, task != NO_TASK, len(peers.tokens), pull)

    # 2. Pull.
    start, end = end, end + schedule.num_pid_m * pull.NUM_PID_N
    while task < end:
        place = find_tile(schedule, task - start, pull)
        pull_tile(place, table, own.own_lists, peers.tokens, scratch, max_tokens, pull, sizes)
        count_task(tile_counter(counters, place, pull))
        task = draw_task(counters)

    # 3. The gate/up GEMM.
    start, end = end, end + schedule.num_pid_m * gate_up.NUM_PID_N
    HALVES: tl.constexpr = 1 if gating.INTERLEAVED else 2
    gate_up_source = weight_descriptor(w_gate_up, gate_up, HALVES) if gate_up.TMA else w_gate_up
    while task < end:
        place = find_tile(schedule, task - start, gate_up)
        counter, task = tile_counter(counters, place, gate_up), NO_TASK
        if wait_for_tasks(counter, pull.NUM_PID_N, signals, call):
            gate_up_tile(
                place, load_assignments(scratch.token_of_row, place, gate_up), pulled,
                gate_up_source, gate_up_bias, (scratch.hidden,), gate_up, gating,
            )
            count_task(counter)
            task = draw_task(counters)

    # 4. The down GEMM.
    start, end, num_done = end, end + schedule.num_pid_m * down.NUM_PID_N, 0
    down_source = weight_descriptor(w_down, down, 1) if down.TMA else w_down
    while task < end:
        place = find_tile(schedule, task - start, down)
        counter, task = tile_counter(counters, place, down), NO_TASK
        if wait_for_tasks(counter, pull.NUM_PID_N + gate_up.NUM_PID_N, signals, call):
            down_tile(
                place, hidden, down_source, down_bias, scratch.origin_of_row, peers.results, down
            )
            num_done += 1
            task = draw_task(counters)
    # Drawing the next number counts too, so that a rank whose experts got no rows also signals.
    if ends_phase(counters + RETURNED, num_done + (task == end), end - start + 1):
        signal_ranks(signals, call, round, RETURNED)

    # 5. Combine. A rank with no tokens still waits, and so learns of a lost rank.
    start, end = end, end + tl.maximum(num_token_tiles, 1)
    if task < end:
        task = tl.where(wait_for_ranks(signals, call, round, RETURNED), task, NO_TASK)
    tl.debug_barrier()
    while task < end:
        tokens, columns = token_tile(task - start, sizes)
        combine_tile(
            own.own_results, assignments.row_of_assignment, routing_weights, y, tokens,
            tokens < num_rows, columns, sizes.HIDDEN, sizes.TOP_K,
        )
        task = draw_task(counters)

    # Programs may differ on whether a rank came in time, so the last one settles it.
    if arrives_last(counters + LEFT, tl.num_programs(0)):
        zero_counters(counters, num_counters)
        tl.store(signals.rounds, round)
        if ~has_no_failure(signals):
            fill_with_nan(y, num_rows, sizes)
