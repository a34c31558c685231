"""The work within a chunk when each key channel has its own decay, as in Kimi Delta Attention.

The decay between two tokens now sits inside their dot product. To use tensor cores it must split
into a factor for each token, and both are at most 1 only if it splits at a point between them.
So the chunk is halved again and again. Each pair of tokens is parted by exactly one cut, and for
each size of the halves, one product serves all the pairs that those cuts part.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.recurrent.kernels.delta.chunk_grads import (
    state_products,
    stream_values,
    value_products,
)
from fusedops.recurrent.kernels.delta.inverse import (
    are_in_sibling_blocks,
    store_inverse,
    store_scores,
)
from fusedops.recurrent.kernels.delta.operands import (
    ERASE_KEY,
    K_NORM,
    NUM_TILES,
    Q_NORM,
    QUERY,
    READ_KEY,
    WRITE_KEY,
    Inputs,
    Outputs,
    Prepared,
    Rows,
    Scanned,
    Spec,
    chunk_tile,
    dot,
    exp,
    factor_row,
    finite_g,
    key_head_of,
    load_factor,
    load_scalars,
    load_square,
    load_tile,
    norm_factor,
    rows_of,
    store_scalars,
    store_square,
    store_tile,
    sum_of_squares,
    sum_rows,
)
from fusedops.recurrent.kernels.sequences import find_span
from fusedops.runtime.launch import launch

# The patterns, each [CHUNK, CHUNK] of 0 and 1. The last two repeat for each level.
_FROM_START, _TO_END, _TO_CUT, _PARTED = (tl.constexpr(index) for index in range(4))


def make_patterns(like: Tensor, spec: Spec) -> Tensor:
    """Building these in the kernels' loops would take more instructions than all the rest."""
    dtype = torch.float32 if like.dtype == torch.float32 else torch.bfloat16
    patterns = like.new_empty(2 + 2 * spec.LEVELS.value, spec.CHUNK.value**2, dtype=dtype)
    launch(delta_patterns_kernel, (len(patterns),), patterns, CHUNK=spec.CHUNK.value)
    return patterns


@triton.jit
def delta_patterns_kernel(patterns: tl.tensor, CHUNK: tl.constexpr) -> None:
    """Row i selects the tokens whose decay acts between token i and the chunk's start, its end or
    the nearest cut; or else the earlier tokens that this cut parts it from.
    """
    index = tl.program_id(0)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    if index < _TO_CUT:
        pattern = (j <= i) == (index == _FROM_START)
    else:
        size = 1 << (index - _TO_CUT) // 2  # of the halves
        to_cut = ((i ^ j) < size) & ((j <= i) == ((i & size) != 0))
        pattern = tl.where(index % 2 == 0, to_cut, are_in_sibling_blocks(i, j, size) & (j < i))
    tl.store(patterns + (index * CHUNK + i) * CHUNK + j, tl.where(pattern, 1.0, 0.0))


@triton.jit
def _store_norms(
    source: tl.tuple, pointers: tl.tensor, rows: Rows, head: tl.tensor, scale: tl.tensor, spec: Spec
) -> None:
    x = load_tile(source, rows, key_head_of(head, spec), tl.arange(0, spec.PADDED_K), spec.KEY_DIM)
    tl.store(pointers, norm_factor(sum_of_squares(x, 1), spec) * scale)


@triton.jit
def _load_channels(
    inputs: Inputs, factors: tl.tensor, rows: Rows, head: tl.tensor, block: tl.tensor,
    features: tl.tensor, spec: Spec,
) -> tl.tuple:
    """The normalised and scaled q and k, and g, as fp32 [CHUNK, features]."""
    key_head = key_head_of(head, spec)
    q = load_tile(inputs.q, rows, key_head, features, spec.KEY_DIM)
    k = load_tile(inputs.k, rows, key_head, features, spec.KEY_DIM)
    return (
        q * load_factor(factors, block, Q_NORM, spec)[:, None],
        k * load_factor(factors, block, K_NORM, spec)[:, None],
        finite_g(load_tile(inputs.g, rows, head, features, spec.KEY_DIM)),
    )


@triton.jit(do_not_specialize=["batch", "num_tokens", "for_backward"])
def delta_channel_prepare_kernel(
    inputs: Inputs, cu_seqlens: tl.tuple, prepared: Prepared, patterns: tl.tensor,
    batch: tl.tensor, num_tokens: tl.tensor, scale: tl.tensor, for_backward: tl.tensor, spec: Spec,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program takes one chunk of one value head."""
    chunk, head = tl.program_id(0) // spec.HEADS, tl.program_id(0) % spec.HEADS
    span, first = find_span(cu_seqlens, chunk, batch, num_tokens, spec.CHUNK)
    if first >= span.length:
        return
    block, rows = tl.program_id(0).to(tl.int64), rows_of(span, first, spec)
    positions = tl.arange(0, spec.CHUNK)
    i, j = positions[:, None], positions[None, :]
    dtype: tl.constexpr = prepared.tiles.dtype.element_ty
    beta = load_scalars(inputs.beta, rows, head)  # [CHUNK]
    factors = prepared.factors
    tl.store(factor_row(factors, block, ERASE_KEY, spec), beta)
    _store_norms(inputs.q, factor_row(factors, block, Q_NORM, spec), rows, head, scale, spec)
    _store_norms(inputs.k, factor_row(factors, block, K_NORM, spec), rows, head, 1.0, spec)
    tl.debug_barrier()

    qk = tl.zeros((spec.CHUNK, spec.CHUNK), tl.float32)
    kk = tl.zeros((spec.CHUNK, spec.CHUNK), tl.float32)
    for first_feature in range(0, spec.PADDED_K, BLOCK_K):
        features = first_feature + tl.arange(0, BLOCK_K)  # the tiles below are [CHUNK, BLOCK_K]
        q, k, g = _load_channels(inputs, factors, rows, head, block, features, spec)
        from_start = exp(sum_rows(load_square(patterns, _FROM_START, spec), g), spec)
        to_end = exp(sum_rows(load_square(patterns, _TO_END, spec), g), spec)
        tiles = chunk_tile(prepared.tiles, block * NUM_TILES, features, spec.PADDED_K, spec)
        TILE: tl.constexpr = spec.CHUNK * spec.PADDED_K
        tl.store(tiles + QUERY * TILE, q * from_start)
        tl.store(tiles + READ_KEY * TILE, k * from_start)
        tl.store(tiles + WRITE_KEY * TILE, k * to_end)
        tl.store(prepared.decay + block * spec.PADDED_K + features, exp(tl.sum(g, axis=0), spec))

        qk += tl.where(i == j, tl.sum(q * k, axis=1)[:, None], 0.0)
        for level in range(spec.LEVELS):
            to_cut = exp(sum_rows(load_square(patterns, _TO_CUT + 2 * level, spec), g), spec)
            k_at_cut = (k * to_cut).to(dtype)
            is_parted = are_in_sibling_blocks(i, j, 1 << level)
            qk += tl.where(is_parted, dot(q * to_cut, k_at_cut.T, spec), 0.0)
            kk += tl.where(is_parted, dot(k_at_cut, k_at_cut.T, spec), 0.0)

    parts = store_inverse(prepared, block, tl.where(j < i, kk, 0.0), beta, for_backward, spec)
    store_scores(prepared, block, tl.where(j <= i, qk, 0.0), parts, spec)


@triton.jit(do_not_specialize=["batch", "num_tokens"])
def delta_channel_chunk_grad_kernel(
    inputs: Inputs, grad_out: tl.tuple, cu_seqlens: tl.tuple, prepared: Prepared,
    patterns: tl.tensor, scanned: Scanned, grads: Outputs, batch: tl.tensor,
    num_tokens: tl.tensor, spec: Spec,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """A program takes one chunk of one value head."""
    chunk, head = tl.program_id(0) // spec.HEADS, tl.program_id(0) % spec.HEADS
    span, first = find_span(cu_seqlens, chunk, batch, num_tokens, spec.CHUNK)
    if first >= span.length:
        return
    block, rows = tl.program_id(0).to(tl.int64), rows_of(span, first, spec)
    i, j = tl.arange(0, spec.CHUNK)[:, None], tl.arange(0, spec.CHUNK)[None, :]
    dtype: tl.constexpr = grads.v.dtype.element_ty
    factors, beta = prepared.factors, load_scalars(inputs.beta, rows, head)
    grad_beta, overlap = stream_values(inputs, scanned, grads, rows, head, block, spec, BLOCK_V)
    overlap *= tl.load(prepared.decay + block * spec.PADDED_K + tl.arange(0, spec.PADDED_K))
    grad_p, grad_a = value_products(grad_out, scanned, rows, head, block, spec, BLOCK_V, STAGES)
    grad_own_score = tl.sum(tl.where(i == j, grad_p, 0.0), axis=1)[:, None]
    # They wait in P's and M's memory, which is free by now, as the registers are all needed.
    store_square(prepared.scores, block, grad_p, spec)
    store_square(prepared.mixing, block, grad_a, spec)
    tl.debug_barrier()

    for first_feature in tl.range(0, spec.KEY_DIM, BLOCK_K, disable_licm=True):
        # Through the state. All these tiles are [CHUNK, BLOCK_K].
        features = first_feature + tl.arange(0, BLOCK_K)
        grad_q, grad_read, grad_write = state_products(
            grad_out, scanned, rows, head, block, features, spec, BLOCK_V, STAGES
        )
        q, k, g = _load_channels(inputs, factors, rows, head, block, features, spec)
        since_start = load_square(patterns, _FROM_START, spec)  # [CHUNK, CHUNK]
        until_end = load_square(patterns, _TO_END, spec)
        from_start = exp(sum_rows(since_start, g), spec)
        grad_q *= from_start
        grad_read *= -from_start
        grad_write *= exp(sum_rows(until_end, g), spec)
        grad_beta += tl.sum(grad_read * k, axis=1)
        grad_read *= beta[:, None]
        # g[t] decays the old state, what earlier tokens wrote, and what this and later tokens read.
        grad_g = tl.gather(overlap, features, 0)[None, :] + sum_rows(until_end.T, grad_write * k)
        grad_g += sum_rows(since_start.T, grad_q * q + grad_read * k)
        grad_q += grad_own_score * k
        grad_k = grad_read + grad_write + grad_own_score * q

        # Through the pairs of tokens, one size of halves at a time.
        for level in tl.range(spec.LEVELS, disable_licm=True):
            until_cut = load_square(patterns, _TO_CUT + 2 * level, spec)  # all [CHUNK, CHUNK]
            is_parted = load_square(patterns, _PARTED + 2 * level, spec).to(dtype)
            grad_qk = load_square(prepared.scores, block, spec) * is_parted
            grad_kk = load_square(prepared.mixing, block, spec) * is_parted
            to_cut = exp(sum_rows(until_cut, g), spec)
            k_at_cut = (k * to_cut).to(dtype)
            as_query = dot(grad_qk, k_at_cut, spec) * to_cut
            as_reader = dot(grad_kk, k_at_cut, spec) * to_cut
            as_writer = dot(grad_qk.T, (q * to_cut).to(dtype), spec)
            as_writer = dot(grad_kk.T, (k * to_cut * beta[:, None]).to(dtype), spec, as_writer)
            as_key = as_reader * beta[:, None] + as_writer * to_cut
            grad_beta += tl.sum(as_reader * k, axis=1)
            grad_q += as_query
            grad_k += as_key
            grad_g += sum_rows(until_cut.T, as_query * q + as_key * k)

        grad_q *= load_factor(factors, block, Q_NORM, spec)[:, None]
        grad_k *= load_factor(factors, block, K_NORM, spec)[:, None]
        store_tile(grads.q, grad_q, rows, head, features, spec.HEADS, spec.KEY_DIM)
        store_tile(grads.k, grad_k, rows, head, features, spec.HEADS, spec.KEY_DIM)
        store_tile(grads.g, grad_g, rows, head, features, spec.HEADS, spec.KEY_DIM)
    store_scalars(grads.beta, grad_beta, rows, head, spec)
