"""The gated delta rule in its chunked form (Yang, Kautz and Hatamizadeh, 2024).

Within a chunk that starts from the state S, let G be the running sum of g, and let the rows of U
be the updates `beta * (v - S^T k)` that the tokens write. Then

    A[i, j] = beta[i] * sum(k[i] * k[j] * exp(G[i] - G[j]))     for j < i
    P[i, j] =   scale * sum(q[i] * k[j] * exp(G[i] - G[j]))     for j <= i
    T = (I + A)^-1,  M = T diag(beta)

    R    = V - (K * exp(G)) S,  U = M R
    out  = (scale * Q * exp(G)) S + (P M) R
    next = exp(G[last]) * S + (K * exp(G[last] - G))^T U

A first kernel prepares M, P M and the decays of all chunks at once. A scan then computes the last
three lines, chunk after chunk, with S in registers.

Backward keeps only the inputs. It prepares the chunks again, and scans in both directions at once
to get each chunk's S and U and their gradients. With those, the chunks are independent again.

When a chunk's keys are alike, as in a run of one token, each update undoes most of those before
it. P U would then be a small sum of large rounded terms, so P M is formed before any rounding.
Backward needs U and its gradient themselves, and takes M and T in two 16-bit parts for them.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fusedops.recurrent.call import DeltaCall, DeltaGrads, Sequences
from fusedops.recurrent.configs import chunk_grad_config, prepare_config, scan_config
from fusedops.recurrent.kernels.delta.channel_decay import (
    delta_channel_chunk_grad_kernel,
    delta_channel_prepare_kernel,
    make_patterns,
)
from fusedops.recurrent.kernels.delta.head_decay import (
    delta_chunk_grad_kernel,
    delta_prepare_kernel,
)
from fusedops.recurrent.kernels.delta.key_grads import delta_key_grad_kernel
from fusedops.recurrent.kernels.delta.operands import (
    NUM_FACTORS,
    NUM_TILES,
    Inputs,
    Outputs,
    Prepared,
    Scanned,
    Spec,
    as_heads,
    inputs_of,
    spec_of,
)
from fusedops.recurrent.kernels.delta.scan import delta_backward_scan_kernel, delta_scan_kernel
from fusedops.recurrent.kernels.sequences import count_tiles
from fusedops.runtime.arguments import strided, strided_or_none
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.sizes import ceil_div

# Left to itself, ptxas may spill in order to fit one more program on an SM. Only the loops
# that ask for it are pipelined: see chunk_grads.py.
_OPTIONS = {"maxnreg": 255, "num_stages": 1}
_KEY_GRAD_VALUES = 2048  # in a program's tile


def gated_delta_rule(call: DeltaCall, sequences: Sequences) -> tuple[Tensor, Tensor]:
    v, spec, inputs = call.v, spec_of(call), inputs_of(call)
    out = v.new_empty(v.shape)
    final_state = v.new_empty(sequences.num_final_states, *call.state_shape, dtype=torch.float32)
    prepared, _ = _prepare(call, inputs, sequences, spec, for_backward=False)
    num_programs, options = _plan_scan(call, sequences, spec)
    launch(
        delta_scan_kernel, (num_programs,),
        inputs, strided(sequences.cu_seqlens), prepared, strided_or_none(sequences.initial_state),
        out, strided(final_state) if sequences.return_state else None,
        sequences.batch, len(v), spec, **options,
    )
    return out, final_state


def gated_delta_rule_backward(
    call: DeltaCall, sequences: Sequences, grad_out: Tensor, grad_state: Tensor | None
) -> DeltaGrads:
    (q, k, v, g, beta), spec, inputs = call[:5], spec_of(call), inputs_of(call)
    cu_seqlens, sizes = strided(sequences.cu_seqlens), (sequences.batch, len(v))
    grad_o, grad_initial_state = as_heads(grad_out), sequences.new_state_grad(v)
    prepared, patterns = _prepare(call, inputs, sequences, spec, for_backward=True)
    blocks, padded_k, padded_v = len(prepared.mixing), spec.PADDED_K.value, spec.PADDED_V.value

    has_states = sequences.initial_state is not None or grad_state is not None
    scanned = _new_scanned(v, blocks, spec, has_states)
    num_programs, options = _plan_scan(call, sequences, spec)
    launch(
        delta_backward_scan_kernel, (2 * num_programs,),
        inputs, grad_o, cu_seqlens, prepared,
        strided_or_none(sequences.initial_state), strided_or_none(grad_state), scanned,
        None if sequences.initial_state is None else strided(grad_initial_state),
        *sizes, spec, **options,
    )

    by_value_head = (v.new_empty(*v.shape[:2], k.shape[2]) for _ in "qk")
    grads = Outputs._make([*by_value_head, *(x.new_empty(x.shape) for x in (v, g, beta))])
    config = chunk_grad_config(call.has_channel_decay, v.dtype, device_facts(v))
    launch(
        delta_channel_chunk_grad_kernel if call.has_channel_decay else delta_chunk_grad_kernel,
        (blocks,),
        inputs, grad_o, cu_seqlens, prepared, *patterns, scanned, grads, *sizes, spec,
        BLOCK_K=min(config.block_k, padded_k), BLOCK_V=min(config.block_v, padded_v),
        STAGES=config.num_stages, num_warps=config.num_warps, **_OPTIONS,
    )
    del prepared, scanned

    grad_q, grad_k = q.new_empty(q.shape), k.new_empty(k.shape)
    block_tokens = _KEY_GRAD_VALUES // padded_k
    launch(
        delta_key_grad_kernel, (ceil_div(len(k), block_tokens) * k.shape[1],),
        inputs, cu_seqlens, grads, grad_q, grad_k, *sizes, spec, BLOCK_TOKENS=block_tokens,
    )
    return DeltaGrads(grad_q, grad_k, grads.v, grads.g, grads.beta, grad_initial_state)


def _prepare(
    call: DeltaCall, inputs: Inputs, sequences: Sequences, spec: Spec, for_backward: bool
) -> tuple[Prepared, list[Tensor]]:
    """The list holds what only the kernels for a decay per channel take."""
    v, chunk, padded_k = call.v, spec.CHUNK.value, spec.PADDED_K.value
    num_chunks = count_tiles(v, sequences.batch, chunk)
    blocks, by_channel = num_chunks * v.shape[1], call.has_channel_decay
    low_blocks = blocks if for_backward and v.dtype != torch.float32 else 0
    prepared = Prepared(
        v.new_empty(blocks, chunk, chunk),
        v.new_empty(blocks, chunk, chunk),
        v.new_empty(blocks if for_backward else 0, chunk, chunk),
        v.new_empty(low_blocks, chunk, chunk),
        v.new_empty(low_blocks, chunk, chunk),
        v.new_empty(blocks, NUM_FACTORS.value, chunk, dtype=torch.float32),
        v.new_empty(blocks, padded_k if by_channel else 1, dtype=torch.float32),
        v.new_empty(blocks if by_channel else 0, NUM_TILES.value, chunk, padded_k),
    )
    patterns = [make_patterns(v, spec)] if by_channel else []
    config = prepare_config(by_channel, v.dtype, device_facts(v))
    launch(
        delta_channel_prepare_kernel if by_channel else delta_prepare_kernel,
        (blocks if by_channel else num_chunks * call.k.shape[1],),
        inputs, strided(sequences.cu_seqlens), prepared, *patterns,
        sequences.batch, len(v), call.query_scale, int(for_backward), spec,
        BLOCK_K=min(config.block_k, padded_k), num_warps=config.num_warps, **_OPTIONS,
    )
    return prepared, patterns


def _new_scanned(v: Tensor, blocks: int, spec: Spec, has_states: bool) -> Scanned:
    """g's gradient is a sum of S * dS. If either begins as the caller's exact fp32, rounding what
    the scans leave would be its largest error. From zeros, both are sums of rounded terms anyway.
    """
    has_low_parts = has_states and v.dtype != torch.float32
    low_blocks = blocks if has_low_parts else 0
    state = spec.PADDED_V.value, spec.PADDED_K.value
    update = spec.CHUNK.value, spec.PADDED_V.value
    high = (v.new_empty(blocks, *shape) for shape in (state, state, update, update))
    low = (v.new_empty(low_blocks, *shape) for shape in (state, state, update))
    return Scanned._make([*high, *low, tl.constexpr(has_low_parts)])


def _plan_scan(call: DeltaCall, sequences: Sequences, spec: Spec) -> tuple[int, dict[str, Any]]:
    """One scan's number of programs, and its launch options."""
    v, padded_v = call.v, spec.PADDED_V.value
    config = scan_config(spec.PADDED_K.value, call.has_channel_decay, v.dtype, device_facts(v))
    block_v = min(config.block_v, padded_v)
    options = {"BLOCK_V": block_v, "STAGES": config.num_stages, "num_warps": config.num_warps}
    return (sequences.batch + 1) * v.shape[1] * (padded_v // block_v), options | _OPTIONS
