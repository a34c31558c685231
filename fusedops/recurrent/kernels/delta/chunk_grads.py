"""The products that a chunk's gradients need with either kind of decay.

On Hopper, Triton's pipeliner gives one buffer too few to a tile that feeds both a wgmma and other
arithmetic (its issue 6691). So each pipelined loop here has products or arithmetic, never both.
"""

import triton
import triton.language as tl

from fusedops.recurrent.kernels.delta.operands import (
    Inputs,
    Outputs,
    Rows,
    Scanned,
    Spec,
    block_tile,
    chunk_tile,
    dot,
    load_scalars,
    load_tile,
    store_tile,
)


@triton.jit
def stream_values(
    inputs: Inputs, scanned: Scanned, grads: Outputs, rows: Rows, head: tl.tensor,
    block: tl.tensor, spec: Spec, BLOCK_V: tl.constexpr,
) -> tl.tuple:
    """Store v's gradient. Return beta's through v, and the sum of S * dS by key feature."""
    beta, keys = load_scalars(inputs.beta, rows, head), tl.arange(0, spec.PADDED_K)
    grad_beta = tl.zeros((spec.CHUNK, BLOCK_V), tl.float32)
    overlap = tl.zeros((spec.PADDED_K,), tl.float32)
    for first_feature in range(0, spec.VALUE_DIM, BLOCK_V):
        features = first_feature + tl.arange(0, BLOCK_V)
        v = load_tile(inputs.v, rows, head, features, spec.VALUE_DIM)  # [CHUNK, BLOCK_V]
        y = tl.load(chunk_tile(scanned.grad_updates, block, features, spec.PADDED_V, spec))
        state = _load_state(scanned.states, block, features, keys, spec).to(tl.float32)
        grad_state = _load_state(scanned.grad_states, block, features, keys, spec).to(tl.float32)
        if scanned.HAS_LOW_PARTS:
            state += _load_state(scanned.low_states, block, features, keys, spec)
            grad_state += _load_state(scanned.low_grad_states, block, features, keys, spec)
        overlap += tl.sum(state * grad_state, axis=0)
        grad_beta += y.to(tl.float32) * v
        store_tile(grads.v, y * beta[:, None], rows, head, features, spec.HEADS, spec.VALUE_DIM)
    return tl.sum(grad_beta, axis=1), overlap


@triton.jit
def value_products(
    grad_out: tl.tuple, scanned: Scanned, rows: Rows, head: tl.tensor, block: tl.tensor,
    spec: Spec, BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tuple:
    """The gradients of P and A, [CHUNK, CHUNK], not yet masked to their triangles."""
    grad_p = tl.zeros((spec.CHUNK, spec.CHUNK), tl.float32)
    minus_grad_a = tl.zeros((spec.CHUNK, spec.CHUNK), tl.float32)
    for first_feature in tl.range(0, spec.VALUE_DIM, BLOCK_V, num_stages=STAGES):
        features = first_feature + tl.arange(0, BLOCK_V)
        grad_o, u, y = _load_values(grad_out, scanned, rows, head, block, features, spec)
        grad_p = dot(grad_o, u.T, spec, grad_p)
        minus_grad_a = dot(y, u.T, spec, minus_grad_a)
    return grad_p, minus_grad_a * -1.0


@triton.jit
def state_products(
    grad_out: tl.tuple, scanned: Scanned, rows: Rows, head: tl.tensor, block: tl.tensor,
    keys: tl.tensor, spec: Spec, BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tuple:
    """dO S^T, Y S^T and U dS^T, each [CHUNK, keys]."""
    grad_q = tl.zeros((spec.CHUNK, keys.shape[0]), tl.float32)
    grad_read, grad_write = grad_q, grad_q
    for is_low in tl.static_range(1 + scanned.HAS_LOW_PARTS):
        states = scanned.low_states if is_low else scanned.states
        grad_states = scanned.low_grad_states if is_low else scanned.grad_states
        for first_feature in tl.range(0, spec.VALUE_DIM, BLOCK_V, num_stages=STAGES):
            features = first_feature + tl.arange(0, BLOCK_V)
            grad_o, u, y = _load_values(grad_out, scanned, rows, head, block, features, spec)
            state = _load_state(states, block, features, keys, spec)
            grad_state = _load_state(grad_states, block, features, keys, spec)
            grad_q = dot(grad_o, state, spec, grad_q)
            grad_read = dot(y, state, spec, grad_read)
            grad_write = dot(u, grad_state, spec, grad_write)
    if scanned.HAS_LOW_PARTS:
        for first_feature in tl.range(0, spec.VALUE_DIM, BLOCK_V, num_stages=STAGES):
            features = first_feature + tl.arange(0, BLOCK_V)
            u = tl.load(chunk_tile(scanned.low_updates, block, features, spec.PADDED_V, spec))
            grad_state = _load_state(scanned.grad_states, block, features, keys, spec)
            grad_write = dot(u, grad_state, spec, grad_write)
    return grad_q, grad_read, grad_write


@triton.jit
def _load_values(
    grad_out: tl.tuple, scanned: Scanned, rows: Rows, head: tl.tensor, block: tl.tensor,
    features: tl.tensor, spec: Spec,
) -> tl.tuple:
    """dO, U and Y, each [CHUNK, features]."""
    return (
        load_tile(grad_out, rows, head, features, spec.VALUE_DIM),
        tl.load(chunk_tile(scanned.updates, block, features, spec.PADDED_V, spec)),
        tl.load(chunk_tile(scanned.grad_updates, block, features, spec.PADDED_V, spec)),
    )


@triton.jit
def _load_state(
    states: tl.tensor, block: tl.tensor, features: tl.tensor, keys: tl.tensor, spec: Spec
) -> tl.tensor:
    """[features, keys] of S or dS."""
    return tl.load(block_tile(states, block, features, keys, spec.PADDED_V, spec.PADDED_K))
