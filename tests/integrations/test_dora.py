"""`patch` gives PEFT's DoRA layers the fused ops, with PEFT's results."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

import fusedops
from fusedops.integrations.transformers import from_quantized, register
from fusedops.nn import QuantizedLinear
from fusedops.runtime.devices import INTERPRETER
from fusedops.runtime.launch import send_meta_launches_to
from tests.integrations.tiny_families import tiny_model
from tests.support import DEVICE, needs_triton, randn

peft = pytest.importorskip("peft")


def with_dora(layer, rank=4, **options):
    """Moved off their initial values, so that no factor is zero and no scale is 1."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, lora_alpha=6, target_modules=["0"], use_dora=True, **options)
    model = peft.get_peft_model(nn.Sequential(layer), config)
    for parameter in model.parameters():
        if parameter.requires_grad and not parameter.is_meta:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def results(model, x):
    torch.manual_seed(1)  # for dropout
    x = x.detach().requires_grad_()
    y = model(x)
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    return y, *torch.autograd.grad(y.float().sin().sum(), leaves)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.Linear(40, 24, bias=False), {}),
        (nn.Linear(40, 24), {"bias": "all", "use_rslora": True}),
        (nn.Linear(40, 24), {"bias": "all", "lora_dropout": 0.3}),
        (Conv1D(24, 40), {"fan_in_fan_out": True}),
    ],
    ids=["plain", "bias", "dropout", "conv1d"],
)
def test_the_results_are_pefts(backend, layer, options):
    stock, x = with_dora(copy.deepcopy(layer).to(DEVICE), **options), randn(2, 5, 40)
    ours = copy.deepcopy(stock)
    assert fusedops.patch(ours).replaced == {"base_model.model.0": "dora"}
    assert ours.state_dict().keys() == stock.state_dict().keys()
    expected = results(stock, x)
    torch.testing.assert_close(results(ours, x), expected, rtol=1e-5, atol=1e-5)
    assert "_dora_compose" in type(ours(x).grad_fn).__name__
    fusedops.unpatch(ours)
    torch.testing.assert_close(results(ours, x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_fp32_adapters_on_a_bf16_layer(dropout, is_autocast):
    stock = with_dora(nn.Linear(40, 24, dtype=torch.bfloat16).to(DEVICE), lora_dropout=dropout)
    ours, x = copy.deepcopy(stock), randn(9, 40, dtype=torch.bfloat16)
    fusedops.patch(ours)
    with torch.autocast(DEVICE, torch.bfloat16, is_autocast):
        torch.testing.assert_close(results(ours, x), results(stock, x), rtol=0.03, atol=0.05)


def test_two_adapters_merging_and_compiling():
    stock, x = with_dora(nn.Linear(40, 24)), torch.randn(5, 40)
    stock.add_adapter("plain", peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    ours = copy.deepcopy(stock)
    fusedops.patch(ours)
    compiled = torch.compile(ours.get_base_model(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, x), results(stock, x))
    for model in (ours, stock):
        model.base_model.set_adapter(["plain", "default"])
    torch.testing.assert_close(results(ours, x), results(stock, x))
    torch.testing.assert_close(ours.merge_and_unload()(x), stock.merge_and_unload()(x))


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_packed_layer_gives_its_dequantized_copys_results(format, dropout):
    register()
    linear, x = nn.Linear(64, 24).to(DEVICE), randn(5, 64)
    weight = fusedops.quantize_weight(linear.weight, format=format)
    linear.weight.data = weight.dequantize()
    packed = QuantizedLinear(weight, linear.bias, act_bits=16)
    ours, stock = (with_dora(each, lora_dropout=dropout) for each in (packed, linear))
    torch.testing.assert_close(results(ours, x), results(stock, x), rtol=1e-4, atol=1e-4)
    assert fusedops.patch(ours).replaced == {"base_model.model.0": "dora"}
    torch.testing.assert_close(results(ours, x), results(stock, x), rtol=1e-4, atol=1e-4)


def test_what_is_left_is_reported():
    report = fusedops.patch(with_dora(nn.Embedding(8, 8)))
    assert "no DoRA for Embedding" in report.left["base_model.model.0"]
    report = fusedops.patch(with_dora(nn.Linear(8, 8)), dora=False)
    assert (report.replaced, report.left) == ({}, {"base_model.model.0": "dora=False"})


class PeakBytes(TorchDispatchMode):
    """Counts the memory that torch's ops allocate. It enters our ops, for their launchers' too."""

    facts = INTERPRETER

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def take(self, kernel, grid, args, options):
        pass

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusedops":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.Meta), *args)
        result = op(*args, **(kwargs or {}))
        given, made = (
            {each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each)}
            for tree in (args, result)
        )
        self.live |= made - given
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def peak_bytes(size, is_patched=True):
    with torch.device("meta"):
        model, x = with_dora(nn.Linear(size, size), rank=384), torch.empty(16, size)
    if is_patched:
        fusedops.patch(model)
    with PeakBytes() as counter, send_meta_launches_to(counter):
        results(model, x)
    return counter.peak


@needs_triton
def test_memory_at_rank_384_has_no_n_by_k_term():
    small, medium, large = (peak_bytes(size) for size in (8192, 16384, 32768))
    assert large - medium <= 2.01 * (medium - small)  # it would be 4 for a term in N K
    assert 4 * 8192 * 384 < small < 4 * 4 * 8192 * 384
    assert peak_bytes(8192, is_patched=False) > 3 * 4 * 8192**2


def test_a_model_that_is_rounded_as_it_loads_takes_dora_and_merges(tmp_path):
    """GPT-2's floats lie transposed, and its packed weights don't."""
    tiny_model("gpt2").save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules="all-linear", use_dora=True, init_lora_weights=False)
    model = peft.get_peft_model(from_quantized(tmp_path, format="nvfp4"), config).eval()
    tokens = torch.arange(3, 12).view(1, 9)
    expected = model(tokens).logits
    assert "dora" in fusedops.patch(model, attention=False).replaced.values()
    torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)
    model.dequantize()
    torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)
    merged = model.merge_and_unload()
    torch.testing.assert_close(merged(tokens).logits, expected, rtol=1e-4, atol=1e-4)
