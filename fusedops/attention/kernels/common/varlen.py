"""Device code that maps a program to its sequence and tile, and a tile to the keys that it sees.

There is no `max_seqlen` and no grid axis for the batch: each program searches `cu_seqlens`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.common.operands import Operands, Rows, Sizes, Spec
from fusedops.runtime.tiles import load_clamped

_SEARCH_BLOCK = tl.constexpr(512)  # sequences


class Sequence(NamedTuple):
    """One sequence. The padding after the last counts as one more, whose index is `batch`."""

    idx: tl.tensor
    q_start: tl.tensor
    seqlen_q: tl.tensor
    k_start: tl.tensor  # 0 if paged
    seqlen_k: tl.tensor


def count_tiles(num_rows: int, batch: int, block: int) -> int:
    """The grid size for `find_tile`. Programs whose tile holds no row exit at once."""
    return num_rows // block + batch + 1 if num_rows else 0


@triton.jit
def first_tile_of(
    cu_seqlens: tl.tuple, seq_idx: tl.tensor, batch: tl.tensor, num_tokens: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sequence b starts at tile (its first row // BLOCK) + b.

    That leaves each sequence room for a ragged last tile, with no prefix sum.
    """
    start = load_clamped(cu_seqlens, seq_idx, (seq_idx > 0) & (seq_idx <= batch), 0, num_tokens)
    return start * ROWS_PER_TOKEN // BLOCK + seq_idx


@triton.jit
def find_tile(
    cu_seqlens: tl.tuple, batch: tl.tensor, num_tokens: tl.tensor, tile: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:
    """The index of a tile's sequence, and the tile's first row within that sequence."""
    seq_idx = -1
    lanes = 32 * tl.arange(0, _SEARCH_BLOCK // 32)[:, None] + tl.arange(0, 32)[None, :]
    for chunk in range(0, batch + 1, _SEARCH_BLOCK):
        index = chunk + lanes
        first_tiles = first_tile_of(cu_seqlens, index, batch, num_tokens, ROWS_PER_TOKEN, BLOCK)
        has_begun = (first_tiles <= tile) & (index <= batch)
        # In two steps, so that the result is warp-uniform: see `tiles.uniform`.
        seq_idx += tl.sum(tl.sum(has_begun.to(tl.int32), axis=0))
    first_tile = first_tile_of(cu_seqlens, seq_idx, batch, num_tokens, ROWS_PER_TOKEN, BLOCK)
    return seq_idx, tl.maximum(tile - first_tile, 0) * BLOCK


@triton.jit
def start_and_length(
    cu_seqlens: tl.tuple, seq_idx: tl.tensor, batch: tl.tensor, num_tokens: tl.tensor
) -> tl.tuple:
    start = load_clamped(cu_seqlens, seq_idx, seq_idx > 0, 0, num_tokens)
    end = load_clamped(cu_seqlens, seq_idx + 1, seq_idx < batch, start, num_tokens)
    return start, tl.where(seq_idx < batch, end, num_tokens) - start


@triton.jit
def load_sequence(operands: Operands, sizes: Sizes, seq_idx: tl.tensor) -> Sequence:
    batch, key_lengths = sizes.batch, operands.key_lengths
    q_start, seqlen_q = start_and_length(operands.cu_seqlens_q, seq_idx, batch, sizes.num_tokens)
    if operands.page_table is None:
        k_start, seqlen_k = start_and_length(key_lengths, seq_idx, batch, sizes.max_keys)
    else:
        k_start = 0
        seqlen_k = load_clamped(key_lengths, seq_idx, seq_idx < batch, 0, sizes.max_keys)
    return Sequence(seq_idx, q_start, seqlen_q, k_start, seqlen_k)


@triton.jit
def tile_and_head(work_id: tl.tensor, num_work: tl.tensor, spec: Spec) -> tl.tuple:
    """The order in which the pairs of a Q tile and a KV head run."""
    # Last tile first: under a causal mask it is the heaviest, and light ones then fill the tail.
    index = num_work - 1 - work_id
    tile, kv_head = index // spec.KV_HEADS, index % spec.KV_HEADS
    if spec.HEAD_MAJOR:
        num_tiles = num_work // spec.KV_HEADS
        tile, kv_head = index % num_tiles, index // num_tiles
    return tile, kv_head


@triton.jit
def find_query_tile(operands: Operands, sizes: Sizes, spec: Spec) -> tl.tuple:
    """This program's sequence, its tile's first row, and its KV head."""
    tile, kv_head = tile_and_head(tl.program_id(0), tl.num_programs(0), spec)
    seq_idx, first_row = find_tile(
        operands.cu_seqlens_q, sizes.batch, sizes.num_tokens, tile, spec.GQA_GROUP, spec.BLOCK_M
    )
    return load_sequence(operands, sizes, seq_idx), first_row, kv_head


@triton.jit
def describe_rows(seq: Sequence, offs_m: tl.tensor, kv_head: tl.tensor, spec: Spec) -> Rows:
    """Row r is the sequence's query r // GQA_GROUP, and head r % GQA_GROUP of the KV head's."""
    # Unsigned, which divides by a power of two in one shift.
    rows = offs_m.to(tl.uint32)
    queries = (rows // spec.GQA_GROUP).to(tl.int32)
    return Rows(
        seq.q_start + queries,
        kv_head * spec.GQA_GROUP + (rows % spec.GQA_GROUP).to(tl.int32),
        queries + (seq.seqlen_k - seq.seqlen_q),  # masks align bottom-right
        seq.idx,
        queries < seq.seqlen_q,
    )


@triton.jit
def visible_keys(position: tl.tensor, seqlen_k: tl.tensor, sizes: Sizes, spec: Spec) -> tl.tuple:
    """The range [first, end) of keys that the query at `position` sees."""
    first = position * 0
    if spec.SLIDING_WINDOW:
        first = tl.maximum(position - sizes.window_left, 0)
    right = sizes.window_right
    end = tl.where(right < 0, seqlen_k, tl.minimum(position + right + 1, seqlen_k))
    return first, tl.maximum(end, 0)


@triton.jit
def keys_of_tile(seq: Sequence, first_row: tl.tensor, sizes: Sizes, spec: Spec) -> tl.tuple:
    """The range of keys that some row of a tile sees, and then the range that every row sees."""
    seqlen_k = tl.where(seq.idx < sizes.batch, seq.seqlen_k, 0)
    top = first_row // spec.GQA_GROUP + seqlen_k - seq.seqlen_q
    bottom = (first_row + spec.BLOCK_M - 1) // spec.GQA_GROUP + seqlen_k - seq.seqlen_q
    first_key, end_unmasked = visible_keys(top, seqlen_k, sizes, spec)
    first_unmasked, end_key = visible_keys(tl.minimum(bottom, seqlen_k - 1), seqlen_k, sizes, spec)
    return first_key, end_key, first_unmasked, end_unmasked


@triton.jit
def range_of_split(
    first: tl.tensor, end: tl.tensor, split: tl.tensor, num_splits: tl.tensor,
    BLOCK: tl.constexpr, MIN_LENGTH: tl.constexpr,
) -> tl.tuple:
    """One split's part of [first, end), cut at whole blocks. The last splits may be empty."""
    base = first // BLOCK * BLOCK
    length = tl.cdiv(tl.maximum(tl.cdiv(end - base, num_splits), MIN_LENGTH), BLOCK) * BLOCK
    start = base + split * length
    return tl.maximum(start, first), tl.minimum(start + length, end)


@triton.jit
def block_ranges(
    first: tl.tensor, end: tl.tensor, first_unmasked: tl.tensor, end_unmasked: tl.tensor,
    BLOCK: tl.constexpr, HAS_LEADING_MASK: tl.constexpr,
) -> tl.tuple:
    """Cut [first, end) into blocks, and return the four block indices that bound three loops.

    The first and last loops need a mask. The middle one lies inside the unmasked range.
    """
    first_block = first // BLOCK
    end_block = tl.where(first < end, tl.cdiv(end, BLOCK), first_block)
    first_full = first_block
    if HAS_LEADING_MASK:
        first_full = tl.minimum(tl.cdiv(tl.maximum(first_unmasked, first), BLOCK), end_block)
    end_full = tl.maximum(tl.minimum(end_unmasked, end) // BLOCK, first_full)
    return first_block, first_full, end_full, end_block
