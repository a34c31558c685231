"""The host's whole time for eager calls, each at a token count that no call before it had.

The target is 100 microseconds for an op. Without a GPU, run it under `scripts/simulate --stub`,
whose driver accepts launches and executes nothing. The tensors are so small that a real GPU keeps
up with the host.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

import fusedops
from bench.trace import built_in_trace
from fusedops.devtools.inputs import Inputs, PagedBatch
from fusedops.devtools.shapes import TINY
from fusedops.devtools.workloads import Call, with_backward
from fusedops.runtime.trials import forced_verdict

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA driver")

Prepare = Callable[[Inputs, int], Call]  # from a count of tokens

_LENGTHS = range(300, 500)
_SEQUENCES = 256  # enough to fill a GPU, so that attention is one launch
_LAYERS, _STEPS = 16, 30


def heads(make: Inputs, tokens: int) -> list[Tensor]:
    counts = TINY.q_heads, TINY.kv_heads, TINY.kv_heads
    return [make.normal(tokens, count, TINY.head_dim) for count in counts]


def even_lengths(tokens: int) -> list[int]:
    return [(tokens + index) // _SEQUENCES for index in range(_SEQUENCES)]


def paged_batch(make: Inputs, tokens: int) -> PagedBatch:
    return make.paged_batch(TINY, even_lengths(tokens), [16] * _SEQUENCES, 16)


def rms_norm(make: Inputs, tokens: int) -> Call:
    return partial(fusedops.rms_norm, make.normal(tokens, 64), make.normal(64))


def add_rms_norm(make: Inputs, tokens: int) -> Call:
    x, residual = make.normal(tokens, 64), make.normal(tokens, 64)
    return partial(fusedops.add_rms_norm, x, residual, make.normal(64))


def swiglu(make: Inputs, tokens: int) -> Call:
    return partial(fusedops.swiglu, make.normal(tokens, 64))


def rope(make: Inputs, tokens: int) -> Call:
    (q, k, _), (cos, sin) = heads(make, tokens), make.rope_tables(512, TINY.head_dim)
    return partial(fusedops.rope, q, k, positions=make.indices(range(tokens)), cos=cos, sin=sin)


def append_kv(make: Inputs, tokens: int) -> Call:
    (_, k, v), (k_cache, v_cache) = heads(make, tokens), make.normal(2, 64, 16, 1, TINY.head_dim)
    return partial(fusedops.append_kv, k, v, k_cache, v_cache, make.indices(range(tokens)))


def packed_attention(make: Inputs, tokens: int) -> Call:
    options: Any = {"cu_seqlens_q": make.boundaries(even_lengths(tokens)), "causal": True}
    return partial(fusedops.packed_attention, *heads(make, tokens), **options)


def prefill_attention(make: Inputs, tokens: int) -> Call:
    """One sequence, which on Hopper takes the warp-specialised kernel and its TMA descriptors."""
    options: Any = {"cu_seqlens_q": make.boundaries([tokens]), "causal": True}
    return partial(fusedops.packed_attention, *make.normal(3, tokens, 1, 64), **options)


def paged_attention(make: Inputs, tokens: int) -> Call:
    return partial(fusedops.paged_attention, *paged_batch(make, tokens), causal=True)


def planned_attention(make: Inputs, tokens: int) -> Call:
    batch = paged_batch(make, tokens)
    return partial(fusedops.paged_attention, *batch, causal=True, plan=make.plan(batch))


def route(make: Inputs, tokens: int) -> Call:
    return partial(fusedops.route, make.normal(tokens, 8), 2)


def fused_moe(make: Inputs, tokens: int) -> Call:
    experts = make.weight(4, 64, 64), make.weight(4, 64, 32)
    routing = make.routing(tokens, TINY)
    return partial(fusedops.fused_moe, make.normal(tokens, 64), *experts, *routing)


def w4a4_linear(make: Inputs, tokens: int) -> Call:
    weight = fusedops.quantize_weight(make.weight(64, 128))
    return partial(fusedops.w4a4_linear, make.normal(tokens, 128), weight)


TRAINED = [rms_norm, add_rms_norm, swiglu, rope, packed_attention]
OPS = [*TRAINED, prefill_attention, paged_attention, planned_attention, append_kv, route]
OPS += [fused_moe, w4a4_linear]


def time_each_once(benchmark: Any, calls: Sequence[Call]) -> None:
    """Read the least or the median: a few calls compile a kernel."""
    remaining = iter(calls)
    # Handing backward to another thread is paid once a step, and would only add noise here.
    with torch.autograd.set_multithreading_enabled(False), forced_verdict(True):
        benchmark.pedantic(lambda: next(remaining)(), rounds=len(calls) - 1, warmup_rounds=1)
    torch.cuda.synchronize()


@pytest.mark.benchmark(group="an op under no_grad")
@pytest.mark.parametrize("prepare", OPS)
@torch.no_grad()
def test_forward(benchmark: Any, prepare: Prepare) -> None:
    make = Inputs("cuda")
    time_each_once(benchmark, [prepare(make, tokens) for tokens in _LENGTHS])


@pytest.mark.benchmark(group="an op, its backward op, and torch's autograd engine")
@pytest.mark.parametrize("prepare", TRAINED)
def test_forward_and_backward(benchmark: Any, prepare: Callable[..., partial[Any]]) -> None:
    make = Inputs("cuda")
    calls = [prepare(make, tokens) for tokens in _LENGTHS]
    trained = [with_backward(partial(call.func, **call.keywords), *call.args) for call in calls]
    time_each_once(benchmark, trained)


@pytest.mark.benchmark(group=f"our ops in a step of {_LAYERS} layers")
def test_ragged_training_step(benchmark: Any) -> None:
    make = Inputs("cuda")
    gain, tables = make.normal(64), make.rope_tables(512, TINY.head_dim)

    def layers(boundaries: Tensor, positions: Tensor, x: Tensor, k: Tensor) -> Tensor:
        residual = x
        for _ in range(_LAYERS):
            x, residual = fusedops.add_rms_norm(x, residual, gain)
            q, k = fusedops.rope(x.view(len(x), TINY.q_heads, -1), k, positions, *tables)
            x = fusedops.packed_attention(q, k, k, boundaries, causal=True).flatten(1)
            x, residual = fusedops.add_rms_norm(x, residual, gain)
        return fusedops.swiglu(x)

    def step(tokens: int) -> Call:
        indices = make.boundaries(even_lengths(tokens)), make.indices(range(tokens))
        leaves = make.normal(tokens, 64), make.normal(tokens, 1, TINY.head_dim)
        return with_backward(partial(layers, *indices), *leaves)

    time_each_once(benchmark, list(map(step, random.Random(0).sample(_LENGTHS, _STEPS))))


@pytest.mark.benchmark(group=f"our ops in a step of {_LAYERS} layers")
@torch.inference_mode()
def test_trace_replay_step(benchmark: Any) -> None:
    """Decoding requests beside chunks of prompts, with the built-in trace's lengths."""
    make, trace = Inputs("cuda"), built_in_trace().shortened(256)

    def step(seed: int) -> Call:
        q_lengths, k_lengths = zip(*trace.mixed(32 + seed, seed=seed), strict=True)
        batch, tokens = make.paged_batch(TINY, q_lengths, k_lengths, 16), sum(q_lengths)
        attend: Call = partial(fusedops.paged_attention, *batch, causal=True, plan=make.plan(batch))
        others = add_rms_norm(make, tokens), append_kv(make, tokens), swiglu(make, tokens)
        return lambda: [call() for call in [attend, *others] * _LAYERS][-1]

    time_each_once(benchmark, [step(seed) for seed in range(_STEPS)])
