"""Finishes the gradients of q and k: the sum over a key head's value heads, and the norm's part."""

import triton
import triton.language as tl

from fusedops.recurrent.kernels.delta.operands import (
    Inputs,
    Outputs,
    Rows,
    Spec,
    load_tile,
    norm_factor,
    store_tile,
    sum_of_squares,
)
from fusedops.recurrent.kernels.sequences import load_span


@triton.jit
def _finish(
    source: tl.tuple, by_value_head: tl.tensor, grad: tl.tensor, rows: Rows, key_head: tl.tensor,
    spec: Spec,
) -> None:
    GROUP: tl.constexpr = spec.HEADS // spec.KEY_HEADS
    features = tl.arange(0, spec.PADDED_K)
    parts = (by_value_head, spec.HEADS * spec.KEY_DIM, spec.KEY_DIM)
    total = tl.zeros((rows.offsets.shape[0], spec.PADDED_K), tl.float32)
    x = load_tile(source, rows, key_head, features, spec.KEY_DIM)  # [BLOCK_TOKENS, PADDED_K]
    for member in range(GROUP):
        total += load_tile(parts, rows, key_head * GROUP + member, features, spec.KEY_DIM)
    if spec.NORMALIZE:
        unit = x * norm_factor(sum_of_squares(x, 1), spec)[:, None]
        total -= unit * tl.sum(total * unit, axis=1)[:, None]
    store_tile(grad, total, rows, key_head, features, spec.KEY_HEADS, spec.KEY_DIM)


@triton.jit(do_not_specialize=["batch", "num_tokens"])
def delta_key_grad_kernel(
    inputs: Inputs, cu_seqlens: tl.tuple, grads: Outputs, grad_q: tl.tensor, grad_k: tl.tensor,
    batch: tl.tensor, num_tokens: tl.tensor, spec: Spec, BLOCK_TOKENS: tl.constexpr,
) -> None:
    tile, key_head = tl.program_id(0) // spec.KEY_HEADS, tl.program_id(0) % spec.KEY_HEADS
    first, offsets = tile * BLOCK_TOKENS, tl.arange(0, BLOCK_TOKENS)
    padding = load_span(cu_seqlens, batch, batch, num_tokens)
    rows = Rows(first, offsets, first + offsets < padding.start, first + offsets < num_tokens)
    _finish(inputs.q, grads.q, grad_q, rows, key_head, spec)
    _finish(inputs.k, grads.k, grad_k, rows, key_head, spec)
