"""Device code that finds a program's sequence and tile, with no `max_seqlen`."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.operands import Operands, Rows, Sizes, Spec
from fusedops.runtime.tiles import load_clamped

_SEQUENCES_AT_ONCE = tl.constexpr(512)


class Sequence(NamedTuple):
    """The padding after the last sequence is one more, numbered `batch`."""

    number: tl.tensor
    q_start: tl.tensor
    len_q: tl.tensor
    k_start: tl.tensor  # 0 if paged
    len_k: tl.tensor


def count_tiles(num_rows: int, batch: int, block_rows: int) -> int:
    """How many tiles `find_tile` numbers. Those that hold no row exit at once."""
    return num_rows // block_rows + batch + 1 if num_rows else 0


@triton.jit
def find_tile(
    cu_seqlens: tl.tuple, batch: tl.tensor, total: tl.tensor, tile: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:
    """A tile's sequence, and the tile's first row in it.

    Sequence b starts at tile (its first row // BLOCK) + b. That leaves each one room for a ragged
    last tile, with no prefix sum and no longest length.
    """
    number = -1
    lanes = 32 * tl.arange(0, _SEQUENCES_AT_ONCE // 32)[:, None] + tl.arange(0, 32)[None, :]
    for chunk in range(0, batch + 1, _SEQUENCES_AT_ONCE):
        index = chunk + lanes
        starts = load_clamped(cu_seqlens, index, (index > 0) & (index <= batch), 0, total)
        has_begun = (starts * ROWS_PER_TOKEN // BLOCK + index <= tile) & (index <= batch)
        # In two steps, so that the last is within a warp: see `tiles.uniform`.
        number += tl.sum(tl.sum(has_begun.to(tl.int32), axis=0))
    start = load_clamped(cu_seqlens, number, number > 0, 0, total)
    return number, tl.maximum(tile - start * ROWS_PER_TOKEN // BLOCK - number, 0) * BLOCK


@triton.jit
def span_of(
    cu_seqlens: tl.tuple, number: tl.tensor, batch: tl.tensor, total: tl.tensor
) -> tl.tuple:
    start = load_clamped(cu_seqlens, number, number > 0, 0, total)
    end = load_clamped(cu_seqlens, number + 1, number < batch, start, total)
    return start, tl.where(number < batch, end, total) - start


@triton.jit
def load_sequence(operands: Operands, sizes: Sizes, number: tl.tensor) -> Sequence:
    q_start, len_q = span_of(operands.cu_seqlens_q, number, sizes.batch, sizes.num_tokens)
    if operands.page_table is None:
        k_start, len_k = span_of(operands.key_lengths, number, sizes.batch, sizes.max_keys)
    else:
        k_start = 0
        len_k = load_clamped(operands.key_lengths, number, number < sizes.batch, 0, sizes.max_keys)
    return Sequence(number, q_start, len_q, k_start, len_k)


@triton.jit
def rows_of(sequence: Sequence, first_row: tl.tensor, kv_head: tl.tensor, spec: Spec) -> Rows:
    # Unsigned, which divides by a power of two in one shift.
    rows = (first_row + tl.arange(0, spec.BLOCK_ROWS)).to(tl.uint32)
    queries = (rows // spec.GROUP).to(tl.int32)
    return Rows(
        sequence.q_start + queries,
        kv_head * spec.GROUP + (rows % spec.GROUP).to(tl.int32),
        queries + (sequence.len_k - sequence.len_q),
        sequence.number,
        queries < sequence.len_q,
    )


@triton.jit
def find_query_tile(operands: Operands, sizes: Sizes, spec: Spec) -> tl.tuple:
    """This program's sequence, first row and KV head."""
    # Last tile first: under a causal mask it is the heaviest, and light ones then fill the tail.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // spec.KV_HEADS, program % spec.KV_HEADS
    if spec.BY_HEAD:
        num_tiles = tl.num_programs(0) // spec.KV_HEADS
        tile, kv_head = program % num_tiles, program // num_tiles
    number, first_row = find_tile(
        operands.cu_seqlens_q, sizes.batch, sizes.num_tokens, tile, spec.GROUP, spec.BLOCK_ROWS
    )
    return load_sequence(operands, sizes, number), first_row, kv_head


@triton.jit
def visible_keys(position: tl.tensor, len_k: tl.tensor, sizes: Sizes, spec: Spec) -> tl.tuple:
    """The first key that a query sees, and the one after its last."""
    first = tl.zeros_like(position)
    if spec.HAS_LEFT:
        first = tl.maximum(position - sizes.left, 0)
    end = tl.where(sizes.right < 0, len_k, tl.minimum(position + sizes.right + 1, len_k))
    return first, tl.maximum(end, 0)


@triton.jit
def keys_of_tile(sequence: Sequence, first_row: tl.tensor, sizes: Sizes, spec: Spec) -> tl.tuple:
    """The span of keys that some row of a tile sees, and the span that all of them see."""
    len_k = tl.where(sequence.number < sizes.batch, sequence.len_k, 0)
    top = first_row // spec.GROUP + len_k - sequence.len_q
    bottom = (first_row + spec.BLOCK_ROWS - 1) // spec.GROUP + len_k - sequence.len_q
    first_key, end_common = visible_keys(top, len_k, sizes, spec)
    first_common, end_key = visible_keys(tl.minimum(bottom, len_k - 1), len_k, sizes, spec)
    return first_key, end_key, first_common, end_common
