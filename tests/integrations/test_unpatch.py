"""`unpatch` undoes everything that `patch` did."""

import copy
import pickle

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from tests.integrations.pairs import pair, tiny, tokens
from tests.support import DEVICE, ints


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(str(op))
        return op(*args, **kwargs or {})


def runs_fusedops(model):
    with torch.no_grad(), OpNames() as ops:
        model(tokens(1, 4))
    return any(name.startswith("fusedops") for name in ops.names)


def structure(model):
    modules = {
        name: (type(each), set(vars(each)), len(each._forward_pre_hooks), len(each._forward_hooks))
        for name, each in model.named_modules()
    }
    return modules, vars(model.config)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "phi3"])
@pytest.mark.parametrize(
    "clone",
    [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["itself", "deepcopy", "pickle"],
)
def test_the_model_is_as_it_was(family, clone):
    (original, plain), ids = pair(family), tokens(2, 6)
    fusedops.patch(original)  # a second time
    model = clone(original)
    fusedops.unpatch(model)
    assert structure(model) == structure(plain)
    assert torch.equal(model(ids).logits, plain(ids).logits)
    assert model is original or structure(original) == structure(pair(family)[0])
    assert not runs_fusedops(model)
    assert fusedops.patch(model).left == {}
    assert runs_fusedops(model)


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_accelerates_hooks_survive(is_wrapped_first):
    model, calls = tiny("llama"), []

    class Counter(ModelHook):
        def post_forward(self, module, output):
            calls.append(module)
            return output

    steps = [lambda: fusedops.patch(model), lambda: add_hook_to_module(model.model.norm, Counter())]
    for step in reversed(steps) if is_wrapped_first else steps:
        step()
    fusedops.unpatch(model)
    assert not runs_fusedops(model)
    assert calls == [model.model.norm]


def test_a_class_that_was_subclassed_again_keeps_its_subclass():
    (patched, plain), ids = pair("llama"), tokens(1, 4)
    for model in (patched, plain):
        parametrize.register_parametrization(model.model.norm, "weight", torch.nn.Tanh())
    fusedops.unpatch(patched)
    assert not runs_fusedops(patched)
    assert torch.equal(patched(ids).logits, plain(ids).logits)


@pytest.mark.parametrize("part", ["", "model"])
def test_a_model_that_shares_the_config_is_unchanged(part):
    model, ids = tiny("qwen3_moe"), tokens(1, 6)
    other, packed = type(model)(model.config).to(DEVICE), ints([[0, 1, 2, 0, 1, 2]])
    before = copy.deepcopy(vars(other.config)), other(ids, position_ids=packed).logits
    fusedops.patch(model.get_submodule(part))
    assert (runs_fusedops(model), runs_fusedops(other)) == (True, False)
    assert model.config is model.model.config is model.model.layers[1].self_attn.config
    assert vars(other.config) == before[0]
    assert torch.equal(other(ids, position_ids=packed).logits, before[1])
    made_later = type(model)(model.config).to(DEVICE)
    fusedops.unpatch(model)
    assert (runs_fusedops(model), runs_fusedops(made_later)) == (False, True)


def test_a_later_choice_of_attention_stays():
    model, _ = pair("llama")
    model.set_attn_implementation("sdpa")
    for _ in range(2):
        fusedops.unpatch(model)
        assert model.config._attn_implementation == "sdpa"
    with pytest.raises(TypeError, match="expected a transformers model"):
        fusedops.unpatch(torch.nn.Linear(1, 1))
