"""Linear attention in plain PyTorch. The delta rule goes one token at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.norm.reference import rms_norm, rms_norm_backward
from fusedops.recurrent.call import (
    QK_NORM_EPS,
    ConvCall,
    ConvGrads,
    DeltaCall,
    DeltaGrads,
    Sequences,
    StatePool,
)
from fusedops.runtime.precision import widen

# Backward keeps one state for this many tokens, and recomputes those between.
_CHECKPOINT_INTERVAL = 64


class _Tokens(NamedTuple):
    """The delta rule's inputs for each value head, shaped to broadcast against a state."""

    q: Tensor  # [..., Hv, Dk, 1], scaled
    k: Tensor  # [..., Hv, Dk, 1]
    v: Tensor  # [..., Hv, 1, Dv]
    g: Tensor  # [..., Hv, Dk or 1, 1]
    beta: Tensor  # [..., Hv, 1, 1]

    def at(self, index: int | Tensor) -> "_Tokens":
        return _Tokens._make(tensor[index] for tensor in self)


def gated_delta_rule(call: DeltaCall, sequences: Sequences) -> tuple[Tensor, Tensor]:
    tokens = _tokens_of(call)
    out = tokens.v.new_zeros(call.v.shape)
    states = _copy_or_zeros(sequences.initial_state, out, sequences.batch, *call.state_shape)
    for index, (start, end) in _spans(sequences):
        state = states[index]
        for t in range(start, end):
            state = _advance(state, tokens.at(t))
            out[t] = (tokens.q[t] * state).sum(-2)
        states[index] = state
    return out.to(call.v.dtype), states[: sequences.num_final_states].clone()


def gated_delta_rule_decode(call: DeltaCall, pool: StatePool) -> Tensor:
    rows, indices = _live_rows(pool)
    tokens = _tokens_of(call).at(rows)
    pool.states[indices] = states = _advance(pool.states[indices], tokens)
    out = call.v.new_zeros(call.v.shape)
    out[rows] = (tokens.q * states).sum(-2).to(out.dtype)
    return out


def gated_delta_rule_backward(
    call: DeltaCall, sequences: Sequences, grad_out: Tensor, grad_state: Tensor | None
) -> DeltaGrads:
    tokens, grad_out = _tokens_of(call), widen(grad_out).unsqueeze(-2)
    grads = _Tokens._make(tensor.new_zeros(tensor.shape) for tensor in tokens)
    shape = sequences.batch, *call.state_shape
    states = _copy_or_zeros(sequences.initial_state, grad_out, *shape)
    grad_states = _copy_or_zeros(grad_state, grad_out, *shape)
    for index, (start, end) in _spans(sequences):
        grad = grad_states[index]
        for t, state in _states_in_reverse(states[index], tokens, start, end):
            grad = _retreat(state, tokens.at(t), grad_out[t], grad, grads.at(t))
        grad_states[index] = grad
    grad_q = _key_head_grad(call, call.q, grads.q * call.query_scale)
    grad_k = _key_head_grad(call, call.k, grads.k)
    padding = int(sequences.cu_seqlens[-1])
    grad_q[padding:] = grad_k[padding:] = 0  # whatever its norms are
    return DeltaGrads(
        grad_q,
        grad_k,
        grads.v.view(call.v.shape).to(call.v.dtype),
        grads.g.view(call.g.shape).to(call.g.dtype),
        grads.beta.view(call.beta.shape).to(call.beta.dtype),
        call.v.new_empty(0) if sequences.initial_state is None else grad_states,
    )


def _advance(state: Tensor, token: _Tokens) -> Tensor:
    decayed = state * token.g.exp()
    error = token.v - (token.k * decayed).sum(-2, keepdim=True)
    return decayed + token.k * (token.beta * error)


def _retreat(
    state: Tensor, token: _Tokens, grad_out: Tensor, grad_next: Tensor, grads: _Tokens
) -> Tensor:
    """Fill in one token's `grads`, and return the gradient of the `state` before it."""
    decayed = state * token.g.exp()
    error = token.v - (token.k * decayed).sum(-2, keepdim=True)
    update = token.beta * error
    grad_next = grad_next + token.q * grad_out
    grad_update = (token.k * grad_next).sum(-2, keepdim=True)
    grad_error = token.beta * grad_update
    grad_decayed = grad_next - token.k * grad_error
    grads.q.copy_(((decayed + token.k * update) * grad_out).sum(-1, keepdim=True))
    grads.k.copy_((grad_next * update - decayed * grad_error).sum(-1, keepdim=True))
    grads.v.copy_(grad_error)
    grads.g.copy_((grad_decayed * decayed).sum_to_size(token.g.shape))
    grads.beta.copy_((grad_update * error).sum(-1, keepdim=True))
    return grad_decayed * token.g.exp()


def _states_in_reverse(
    state: Tensor, tokens: _Tokens, start: int, end: int
) -> Iterator[tuple[int, Tensor]]:
    """Each token from the last to the first, with the state before it."""
    checkpoints = {}
    for t in range(start, end):
        if (t - start) % _CHECKPOINT_INTERVAL == 0:
            checkpoints[t] = state
        state = _advance(state, tokens.at(t))
    for first, checkpoint in reversed(checkpoints.items()):
        states = {first: checkpoint}
        for t in range(first + 1, min(first + _CHECKPOINT_INTERVAL, end)):
            states[t] = _advance(states[t - 1], tokens.at(t - 1))
        yield from reversed(states.items())


def _tokens_of(call: DeltaCall) -> _Tokens:
    q, k, v, g, beta = (widen(tensor).contiguous() for tensor in call[:5])
    if call.normalize_qk:
        q, k = q * _inverse_norm(q), k * _inverse_norm(k)
    group = v.shape[1] // k.shape[1]
    q, k = (x.repeat_interleave(group, 1).unsqueeze(-1) for x in (q * call.query_scale, k))
    g = g if call.has_channel_decay else g.unsqueeze(-1)
    return _Tokens(q, k, v.unsqueeze(-2), g.unsqueeze(-1), beta[..., None, None])


def _key_head_grad(call: DeltaCall, x: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `q` or `k`, from that of its normalised copy in each value head."""
    grad = grad.squeeze(-1).unflatten(1, (x.shape[1], grad.shape[1] // x.shape[1])).sum(2)
    if call.normalize_qk:
        inverse_norm = _inverse_norm(widen(x))
        unit = x * inverse_norm
        grad = (grad - unit * (grad * unit).sum(-1, keepdim=True)) * inverse_norm
    return grad.to(x.dtype).contiguous()


def _inverse_norm(x: Tensor) -> Tensor:
    return torch.rsqrt((x * x).sum(-1, keepdim=True) + QK_NORM_EPS)


def causal_conv1d(call: ConvCall, sequences: Sequences) -> tuple[Tensor, Tensor]:
    x = widen(call.x)
    y = x.new_zeros(x.shape)
    states = _copy_or_zeros(sequences.initial_state, x, sequences.batch, *call.state_shape)
    for index, (start, end) in _spans(sequences):
        inputs = torch.cat([states[index].T, x[start:end]])  # [W - 1 + length, C]
        y[start:end] = _activate(_convolve(call, inputs), call.activation)
        states[index] = inputs[end - start :].T
    return y.to(call.x.dtype), states[: sequences.num_final_states].to(call.x.dtype, copy=True)


def causal_conv1d_decode(call: ConvCall, pool: StatePool) -> Tensor:
    rows, indices = _live_rows(pool)
    inputs = torch.cat([widen(pool.states[indices]), widen(call.x[rows, :, None])], -1).mT
    pool.states[indices] = inputs[:, 1:].mT.to(pool.states.dtype)
    y = call.x.new_zeros(call.x.shape)
    y[rows] = _activate(_convolve(call, inputs), call.activation)[:, 0].to(y.dtype)
    return y


def causal_conv1d_backward(
    call: ConvCall, sequences: Sequences, grad_y: Tensor, grad_state: Tensor | None
) -> ConvGrads:
    x, weight, initial_state = widen(call.x), widen(call.weight), sequences.initial_state
    grad_x, grad_weight = x.new_zeros(x.shape), x.new_zeros(weight.shape)
    grad_bias, width = x.new_zeros(x.shape[1]), weight.shape[1]
    states = _copy_or_zeros(initial_state, x, sequences.batch, *call.state_shape)
    grad_states = _copy_or_zeros(grad_state, x, *states.shape)
    for index, (start, end) in _spans(sequences):
        inputs, length = torch.cat([states[index].T, x[start:end]]), end - start
        grad_sums = grad_y[start:end] * _slope(_convolve(call, inputs), call.activation)
        grad_inputs = torch.cat([torch.zeros_like(grad_sums), grad_states[index].T])
        for tap in range(width):
            grad_inputs[tap : tap + length] += grad_sums * weight[:, tap]
            grad_weight[:, tap] += (grad_sums * inputs[tap : tap + length]).sum(0)
        grad_bias += grad_sums.sum(0)
        grad_states[index], grad_x[start:end] = grad_inputs[: width - 1].T, grad_inputs[width - 1 :]
    return ConvGrads(
        grad_x.to(call.x.dtype),
        grad_weight.to(call.weight.dtype),
        call.x.new_empty(0) if call.bias is None else grad_bias.to(call.bias.dtype),
        call.x.new_empty(0) if initial_state is None else grad_states.to(initial_state.dtype),
    )


def _convolve(call: ConvCall, inputs: Tensor) -> Tensor:
    """[..., W - 1 + length, C] to [..., length, C]."""
    length = inputs.shape[-2] - call.weight.shape[1] + 1
    sums = torch.zeros_like(inputs[..., :length, :])
    for tap, weights in enumerate(call.weight.T):
        sums += inputs[..., tap : tap + length, :] * weights
    return sums if call.bias is None else sums + call.bias


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> Tensor:
    y = rms_norm(widen(x), weight, eps) * _activate(widen(gate), activation)
    return y.to(x.dtype).contiguous()


def gated_rms_norm_backward(
    grad_y: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    grad_normed = grad_y * _activate(widen(gate), activation)
    grad_x, grad_weight = rms_norm_backward(grad_normed, None, x, weight, eps)
    grad_gate = grad_y * rms_norm(widen(x), weight, eps) * _slope(widen(gate), activation)
    return grad_x, grad_gate.to(gate.dtype).contiguous(), grad_weight


def _activate(x: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return x
    return torch.nn.functional.silu(x) if activation == "silu" else x.sigmoid()


def _slope(x: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return torch.ones_like(x)
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid) if activation == "silu" else 1 - sigmoid)


def _spans(sequences: Sequences) -> Iterator[tuple[int, tuple[int, int]]]:
    return enumerate(pairwise(sequences.cu_seqlens.tolist()))


def _live_rows(pool: StatePool) -> tuple[Tensor, Tensor]:
    """The tokens that aren't padding, and their states' indices."""
    (rows,) = (pool.state_indices >= 0).nonzero(as_tuple=True)
    return rows, pool.state_indices[rows]


def _copy_or_zeros(states: Tensor | None, like: Tensor, *shape: int) -> Tensor:
    zeros = like.new_zeros(shape)
    return zeros if states is None else zeros.copy_(states)
