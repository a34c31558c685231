"""The experts' first product: gathers its rows as it loads, and gates in its epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.kernels.gating import silu
from fusedops.moe.kernels.products import Spec, find_tile, multiply_tile, tiling
from fusedops.moe.kernels.sort import SortedSlots
from fusedops.runtime.launch import as_matrix, launch, product_options, strided


@triton.jit(do_not_specialize=["num_rows"])
def gate_up_kernel(
    x: tl.tuple, w: tl.tuple, offsets: tl.tuple, slot_of_row: tl.tensor, hidden: tl.tensor,
    num_rows: tl.tensor, spec: Spec, TOP_K: tl.constexpr,
) -> None:
    expert, first_row, end_row, first_column = find_tile(offsets, num_rows, spec)
    if (first_row >= end_row) | (expert == spec.EXPERTS):
        return
    rows = first_row + tl.arange(0, spec.BLOCK_ROWS)
    is_row = rows < end_row
    tokens = tl.load(slot_of_row + rows, is_row, other=0) // TOP_K

    # Gate and up alternate in the tile. One wide product then serves both, and each pair lands
    # in one thread's registers.
    WIDTH: tl.constexpr = spec.COLUMNS // 2
    lanes = first_column + tl.arange(0, spec.BLOCK_COLUMNS)
    columns = lanes // 2 + lanes % 2 * WIDTH
    product = multiply_tile(x, tokens, is_row, w, expert, columns, lanes < spec.COLUMNS, spec)
    gate, up = tl.split(tl.reshape(product, (spec.BLOCK_ROWS, spec.BLOCK_COLUMNS // 2, 2)))

    features = (first_column // 2 + tl.arange(0, spec.BLOCK_COLUMNS // 2))[None, :]
    targets = hidden + rows[:, None].to(tl.int64) * WIDTH + features
    tl.store(targets, silu(gate) * up, is_row[:, None] & (features < WIDTH))


def gate_up(x: Tensor, w: Tensor, slots: SortedSlots, top_k: int) -> Tensor:
    """[T k, I], sorted by expert. The rows of skipped slots are left unset."""
    num_rows = x.shape[0] * top_k
    hidden = x.new_empty(num_rows, w.shape[1] // 2)
    grid, spec, config = tiling(num_rows, w, groups=w.shape[0])
    launch(
        gate_up_kernel,
        grid,
        as_matrix(x), strided(w), strided(slots.offsets), slots.slot_of_row, hidden, num_rows, spec,
        TOP_K=top_k, **product_options(config),
    )
    return hidden
