"""Attention backward's second kernel: a program holds a tile of dK and dV while Q streams past.

dV = P^T @ dO and dK = dS^T @ Q. Tiles of scores are [BLOCK_N, BLOCK_M], so neither is transposed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.kv_tiles import (
    KvView,
    load_kv,
    load_page_ids,
    select_head,
    tile_mask,
    tile_pointers,
    view_kv,
)
from fusedops.attention.kernels.operands import Operands, Rows, Sizes, Spec, flat_rows, load_heads
from fusedops.attention.kernels.scores import compute_scores, load_score_params, recompute_p
from fusedops.attention.kernels.varlen import (
    Sequence,
    block_ranges,
    find_tile,
    load_sequence,
    rows_of_tile,
    visible_keys,
)


class RowInputs(NamedTuple):
    """What is read for each query row, beside q. The dQ kernel wrote `lse` and `delta`."""

    grad_out: tl.tuple
    lse: tl.tensor
    delta: tl.tensor
    end: None = None  # see `runtime.launch.launch`


class KeyTile(NamedTuple):
    k: tl.tensor  # [BLOCK_N, BLOCK_D]
    v: tl.tensor  # [BLOCK_N, BLOCK_DV]
    n_block: tl.tensor
    kv_head: tl.tensor
    seq: Sequence


@triton.jit
def accumulate_dk_dv(
    grads: tl.tuple, tile: KeyTile, inputs: RowInputs, operands: Operands, sizes: Sizes,
    first_block: tl.tensor, end_block: tl.tensor, spec: Spec, MASKED: tl.constexpr,
) -> tl.tuple:
    dk, dv = grads
    k, v, n_block, kv_head, seq = tile
    for m_block in range(first_block, end_block):
        rows = rows_of_tile(seq, m_block * spec.BLOCK_M, kv_head, spec)
        if not MASKED:
            all_rows = tl.full((spec.BLOCK_M,), True, tl.int1)
            rows = Rows(rows.tokens, rows.heads, rows.positions, rows.seq_idx, all_rows)
        params = load_score_params(operands, sizes, rows, kv_head, seq.seqlen_k, spec)
        q = load_heads(operands.q, rows, spec.HEAD_DIM, spec.BLOCK_D)  # [BLOCK_M, BLOCK_D]
        do = load_heads(inputs.grad_out, rows, spec.HEAD_DIM_V, spec.BLOCK_DV)
        lse = tl.load(inputs.lse + flat_rows(rows, spec), rows.mask, other=0.0)  # [BLOCK_M]
        delta = tl.load(inputs.delta + flat_rows(rows, spec), rows.mask, other=0.0)

        kq = tl.dot(k, tl.trans(q), input_precision=spec.PRECISION)  # [BLOCK_N, BLOCK_M]
        dp = tl.dot(v, tl.trans(do), input_precision=spec.PRECISION)  # [BLOCK_N, BLOCK_M]
        scores, d_softcap = compute_scores(kq, operands, params, n_block, spec, 0, MASKED)
        p = recompute_p(scores, lse[None, :], params, spec, q.dtype)
        if MASKED:
            p = tl.where(rows.mask[None, :], p, 0.0)
        ds = p * (dp - delta[None, :]) * d_softcap
        dv = tl.dot(p.to(q.dtype), do, dv, input_precision=spec.PRECISION)  # [BLOCK_N, BLOCK_DV]
        dk = tl.dot(ds.to(q.dtype), q, dk, input_precision=spec.PRECISION)  # [BLOCK_N, BLOCK_D]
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
    cache: tl.tuple, kv: KvView, n_block: tl.tensor, grad: tl.tensor, spec: Spec, DIM: tl.constexpr
) -> None:
    """Write a tile of dK or dV to `cache`, which is `kv.k` or `kv.v`."""
    page_ids = load_page_ids(kv, n_block, spec)
    pointers = tile_pointers(cache, kv, page_ids, n_block, spec, grad.shape[1])
    if spec.PAGE_SIZE == 0:
        # Keys behind every window are written too, as zeros.
        from_start = KvView(kv.k, kv.v, kv.page_table, kv.last_page, 0, kv.end)
        tl.store(pointers, grad, tile_mask(from_start, n_block, spec, DIM, grad.shape[1], True))
    else:
        # Sequences may share a page.
        mask = tile_mask(kv, n_block, spec, DIM, grad.shape[1], True)
        tl.atomic_add(pointers, grad, mask, sem="relaxed")


@triton.jit(
    do_not_specialize=[*Sizes._fields, "grad_table_stride", "first_sequence", "num_sequences"]
)
def attention_key_grad_kernel(
    grad_k: tl.tuple, grad_v: tl.tuple, grad_table: tl.tensor, inputs: RowInputs,
    operands: Operands, spec: Spec,
    grad_table_stride: tl.tensor, first_sequence: tl.tensor, num_sequences: tl.tensor,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    # First tiles first: under a causal mask they are the heaviest.
    index, kv_head = tl.program_id(0) // spec.KV_HEADS, tl.program_id(0) % spec.KV_HEADS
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
    first, first_full, end_full, end = block_ranges(
        first_row, end_row, first_unmasked, end_unmasked, spec.BLOCK_M, True
    )
    first_key, _ = visible_keys(seq.seqlen_k - seq.seqlen_q, seq.seqlen_k, sizes, spec)
    # A tile that no row sees is neither read nor, in a cache, written: its pages may be unmapped.
    end_key = tl.where(first_row < end_row, seq.seqlen_k, 0)
    kv = view_kv(operands, sizes, seq_idx, seq.k_start, kv_head, first_key, end_key)
    dtype: tl.constexpr = operands.q[0].dtype.element_ty
    k, v = load_kv(kv, load_page_ids(kv, n_block, spec), n_block, spec, dtype, True)

    tile = KeyTile(k, v, n_block, kv_head, seq)
    grads = (tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32))
    grads = accumulate_dk_dv(grads, tile, inputs, operands, sizes, first, first_full, spec, True)
    grads = accumulate_dk_dv(
        grads, tile, inputs, operands, sizes, first_full, end_full, spec, MASKED=False
    )
    dk, dv = accumulate_dk_dv(grads, tile, inputs, operands, sizes, end_full, end, spec, True)

    page_table = kv.page_table
    if spec.PAGE_SIZE == 0:
        end_key = seq.seqlen_k
    else:
        page_table = (grad_table + seq_idx.to(tl.int64) * grad_table_stride, 1)
    targets = KvView(
        select_head(grad_k, seq.k_start, kv_head), select_head(grad_v, seq.k_start, kv_head),
        page_table, kv.last_page, first_key, end_key,
    )
    write_grad(targets.k, targets, n_block, dk * operands.scale, spec, spec.HEAD_DIM)
    write_grad(targets.v, targets, n_block, dv, spec, spec.HEAD_DIM_V)
