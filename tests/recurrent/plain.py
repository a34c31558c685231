"""Linear attention as one would write it in PyTorch, with autograd for the gradients."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F

from tests.support import ints, randn


def boundaries(lengths):
    return ints([0, *accumulate(lengths)])


def delta_inputs(lengths, dtype, by_channel, heads=(1, 2), dims=(32, 16), decay=0.1, padding=0):
    """q, k, v, g, beta and the initial states."""
    tokens, (key_heads, value_heads), (key_dim, value_dim) = sum(lengths) + padding, heads, dims
    q, k = (randn(tokens, key_heads, key_dim, dtype=dtype) for _ in "qk")
    v = randn(tokens, value_heads, value_dim, dtype=dtype)
    g = -decay * randn(tokens, value_heads, *[key_dim] * by_channel).abs()
    beta = randn(tokens, value_heads).sigmoid().to(dtype)
    return q, k, v, g, beta, randn(len(lengths), value_heads, key_dim, value_dim)


def delta_rule(q, k, v, g, beta, states, lengths, scale=None, normalize_qk=True):
    """The recurrence. The state is kept in its own dtype, and products are taken in `v`'s."""
    if normalize_qk:
        wide = (x.to(states.dtype) for x in (q, k))
        q, k = ((x * (x.square().sum(-1, True) + 1e-6).rsqrt()).to(v.dtype) for x in wide)
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    decay = (g if g.ndim == 3 else g[..., None]).to(states.dtype).exp()[..., None]
    tokens = list(zip(q[:, :, None], k[:, :, None], v[:, :, None], decay, beta, strict=True))
    outs, finals = [], []
    for state, (start, end) in zip(states, pairwise([0, *accumulate(lengths)]), strict=True):
        for q_t, k_t, v_t, decay_t, beta_t in tokens[start:end]:
            state = state * decay_t
            update = beta_t[:, None, None].to(v.dtype) * (v_t - k_t @ state.to(v.dtype))
            state = state + k_t.mT @ update
            outs.append((q_t @ state.to(v.dtype)).transpose(0, 1))
        finals.append(state)
    return torch.cat([*outs, 0 * v[sum(lengths) :]]), torch.stack(finals)


def conv(x, weight, bias, states, lengths, activation):
    outs, finals = [], []
    for state, tokens in zip(states, x[: sum(lengths)].split(lengths), strict=True):
        inputs = torch.cat([state.to(x.dtype).T, tokens])
        taps = (inputs[i : i + len(tokens)] * tap for i, tap in enumerate(weight.to(x.dtype).T))
        y = sum(taps) + bias.to(x.dtype)
        outs.append(F.silu(y) if activation else y)
        finals.append(inputs[len(tokens) :].T)
    return torch.cat([*outs, 0 * x[sum(lengths) :]]), torch.stack(finals)
