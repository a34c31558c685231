"""Device code for gated activations."""

import triton
import triton.language as tl


@triton.jit
def silu(gate: tl.tensor) -> tl.tensor:
    return gate / (1.0 + tl.exp(-gate))


@triton.jit
def elementwise_tile(
    num_rows: tl.tensor, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's rows, columns and mask. Neighbouring programs touch neighbouring memory."""
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    program = tl.program_id(0)
    rows = (program // COLUMN_TILES).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = (program % COLUMN_TILES) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    return rows, columns, (rows < num_rows)[:, None] & (columns < WIDTH)[None, :]
