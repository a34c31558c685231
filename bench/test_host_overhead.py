"""The host's share of an eager call, up to the Triton launch, beside an empty op with its schema.

It needs no GPU. The tensors are CPU tensors that claim to be an H100's, and launches do nothing.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import JITFunction

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import TINY
from fusedops.runtime import launch, registry
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.registry import OPS

_EMPTY = torch.library.Library("fusedops_empty", "DEF")


def calls() -> dict[str, Callable[[], Any]]:
    make = Inputs("cpu")
    x, batch = make.normal(2, 128), make.paged_batch(TINY, [1, 1], [20, 30], 16)
    q, k, index, gain = batch.q, make.normal(2, 1, 32), make.indices([0, 1]), x[0]
    weight = fusedops.quantize_weight(make.weight(64, 128))
    experts = make.weight(4, 64, 128), make.weight(4, 128, 32)
    return {
        "rms_norm": partial(fusedops.rms_norm, x, gain),
        "add_rms_norm": partial(fusedops.add_rms_norm, x, x, gain),
        "swiglu": partial(fusedops.swiglu, x),
        "rope": partial(fusedops.rope, q, k, index, *make.rope_tables(4, 32)),
        "append_kv": partial(fusedops.append_kv, k, k, batch.k_cache, batch.v_cache, index),
        "packed_attention": partial(fusedops.packed_attention, q, k, k, batch[4], causal=True),
        "paged_attention": partial(fusedops.paged_attention, *batch, causal=True),
        "planned": partial(fusedops.paged_attention, *batch, causal=True, plan=make.plan(batch)),
        "route": partial(fusedops.route, x, 2),
        "fused_moe": partial(fusedops.fused_moe, x, *experts, *make.routing(2, TINY)),
        "w4a4_linear": partial(fusedops.w4a4_linear, x, weight),
    }


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.twins: list[Callable[[], Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "fusedops":
            self.twins.append(partial(empty_twin(op._opname), *args))
        return op(*args, **(kwargs or {}))


def empty_twin(name: str) -> Any:
    """It allocates what the op returns, as any op must, and does nothing else."""
    if not hasattr(torch.ops.fusedops_empty, name):
        _EMPTY.define(OPS[name].schema)
        _EMPTY.impl(name, OPS[name].fake, "CompositeExplicitAutograd")
    return getattr(torch.ops.fusedops_empty, name).default


@pytest.fixture
def pretend_gpu(monkeypatch: pytest.MonkeyPatch) -> Callable[[], None]:
    def pretend() -> None:
        monkeypatch.setattr(
            torch.Tensor, "is_cuda", property(lambda x: not x.is_meta), raising=False
        )
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: -1, raising=False)
        monkeypatch.setattr(launch, "query_gpu", lambda _: KNOWN_DEVICES["sm_90"])
        monkeypatch.setattr(launch, "_is_gpu", lambda _: True)
        monkeypatch.setattr(registry, "runs_kernels", lambda _: True)
        monkeypatch.setattr(JITFunction, "run", lambda *_, **__: None)

    return pretend


@pytest.mark.parametrize("name", list(calls()))
def test_call(benchmark: Any, pretend_gpu: Callable[[], None], name: str) -> None:
    call = calls()[name]
    with Recorder() as recorder:
        call()

    def empty() -> None:
        for twin in recorder.twins:
            twin()

    def seconds(function: Callable[[], Any]) -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    pretend_gpu()
    with torch.inference_mode():
        benchmark(call)
        # In turns, so that both meet the machine at its quietest.
        ours, theirs = map(
            min, zip(*((seconds(call), seconds(empty)) for _ in range(50_000)), strict=True)
        )
    benchmark.extra_info["beyond_empty_op"] = ours - theirs
    print(f"\n{name}: {ours * 1e6:.1f} us, {(ours - theirs) * 1e6:.1f} more than an empty op")
