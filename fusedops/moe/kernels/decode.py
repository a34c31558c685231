"""The layer for a few tokens, in two launches where a larger batch takes four or five.

The ids fit in registers, so each program of the gate/up GEMM sorts out its own rows. In the down
GEMM, the last program to finish a tile's columns combines them. The tiles and the order of every
sum are those of the separate launches.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.call import MoeCall, SortedAssignments
from fusedops.moe.configs import MAX_DECODE_TOKENS
from fusedops.moe.kernels.combine import combine_tile
from fusedops.moe.kernels.gate_up import Gating, gate_up_targets, gate_up_tile, gating_of
from fusedops.moe.kernels.grouped_gemm import grouped_gemm_tile
from fusedops.moe.kernels.mainloop import input_descriptor, weight_descriptor
from fusedops.moe.kernels.operands import Operands, Spec
from fusedops.moe.kernels.schedule import Place, find_tile, load_schedule, schedule_of
from fusedops.moe.kernels.sort import count_experts, empty_assignments, load_experts
from fusedops.runtime.arguments import strided, strided_or_none
from fusedops.runtime.counters import zeroed_counters
from fusedops.runtime.launch import gemm_options, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.tiles import arrives_last, pdl_wait

_MAX_TOKENS = tl.constexpr(MAX_DECODE_TOKENS)


@triton.jit
def sort_tile(experts: tl.tensor, place: Place, out: SortedAssignments, spec: Spec) -> tl.tensor:
    """The assignments in a tile's rows, in stable order. The first tile along N stores them."""
    assignments, rows = tl.arange(0, experts.shape[0]), place.first_row + tl.arange(0, spec.BLOCK_M)
    is_mine = (experts == place.expert).to(tl.int32)
    row_of_assignment = place.end_row - tl.sum(is_mine) + tl.cumsum(is_mine) - 1
    is_in_row = (is_mine == 1)[None, :] & (row_of_assignment[None, :] == rows[:, None])
    assignment_of_row = tl.sum(tl.where(is_in_row, assignments[None, :], 0), axis=1)  # [BLOCK_M]
    mask = (rows < place.end_row) & (place.first_column == 0)
    tl.store(out.assignment_of_row + rows, assignment_of_row, mask)
    tl.store(out.row_of_assignment + assignment_of_row, rows, mask)
    return assignment_of_row


@triton.jit(do_not_specialize=["num_tokens"])
def gate_up_decode_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, ids: tl.tensor, out: SortedAssignments,
    hidden: tl.tensor, pre_activation: tl.tensor | None, num_tokens: tl.tensor, spec: Spec,
    gating: Gating, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    num_rows = num_tokens * gating.TOP_K
    assignments = tl.arange(0, triton.next_power_of_2(_MAX_TOKENS * gating.TOP_K))
    experts = load_experts(ids, assignments, num_rows, spec.EXPERTS)  # [MAX_ASSIGNMENTS]
    counts = count_experts(experts, spec.EXPERTS, spec.BLOCK_EXPERTS)
    ends = tl.cumsum(counts)
    schedule, pid = schedule_of(ends - counts, ends, spec), tl.program_id(0)
    if pid == 0:
        bins = tl.arange(0, spec.BLOCK_EXPERTS)
        tl.store(out.offsets + bins, ends, bins < spec.EXPERTS)
        is_skipped = (experts == spec.EXPERTS) & (assignments < num_rows)
        tl.store(out.row_of_assignment + assignments, -1, is_skipped)
    if pid < schedule.num_tiles:
        place = find_tile(schedule, pid, spec)
        HALVES: tl.constexpr = 1 if gating.INTERLEAVED else 2
        weights = weight_descriptor(w, spec, HALVES) if spec.TMA else w
        targets = gate_up_targets(hidden, pre_activation, num_rows, spec, gating)
        own_assignments = sort_tile(experts, place, out, spec)
        gate_up_tile(place, own_assignments, x, weights, bias, targets, spec, gating)


@triton.jit(do_not_specialize=["num_tokens"])
def down_decode_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, offsets: tl.tuple,
    row_of_assignment: tl.tensor, routing_weights: tl.tuple, expert_out: tl.tensor, y: tl.tensor,
    counters: tl.tensor, num_tokens: tl.tensor, spec: Spec, TOP_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    num_rows = num_tokens * TOP_K
    schedule = load_schedule(offsets, num_rows, spec)
    # If every assignment is skipped, one row of empty tiles still has to zero y.
    num_pid_m = tl.maximum(schedule.num_pid_m, 1)
    if tl.program_id(0) < num_pid_m * spec.NUM_PID_N:
        place = find_tile(schedule, tl.program_id(0), spec)
        if schedule.num_pid_m > 0:
            inputs = input_descriptor(x, num_rows, spec) if spec.TMA else x
            weights = weight_descriptor(w, spec, 1) if spec.TMA else w
            grouped_gemm_tile(place, inputs, weights, bias, expert_out, spec)
        counter = counters + place.first_column // spec.BLOCK_N
        if arrives_last(counter, num_pid_m):
            tokens = tl.arange(0, _MAX_TOKENS)[:, None]
            columns = place.first_column + tl.arange(0, spec.BLOCK_N)[None, :]
            combine_tile(
                expert_out, row_of_assignment, routing_weights, y, tokens, tokens < num_tokens,
                columns, spec.N, TOP_K,
            )


def _options(operands: Operands, x: Tensor, num_tokens: int) -> dict[str, int]:
    return gemm_options(operands.config) | pdl_options(x, num_tokens)


def sort_and_gate_up(
    operands: Operands, x: Tensor, call: MoeCall, pre_activation: Tensor | None
) -> tuple[Tensor, SortedAssignments]:
    """What `sort_assignments` and `gate_up` give."""
    num_rows = call.ids.numel()
    assignments = empty_assignments(call.ids, operands.spec.EXPERTS.value)
    hidden = x.new_empty(num_rows, operands.spec.N.value // 2)
    launch(
        gate_up_decode_kernel,
        (operands.count_tiles(num_rows),),
        operands.x, operands.w, strided_or_none(call.gate_up_bias), call.ids.contiguous(),
        assignments, hidden, pre_activation, len(x), operands.spec, gating_of(call),
        **_options(operands, x, len(x)),
    )
    return hidden, assignments


def down_and_combine(
    operands: Operands, hidden: Tensor, call: MoeCall, assignments: SortedAssignments
) -> Tensor:
    """What `launch_grouped_gemm` and `combine` give."""
    (num_tokens, top_k), spec = call.ids.shape, operands.spec
    expert_out, y = (hidden.new_empty(rows, spec.N.value) for rows in (len(hidden), num_tokens))
    launch(
        down_decode_kernel,
        (operands.count_tiles(len(hidden)),),
        operands.x, operands.w, strided_or_none(call.down_bias), strided(assignments.offsets),
        assignments.row_of_assignment, strided(call.weights), expert_out, y,
        zeroed_counters(y, spec.NUM_PID_N.value), num_tokens, spec, TOP_K=top_k,
        **_options(operands, y, num_tokens),
    )
    return y
