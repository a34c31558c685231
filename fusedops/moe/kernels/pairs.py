"""Device code for rows of [gate, up] pairs, which lie either in two halves or interleaved."""

import triton
import triton.language as tl


@triton.jit
def pair_columns(
    first: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    """The 2 * BLOCK columns of BLOCK features, in the order of memory, and which of them exist."""
    lanes = tl.arange(0, 2 * BLOCK)
    if INTERLEAVED:
        columns = 2 * first + lanes
        exists = columns < 2 * WIDTH
    else:
        columns = first + lanes % BLOCK + lanes // BLOCK * WIDTH
        exists = first + lanes % BLOCK < WIDTH
    return columns, exists


@triton.jit
def split_pairs(tile: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """Gate and up, from a tile of `pair_columns`. Each pair is in one thread's registers."""
    ROWS: tl.constexpr = tile.shape[0]
    BLOCK: tl.constexpr = tile.shape[1] // 2
    if INTERLEAVED:
        pairs = tl.reshape(tile, (ROWS, BLOCK, 2))
    else:
        pairs = tl.permute(tl.reshape(tile, (ROWS, 2, BLOCK)), (0, 2, 1))
    return tl.split(pairs)


@triton.jit
def load_pairs(
    rows: tl.tensor, row_mask: tl.tensor, first: tl.tensor,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """`rows` is a column of pointers, and `row_mask` one of flags."""
    if INTERLEAVED:
        columns = (2 * first + tl.arange(0, 2 * BLOCK))[None, :]
        tile = tl.load(rows + columns, row_mask & (columns < 2 * WIDTH), other=0.0)
        gate, up = split_pairs(tile, True)
    else:
        features = (first + tl.arange(0, BLOCK))[None, :]
        gate = tl.load(rows + features, row_mask & (features < WIDTH), other=0.0)
        up = tl.load(rows + WIDTH + features, row_mask & (features < WIDTH), other=0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def store_pairs(
    rows: tl.tensor, row_mask: tl.tensor, first: tl.tensor, gate: tl.tensor, up: tl.tensor,
    WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:
    if INTERLEAVED:
        columns = (2 * first + tl.arange(0, 2 * gate.shape[1]))[None, :]
        tl.store(rows + columns, tl.interleave(gate, up), row_mask & (columns < 2 * WIDTH))
    else:
        features = (first + tl.arange(0, gate.shape[1]))[None, :]
        tl.store(rows + features, gate, row_mask & (features < WIDTH))
        tl.store(rows + WIDTH + features, up, row_mask & (features < WIDTH))
