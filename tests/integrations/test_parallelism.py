"""Patched modules give the stock results under torch's tensor and sequence parallelism."""

import copy

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fusedops
from tests.integrations.tiny_families import tiny_model
from tests.ranks import run_ranks
from tests.support import needs_triton


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def with_gradients(module, x):
    y = whole(module(x))
    (y * torch.linspace(-1, 1, y.numel()).view(y.shape)).sum().backward()
    return [y + 0, *(whole(parameter.grad) for parameter in module.parameters())]


def check_context_parallel(rank, size):
    model, ids = tiny_model("llama"), torch.arange(8)[None]
    fusedops.patch(model)
    mesh, expected = init_device_mesh("cpu", (size,)), model(ids).logits
    with (
        context_parallel(mesh, buffers=[ids], buffer_seq_dims=[1]),
        pytest.raises(NotImplementedError, match="torch's context_parallel"),
    ):
        model(ids)
    assert torch.equal(model(ids).logits, expected)


def test_torchs_context_parallel_raises():
    run_ranks(check_context_parallel, 2, backend="reference")


def test_attention_from_another_library_is_left(monkeypatch):
    model = tiny_model("llama")
    model.set_attn_implementation("sdpa")
    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "sdpa", lambda *_, **__: None)  # as DeepSpeed's Ulysses does
    assert "another library" in fusedops.patch(model).left["model.layers.0.self_attn"]


def check_norm_and_mlp(rank, size, families):
    mesh = init_device_mesh("cpu", (size,))
    for family in families:
        torch.manual_seed(0)
        stock = tiny_model(family)
        patched = copy.deepcopy(stock)
        replaced = fusedops.patch(patched).replaced
        assert {"model.layers.0.input_layernorm", "model.layers.0.mlp"} <= replaced.keys()
        ours, theirs = (
            torch.nn.Sequential(layer.input_layernorm, layer.mlp)
            for layer in (patched.model.layers[0], stock.model.layers[0])
        )
        plan = {
            "0": SequenceParallel(),
            "1": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            "1.down_proj": RowwiseParallel(),
        }
        for name in ["gate_up_proj"] if family == "phi3" else ["gate_proj", "up_proj"]:
            plan[f"1.{name}"] = ColwiseParallel(use_local_output=False)
        parallelize_module(ours, mesh, plan)
        x = torch.randn(2, 6, 64)
        torch.testing.assert_close(
            with_gradients(ours, x.chunk(size, 1)[rank]),
            with_gradients(theirs, x),
            rtol=1e-4,
            atol=1e-4,
        )


@pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=[needs_triton, pytest.mark.slow])]
)
def test_each_kind_of_patched_norm_and_mlp(backend):
    run_ranks(check_norm_and_mlp, 2, ["llama", "gemma2", "gemma4_text", "phi3"], backend=backend)
