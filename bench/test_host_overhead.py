"""The host's whole time for an eager call, with Triton's own launcher.

Without a GPU, run it under `scripts/simulate --card b200`, whose driver accepts launches and
executes nothing. A real driver adds its own few microseconds to each launch.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import TINY
from fusedops.runtime.launch_plans import PlanCache, forget_launch_plans

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA driver")

_CALLS = 5000


def calls(device: str) -> dict[str, Callable[[], Any]]:
    make = Inputs(device)
    x, batch = make.normal(2, 128), make.paged_batch(TINY, [1, 1], [20, 30], 16)
    q, k, index, norm_weight = batch.q, make.normal(2, 1, 32), make.indices([0, 1]), x[0]
    weight = fusedops.quantize_weight(make.weight(64, 128))
    experts = make.weight(4, 64, 128), make.weight(4, 128, 32)
    return {
        "rms_norm": partial(fusedops.rms_norm, x, norm_weight),
        "add_rms_norm": partial(fusedops.add_rms_norm, x, x, norm_weight),
        "swiglu": partial(fusedops.swiglu, x),
        "rope": partial(fusedops.rope, q, k, index, *make.rope_tables(4, 32)),
        "append_kv": partial(fusedops.append_kv, k, k, batch.k_cache, batch.v_cache, index),
        "packed_attention": partial(
            fusedops.packed_attention, q, k, k, batch.cu_seqlens_q, causal=True
        ),
        "paged_attention": partial(fusedops.paged_attention, *batch, causal=True),
        "planned": partial(fusedops.paged_attention, *batch, causal=True, plan=make.plan(batch)),
        "route": partial(fusedops.route, x, 2),
        "fused_moe": partial(fusedops.fused_moe, x, *experts, *make.routing(2, TINY)),
        "w4a4_linear": partial(fusedops.w4a4_linear, x, weight),
    }


def least_microseconds(call: Callable[[], Any], before: Callable[[], None], count: int) -> float:
    times = []
    for _ in range(count):
        before()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times) * 1e6


@pytest.mark.parametrize("name", list(calls("cpu")))
@torch.inference_mode()
def test_call(benchmark: Any, monkeypatch: pytest.MonkeyPatch, name: str) -> None:
    call = calls("cuda")[name]
    benchmark(call)
    figures = {
        "with a plan": least_microseconds(call, lambda: None, _CALLS),
        "first call": least_microseconds(call, forget_launch_plans, _CALLS // 10),
    }
    forget_launch_plans()
    monkeypatch.setattr(PlanCache, "add", lambda cache, key, args: cache.launcher)
    figures["without plans"] = least_microseconds(call, lambda: None, _CALLS)
    benchmark.extra_info.update(figures)
    print(f"\n{name}:", ", ".join(f"{us:.1f} us {kind}" for kind, us in figures.items()))
