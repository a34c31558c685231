"""Attention backward's main kernel: a program holds a tile of dK and dV while Q streams past.

dV = P^T @ dO and dK = dS^T @ Q, with dS as in delta.py. Tiles of scores are [BLOCK_N, BLOCK_M], so
neither needs a transpose. In one-pass mode a fifth GEMM adds each tile's share of dQ with atomics.

The grid is (K/V tiles x KV heads x splits). Splits share out a tile's query heads and tokens when
there are too few tiles to fill the card.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.backward.delta import RowInputs
from fusedops.attention.kernels.common.head_tiles import (
    dot_accumulate,
    dot_transposed,
    feature_offsets,
    scale_tile,
    zero_tile,
)
from fusedops.attention.kernels.common.kv_tiles import (
    KvView,
    block_keys,
    load_kv,
    load_page_ids,
    may_read,
    select_head,
    tile_pointers,
    view_kv,
)
from fusedops.attention.kernels.common.operands import (
    Operands,
    Rows,
    Sizes,
    Spec,
    flat_rows,
    load_heads,
)
from fusedops.attention.kernels.common.scores import compute_scores, load_score_params, recompute_p
from fusedops.attention.kernels.common.varlen import (
    Sequence,
    block_ranges,
    describe_rows,
    find_tile,
    load_sequence,
    range_of_split,
    visible_keys,
)
from fusedops.runtime.tiles import uniform


class KeyTile(NamedTuple):
    k: tl.tuple  # [BLOCK_N, D]
    v: tl.tuple  # [BLOCK_N, Dv]
    n_block: tl.tensor
    kv_head: tl.tensor
    seq: Sequence


@triton.jit
def add_to_dq(dq_acc: tl.tensor, rows: Rows, ds: tl.tensor, k: tl.tuple, spec: Spec) -> None:
    """Add dS @ K to the fp32 [Tq, Hq, D]. It is formed as K^T @ dS^T, whose M is tall for wgmma."""
    row_starts = dq_acc + flat_rows(rows, spec)[:, None] * spec.HEAD_DIM
    offs_d = feature_offsets(spec.HEAD_DIM)
    for i in tl.static_range(len(k)):
        dq = tl.trans(tl.dot(tl.trans(k[i]), ds, input_precision=spec.PRECISION))  # [BLOCK_M, D]
        mask = rows.mask[:, None] & (offs_d[i] < spec.HEAD_DIM)
        tl.atomic_add(row_starts + offs_d[i], dq, mask, sem="relaxed")


@triton.jit
def accumulate_grads(
    grads: tl.tuple, dq_acc: tl.tensor | None, tile: KeyTile, inputs: RowInputs,
    operands: Operands, sizes: Sizes, first_block: tl.tensor, end_block: tl.tensor, spec: Spec,
    MASKED: tl.constexpr,
) -> tl.tuple:
    dk, dv = grads
    k, v, n_block, kv_head, seq = tile
    dtype: tl.constexpr = k[0].dtype
    # Beside a wide head's three results, addresses that were hoisted out of the loop would spill.
    IS_CROWDED: tl.constexpr = dq_acc is not None and spec.HEAD_DIM + spec.HEAD_DIM_V > 256
    for m_block in tl.range(first_block, end_block, disable_licm=IS_CROWDED):
        offs_m = m_block * spec.BLOCK_M + tl.arange(0, spec.BLOCK_M)
        rows = describe_rows(seq, offs_m, kv_head, spec)
        if not MASKED:
            all_rows = tl.full((spec.BLOCK_M,), True, tl.int1)
            rows = Rows(rows.tokens, rows.heads, rows.positions, rows.seq_idx, all_rows)
        params = load_score_params(operands, sizes, rows, kv_head, seq.seqlen_k, spec)
        q = load_heads(operands.q, rows, spec.HEAD_DIM)  # [BLOCK_M, D]
        do = load_heads(inputs.grad_out, rows, spec.HEAD_DIM_V)  # [BLOCK_M, Dv]
        # [BLOCK_M]. In a row that only pads the tile, +inf makes P zero.
        lse = tl.load(inputs.lse + flat_rows(rows, spec), rows.mask, other=float("inf"))
        delta = tl.load(inputs.delta + flat_rows(rows, spec), rows.mask, other=0.0)

        kq = dot_transposed(k, q, spec.PRECISION)  # [BLOCK_N, BLOCK_M]
        dp = dot_transposed(v, do, spec.PRECISION)  # [BLOCK_N, BLOCK_M]
        keys = block_keys(n_block, spec)
        scores, d_softcap = compute_scores(kq, operands, params, keys, spec, 0, MASKED)
        p = recompute_p(scores, lse[None, :], params, spec, dtype)
        ds = (p * (dp - delta[None, :]) * d_softcap).to(dtype)
        dv = dot_accumulate(dv, p, do, spec.PRECISION)  # [BLOCK_N, Dv]
        dk = dot_accumulate(dk, ds, q, spec.PRECISION)  # [BLOCK_N, D]
        if dq_acc is not None:
            add_to_dq(dq_acc, rows, ds, k, spec)
    return dk, dv


@triton.jit
def rows_that_see(key: tl.tensor, seq: Sequence, sizes: Sizes, spec: Spec) -> tl.tuple:
    """The range [first, end) of a sequence's rows that see a key."""
    query = key - (seq.seqlen_k - seq.seqlen_q)
    first = tl.where(sizes.window_right < 0, 0, query - sizes.window_right)
    end = seq.seqlen_q
    if spec.SLIDING_WINDOW:
        end = tl.minimum(query + sizes.window_left + 1, end)
    first = tl.minimum(tl.maximum(first, 0), seq.seqlen_q)
    return first * spec.GQA_GROUP, tl.maximum(end, 0) * spec.GQA_GROUP


@triton.jit
def write_grad(
    cache: tl.tuple, kv: KvView, n_block: tl.tensor, grad: tl.tuple, spec: Spec,
    DIM: tl.constexpr, ADDS: tl.constexpr,
) -> None:
    """Store or add a tile of dK or dV to `cache`, which is kv.k or kv.v."""
    page_ids, offs_d = load_page_ids(kv, n_block, spec), feature_offsets(DIM)
    key_mask = may_read(kv, block_keys(n_block, spec), spec)[:, None]
    for i in tl.static_range(len(grad)):
        pointers = tile_pointers(cache, kv, page_ids, n_block, offs_d[i], spec)
        if ADDS:
            tl.atomic_add(pointers, grad[i], key_mask & (offs_d[i] < DIM), sem="relaxed")
        else:
            tl.store(pointers, grad[i], key_mask & (offs_d[i] < DIM))


@triton.jit(
    do_not_specialize=[
        *Sizes._fields, "grad_table_stride", "first_sequence", "num_sequences", "num_splits"
    ]
)
def attention_key_grad_kernel(
    grad_k: tl.tuple, grad_v: tl.tuple, dq_acc: tl.tensor | None, grad_table: tl.tensor | None,
    inputs: RowInputs, operands: Operands, spec: Spec,
    grad_table_stride: tl.tensor, first_sequence: tl.tensor, num_sequences: tl.tensor,
    num_splits: tl.tensor,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
    ADDS: tl.constexpr,  # grad_k and grad_v are zeroed accumulators, which programs share
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    # First tiles first: under a causal mask they are the heaviest.
    pid, split = tl.program_id(0) // num_splits, tl.program_id(0) % num_splits
    index, kv_head = pid // spec.KV_HEADS, pid % spec.KV_HEADS
    if spec.PAGE_SIZE == 0:
        seq_idx, start = find_tile(operands.key_lengths, batch, max_keys, index, 1, spec.BLOCK_N)
        n_block = start // spec.BLOCK_N
    else:
        seq_idx, n_block = first_sequence + index % num_sequences, index // num_sequences
        start = n_block * spec.BLOCK_N
    seq = load_sequence(operands, sizes, seq_idx)
    if start >= seq.seqlen_k:
        return

    first_row, end_unmasked = rows_that_see(start, seq, sizes, spec)
    last_key = tl.minimum(start + spec.BLOCK_N, seq.seqlen_k) - 1
    first_unmasked, end_row = rows_that_see(last_key, seq, sizes, spec)
    end_row = tl.where(seq_idx < batch, end_row, 0)
    first_row, end_row = range_of_split(first_row, end_row, split, num_splits, spec.BLOCK_M, 0)
    if dq_acc is not None:
        # dQ sums over keys, so a tile's keys that don't exist must be masked out for every row.
        end_unmasked = tl.where(last_key - start == spec.BLOCK_N - 1, end_unmasked, 0)
    first, first_full, end_full, end = block_ranges(
        first_row, end_row, first_unmasked, end_unmasked, spec.BLOCK_M, True
    )
    first_key, _ = visible_keys(seq.seqlen_k - seq.seqlen_q, seq.seqlen_k, sizes, spec)
    # A tile that no row sees is neither read nor added to: its pages may be unmapped.
    end_key = tl.where(first_row < end_row, seq.seqlen_k, 0)
    kv = view_kv(operands, sizes, seq_idx, seq.k_start, kv_head, first_key, end_key)
    dtype: tl.constexpr = operands.q[0].dtype.element_ty
    k, v = load_kv(kv, load_page_ids(kv, n_block, spec), n_block, spec, dtype, True)

    tile = KeyTile(k, v, n_block, kv_head, seq)
    grads = zero_tile(spec.BLOCK_N, spec.HEAD_DIM), zero_tile(spec.BLOCK_N, spec.HEAD_DIM_V)
    # The causal diagonal, the rows that see every key, and then the window's edge or a ragged end.
    bounds = first, first_full, end_full, end
    for i in tl.static_range(3):
        grads = accumulate_grads(
            grads, dq_acc, tile, inputs, operands, sizes, bounds[i], bounds[i + 1], spec, i != 1
        )
    dk, dv = grads

    page_table = kv.page_table
    if spec.PAGE_SIZE != 0:
        page_table = (grad_table + seq_idx.to(tl.int64) * grad_table_stride, 1)
    if not ADDS:
        first_key, end_key = 0, seq.seqlen_k  # keys that no row sees get zeros
    targets = KvView(
        select_head(grad_k, seq.k_start, kv_head), select_head(grad_v, seq.k_start, kv_head),
        kv.k_rope, page_table, kv.last_page, first_key, end_key,
    )
    # As a new value to the compiler, so that the loads' offsets hold no registers in the loops.
    n_block = uniform(n_block)
    dk = scale_tile(dk, operands.scale)
    write_grad(targets.k, targets, n_block, dk, spec, spec.HEAD_DIM, ADDS)
    write_grad(targets.v, targets, n_block, dv, spec, spec.HEAD_DIM_V, ADDS)
