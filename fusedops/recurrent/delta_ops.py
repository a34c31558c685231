"""The gated delta rule, over packed sequences and as a decode step."""

from typing import Any

import torch
from torch import Tensor

from fusedops.attention.checks import check_heads
from fusedops.recurrent import reference
from fusedops.recurrent.call import DeltaCall, DeltaGrads, Sequences, StatePool
from fusedops.recurrent.checks import (
    check_cu_seqlens,
    check_pool,
    check_sequences,
    check_state_indices,
)
from fusedops.runtime.checks import check_dtype, check_range
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import register

# A program keeps whole columns of the state in registers.
MAX_HEAD_DIM = 256


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """Linear attention by the gated delta rule, over packed sequences.

    Each value head has a state ``S`` of [Dk, Dv], and each token computes
    ``S = exp(g) * S``, then ``S = S + outer(k, beta * (v - S.T @ k))``, then
    ``out = scale * S.T @ q``. Every float input gets a gradient, through the final state too.

    Args:
        q, k: [T, Hk, Dk], with Dk up to 256.
        v: [T, Hv, Dv], with Dv up to 256. Value head h uses key head ``h // (Hv // Hk)``.
        g: The log of the decay, in any float dtype: [T, Hv], or [T, Hv, Dk] for a decay per
            channel, as in Kimi Delta Attention.
        beta: [T, Hv], in any float dtype.
        cu_seqlens: [B + 1], the sequences' boundaries. Tokens after the last give zeros.
        scale: ``Dk ** -0.5`` by default.
        normalize_qk: First multiply ``q`` and ``k`` by ``rsqrt(sum of squares + 1e-6)``.
        initial_state: fp32 [B, Hv, Dk, Dv], or zeros if not given. It isn't changed.
        return_state: Also return each sequence's final state. An empty one passes its state on.

    Returns:
        [T, Hv, Dv] in ``v``'s dtype, and with ``return_state`` also fp32 [B, Hv, Dk, Dv].
    """
    call = DeltaCall(autocast(q), autocast(k), autocast(v), g, beta, scale, normalize_qk)
    out, state = _delta_rule(call, Sequences(cu_seqlens, initial_state, return_state))
    return (out, state) if return_state else out


def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    state_indices: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
) -> Tensor:
    """Advance T sequences by one token of `gated_delta_rule` each, updating their states in place.

    This is for inference, and raises if it would cut a gradient. It is safe in a CUDA graph.

    Args:
        q, k, v, g, beta, scale, normalize_qk: As for `gated_delta_rule`.
        states: fp32 [N, Hv, Dk, Dv], a pool of states.
        state_indices: [T], each token's state, with no duplicates. A negative index marks padding,
            which changes no state and gives zeros.

    Returns:
        [T, Hv, Dv], in ``v``'s dtype.
    """
    call = DeltaCall(q, k, v, g, beta, scale, normalize_qk)
    return _decode(call, StatePool(states, state_indices))


def _check_call(call: DeltaCall) -> dict[str, int]:
    """Returns the dimensions of one state."""
    check_heads("q", call.q, T=None, Hk=None, Dk=None)
    num_tokens, key_heads, key_dim = call.q.shape
    check_heads("k", call.k, T=num_tokens, Hk=key_heads, Dk=key_dim)
    check_heads("v", call.v, T=num_tokens, Hv=None, Dv=None)
    check_dtype("k", call.k, (call.q.dtype,))
    check_dtype("v", call.v, (call.q.dtype,))
    _, heads, value_dim = call.v.shape
    if key_heads < 1 or heads < 1 or heads % key_heads:
        raise ValueError(f"v has {heads} heads, expected a multiple of the {key_heads} key heads")
    check_range("the key head size Dk", key_dim, 1, MAX_HEAD_DIM)
    check_range("the value head size Dv", value_dim, 1, MAX_HEAD_DIM)
    channels = {"Dk": key_dim} if call.g.ndim > 2 else {}
    check_heads("g", call.g, T=num_tokens, Hv=heads, **channels)
    check_heads("beta", call.beta, T=num_tokens, Hv=heads)
    return {"Hv": heads, "Dk": key_dim, "Dv": value_dim}


def _check(call: DeltaCall, sequences: Sequences) -> None:
    check_sequences(sequences, (torch.float32,), **_check_call(call))


def _check_decode(call: DeltaCall, pool: StatePool) -> None:
    state_dims = _check_call(call)
    check_pool(pool, call.q.shape[0], (torch.float32,), **state_dims)


def _fake(call: DeltaCall, sequences: Sequences) -> tuple[Tensor, Tensor]:
    state = call.v.new_empty(sequences.num_final_states, *call.state_shape, dtype=torch.float32)
    return call.v.new_empty(call.v.shape), state


def _fake_backward(
    call: DeltaCall, sequences: Sequences, grad_out: Tensor, grad_state: Tensor | None
) -> DeltaGrads:
    grads = [tensor.new_empty(tensor.shape) for tensor in call[:5]]
    return DeltaGrads._make([*grads, sequences.new_state_grad(call.v)])


def _flops(call: DeltaCall, sequences: Sequences) -> int:
    """The recurrence's three products with the state. The chunked form does more."""
    return 6 * call.v.numel() * call.k.shape[2]


def _backward(
    call: DeltaCall, sequences: Sequences, grad_out: Tensor, grad_state: Tensor, needed: set[str]
) -> Grads:
    given = grad_state if sequences.return_state else None
    return _delta_rule_backward(call, sequences, grad_out, given)._asdict()


_delta_rule = register(
    Op(
        "_gated_delta_rule",
        reference.gated_delta_rule,
        [Implementation("fusedops.recurrent.kernels.delta.launcher:gated_delta_rule")],
        fake=_fake,
        check=_check,
        check_values=check_cu_seqlens,
        flops=_flops,
        gradient=Gradient(lambda result, call, sequences: (call, sequences), _backward),
    )
)

_delta_rule_backward = register(
    Op(
        "_gated_delta_rule_backward",
        reference.gated_delta_rule_backward,
        [Implementation("fusedops.recurrent.kernels.delta.launcher:gated_delta_rule_backward")],
        fake=_fake_backward,
        flops=lambda call, sequences, grad_out, grad_state: 2 * _flops(call, sequences),
        is_backward=True,
    )
)

_decode = register(
    Op(
        "_gated_delta_rule_decode",
        reference.gated_delta_rule_decode,
        [Implementation("fusedops.recurrent.kernels.delta.decode:gated_delta_rule_decode")],
        fake=lambda call, pool: call.v.new_empty(call.v.shape),
        check=_check_decode,
        check_values=check_state_indices,
    )
)
