"""The layer for up to 16 tokens on the decode GEMM's main loop, for every card from sm_80.

One launch lists the row tiles. The gate/up GEMM must wait for that list to know its weights. It
triggers only after its wait, so the down GEMM may read the list and its own weights before waiting.
The last program to finish a tile's columns of the down GEMM combines them.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedops.gemm.decode_configs import NUM_WARPS, AnyWeight
from fusedops.gemm.kernels.sm80_decode_gemm import (
    OPTIONS,
    bias_operand,
    input_operand,
    spec_of,
    weight_operand,
)
from fusedops.gemm.kernels.sm80_decode_mainloop import (
    Input,
    Tokens,
    Weight,
    finish_tile,
    start_ring,
)
from fusedops.gemm.kernels.sm80_decode_step import Spec
from fusedops.moe.call import ActBits, MoeCall, MoeResult
from fusedops.moe.configs import MAX_DECODE_TOKENS
from fusedops.moe.kernels.combine import combine_tile
from fusedops.moe.kernels.decode_schedule import Schedule, schedule_tiles
from fusedops.runtime.arguments import strided
from fusedops.runtime.counters import zeroed_counters
from fusedops.runtime.launch import launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import arrives_last, pdl_wait

_MAX_TOKENS = gl.constexpr(MAX_DECODE_TOKENS)
_COMBINED = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [NUM_WARPS, 1], [1, 0]))


@gluon.jit
def load_tile(schedule: Schedule) -> gl.tuple:
    """The number of tiles, and this program's expert, first row and rows, if it is among them.

    They bypass L1, which before the wait may still hold an earlier layer's list.
    """
    fields: gl.tuple = (gl.load(schedule.num_tiles, cache_modifier=".cg"),)
    for column in gl.static_range(3):
        fields += (gl.load(schedule.tiles + 3 * gl.program_id(1) + column, cache_modifier=".cg"),)
    return fields


@gluon.jit
def experts_gate_up_kernel(
    x: Input, w: Weight, bias: gl.tuple | None, schedule: Schedule, hidden: gl.tensor, spec: Spec,
    ACTIVATION: gl.constexpr, USE_PDL: gl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    num_tiles, expert, first_row, num_rows = load_tile(schedule)
    pid_n = gl.program_id(0)
    if gl.program_id(1) < num_tiles:
        ring = start_ring(w, expert, pid_n, spec)
        tokens = Tokens(first_row, num_rows, schedule.token_of_row)
        finish_tile(ring, x, tokens, w, expert, pid_n, bias, hidden, ACTIVATION, spec)


@gluon.jit(do_not_specialize=["num_tokens"])
def experts_down_kernel(
    x: Input, w: Weight, bias: gl.tuple | None, schedule: Schedule, row_of_assignment: gl.tensor,
    routing_weights: gl.tuple, expert_out: gl.tensor, y: gl.tensor, counters: gl.tensor,
    num_tokens: gl.tensor, spec: Spec, TOP_K: gl.constexpr, USE_PDL: gl.constexpr,
) -> None:
    num_tiles, expert, first_row, num_rows = load_tile(schedule)
    pid_n = gl.program_id(0)
    if gl.program_id(1) < num_tiles:
        ring = start_ring(w, expert, pid_n, spec)
        pdl_wait(USE_PDL)
        rows = Tokens(first_row, num_rows, None)
        finish_tile(ring, x, rows, w, expert, pid_n, bias, expert_out, None, spec)
    else:
        pdl_wait(USE_PDL)
    # If every assignment is skipped, one row of programs still has to zero y.
    num_arrivals = gl.maximum(num_tiles, 1)
    if gl.program_id(1) < num_arrivals:
        if arrives_last(counters + pid_n, num_arrivals):
            tokens = gl.arange(0, _MAX_TOKENS, gl.SliceLayout(1, _COMBINED))[:, None]
            columns = gl.arange(0, spec.BLOCK_N, gl.SliceLayout(0, _COMBINED))[None, :]
            combine_tile(
                expert_out, row_of_assignment, routing_weights, y, tokens, tokens < num_tokens,
                pid_n * spec.BLOCK_N + columns, spec.N, TOP_K,
            )


def fused_moe(
    x: Tensor, w_gate_up: AnyWeight, w_down: AnyWeight, call: MoeCall, bits: ActBits, block_m: int
) -> MoeResult:
    (num_tokens, top_k), (num_experts, features, width) = call.ids.shape, w_down.shape
    assignments, schedule = schedule_tiles(call.ids, num_experts, block_m)

    spec = spec_of(w_gate_up, block_m, not call.interleaved, x)
    inputs, _ = input_operand(x, w_gate_up, bits.gate_up_bits)
    hidden = x.new_empty(num_tokens * top_k, width)
    launch(
        experts_gate_up_kernel, (ceil_div(2 * width, spec.BLOCK_N.value), len(schedule.tiles)),
        inputs, weight_operand(w_gate_up), bias_operand(call.gate_up_bias), schedule, hidden, spec,
        ACTIVATION=call.activation, **OPTIONS,
        **pdl_options(x, num_tokens, may_trigger_early=False),
    )

    spec = spec_of(w_down, block_m, False, x)
    inputs, _ = input_operand(hidden, w_down, bits.down_bits)
    expert_out, y = x.new_empty(len(hidden), features), x.new_empty(num_tokens, features)
    num_pid_n = ceil_div(features, spec.BLOCK_N.value)
    launch(
        experts_down_kernel, (num_pid_n, len(schedule.tiles)),
        inputs, weight_operand(w_down), bias_operand(call.down_bias), schedule,
        assignments.row_of_assignment, strided(call.weights), expert_out, y,
        zeroed_counters(y, num_pid_n), num_tokens, spec,
        TOP_K=top_k, **OPTIONS, **pdl_options(x, num_tokens),
    )
    return MoeResult(y, x.new_empty(0, 2 * width), *assignments)
