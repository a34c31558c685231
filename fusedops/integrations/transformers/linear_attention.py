"""Runs hybrid models' linear attention and short convolutions on the recurrent ops.

The whole forward is replaced, because transformers' own drops `cu_seqlens` and repeats the key
heads. Pickled models name the functions here, so those keep their names.
"""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.accelerate import force_accelerate_hooks

from fusedops.integrations.transformers import modules
from fusedops.integrations.transformers.refusals import DONT_PACK, refuse
from fusedops.integrations.transformers.sequences import KEYWORD, Sequences, one_per_row
from fusedops.recurrent.conv_ops import MAX_WIDTH
from fusedops.recurrent.delta_ops import MAX_HEAD_DIM
from fusedops.recurrent.ops import (
    causal_conv1d,
    causal_conv1d_decode,
    gated_delta_rule,
    gated_delta_rule_decode,
    gated_rms_norm,
)
from fusedops.runtime.checks import FLOATS


class _Recurrence:
    """One call of a layer: the ops over its batch [B, T, ...], and their states in the cache."""

    def __init__(self, layer: Any, x: Tensor, cache: Any, keywords: dict[str, Any]) -> None:
        sequences = keywords.get(KEYWORD)
        if not isinstance(sequences, Sequences):
            if sequences is not None or keywords.get("cu_seq_lens_q") is not None:
                refuse("packed sequences in a layer that is called without its model", DONT_PACK)
            sequences = one_per_row(x)
        self.sequences, self.cache, self.index = sequences, cache, layer.layer_idx
        has_past = cache is not None and cache.has_previous_state(self.index)
        self.past = cache.layers[self.index] if has_past else None
        self.is_decoding = has_past and x.shape[1] == 1 and not torch.is_grad_enabled()

    def convolve(self, x: Tensor, conv: nn.Conv1d, activation: str | None) -> Tensor:
        weight, sequences, past = conv.weight.squeeze(1), self.sequences, self.past
        width = weight.shape[1]
        options: dict[str, Any] = {"bias": conv.bias, "activation": activation}
        # The cache has one more column than a state, or all of them if it may be rolled back.
        if past is not None and self.is_decoding and not past.record_past:
            states, rows = past.conv_states[0][..., 1:], sequences.cu_seqlens[:-1]
            return causal_conv1d_decode(x[:, 0], weight, states, rows, **options)[:, None]
        if past is not None:
            columns = F.pad(past.conv_states[0], (width - 1 - past.conv_states[0].shape[-1], 0))
            options["initial_state"] = sequences.initial_states(columns)
        y, states = causal_conv1d(
            x.flatten(0, 1), weight, sequences.cu_seqlens, return_state=True, **options
        )
        if self.cache is not None:
            self.cache.update_conv_state(x.mT, self.index, conv_kernel_size=width)
            held = self.cache.layers[self.index]
            if sequences.last is not None and not held.record_past:
                # A short last sequence must not find the one before it there.
                held.conv_states[0][..., 1:] = sequences.final_states(states)
        return y.unflatten(0, x.shape[:2])

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        shape, sequences = q.shape[:2], self.sequences
        q, k, v, g, beta = (x.flatten(0, 1) for x in (q, k, v, g, beta))
        inputs = q, k, v, g, beta
        states = None if self.past is None else self.past.recurrent_states[0]
        if states is not None and self.is_decoding and states.dtype == torch.float32:
            rows = sequences.cu_seqlens[:-1]
            return gated_delta_rule_decode(*inputs, states, rows, normalize_qk=True)[:, None]
        if self.cache is None:
            out = gated_delta_rule(*inputs, sequences.cu_seqlens, normalize_qk=True)
        else:
            out, states = gated_delta_rule(
                *inputs, sequences.cu_seqlens, normalize_qk=True, return_state=True,
                initial_state=None if states is None else sequences.initial_states(states.float()),
            )  # fmt: skip
            self.cache.update_recurrent_state(sequences.final_states(states), self.index)
        return out.unflatten(0, shape)


def _without_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else (x * mask[:, :, None]).to(x.dtype)


def _gated_delta_net(
    self: Any, recurrence: _Recurrence, qkv: Tensor, a: Tensor, beta: Tensor
) -> Tensor:
    """What Qwen's and OLMo's layers do between their projections and their norm."""
    qkv = recurrence.convolve(qkv, self.conv1d, "silu")
    q, k, v = qkv.split([self.key_dim, self.key_dim, self.value_dim], -1)
    q, k = (x.unflatten(-1, (-1, self.head_k_dim)) for x in (q, k))
    g = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
    return recurrence.delta_rule(q, k, v.unflatten(-1, (-1, self.head_v_dim)), g, beta)


@force_accelerate_hooks("conv1d")
def _qwen3_5(
    self: Any,
    hidden_states: Tensor,
    cache_params: Any = None,
    attention_mask: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    x = _without_padding(hidden_states, attention_mask)
    recurrence, beta = _Recurrence(self, x, cache_params, keywords), self.in_proj_b(x).sigmoid()
    out = _gated_delta_net(self, recurrence, self.in_proj_qkv(x), self.in_proj_a(x), beta)
    return self.out_proj(self.norm(out, self.in_proj_z(x).view(out.shape)).flatten(2))


@force_accelerate_hooks("conv1d")
def _qwen3_next(
    self: Any,
    hidden_states: Tensor,
    cache_params: Any = None,
    attention_mask: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    x = _without_padding(hidden_states, attention_mask)
    *heads, z, b, a = self.fix_query_key_value_ordering(self.in_proj_qkvz(x), self.in_proj_ba(x))
    qkv = torch.cat([each.flatten(2) for each in heads], -1)
    out = _gated_delta_net(self, _Recurrence(self, x, cache_params, keywords), qkv, a, b.sigmoid())
    return self.out_proj(self.norm(out, z).flatten(2))


@force_accelerate_hooks("conv1d")
def _olmo_hybrid(
    self: Any,
    hidden_states: Tensor,
    cache_params: Any = None,
    attention_mask: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    x = _without_padding(hidden_states, attention_mask)
    qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)
    beta = self.b_proj(x).sigmoid()
    beta = 2 * beta if self.allow_neg_eigval else beta
    recurrence = _Recurrence(self, x, cache_params, keywords)
    out = _gated_delta_net(self, recurrence, qkv, self.a_proj(x), beta)
    return self.o_proj(self.o_norm(out, self.g_proj(x).view(out.shape)).flatten(2))


@force_accelerate_hooks("conv1d")
def _kimi_linear(
    self: Any,
    hidden_states: Tensor,
    cache_params: Any = None,
    attention_mask: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    x = _without_padding(hidden_states, attention_mask)
    recurrence = _Recurrence(self, x, cache_params, keywords)
    qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)
    qkv = recurrence.convolve(qkv, self.conv1d, "silu")
    q, k, v = qkv.unflatten(-1, (3, -1, self.head_dim)).unbind(2)
    out = recurrence.delta_rule(q, k, v, self.forget_gate(x), self.b_proj(x).sigmoid())
    gate = self.g_b_proj(self.g_a_proj(x))
    return self.o_proj(self.o_norm(out, gate.view(out.shape)).flatten(2))


@force_accelerate_hooks("conv")
def _lfm2(
    self: Any,
    hidden_states: Tensor,
    past_key_values: Any = None,
    attention_mask: Tensor | None = None,
    seq_idx: object = None,
) -> Tensor:
    x = _without_padding(hidden_states, attention_mask)
    recurrence = _Recurrence(self, x, past_key_values, {KEYWORD: seq_idx})
    input_gate, output_gate, x = self.in_proj(x).chunk(3, -1)
    return self.out_proj(output_gate * recurrence.convolve(input_gate * x, self.conv, None))


def _gated_norm(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return gated_rms_norm(
        hidden_states, gate, self.weight, self.variance_epsilon, activation=self.activation
    )


# By the class of transformers whose forward a module has. Importing them all would take seconds.
_LAYERS = {
    "Qwen3_5GatedDeltaNet": _qwen3_5,
    "Qwen3_5MoeGatedDeltaNet": _qwen3_5,
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "OlmoHybridGatedDeltaNet": _olmo_hybrid,
    "KimiLinearDeltaAttention": _kimi_linear,
    "Lfm2ShortConv": _lfm2,
    "Lfm2MoeShortConv": _lfm2,
}
_NORMS = {
    f"{family}RMSNormGated"
    for family in ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next", "OlmoHybrid", "KimiLinear")
}
for _forward in (*_LAYERS.values(), _gated_norm):
    modules.mark_fused(_forward)


def is_replaced(module: nn.Module) -> bool:
    """Whether a module is a recurrent layer that runs on our ops."""
    return type(module).forward in _LAYERS.values() and not modules.has_foreign_forward(module)


def why_unsupported(layers: Iterable[nn.Module]) -> str | None:
    """Return the reason to leave all of a decoder's recurrent layers, or None if there is none."""
    return next(filter(None, map(_why_unsupported, layers)), None)


def replace_forward(layer: nn.Module) -> None:
    """Put a supported layer and its gated norm on our ops. `modules.restore_forward` undoes it."""
    if not is_replaced(layer):
        modules.set_forward(layer, _LAYERS[_origin(layer)])
    for each in layer.modules():
        if _origin(each) in _NORMS and not modules.has_foreign_forward(each):
            modules.set_forward(each, _gated_norm)


def _origin(module: nn.Module) -> str:
    """Name the class of transformers that wrote a module's forward, or return "" for another's."""
    forward = inspect.unwrap(type(module).forward)
    is_stock = getattr(forward, "__module__", "").startswith("transformers.models.")
    return forward.__qualname__.removesuffix(".forward") if is_stock else ""


def _why_unsupported(layer: Any) -> str | None:
    if is_replaced(layer):
        return None
    if modules.has_foreign_forward(layer):
        return "something else has replaced its forward"
    if _origin(layer) not in _LAYERS:
        return "fusedops has no kernel for it"
    if getattr(layer, "activation", "silu") not in ("silu", "swish"):
        return f"fusedops has no convolution with activation {layer.activation}"
    if layer.conv_kernel_size > MAX_WIDTH:
        return f"its convolution is wider than {MAX_WIDTH}"
    if max(getattr(layer, f"head{x}_dim", 0) for x in ("", "_k", "_v")) > MAX_HEAD_DIM:
        return f"its head dimension is above {MAX_HEAD_DIM}"
    if any(parameter.dtype == torch.float64 for parameter in layer.parameters()):
        return f"it is float64, expected one of {FLOATS}"
    return None
