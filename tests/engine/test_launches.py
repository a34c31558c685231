"""How many launches a decoder layer adds to a decode step."""

import pytest
import torch

from fusedops import LLM
from tests.engine.tiny import greedy, save_tiny
from tests.support import counted

_VIEWS = ("split", "flatten", "unflatten")


def decode_launches(folder, num_layers, num_requests, quantization):
    """Our kernels, and the torch ops between them. At K = 1,024, o_proj uses split-K."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 256}
    save_tiny(folder, "qwen3", num_hidden_layers=num_layers, **sizes)
    llm = LLM(folder, dtype="bfloat16", device="cpu", quantization=quantization)
    for index in range(num_requests):
        llm.add_request(str(index), [index], greedy(1))
    with counted() as ours, torch.profiler.profile() as trace:
        llm.step()
    outermost = (event.name for event in trace.events() if event.cpu_parent is None)
    others = [name for name in outermost if not name.startswith("fusedops")]
    return len(ours) + sum(not any(view in name for view in _VIEWS) for name in others)


@pytest.mark.parametrize("num_requests", [1, pytest.param(16, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("quantization", "budget"), [(None, 9), ("w4a4", 11)])
def test_a_dense_layer_keeps_its_budget(tmp_path, kernels, num_requests, quantization, budget):
    one, two = (decode_launches(tmp_path, n, num_requests, quantization) for n in (1, 2))
    assert 0 < two - one <= budget
