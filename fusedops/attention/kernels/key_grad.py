"""The keys' and values' gradients: a program holds a tile of them while the queries stream past."""

import triton
import triton.language as tl

from fusedops.attention.kernels.keys import (
    Keys,
    head_of_cache,
    keys_of,
    load_tiles,
    look_up_pages,
    tile_mask,
    tile_pointers,
    tile_spans,
)
from fusedops.attention.kernels.operands import Operands, Rows, Sizes, Spec, flat_rows, load_heads
from fusedops.attention.kernels.scores import recomputed_weights, scores_of, scoring_of
from fusedops.attention.kernels.sequences import (
    Sequence,
    find_tile,
    load_sequence,
    rows_of,
    visible_keys,
)


@triton.jit
def add_rows(
    sums: tl.tuple, data: tl.tuple, operands: Operands, sizes: Sizes,
    sequence: Sequence, first_tile: tl.tensor, end_tile: tl.tensor, spec: Spec,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Everything is transposed, to [keys, rows], so that no product needs a transposed result."""
    grad_k, grad_v = sums
    k, v, key_tile, kv_head, row_data = data
    grad_out, shifts, baselines = row_data
    for tile in range(first_tile, end_tile):
        rows = rows_of(sequence, tile * spec.BLOCK_ROWS, kv_head, spec)
        if not MASKED:
            everyone = tl.full((spec.BLOCK_ROWS,), True, tl.int1)
            rows = Rows(rows.tokens, rows.heads, rows.positions, rows.sequences, everyone)
        scoring = scoring_of(operands, sizes, rows, kv_head, sequence.len_k, spec)
        q = load_heads(operands.q, rows, spec.HEAD_DIM, spec.BLOCK_HEAD)
        grads = load_heads(grad_out, rows, spec.VALUE_DIM, spec.BLOCK_VALUE)
        shift = tl.load(shifts + flat_rows(rows, spec), rows.is_real, other=0.0)
        baseline = tl.load(baselines + flat_rows(rows, spec), rows.is_real, other=0.0)

        products = tl.dot(k, tl.trans(q), input_precision=spec.PRECISION)
        grad_weights = tl.dot(v, tl.trans(grads), input_precision=spec.PRECISION)
        scores, derivative = scores_of(products, operands, scoring, key_tile, spec, 0, MASKED)
        weights = recomputed_weights(scores, shift[None, :], scoring, spec, q.dtype)
        if MASKED:
            weights = tl.where(rows.is_real[None, :], weights, 0.0)
        grad_scores = weights * (grad_weights - baseline[None, :]) * derivative
        grad_v = tl.dot(weights.to(q.dtype), grads, grad_v, input_precision=spec.PRECISION)
        grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k, input_precision=spec.PRECISION)
    return grad_k, grad_v


@triton.jit
def rows_that_see(key: tl.tensor, sequence: Sequence, sizes: Sizes, spec: Spec) -> tl.tuple:
    """The first row that sees a key, and the one after the last."""
    query = key - (sequence.len_k - sequence.len_q)
    first = tl.where(sizes.right < 0, 0, query - sizes.right)
    end = sequence.len_q
    if spec.HAS_LEFT:
        end = tl.minimum(query + sizes.left + 1, end)
    first = tl.minimum(tl.maximum(first, 0), sequence.len_q)
    return first * spec.GROUP, tl.maximum(end, 0) * spec.GROUP


@triton.jit
def write_tile(
    cache: tl.tuple, targets: Keys, tile: tl.tensor, grads: tl.tensor, spec: Spec,
    SIZE: tl.constexpr,
) -> None:
    pages = look_up_pages(targets, tile, spec)
    pointers = tile_pointers(cache, targets, pages, tile, spec, grads.shape[1])
    if spec.PAGE_SIZE == 0:
        # Keys behind every window are written too, as zeros.
        everything = Keys(targets.k, targets.v, targets.table, targets.last_page, 0, targets.end)
        tl.store(pointers, grads, tile_mask(everything, tile, spec, SIZE, grads.shape[1], True))
    else:
        # Sequences may share a page.
        mask = tile_mask(targets, tile, spec, SIZE, grads.shape[1], True)
        tl.atomic_add(pointers, grads, mask, sem="relaxed")


@triton.jit(
    do_not_specialize=[*Sizes._fields, "grad_table_stride", "first_sequence", "num_sequences"]
)
def attention_key_grad_kernel(
    grad_k: tl.tuple, grad_v: tl.tuple, grad_table: tl.tensor, row_data: tl.tuple,
    operands: Operands, spec: Spec,
    grad_table_stride: tl.tensor, first_sequence: tl.tensor, num_sequences: tl.tensor,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, left: tl.tensor, right: tl.tensor,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, left, right)
    # First tiles first: under a causal mask they are the heaviest.
    index, kv_head = tl.program_id(0) // spec.KV_HEADS, tl.program_id(0) % spec.KV_HEADS
    if spec.PAGE_SIZE == 0:
        number, start = find_tile(operands.key_lengths, batch, max_keys, index, 1, spec.BLOCK_KEYS)
        tile = start // spec.BLOCK_KEYS
    else:
        number, tile = first_sequence + index % num_sequences, index // num_sequences
        start = tile * spec.BLOCK_KEYS
    sequence = load_sequence(operands, sizes, number)
    if start >= sequence.len_k:
        return

    first_row, end_common = rows_that_see(start, sequence, sizes, spec)
    last_key = tl.minimum(start + spec.BLOCK_KEYS, sequence.len_k) - 1
    first_common, end_row = rows_that_see(last_key, sequence, sizes, spec)
    end_row = tl.where(number < batch, end_row, 0)
    first, first_whole, end_whole, end = tile_spans(
        first_row, end_row, first_common, end_common, spec.BLOCK_ROWS, True
    )
    first_key, _ = visible_keys(sequence.len_k - sequence.len_q, sequence.len_k, sizes, spec)
    # A tile that no row sees is neither read nor, in a cache, written: its pages may be unmapped.
    end_key = tl.where(first_row < end_row, sequence.len_k, 0)
    keys = keys_of(operands, sizes, number, sequence.k_start, kv_head, first_key, end_key)
    dtype: tl.constexpr = operands.q[0].dtype.element_ty
    k, v = load_tiles(keys, look_up_pages(keys, tile, spec), tile, spec, dtype, True)

    data = (k, v, tile, kv_head, row_data)
    sums = (tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32))
    sums = add_rows(sums, data, operands, sizes, sequence, first, first_whole, spec, True)
    sums = add_rows(sums, data, operands, sizes, sequence, first_whole, end_whole, spec, False)
    sums = add_rows(sums, data, operands, sizes, sequence, end_whole, end, spec, True)

    table = keys.table
    if spec.PAGE_SIZE == 0:
        end_key = sequence.len_k
    else:
        table = (grad_table + number.to(tl.int64) * grad_table_stride, 1)
    targets = Keys(
        head_of_cache(grad_k, sequence.k_start, kv_head),
        head_of_cache(grad_v, sequence.k_start, kv_head),
        table, keys.last_page, first_key, end_key,
    )
    write_tile(targets.k, targets, tile, sums[0] * operands.scale, spec, spec.HEAD_DIM)
    write_tile(targets.v, targets, tile, sums[1], spec, spec.VALUE_DIM)
