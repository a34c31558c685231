"""The gate/up GEMM, which gathers its rows as it loads and has the activation as its epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.kernels.gating import gated
from fusedops.moe.call import MoeCall, SortedSlots
from fusedops.moe.kernels.mainloop import Tile, gemm_tile, weight_source
from fusedops.moe.kernels.operands import Operands, Spec, find_tile, tiles_per_program
from fusedops.moe.kernels.pairs import pair_columns, split_pairs, store_pairs
from fusedops.runtime.arguments import strided, strided_or_none
from fusedops.runtime.launch import gemm_options, launch


@triton.jit
def gate_up_tile(
    expert: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, first_column: tl.tensor,
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, slot_of_row: tl.tensor,
    hidden: tl.tensor, pre_activation: tl.tensor, spec: Spec,
    TOP_K: tl.constexpr, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:
    rows = first_row + tl.arange(0, spec.BLOCK_M)
    row_mask = rows < end_row
    tokens = tl.load(slot_of_row + rows, row_mask, other=0) // TOP_K

    # One wide GEMM serves gate and up.
    WIDTH: tl.constexpr = spec.N // 2
    first = first_column // 2
    columns, column_mask = pair_columns(first, spec.BLOCK_N // 2, WIDTH, INTERLEAVED)
    corner = first_column if INTERLEAVED else first
    tile = Tile(expert, first_row, tokens, row_mask, corner, columns, column_mask)
    acc = gemm_tile(x, w, bias, tile, spec, X_BY_TMA=False)  # [BLOCK_M, BLOCK_N]
    # Rounded first, so that backward differentiates just what forward computed.
    gate, up = split_pairs(acc.to(hidden.dtype.element_ty), INTERLEAVED)  # [BLOCK_M, BLOCK_N / 2]
    starts = rows[:, None].to(tl.int64) * WIDTH
    if pre_activation is not None:
        kept = pre_activation + 2 * starts
        store_pairs(kept, row_mask[:, None], first, gate, up, WIDTH, INTERLEAVED)
    result, _, _ = gated(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
    features = (first + tl.arange(0, spec.BLOCK_N // 2))[None, :]
    tl.store(hidden + starts + features, result, row_mask[:, None] & (features < WIDTH))


@triton.jit(do_not_specialize=["num_rows", "num_tiles"])
def gate_up_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, offsets: tl.tuple, slot_of_row: tl.tensor,
    hidden: tl.tensor, pre_activation: tl.tensor, num_rows: tl.tensor, num_tiles: tl.tensor,
    spec: Spec, TOP_K: tl.constexpr, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:
    weights = weight_source(w, spec, 1 if INTERLEAVED else 2)
    for turn in range(tiles_per_program(num_tiles, spec)):
        expert, first_row, end_row, first = find_tile(offsets, num_rows, turn, num_tiles, spec)
        if (first_row < end_row) & (expert < spec.EXPERTS):
            gate_up_tile(
                expert, first_row, end_row, first, x, weights, bias, slot_of_row, hidden,
                pre_activation, spec, TOP_K, ACTIVATION, INTERLEAVED,
            )


def gate_up(
    operands: Operands, x: Tensor, call: MoeCall, slots: SortedSlots,
    pre_activation: Tensor | None = None,
) -> Tensor:
    """The activations [T k, I], sorted by expert. The rows of skipped slots are left unset."""
    num_rows = call.ids.numel()
    hidden = x.new_empty(num_rows, operands.spec.N.value // 2)
    num_tiles = operands.count_tiles(num_rows, len(slots.offsets))
    launch(
        gate_up_kernel,
        operands.grid(num_tiles),
        operands.x, operands.w, strided_or_none(call.gate_up_bias), strided(slots.offsets),
        slots.slot_of_row, hidden, pre_activation, num_rows, num_tiles, operands.spec,
        TOP_K=call.ids.shape[1], ACTIVATION=call.activation, INTERLEAVED=call.interleaved,
        **gemm_options(operands.config),
    )
    return hidden
