"""The experts' first product: gathers its rows as it loads, and gates in its epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.kernels.gating import gated
from fusedops.moe.call import Layer, SortedSlots
from fusedops.moe.kernels.operands import Operands, Spec, count_turns, find_tile
from fusedops.moe.kernels.pairs import pair_columns, split_pairs, store_pairs
from fusedops.moe.kernels.products import Tile, describe_weights, multiply_tile
from fusedops.runtime.arguments import strided, strided_or_none
from fusedops.runtime.launch import launch, product_options


@triton.jit
def gate_up_tile(
    place: tl.tuple, x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, slot_of_row: tl.tensor,
    hidden: tl.tensor, pre_activation: tl.tensor, spec: Spec,
    TOP_K: tl.constexpr, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:
    expert, first_row, end_row, first_column = place
    rows = first_row + tl.arange(0, spec.BLOCK_ROWS)
    is_row = rows < end_row
    tokens = tl.load(slot_of_row + rows, is_row, other=0) // TOP_K

    # One wide product serves gate and up.
    WIDTH: tl.constexpr = spec.COLUMNS // 2
    first = first_column // 2
    columns, is_column = pair_columns(first, spec.BLOCK_COLUMNS // 2, WIDTH, INTERLEAVED)
    corner = first_column if INTERLEAVED else first
    tile = Tile(expert, first_row, tokens, is_row, corner, columns, is_column)
    product = multiply_tile(x, w, bias, tile, spec)
    # Rounded first, so that backward differentiates just what forward computed.
    gate, up = split_pairs(product.to(hidden.dtype.element_ty), INTERLEAVED)
    starts = rows[:, None].to(tl.int64) * WIDTH
    if pre_activation is not None:
        kept = pre_activation + 2 * starts
        store_pairs(kept, is_row[:, None], first, gate, up, WIDTH, INTERLEAVED)
    result, _, _ = gated(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
    features = (first + tl.arange(0, spec.BLOCK_COLUMNS // 2))[None, :]
    tl.store(hidden + starts + features, result, is_row[:, None] & (features < WIDTH))


@triton.jit(do_not_specialize=["num_rows", "num_tiles"])
def gate_up_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, offsets: tl.tuple, slot_of_row: tl.tensor,
    hidden: tl.tensor, pre_activation: tl.tensor, num_rows: tl.tensor, num_tiles: tl.tensor,
    spec: Spec, TOP_K: tl.constexpr, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:
    weights = describe_weights(w, spec, 1 if INTERLEAVED else 2)
    for turn in range(count_turns(num_tiles, spec)):
        place = find_tile(offsets, num_rows, turn, num_tiles, spec)
        if (place[1] < place[2]) & (place[0] < spec.EXPERTS):
            gate_up_tile(
                place, x, weights, bias, slot_of_row, hidden, pre_activation, spec,
                TOP_K, ACTIVATION, INTERLEAVED,
            )


def gate_up(
    operands: Operands, layer: Layer, slots: SortedSlots, pre_activation: Tensor | None = None
) -> Tensor:
    """[T k, I], sorted by expert. The rows of skipped slots are left unset."""
    num_rows = layer.ids.numel()
    hidden = layer.x.new_empty(num_rows, operands.spec.COLUMNS.value // 2)
    num_tiles = operands.count_tiles(num_rows, len(slots.offsets))
    launch(
        gate_up_kernel,
        operands.grid(num_tiles),
        operands.x, operands.w, strided_or_none(layer.gate_up_bias), strided(slots.offsets),
        slots.slot_of_row, hidden, pre_activation, num_rows, num_tiles, operands.spec,
        TOP_K=layer.ids.shape[1], ACTIVATION=layer.activation, INTERLEAVED=layer.interleaved,
        **product_options(operands.config),
    )
    return hidden
