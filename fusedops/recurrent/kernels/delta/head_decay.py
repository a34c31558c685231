"""The work within a chunk when a head has one decay: preparing it, and its inputs' gradients."""


import triton
import triton.language as tl

from fusedops.recurrent.kernels.delta.chunk_grads import (
    state_products,
    stream_values,
    value_products,
)
from fusedops.recurrent.kernels.delta.inverse import store_inverse, store_scores
from fusedops.recurrent.kernels.delta.operands import (
    COARSE_G,
    ERASE_KEY,
    FINE_G,
    K_NORM,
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
    dot,
    exp,
    factor_row,
    finite_g,
    key_head_of,
    load_factor,
    load_scalars,
    load_tile,
    norm_factor,
    rows_of,
    store_scalars,
    store_tile,
    sum_of_squares,
    sum_rows,
)
from fusedops.recurrent.kernels.sequences import find_span


@triton.jit
def _store_factors(
    inputs: Inputs, prepared: Prepared, rows: Rows, head: tl.tensor, block: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, spec: Spec,
) -> None:
    g = finite_g(load_scalars(inputs.g, rows, head))  # all [CHUNK]
    beta = load_scalars(inputs.beta, rows, head)
    # Multiples of 1/256 add up exactly in fp32. One plain running sum would lose the weak decays
    # that follow a strong one.
    coarse = tl.floor(g * 256.0 + 0.5) * (1.0 / 256.0)
    fine = g - coarse
    coarse_total, fine_total = tl.sum(coarse), tl.sum(fine)
    coarse, fine = tl.cumsum(coarse, 0), tl.cumsum(fine, 0)
    from_start = exp(coarse + fine, spec)
    to_end = exp((coarse_total - coarse) + (fine_total - fine), spec)
    tl.store(factor_row(prepared.factors, block, QUERY, spec), q_norm * from_start)
    tl.store(factor_row(prepared.factors, block, READ_KEY, spec), k_norm * from_start)
    tl.store(factor_row(prepared.factors, block, WRITE_KEY, spec), k_norm * to_end)
    tl.store(factor_row(prepared.factors, block, ERASE_KEY, spec), k_norm * from_start * beta)
    tl.store(factor_row(prepared.factors, block, Q_NORM, spec), q_norm)
    tl.store(factor_row(prepared.factors, block, K_NORM, spec), k_norm)
    tl.store(factor_row(prepared.factors, block, COARSE_G, spec), coarse)
    tl.store(factor_row(prepared.factors, block, FINE_G, spec), fine)
    tl.store(prepared.decay + block, exp(coarse_total + fine_total, spec))


@triton.jit
def _pair_decays(factors: tl.tensor, block: tl.tensor, spec: Spec) -> tl.tensor:
    """[CHUNK, CHUNK]: the decay from token j to token i. Above the diagonal it may be infinite."""
    coarse = load_factor(factors, block, COARSE_G, spec)
    fine = load_factor(factors, block, FINE_G, spec)
    return exp((coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :]), spec)


@triton.jit
def _with_norms(
    qk: tl.tensor, kk: tl.tensor, factors: tl.tensor, block: tl.tensor, spec: Spec
) -> tl.tuple:
    """Multiply two [CHUNK, CHUNK] tiles by the norms of Q K^T and of K K^T."""
    q_norm = load_factor(factors, block, Q_NORM, spec)
    k_norm = load_factor(factors, block, K_NORM, spec)
    return qk * k_norm[None, :] * q_norm[:, None], kk * k_norm[None, :] * k_norm[:, None]


@triton.jit
def _key_products(
    inputs: Inputs, rows: Rows, key_head: tl.tensor, spec: Spec, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Q K^T and K K^T, and each q's and k's sum of squares."""
    qk = tl.zeros((spec.CHUNK, spec.CHUNK), tl.float32)
    kk = tl.zeros((spec.CHUNK, spec.CHUNK), tl.float32)
    q_squares, k_squares = tl.zeros((spec.CHUNK,), tl.float32), tl.zeros((spec.CHUNK,), tl.float32)
    for first_feature in range(0, spec.KEY_DIM, BLOCK_K):
        features = first_feature + tl.arange(0, BLOCK_K)
        q = load_tile(inputs.q, rows, key_head, features, spec.KEY_DIM)  # [CHUNK, BLOCK_K]
        k = load_tile(inputs.k, rows, key_head, features, spec.KEY_DIM)
        q_squares += sum_of_squares(q, 1)
        k_squares += sum_of_squares(k, 1)
        qk, kk = dot(q, k.T, spec, qk), dot(k, k.T, spec, kk)
    return qk, kk, q_squares, k_squares


@triton.jit(do_not_specialize=["batch", "num_tokens", "for_backward"])
def delta_prepare_kernel(
    inputs: Inputs, cu_seqlens: tl.tuple, prepared: Prepared,
    batch: tl.tensor, num_tokens: tl.tensor, scale: tl.tensor, for_backward: tl.tensor, spec: Spec,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program takes one chunk of one key head, whose value heads share its products."""
    chunk, key_head = tl.program_id(0) // spec.KEY_HEADS, tl.program_id(0) % spec.KEY_HEADS
    span, first = find_span(cu_seqlens, chunk, batch, num_tokens, spec.CHUNK)
    if first >= span.length:
        return
    rows, first_block = rows_of(span, first, spec), chunk.to(tl.int64) * spec.HEADS
    qk, kk, q_squares, k_squares = _key_products(inputs, rows, key_head, spec, BLOCK_K)
    q_norm, k_norm = norm_factor(q_squares, spec) * scale, norm_factor(k_squares, spec)  # [CHUNK]

    GROUP: tl.constexpr = spec.HEADS // spec.KEY_HEADS
    for head in range(key_head * GROUP, (key_head + 1) * GROUP):
        _store_factors(inputs, prepared, rows, head, first_block + head, q_norm, k_norm, spec)
    # Loading the factors again is the cheapest way to get them as both rows and columns.
    tl.debug_barrier()
    qk, kk = _with_norms(qk, kk, prepared.factors, first_block + key_head * GROUP, spec)
    i, j = rows.offsets[:, None], rows.offsets[None, :]
    for head in tl.range(key_head * GROUP, (key_head + 1) * GROUP, disable_licm=True):
        block, beta = first_block + head, load_scalars(inputs.beta, rows, head)
        lower = tl.where(j < i, kk * _pair_decays(prepared.factors, block, spec), 0.0)
        parts = store_inverse(prepared, block, lower, beta, for_backward, spec)
        # Kept through the inversion, the decays would spill.
        scores = tl.where(j <= i, qk * _pair_decays(prepared.factors, block, spec), 0.0)
        store_scores(prepared, block, scores, parts, spec)


@triton.jit(do_not_specialize=["batch", "num_tokens"])
def delta_chunk_grad_kernel(
    inputs: Inputs, grad_out: tl.tuple, cu_seqlens: tl.tuple, prepared: Prepared,
    scanned: Scanned, grads: Outputs, batch: tl.tensor, num_tokens: tl.tensor,
    spec: Spec, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """A program takes one chunk of one value head."""
    chunk, head = tl.program_id(0) // spec.HEADS, tl.program_id(0) % spec.HEADS
    span, first = find_span(cu_seqlens, chunk, batch, num_tokens, spec.CHUNK)
    if first >= span.length:
        return
    block, key_head = tl.program_id(0).to(tl.int64), key_head_of(head, spec)
    rows, factors = rows_of(span, first, spec), prepared.factors
    i, j = rows.offsets[:, None], rows.offsets[None, :]
    dtype: tl.constexpr = grads.v.dtype.element_ty
    grad_beta, overlap = stream_values(inputs, scanned, grads, rows, head, block, spec, BLOCK_V)
    through_decay = tl.load(prepared.decay + block) * tl.sum(overlap)

    # Through the products of two tokens, P and A. All these tiles are [CHUNK, CHUNK].
    grad_p, grad_a = value_products(grad_out, scanned, rows, head, block, spec, BLOCK_V, STAGES)
    decays = _pair_decays(factors, block, spec)
    for_p, for_a = _with_norms(decays, decays, factors, block, spec)
    grad_qk, grad_kk = grad_p * tl.where(j <= i, for_p, 0.0), grad_a * tl.where(j < i, for_a, 0.0)
    qk, kk, _, _ = _key_products(inputs, rows, key_head, spec, BLOCK_K)
    through_a = tl.sum(grad_kk * kk, axis=1)
    grad_kk *= load_scalars(inputs.beta, rows, head)[:, None]
    # g[t] is in the decay of each pair j < t <= i.
    from_here_on = (j >= i).to(tl.float32 if spec.IS_FP32 else tl.bfloat16)
    pairs = sum_rows(from_here_on, grad_qk * qk + grad_kk * kk)
    through_pairs = tl.sum(tl.where(j < i, pairs, 0.0), axis=1)
    grad_qk, grad_kk = grad_qk.to(dtype), grad_kk.to(dtype)

    # Through the state. Each `along` is a gradient's component along its own q or k, [CHUNK].
    identity = tl.where(i == j, 1.0, 0.0).to(dtype)
    along_q = tl.zeros((spec.CHUNK,), tl.float32)
    along_read, along_write = along_q, along_q
    for first_feature in range(0, spec.KEY_DIM, BLOCK_K):
        keys = first_feature + tl.arange(0, BLOCK_K)
        grad_q, grad_read, grad_write = state_products(  # [CHUNK, BLOCK_K]
            grad_out, scanned, rows, head, block, keys, spec, BLOCK_V, STAGES
        )
        q = load_tile(inputs.q, rows, key_head, keys, spec.KEY_DIM)
        k = load_tile(inputs.k, rows, key_head, keys, spec.KEY_DIM)
        grad_q *= load_factor(factors, block, QUERY, spec)[:, None]
        grad_write *= load_factor(factors, block, WRITE_KEY, spec)[:, None]
        # A product with the identity is the cheapest way into the accumulators' layout.
        wide_k = dot(identity, k, spec)
        along_read += tl.sum(grad_read * wide_k, axis=1)
        along_write += tl.sum(grad_write * wide_k, axis=1)
        grad_k = grad_write - grad_read * load_factor(factors, block, ERASE_KEY, spec)[:, None]
        along_q += tl.sum(grad_q * dot(identity, q, spec), axis=1)
        grad_q = dot(grad_qk, k, spec, grad_q)
        store_tile(grads.q, grad_q, rows, head, keys, spec.HEADS, spec.KEY_DIM)
        grad_k = dot(grad_qk.T, q, spec, grad_k)
        grad_k = dot(grad_kk.T, k, spec, dot(grad_kk, k, spec, grad_k))
        store_tile(grads.k, grad_k, rows, head, keys, spec.HEADS, spec.KEY_DIM)

    # g[t] decays what earlier tokens wrote, and what this and later tokens read.
    reads = along_q - along_read * load_factor(factors, block, ERASE_KEY, spec)
    through_state = tl.sum(tl.where(j < i, along_write[None, :], reads[None, :]), axis=1)
    store_scalars(grads.g, through_pairs + through_state + through_decay, rows, head, spec)
    grad_beta += through_a - along_read * load_factor(factors, block, READ_KEY, spec)
    store_scalars(grads.beta, grad_beta, rows, head, spec)
