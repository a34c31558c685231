"""Ops bound by memory: the norms, SwiGLU, RoPE and cache writes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from bench.case import Case, Settings
from bench.cases.peers import compiled, on_tensors
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import LLAMA_3_8B, LLAMA_3_70B, QWEN3_30B_A3B, ModelShape

_EPS = 1e-6


def norm_cases(settings: Settings) -> Iterator[Case]:
    for model in settings.models(LLAMA_3_8B, LLAMA_3_70B, QWEN3_30B_A3B):
        for train in (False, True):
            for tokens in settings.sizes(16384) if train else settings.sizes(16384, 1024, 16):
                row, weight = (tokens, model.hidden), (model.hidden,)
                case = partial(_case, model, tokens, train, 2 * tokens * model.hidden)
                yield case(
                    fusedops.add_rms_norm, _add_norm, _liger_add_norm, [row, row, weight], 4, 4
                )
                yield case(fusedops.rms_norm, _norm, _liger_norm, [row, weight], 2, 3)


def activation_cases(settings: Settings) -> Iterator[Case]:
    for model in settings.models(LLAMA_3_8B, LLAMA_3_70B):
        for train in (False, True):
            for tokens in settings.sizes(8192) if train else settings.sizes(8192, 512, 16):
                row = (tokens, model.intermediate)
                case = partial(_case, model, tokens, train, 2 * tokens * model.intermediate)
                # Liger's backward overwrites its inputs, which a replay would then read.
                yield case(
                    fusedops.swiglu, _swiglu, None if train else _liger_swiglu, [row, row], 3, 5
                )


def cache_cases(settings: Settings) -> Iterator[Case]:
    (model,) = settings.models(LLAMA_3_8B)
    for tokens in settings.sizes(8192, 64):
        q_bytes, k_bytes = (
            2 * tokens * n * model.head_dim for n in (model.q_heads, model.kv_heads)
        )
        yield Case(
            f"rope/{model.name}",
            tokens,
            partial(_rope_inputs, model, tokens),
            on_tensors(fusedops.rope),
            {"torch": on_tensors(_rope), "torch.compile": on_tensors(compiled(_rope))},
            nbytes=2 * (q_bytes + k_bytes) + 4 * tokens * model.head_dim,
        )
        yield Case(
            f"append_kv/{model.name}",
            tokens,
            partial(_append_inputs, model, tokens),
            partial(_into_fresh_caches, fusedops.append_kv),
            {"torch": partial(_into_fresh_caches, _append)},
            nbytes=4 * k_bytes,
        )


def _case(
    model: ModelShape,
    tokens: int,
    train: bool,
    tensor_bytes: int,
    ours: Callable[..., Any],
    plain: Callable[..., Any],
    liger: Callable[..., Any] | None,
    shapes: list[tuple[int, ...]],
    forward_passes: int,
    backward_passes: int,
) -> Case:
    """A pass is one read or write of a whole activation."""
    peers = {"torch": plain, "torch.compile": compiled(plain), "liger": liger}
    return Case(
        f"{ours.__name__}/{model.name}/{'train' if train else 'forward'}",
        tokens,
        lambda make: [make.normal(*shape) for shape in shapes],
        on_tensors(ours, train),
        {name: on_tensors(peer, train) for name, peer in peers.items() if peer is not None},
        nbytes=tensor_bytes * (forward_passes + train * backward_passes),
    )


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, _EPS)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _norm(total, weight), total


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _liger_norm(x: Tensor, weight: Tensor) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, _EPS, 0.0, "llama", False)


def _liger_add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, _EPS)


def _liger_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def _rope_inputs(model: ModelShape, tokens: int, make: Inputs) -> list[Tensor]:
    q, k = (make.normal(tokens, n, model.head_dim) for n in (model.q_heads, model.kv_heads))
    return [q, k, make.indices(range(tokens)), *make.rope_tables(tokens, model.head_dim)]


def _rope(q: Tensor, k: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    cos, sin = cos[positions, None], sin[positions, None]
    halves = (x.chunk(2, dim=-1) for x in (q, k))
    return [torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(q.dtype) for a, b in halves]


def _append_inputs(model: ModelShape, tokens: int, make: Inputs) -> list[Tensor]:
    k, v = make.normal(2, tokens, model.kv_heads, model.head_dim)
    return [k, v, make.indices(range(0, 2 * tokens, 2)).long()]


def _append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    k_cache.flatten(0, 1).index_copy_(0, slots, k)
    v_cache.flatten(0, 1).index_copy_(0, slots, v)


def _into_fresh_caches(append: Callable[..., None], inputs: list[Tensor]) -> Callable[[], Any]:
    k, v, slots = inputs
    caches = [k.new_zeros(len(k) // 8 + 1, 16, *k.shape[1:]) for _ in range(2)]

    def call() -> list[Tensor]:
        append(k, v, *caches, slots)
        return caches

    return call
