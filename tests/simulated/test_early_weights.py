"""When the decode GEMM may load its weights before the PDL wait, on streams and in the engine.

The simulator runs launches one after another, so these tests check the order and the options of
the launches. tests/devtools/test_pdl.py checks what each option compiles to.
"""

import threading
import warnings

import pytest
import torch

import fusedops
import gpusim
from fusedops import LLM
from fusedops.runtime import launch
from fusedops.runtime.pdl import EARLY_TRIGGER, LATE_TRIGGER, constant_weights
from fusedops.runtime.trials import forced_verdict
from tests.engine.tiny import greedy, save_tiny, tokens_of
from tests.gemm.weights import random_weight
from tests.simulated.support import needs_hopper
from tests.support import randn

pytestmark = [pytest.mark.simulator, needs_hopper]


@pytest.fixture
def launched(monkeypatch):
    """The name and the options of each launch that the host makes."""
    log, launch_on_gpu = [], launch.launch_on_gpu

    def record(gpu, kernel, grid, args, options):
        log.append((kernel.__name__, options))
        launch_on_gpu(gpu, kernel, grid, args, options)

    monkeypatch.setattr(launch, "launch_on_gpu", record)
    return log


def test_the_fence_covers_only_its_own_stream_and_thread(launched):
    (weight, _), x = random_weight("uint4", 32, 128), randn(1, 128, dtype=torch.bfloat16)

    def linear():
        fusedops.quantized_linear(x, weight)

    with forced_verdict(True), constant_weights(x):
        linear()
        with torch.cuda.stream(torch.cuda.Stream()):
            linear()
        thread = threading.Thread(target=linear)
        thread.start()
        thread.join()
    assert [(each["LOADS_EARLY"], each["USE_PDL"]) for _, each in launched[1:]] == [
        (True, EARLY_TRIGGER),
        (False, LATE_TRIGGER),
        (False, LATE_TRIGGER),
    ]


@pytest.mark.parametrize("quantization", ["w4a4", pytest.param("w4a16", marks=pytest.mark.slow)])
def test_the_untuned_engine_loads_early_behind_a_fence_in_every_graph(
    tmp_path, launched, quantization
):
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    model, prompts = save_tiny(tmp_path, **sizes), [[5]]
    options = {"dtype": "bfloat16", "quantization": quantization, "enable_prefix_caching": False}
    with LLM(tmp_path, **options) as llm, warnings.catch_warnings(action="error"):
        before = tokens_of(llm.generate(prompts, greedy(2)))
        gemms = [each for name, each in launched if name == "decode_gemm_kernel"]
        assert {each["LOADS_EARLY"] for each in gemms} == {True}
        norms = [each for name, each in launched if "norm" in name]
        assert {each["USE_PDL"] for each in norms} == {EARLY_TRIGGER}

        # The weights change in place, just before a graph that was captured earlier is replayed.
        weights = model.state_dict().items()
        llm.load_weights({name: w.flip(0) for name, w in weights if "_proj.weight" in name})
        launched.clear()
        with gpusim.count_launches() as launches:
            after = tokens_of(llm.generate(prompts, greedy(2)))
        assert not launched
        names = [each.kernel for each in launches if each.kernel.startswith(("fence", "decode"))]
        assert names == (["fence_kernel"] + ["decode_gemm_kernel"] * 4) * 2
        assert launches[0].kernel == "fence_kernel"
        with fusedops.backend("reference"):
            assert before != after == tokens_of(llm.generate(prompts, greedy(2)))
