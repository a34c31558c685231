"""The small kernels around Hopper's backward kernels: the list of work, and tiles of query rows.

A row tile is BLOCK_M tokens of one sequence and one query head. Its lse and delta lie together, so
that one TMA copy loads them, and its dQ is summed in fp32 in the order of wgmma's registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import AttentionCall
from fusedops.attention.configs import AttentionConfig
from fusedops.attention.kernels.backward.delta import row_terms
from fusedops.attention.kernels.common.head_tiles import store_rows, zero_tile
from fusedops.attention.kernels.common.heads import token_heads
from fusedops.attention.kernels.common.operands import (
    Operands,
    Rows,
    Sizes,
    Spec,
    flat_rows,
    operands_of,
    spec_for,
)
from fusedops.attention.kernels.common.varlen import Sequence, count_tiles, find_tile, load_sequence
from fusedops.runtime.launch import launch
from fusedops.runtime.tiles import row_pointers

_NEVER = tl.constexpr(2**30)
# Blocks of keys run sequence by sequence, so that those which run together share Q, dO and dQ in
# L2. The sequences that end in this many last keys run as one, longest block first.
_MERGED_TAIL = tl.constexpr(4096)


class KeyBlock(NamedTuple):
    """BLOCK_N keys of one sequence. Rows count from the first row tile that sees them."""

    key_end: tl.tensor  # the token after the sequence
    keys_left: tl.tensor  # from the block's first key to `key_end`
    row_end: tl.tensor
    rows_left: tl.tensor
    first_tile: tl.tensor
    num_tiles: tl.tensor  # 0 if there is nothing to do
    first_row: tl.tensor  # rows [first_row + j, end_row + j) see the block's key j
    end_row: tl.tensor


NUM_BLOCK_FIELDS = tl.constexpr(len(KeyBlock._fields))


@triton.jit(do_not_specialize=Sizes._fields)
def list_key_blocks_kernel(
    blocks: tl.tensor, sort_keys: tl.tensor, work_counter: tl.tensor,
    grad_k: tl.tensor, grad_v: tl.tensor,  # [Tk, GRAD_HEADS, D]
    operands: Operands, spec: Spec,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
    GRAD_HEADS: tl.constexpr,
) -> None:
    """Describe one block of keys. If no row sees it, as with padding, zero its gradients."""
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    index = tl.program_id(0)
    seq_idx, start = find_tile(operands.key_lengths, batch, max_keys, index, 1, spec.BLOCK_N)
    seq = load_sequence(operands, sizes, seq_idx)
    keys_left, query = seq.seqlen_k - start, start - (seq.seqlen_k - seq.seqlen_q)
    num_keys = tl.minimum(keys_left, spec.BLOCK_N)
    first_row = tl.where(window_right < 0, -spec.BLOCK_N, query - window_right)
    end_row = tl.where(window_left < 0, _NEVER, query + window_left + 1)
    first, end = tl.maximum(first_row, 0), tl.minimum(end_row + num_keys - 1, seq.seqlen_q)
    is_seen = (first < end) & (num_keys > 0) & (seq_idx < batch)
    origin = first // spec.BLOCK_M * spec.BLOCK_M
    num_tiles = tl.where(is_seen, tl.cdiv(end - origin, spec.BLOCK_M), 0)
    key_end = seq.k_start + seq.seqlen_k
    block = KeyBlock(
        key_end, keys_left, seq.q_start + seq.seqlen_q, seq.seqlen_q - origin,
        seq.q_start // spec.BLOCK_M + seq_idx + origin // spec.BLOCK_M, num_tiles,
        first_row - origin, end_row - origin,
    )
    pointers = row_pointers(blocks, index, NUM_BLOCK_FIELDS)
    for i in tl.static_range(NUM_BLOCK_FIELDS):
        tl.store(pointers[i], block[i])
    place = tl.where(is_seen, tl.minimum(key_end, max_keys - _MERGED_TAIL), _NEVER)
    tl.store(sort_keys + index, (place.to(tl.int64) << 32) - num_tiles)
    tl.store(work_counter, 0, index == 0)
    if not is_seen:
        first_head = (seq.k_start + start).to(tl.int64) * GRAD_HEADS
        for offset in range(0, num_keys * GRAD_HEADS, 16):
            lanes = offset + tl.arange(0, 16)
            zeros, mask = zero_tile(16, spec.HEAD_DIM), lanes < num_keys * GRAD_HEADS
            store_rows(grad_k, first_head + lanes, mask, zeros, spec.HEAD_DIM)
            store_rows(grad_v, first_head + lanes, mask, zeros, spec.HEAD_DIM)


@triton.jit
def find_row_tile(operands: Operands, sizes: Sizes, spec: Spec) -> tl.tuple:
    """This program's rows, and whether it has any."""
    Q_HEADS: tl.constexpr = spec.KV_HEADS * spec.GQA_GROUP
    tile, head = tl.program_id(0) // Q_HEADS, tl.program_id(0) % Q_HEADS
    seq_idx, first = find_tile(
        operands.cu_seqlens_q, sizes.batch, sizes.num_tokens, tile, 1, spec.BLOCK_M
    )
    seq, offs_m = load_sequence(operands, sizes, seq_idx), first + tl.arange(0, spec.BLOCK_M)
    rows = Rows(seq.q_start + offs_m, head + 0 * offs_m, 0, 0, offs_m < seq.seqlen_q)
    return rows, first < seq.seqlen_q


@triton.jit(do_not_specialize=Sizes._fields)
def prepare_row_tiles_kernel(
    stats: tl.tensor,  # [row tiles, 2, BLOCK_M]: the lse in base 2, and then -delta
    dq_sums: tl.tensor | None,  # [row tiles, BLOCK_M * D]
    sink_terms: tl.tensor, out: tl.tuple, lse: tl.tensor, grad_out: tl.tuple, grad_lse: tl.tensor,
    operands: Operands, spec: Spec,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    rows, has_rows = find_row_tile(operands, sizes, spec)
    if has_rows:
        row_lse, delta = row_terms(
            sink_terms, out, lse, grad_out, grad_lse, operands.sinks, rows, flat_rows(rows, spec),
            spec.HEAD_DIM, spec.PRECISION,
        )
        index = tl.program_id(0).to(tl.int64)
        pointers = stats + index * 2 * spec.BLOCK_M + tl.arange(0, spec.BLOCK_M)
        tl.store(pointers, row_lse)
        tl.store(pointers + spec.BLOCK_M, -delta)
        if dq_sums is not None:
            SIZE: tl.constexpr = spec.BLOCK_M * spec.HEAD_DIM
            tl.store(dq_sums + index * SIZE + tl.arange(0, SIZE), 0.0)


def count_row_tiles(call: AttentionCall, config: AttentionConfig) -> int:
    return count_tiles(len(call.q), call.batch, config.block_m) * call.q.shape[1]


def prepare_row_tiles(
    call: AttentionCall, config: AttentionConfig, out: Tensor, lse: Tensor, grad_out: Tensor,
    grad_lse: Tensor, dq_sums: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The tiles' stats, and each row's term in its sink's gradient. It zeroes `dq_sums`."""
    operands, sizes = operands_of(call)
    stats = lse.new_empty(count_row_tiles(call, config), 2 * config.block_m)
    sink_terms = lse.new_empty(lse.shape)
    launch(
        prepare_row_tiles_kernel,
        (len(stats),),
        stats, dq_sums, sink_terms, token_heads(out), lse.contiguous(), token_heads(grad_out),
        grad_lse.contiguous(), operands, spec_for(call, config), *sizes, num_warps=8, maxnreg=255,
    )
    return stats, sink_terms


@triton.jit
def row_tile_index(
    seq: Sequence, m_block: tl.tensor, head: tl.tensor, Q_HEADS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    return (seq.q_start // BLOCK_M + seq.idx + m_block) * Q_HEADS + head


@triton.jit(do_not_specialize=Sizes._fields)
def finish_row_tiles_kernel(
    grad_q: tl.tensor, dq_sums: tl.tensor, operands: Operands, spec: Spec,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    rows, has_rows = find_row_tile(operands, sizes, spec)
    if has_rows:
        SIZE: tl.constexpr = spec.BLOCK_M * spec.HEAD_DIM
        dq = tl.load(dq_sums + tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE))
        dq = (dq * operands.scale).to(grad_q.dtype.element_ty)
        # 64 rows, 8 columns, warp, lane // 4, lane % 4, upper or lower 8 rows, even or odd column.
        dq = dq.reshape(spec.BLOCK_M // 64, spec.HEAD_DIM // 8, 4, 8, 4, 2, 2)
        dq = dq.permute(0, 2, 5, 3, 1, 4, 6).reshape(spec.BLOCK_M, spec.HEAD_DIM)
        store_rows(grad_q, flat_rows(rows, spec), rows.mask, (dq,), spec.HEAD_DIM)
