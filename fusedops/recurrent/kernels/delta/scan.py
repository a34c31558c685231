"""Carries a sequence's state from chunk to chunk, and its gradient back.

A program holds BLOCK_V value features of one head's state. The state and all that derives from it
are transposed, with the value features as rows. Each product's result is then the left operand of
the next, which wgmma takes from registers, and the right operands come straight from the loads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.recurrent.kernels.delta.operands import (
    ERASE_KEY,
    NUM_TILES,
    QUERY,
    READ_KEY,
    WRITE_KEY,
    Inputs,
    Prepared,
    Rows,
    Scanned,
    Spec,
    block_tile,
    chunk_tile,
    dot,
    key_head_of,
    load_factor,
    load_square,
    load_tile,
    low_part,
    rows_of,
    store_tile,
)
from fusedops.recurrent.kernels.sequences import Span, first_tile, load_span


class Work(NamedTuple):
    span: Span
    head: tl.tensor
    features: tl.tensor  # [BLOCK_V]
    has_state: tl.tensor  # the padding has none


@triton.jit
def _find_work(
    cu_seqlens: tl.tuple, program: tl.tensor, batch: tl.tensor, num_tokens: tl.tensor, spec: Spec,
    BLOCK_V: tl.constexpr,
) -> Work:
    PARTS: tl.constexpr = spec.PADDED_V // BLOCK_V
    span = load_span(cu_seqlens, program // (PARTS * spec.HEADS), batch, num_tokens)
    features = program % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)
    return Work(span, program // PARTS % spec.HEADS, features, span.idx < batch)


@triton.jit
def _state_tile(states: tl.tuple, work: Work, spec: Spec) -> tl.tuple:
    """Pointers to this program's [BLOCK_V, PADDED_K] of a [B, Hv, Dk, Dv], and their mask."""
    pointer, batch_stride, head_stride, key_stride, value_stride = states
    keys, values = tl.arange(0, spec.PADDED_K)[None, :], work.features[:, None]
    pointer += work.span.idx.to(tl.int64) * batch_stride + work.head.to(tl.int64) * head_stride
    pointers = pointer + keys.to(tl.int64) * key_stride + values.to(tl.int64) * value_stride
    return pointers, work.has_state & (keys < spec.KEY_DIM) & (values < spec.VALUE_DIM)


@triton.jit
def _load_state(states: tl.tuple | None, work: Work, spec: Spec) -> tl.tensor:
    if states is None:
        state = tl.zeros((work.features.shape[0], spec.PADDED_K), tl.float32)
    else:
        pointers, mask = _state_tile(states, work, spec)
        state = tl.load(pointers, mask, other=0.0)
    return state


@triton.jit
def _store_state(states: tl.tuple | None, state: tl.tensor, work: Work, spec: Spec) -> None:
    if states is not None:
        pointers, mask = _state_tile(states, work, spec)
        tl.store(pointers, state, mask)


@triton.jit
def _locate(work: Work, chunk: tl.tensor, spec: Spec) -> tl.tuple:
    """The block and the rows of the sequence's `chunk`."""
    block = (first_tile(work.span, spec.CHUNK) + chunk).to(tl.int64) * spec.HEADS + work.head
    return block, rows_of(work.span, chunk * spec.CHUNK, spec)


@triton.jit
def _load_decayed(
    source: tl.tuple, prepared: Prepared, work: Work, block: tl.tensor, rows: Rows,
    ROW: tl.constexpr, spec: Spec,
) -> tl.tuple:
    """The decayed q or k as a tile, [CHUNK, PADDED_K], times a factor per token, [1, CHUNK]."""
    keys = tl.arange(0, spec.PADDED_K)
    if spec.CHANNEL_DECAY:
        pointers = chunk_tile(prepared.tiles, block * NUM_TILES + ROW, keys, spec.PADDED_K, spec)
        tile, factor = tl.load(pointers), 1.0
    else:
        tile = load_tile(source, rows, key_head_of(work.head, spec), keys, spec.KEY_DIM)
        factor = load_factor(prepared.factors, block, ROW, spec)[None, :]
    return tile, factor


@triton.jit
def _load_decay(prepared: Prepared, block: tl.tensor, spec: Spec) -> tl.tensor:
    if spec.CHANNEL_DECAY:
        keys = tl.arange(0, spec.PADDED_K)
        decay = tl.load(prepared.decay + block * spec.PADDED_K + keys)[None, :]
    else:
        decay = tl.load(prepared.decay + block)
    return decay


@triton.jit
def _save_state(
    states: tl.tensor, state: tl.tensor, work: Work, block: tl.tensor, spec: Spec
) -> None:
    keys = tl.arange(0, spec.PADDED_K)
    tl.store(block_tile(states, block, work.features, keys, spec.PADDED_V, spec.PADDED_K), state)


@triton.jit
def _save_update(
    updates: tl.tensor, update: tl.tensor, work: Work, block: tl.tensor, spec: Spec
) -> None:
    tl.store(chunk_tile(updates, block, work.features, spec.PADDED_V, spec), update.T)


@triton.jit
def _scan_forward(
    inputs: Inputs, prepared: Prepared, state: tl.tensor, out: tl.tensor | None,
    scanned: Scanned | None, work: Work, spec: Spec, STAGES: tl.constexpr,
) -> tl.tensor:
    """Write either the output or what backward needs, and return the final state."""
    dtype: tl.constexpr = prepared.inverse.dtype.element_ty
    num_chunks = tl.cdiv(work.span.length, spec.CHUNK)
    # Hoisted out of either scan's loop, the addresses would spill.
    for chunk in tl.range(0, num_chunks, num_stages=STAGES, disable_licm=True):
        block, rows = _locate(work, chunk, spec)
        k_read, read_factor = _load_decayed(inputs.k, prepared, work, block, rows, READ_KEY, spec)
        k_write, write_factor = _load_decayed(
            inputs.k, prepared, work, block, rows, WRITE_KEY, spec
        )
        v = load_tile(inputs.v, rows, work.head, work.features, spec.VALUE_DIM)  # [CHUNK, BLOCK_V]
        mixing = load_square(prepared.mixing, block, spec)  # [CHUNK, CHUNK]

        # The low parts go first in both scans, while there are registers to spare.
        if scanned is not None and scanned.HAS_LOW_PARTS:
            _save_state(scanned.low_states, low_part(state, dtype), work, block, spec)
        before = state.to(dtype)  # [BLOCK_V, PADDED_K]
        # Unlike a minus sign, which is 0 - x, the factor of -1 costs no instruction.
        recalled = (dot(before, k_read.T, spec) * read_factor * -1.0).to(dtype)  # [BLOCK_V, CHUNK]
        if scanned is not None:
            _save_state(scanned.states, before, work, block, spec)
        else:
            q, q_factor = _load_decayed(inputs.q, prepared, work, block, rows, QUERY, spec)
            result = dot(before, q.T, spec) * q_factor  # [BLOCK_V, CHUNK]
        # In two products, since adding v first would take it through a change of layout.
        update = dot(recalled, mixing.T, spec, dot(v.T, mixing.T, spec))  # [BLOCK_V, CHUNK]
        if scanned is not None and not spec.IS_FP32:
            low = load_square(prepared.low_mixing, block, spec)
            update = dot(recalled, low.T, spec, dot(v.T, low.T, spec, update))
        written = (update * write_factor).to(dtype)
        if scanned is not None:
            _save_update(scanned.updates, update.to(dtype), work, block, spec)
            if scanned.HAS_LOW_PARTS:
                _save_update(scanned.low_updates, low_part(update, dtype), work, block, spec)
        else:
            scores = load_square(prepared.scores, block, spec)
            result = dot(recalled, scores.T, spec, dot(v.T, scores.T, spec, result)).to(dtype)
            store_tile(out, result.T, rows, work.head, work.features, spec.HEADS, spec.VALUE_DIM)
        state = dot(written, k_write, spec, state * _load_decay(prepared, block, spec))
    return state


@triton.jit
def _scan_reverse(
    inputs: Inputs, grad_out: tl.tuple, prepared: Prepared, grad_state: tl.tensor,
    scanned: Scanned, work: Work, spec: Spec, STAGES: tl.constexpr,
) -> tl.tensor:
    """Return the initial state's gradient."""
    dtype: tl.constexpr = prepared.inverse.dtype.element_ty
    num_chunks = tl.cdiv(work.span.length, spec.CHUNK)
    for step in tl.range(0, num_chunks, num_stages=STAGES, disable_licm=True):
        block, rows = _locate(work, num_chunks - 1 - step, spec)
        k_read, _ = _load_decayed(inputs.k, prepared, work, block, rows, READ_KEY, spec)
        k_write, write_factor = _load_decayed(
            inputs.k, prepared, work, block, rows, WRITE_KEY, spec
        )
        grad_o = load_tile(grad_out, rows, work.head, work.features, spec.VALUE_DIM).T
        scores = load_square(prepared.scores, block, spec)  # [CHUNK, CHUNK]
        inverse = load_square(prepared.inverse, block, spec)
        erase_factor = load_factor(prepared.factors, block, ERASE_KEY, spec)[None, :]

        if scanned.HAS_LOW_PARTS:
            _save_state(scanned.low_grad_states, low_part(grad_state, dtype), work, block, spec)
        after = grad_state.to(dtype)  # [BLOCK_V, PADDED_K]
        from_state = (dot(after, k_write.T, spec) * write_factor).to(dtype)  # [BLOCK_V, CHUNK]
        _save_state(scanned.grad_states, after, work, block, spec)
        # Loaded with the keys, a third tile of 256 features wouldn't fit sm_89's shared memory.
        q, q_factor = _load_decayed(inputs.q, prepared, work, block, rows, QUERY, spec)
        grad_state *= _load_decay(prepared, block, spec)
        grad_state = dot(grad_o * q_factor, q, spec, grad_state)
        # grad_o also feeds arithmetic, so it has one buffer fewer (see chunk_grads.py). That is
        # safe here: the step's last product needs this one's result, so it can't outlast the step.
        grad_update = dot(from_state, inverse, spec, dot(grad_o, scores, spec))  # [BLOCK_V, CHUNK]
        if not spec.IS_FP32:
            low = load_square(prepared.low_inverse, block, spec)
            grad_update = dot(from_state, low, spec, grad_update)
        rounded = grad_update.to(dtype)
        grad_state = dot(grad_update * erase_factor * -1.0, k_read, spec, grad_state)
        _save_update(scanned.grad_updates, rounded, work, block, spec)
    return grad_state


@triton.jit(do_not_specialize=["batch", "num_tokens"])
def delta_scan_kernel(
    inputs: Inputs, cu_seqlens: tl.tuple, prepared: Prepared, initial_state: tl.tuple | None,
    out: tl.tensor, final_state: tl.tuple | None, batch: tl.tensor, num_tokens: tl.tensor,
    spec: Spec, BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    work = _find_work(cu_seqlens, tl.program_id(0), batch, num_tokens, spec, BLOCK_V)
    state = _load_state(initial_state, work, spec)
    state = _scan_forward(inputs, prepared, state, out, None, work, spec, STAGES)
    _store_state(final_state, state, work, spec)


@triton.jit(do_not_specialize=["batch", "num_tokens"])
def delta_backward_scan_kernel(
    inputs: Inputs, grad_out: tl.tuple, cu_seqlens: tl.tuple, prepared: Prepared,
    initial_state: tl.tuple | None, grad_final_state: tl.tuple | None, scanned: Scanned,
    grad_initial_state: tl.tuple | None, batch: tl.tensor, num_tokens: tl.tensor,
    spec: Spec, BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """Neither scan needs the other's results, so they run side by side on different SMs."""
    work = _find_work(cu_seqlens, tl.program_id(0) // 2, batch, num_tokens, spec, BLOCK_V)
    if tl.program_id(0) % 2 == 0:
        state = _load_state(initial_state, work, spec)
        _scan_forward(inputs, prepared, state, None, scanned, work, spec, STAGES)
    else:
        grad = _load_state(grad_final_state, work, spec)
        grad = _scan_reverse(inputs, grad_out, prepared, grad, scanned, work, spec, STAGES)
        _store_state(grad_initial_state, grad, work, spec)
