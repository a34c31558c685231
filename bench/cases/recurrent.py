"""Linear attention at Qwen3.5's shapes, beside flash-linear-attention (`fla-core`)."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusedops
from bench.case import Case, Settings
from bench.cases.peers import need_gpu, on_tensors
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.timing import Call

# Key heads, value heads and the size of both.
Heads = tuple[int, int, int]
_WIDTH = 4


def cases(settings: Settings) -> Iterator[Case]:
    heads = (1, 2, 32) if settings.smoke else (16, 32, 128)
    (tokens,) = settings.sizes(8192)
    for train in (False, True):
        yield _delta_rule("per-head/prefill", heads, [tokens], train)
    for batch in settings.sizes(128, 1):
        yield _delta_decode(heads, batch)
    yield _delta_rule("per-head/prefill-8-sequences", heads, [tokens // 8] * 8, False)
    for train in (False, True):
        yield _conv(heads, tokens, train)
        yield _gated_norm(heads, tokens, train)
    for train in (False, True):
        # Kimi Linear has a key head for each value head.
        yield _delta_rule("per-channel/prefill", (heads[1], *heads[1:]), [tokens], train)


def _delta_rule(name: str, heads: Heads, lengths: list[int], train: bool) -> Case:
    (key_heads, value_heads, dim), tokens = heads, sum(lengths)
    by_channel = name.startswith("per-channel")
    qkv_bytes = 2 * tokens * dim * (2 * key_heads + value_heads)
    input_bytes = qkv_bytes + tokens * value_heads * (2 + 4 * (dim if by_channel else 1))
    out_bytes = 2 * tokens * value_heads * dim
    return Case(
        f"gated_delta_rule/{name}" + "-train" * train,
        tokens,
        lambda make: (*make.delta_tokens(tokens, *heads, by_channel), make.boundaries(lengths)),
        on_tensors(partial(fusedops.gated_delta_rule, normalize_qk=True), train),
        {"fla": on_tensors(_fla_delta_rule, train)},
        flops=6 * tokens * value_heads * dim**2 * (3 if train else 1),
        nbytes=3 * input_bytes + 2 * out_bytes if train else input_bytes + out_bytes,
    )


def _delta_decode(heads: Heads, batch: int) -> Case:
    _, value_heads, dim = heads

    def inputs(make: Inputs) -> tuple[Tensor, ...]:
        states = make.normal(batch, value_heads, dim, dim, dtype=torch.float32)
        return *make.delta_tokens(batch, *heads), states, make.indices(range(batch))

    def on_fresh_states(step: Callable[..., Any], tensors: tuple[Tensor, ...]) -> Call:
        *tokens, states, indices = tensors
        return partial(step, *tokens, states.clone(), indices)

    return Case(
        "gated_delta_rule_decode/per-head",
        batch,
        inputs,
        partial(on_fresh_states, partial(fusedops.gated_delta_rule_decode, normalize_qk=True)),
        {"fla": partial(on_fresh_states, _fla_delta_decode)},
        nbytes=8 * batch * value_heads * dim**2,
    )


def _conv(heads: Heads, tokens: int, train: bool) -> Case:
    key_heads, value_heads, dim = heads
    channels = (2 * key_heads + value_heads) * dim

    def inputs(make: Inputs) -> tuple[Tensor, ...]:
        x, weight = make.normal(tokens, channels), make.weight(channels, _WIDTH)
        return x, weight, make.boundaries([tokens])

    return Case(
        "causal_conv1d/prefill" + "-train" * train,
        tokens,
        inputs,
        on_tensors(partial(fusedops.causal_conv1d, activation="silu"), train),
        {"fla": on_tensors(_fla_conv, train)},
        nbytes=2 * tokens * channels * (5 if train else 2),
    )


def _gated_norm(heads: Heads, tokens: int, train: bool) -> Case:
    shape = tokens, *heads[1:]
    return Case(
        "gated_rms_norm/prefill" + "-train" * train,
        tokens,
        lambda make: (make.normal(*shape), make.normal(*shape), make.normal(shape[-1])),
        on_tensors(fusedops.gated_rms_norm, train),
        {"fla": on_tensors(_fla_gated_norm, train)},
        nbytes=2 * tokens * heads[1] * heads[2] * (8 if train else 3),
    )


def _fla_boundaries(cu_seqlens: Tensor) -> Tensor | None:
    """One sequence goes as a dense batch, where FLA is at its best."""
    return cu_seqlens if len(cu_seqlens) > 2 else None


def _fla_delta_rule(*tensors: Tensor) -> Tensor:
    q, k, v, g, beta, cu_seqlens = tensors
    need_gpu(q)
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    rule = chunk_kda if g.ndim == 3 else chunk_gated_delta_rule
    batch = (x[None] for x in (q, k, v, g, beta))
    out, _ = rule(*batch, use_qk_l2norm_in_kernel=True, cu_seqlens=_fla_boundaries(cu_seqlens))
    return out.squeeze(0)


def _fla_delta_decode(*tensors: Tensor) -> Tensor:
    """FLA has no pool: it writes the new states beside the old, which moves the same bytes."""
    q, k, v, g, beta, states, _ = tensors
    need_gpu(q)
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    out, _ = fused_recurrent_gated_delta_rule(
        q[:, None], k[:, None], v[:, None], g=g[:, None], beta=beta[:, None],
        initial_state=states, output_final_state=True, use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    return out.squeeze(1)


def _fla_conv(x: Tensor, weight: Tensor, cu_seqlens: Tensor) -> Tensor:
    need_gpu(x)
    from fla.modules.causal_conv1d import causal_conv1d

    y, _ = causal_conv1d(x[None], weight, activation="silu", cu_seqlens=_fla_boundaries(cu_seqlens))
    return y.squeeze(0)


def _fla_gated_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    need_gpu(x)
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, gate, weight, None)
