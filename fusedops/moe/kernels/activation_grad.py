"""Backward through the down GEMM and the activation.

grad_y @ w_down is formed once, before the routing weight multiplies it. Against the activation it
gives that weight's gradient, so the experts' outputs need not be saved.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.kernels.gating import gated
from fusedops.moe.call import MoeCall, SortedAssignments
from fusedops.moe.configs import MAX_BLOCK_M, activation_grad_config
from fusedops.moe.kernels.lora import Expansion, add_expansion
from fusedops.moe.kernels.mainloop import Tile, gemm_tile
from fusedops.moe.kernels.operands import Spec, float_operands
from fusedops.moe.kernels.pairs import load_pairs, split_pairs, store_pairs
from fusedops.moe.kernels.schedule import find_tile, load_schedule
from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import gemm_options, launch

_EPILOGUE_COLUMNS = tl.constexpr(32)


@triton.jit
def through_activation(
    grads: tl.tensor, first: tl.tensor, row_data: tl.tuple, pre_activation: tl.tensor,
    grad_pre: tl.tensor, weighted_hidden: tl.tensor,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Store a tile's results, and return each row's term of its routing weight's gradient."""
    BLOCK: tl.constexpr = grads.shape[1]
    if BLOCK * (2 if INTERLEAVED else 1) > _EPILOGUE_COLUMNS:
        # A half at a time: five whole tiles beside the accumulator would spill.
        halves = split_pairs(grads, False)
        terms = tl.zeros((grads.shape[0],), tl.float32)
        for half in tl.static_range(2):
            terms += through_activation(
                halves[half], first + half * (BLOCK // 2), row_data, pre_activation, grad_pre,
                weighted_hidden, WIDTH, ACTIVATION, INTERLEAVED,
            )
    else:
        starts, row_mask, weight = row_data
        gate, up = load_pairs(
            pre_activation + 2 * starts, row_mask, first, BLOCK, WIDTH, INTERLEAVED
        )
        hidden, d_gate, d_up = gated(gate, up, ACTIVATION)
        terms = tl.sum(grads * hidden, axis=1)
        if weighted_hidden is not None:
            features = (first + tl.arange(0, BLOCK))[None, :]
            mask = row_mask & (features < WIDTH)
            tl.store(weighted_hidden + starts + features, hidden * weight, mask)
        if grad_pre is not None:
            of_gate, of_up = grads * weight * d_gate, grads * weight * d_up
            store_pairs(grad_pre + 2 * starts, row_mask, first, of_gate, of_up, WIDTH, INTERLEAVED)
    return terms


@triton.jit(do_not_specialize=["num_rows"])
def activation_grad_kernel(
    grad_y: tl.tuple, w: tl.tuple, lora: tl.tuple | None, offsets: tl.tuple,
    assignment_of_row: tl.tensor, weights: tl.tensor, pre_activation: tl.tensor,
    grad_pre: tl.tensor, weighted_hidden: tl.tensor, weight_terms: tl.tensor, num_rows: tl.tensor,
    spec: Spec, TOP_K: tl.constexpr, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:
    schedule = load_schedule(offsets, num_rows, spec)
    if tl.program_id(0) >= schedule.num_tiles:
        return
    expert, first_row, end_row, first = find_tile(schedule, tl.program_id(0), spec)
    WIDTH: tl.constexpr = spec.N
    rows = first_row + tl.arange(0, spec.BLOCK_M)
    row_mask = rows < end_row
    assignments = tl.load(assignment_of_row + rows, row_mask, other=0)
    columns = first + tl.arange(0, spec.BLOCK_N)
    tile = Tile(expert, first_row, assignments // TOP_K, row_mask, first, columns, columns < WIDTH)
    grads = gemm_tile(grad_y, w, None, tile, spec, X_BY_TMA=False)  # [BLOCK_M, BLOCK_N]
    if lora is not None:
        grads = add_expansion(grads, lora, tile, spec)

    weight = tl.load(weights + assignments, row_mask, other=0.0).to(tl.float32)
    row_data = (rows[:, None].to(tl.int64) * WIDTH, row_mask[:, None], weight[:, None])
    terms = through_activation(
        grads, first, row_data, pre_activation, grad_pre, weighted_hidden,
        WIDTH, ACTIVATION, INTERLEAVED,
    )
    own_terms = weight_terms + assignments.to(tl.int64) * spec.NUM_PID_N + first // spec.BLOCK_N
    tl.store(own_terms, terms, row_mask)


def activation_grad(
    grad_y: Tensor, w_down: Tensor, call: MoeCall, assignments: SortedAssignments,
    pre_activation: Tensor, needs_grad_pre: bool, needs_hidden: bool, max_rows: int = MAX_BLOCK_M,
    lora: Expansion | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Launch the kernel, and return its three results.

    By row, they are the pre-activation's gradient and the activation times its routing weight. By
    assignment, they are the terms that add up to that weight's gradient.
    """
    num_rows, width = call.ids.numel(), w_down.shape[2]
    operands = float_operands(grad_y, w_down.mT, max_rows, activation_grad_config)
    grad_pre = grad_y.new_empty(num_rows, 2 * width) if needs_grad_pre else None
    hidden = grad_y.new_empty(num_rows, width) if needs_hidden else None
    terms = grad_y.new_empty(num_rows, operands.spec.NUM_PID_N.value, dtype=torch.float32)
    launch(
        activation_grad_kernel,
        operands.grid(num_rows),
        operands.x, operands.w, lora, strided(assignments.offsets), assignments.assignment_of_row,
        call.weights.contiguous(), pre_activation, grad_pre, hidden, terms, num_rows,
        operands.spec, TOP_K=call.ids.shape[1], ACTIVATION=call.activation,
        INTERLEAVED=call.interleaved, **gemm_options(operands.config),
    )
    return grad_pre, hidden, terms
