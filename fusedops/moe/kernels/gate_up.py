"""The gate/up GEMM, which gathers its rows as it loads and has the activation as its epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.kernels.gating import gated
from fusedops.moe.call import MoeCall, SortedAssignments
from fusedops.moe.kernels.lora import Expansion, add_expansion
from fusedops.moe.kernels.mainloop import Tile, gemm_tile, weight_descriptor
from fusedops.moe.kernels.operands import UNQUANTIZED, Operands, Spec
from fusedops.moe.kernels.outputs import output_target, store_tile
from fusedops.moe.kernels.pairs import pair_columns, split_pairs
from fusedops.moe.kernels.schedule import Place, find_tile, load_schedule
from fusedops.runtime.arguments import constants, strided, strided_or_none
from fusedops.runtime.launch import gemm_options, launch


class Gating(NamedTuple):
    """The compile-time constants that the gate/up GEMM has besides its `Spec`."""

    TOP_K: tl.constexpr
    ACTIVATION: tl.constexpr
    INTERLEAVED: tl.constexpr


def gating_of(call: MoeCall) -> Gating:
    return constants(
        Gating, TOP_K=call.ids.shape[1], ACTIVATION=call.activation, INTERLEAVED=call.interleaved
    )


@triton.jit
def gate_up_targets(
    hidden: tl.tensor, pre_activation: tl.tensor | None, num_rows: tl.tensor, spec: Spec,
    gating: Gating,
) -> tl.tuple:
    """The activation's target, then the pre-activation's: none, one, or one for each half."""
    WIDTH: tl.constexpr = spec.N // 2
    targets: tl.tuple = (output_target(hidden, num_rows, spec, WIDTH, WIDTH),)
    if pre_activation is not None:
        if gating.INTERLEAVED:
            targets += (output_target(pre_activation, num_rows, spec, spec.N, spec.N),)
        else:
            for half in tl.static_range(2):
                start = pre_activation + half * WIDTH
                targets += (output_target(start, num_rows, spec, WIDTH, spec.N),)
    return targets


@triton.jit
def gate_up_tile(
    place: Place, assignments: tl.tensor, x: tl.tuple, w: tl.tuple, bias: tl.tuple | None,
    targets: tl.tuple, spec: Spec, gating: Gating, lora: tl.tuple | None = None,
) -> None:
    expert, first_row, end_row, first_column = place
    row_mask = first_row + tl.arange(0, spec.BLOCK_M) < end_row

    # One wide GEMM serves gate and up.
    WIDTH: tl.constexpr = spec.N // 2
    first = first_column // 2
    columns, column_mask = pair_columns(first, spec.BLOCK_N // 2, WIDTH, gating.INTERLEAVED)
    corner = first_column if gating.INTERLEAVED else first
    tokens = assignments // gating.TOP_K
    tile = Tile(expert, first_row, tokens, row_mask, corner, columns, column_mask)
    acc = gemm_tile(x, w, bias, tile, spec, X_BY_TMA=False)  # [BLOCK_M, BLOCK_N]
    if lora is not None:
        acc = add_expansion(acc, lora, tile, spec)
    if spec.FORMAT != UNQUANTIZED:
        # Rounded as the reference's is, since a last bit can tip a code of the next GEMM's input.
        acc = acc.to(targets[0].dtype.element_ty).to(tl.float32)
    gate, up = split_pairs(acc, gating.INTERLEAVED)  # [BLOCK_M, BLOCK_N / 2]
    if len(targets) == 2:
        store_tile(targets[1], acc, place, first_column, spec, spec.N, spec.N)
    elif len(targets) == 3:
        store_tile(targets[1], gate, place, first, spec, WIDTH, spec.N)
        store_tile(targets[2], up, place, first, spec, WIDTH, spec.N)
    # With TMA the results are 16-bit, and the tensor cores are idle until the epilogue ends.
    result, _, _ = gated(gate, up, gating.ACTIVATION, APPROXIMATE=spec.TMA)
    store_tile(targets[0], result, place, first, spec, WIDTH, WIDTH)


@triton.jit
def load_assignments(assignment_of_row: tl.tensor, place: Place, spec: Spec) -> tl.tensor:
    rows = place.first_row + tl.arange(0, spec.BLOCK_M)
    return tl.load(assignment_of_row + rows, rows < place.end_row, other=0)


@triton.jit(do_not_specialize=["num_rows"])
def gate_up_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, lora: tl.tuple | None, offsets: tl.tuple,
    assignment_of_row: tl.tensor, hidden: tl.tensor, pre_activation: tl.tensor | None,
    num_rows: tl.tensor, spec: Spec, gating: Gating,
) -> None:
    schedule, pid = load_schedule(offsets, num_rows, spec), tl.program_id(0)
    HALVES: tl.constexpr = 1 if gating.INTERLEAVED else 2
    weights = weight_descriptor(w, spec, HALVES) if spec.TMA else w
    targets = gate_up_targets(hidden, pre_activation, num_rows, spec, gating)
    if spec.PERSISTENT:
        # Flattened with the K loop, so that the next tile's loads run during this one's epilogue.
        for index in tl.range(pid, schedule.num_tiles, tl.num_programs(0), flatten=True):
            place = find_tile(schedule, index, spec)
            assignments = load_assignments(assignment_of_row, place, spec)
            gate_up_tile(place, assignments, x, weights, bias, targets, spec, gating, lora)
    elif pid < schedule.num_tiles:
        place = find_tile(schedule, pid, spec)
        assignments = load_assignments(assignment_of_row, place, spec)
        gate_up_tile(place, assignments, x, weights, bias, targets, spec, gating, lora)


def gate_up(
    operands: Operands, x: Tensor, call: MoeCall, assignments: SortedAssignments,
    for_backward: bool, lora: Expansion | None,
) -> tuple[Tensor, Tensor | None]:
    """The activations [T k, I] and, for backward, the pre-activations [T k, 2I], sorted by expert.

    Skipped assignments' rows are left unset.
    """
    num_rows, n = call.ids.numel(), operands.spec.N.value
    hidden = x.new_empty(num_rows, n // 2)
    pre_activation = x.new_empty(num_rows, n) if for_backward else None
    launch(
        gate_up_kernel,
        operands.grid(num_rows),
        operands.x, operands.w, strided_or_none(call.gate_up_bias), lora,
        strided(assignments.offsets), assignments.assignment_of_row, hidden, pre_activation,
        num_rows, operands.spec, gating_of(call), **gemm_options(operands.config),
    )
    return hidden, pre_activation
