"""TRL's `fused_lm_head=True` on a patched model: our head, TRL's results."""

import copy
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations import deepspeed

import fusedops
from tests.integrations.pairs import CLOSE, pair, tiny, tokens
from tests.integrations.test_loss import labelled
from tests.ranks import run_ranks

trl_utils = pytest.importorskip("trl.trainer.utils")
peft = pytest.importorskip("peft")
OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def add_trls_head(*models):
    for model in models:
        trl_utils.add_fused_lm_head(model, temperature=0.7, outputs=OUTPUTS)


def outputs_and_gradients(model, inputs):
    model.zero_grad()
    output = model(**inputs, fused_lm_head=True)
    (output.loss + output.entropy.mean()).backward()
    return dict(output), {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def uses_our_head(model, **extra):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(**labelled(1, 4), fused_lm_head=True, **extra)
    return any("_linear_log_softmax" in str(op) for op in counter.get_flop_counts()["Global"])


@pytest.mark.parametrize("scale", [0.5, -2.0])
def test_every_output_with_a_bias_a_scale_and_a_softcap(backend, scale):
    stock = tiny("phi", logit_scale=scale, final_logit_softcapping=1.5, num_hidden_layers=1)
    only_loss = {"attention": False, "norms": False, "mlp": False, "loss": True}
    fusedops.patch(patched := copy.deepcopy(stock), **only_loss)
    add_trls_head(patched, stock)
    inputs = labelled(2, 9)
    inputs["labels"][:, 3] = (scale * stock(inputs["input_ids"]).logits)[:, 2].argmax(1)
    ours, theirs = (outputs_and_gradients(model, inputs) for model in (patched, stock))
    assert ours[0]["is_top1"].any()
    torch.testing.assert_close(ours, theirs, **CLOSE)


def test_patching_after_the_trainer_is_made_and_unpatching():
    add_trls_head(model := tiny("llama", num_hidden_layers=1))
    for _ in range(2):
        assert not uses_our_head(model)
        assert fusedops.patch(model, loss=True).replaced["lm_head"] == "loss"
        assert uses_our_head(model)
        fusedops.unpatch(model)


def test_a_softmax_over_the_samplers_tokens_stays_with_trl():
    add_trls_head(model := pair("llama", loss=True, num_hidden_layers=1)[0])
    with pytest.warns(UserWarning, match="leaves TRL its own LM head"):
        assert not uses_our_head(model, support_ids=tokens(1, 4, 3))


def test_another_version_of_trl_is_reported(monkeypatch):
    monkeypatch.delattr(trl_utils, "_ChunkedLogProbFunction")
    assert "this version of TRL" in str(fusedops.patch(tiny("llama"), loss=True))


def test_so_is_one_that_has_loaded_no_trainer_yet(monkeypatch, tmp_path):
    (tmp_path / "utils.py").touch()
    monkeypatch.setitem(sys.modules, "trl.trainer", package := ModuleType("trl.trainer"))
    monkeypatch.delitem(sys.modules, "trl.trainer.utils")
    package.__path__ = [str(tmp_path)]
    assert "this version of TRL" in str(fusedops.patch(tiny("llama"), loss=True))


def test_zero_3_is_reported_whether_it_has_partitioned_the_head_or_will(monkeypatch):
    partitioned, whole = (tiny("llama", num_hidden_layers=1) for _ in range(2))
    partitioned.lm_head.weight.ds_id = 0
    assert "ZeRO-3" in fusedops.patch(partitioned, loss=True).left["lm_head"]
    config = SimpleNamespace(is_zero3=lambda: True)
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", lambda: config)
    assert "ZeRO-3" in fusedops.patch(whole, loss=True).left["lm_head"]


def check_sharded_heads(rank, size):
    check_sharded_head(rank, size, "lm_head")
    for name in ("lm_head", "lm_head.modules_to_save.default"):
        check_sharded_head(rank, size, name, is_adapted=True)


def with_lora_and_a_trained_head(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    return peft.inject_adapter_in_model(config, model)


def check_sharded_head(rank, size, name, is_adapted=False):
    """Each rank has its own batch, so the head's gradient must be averaged over them."""
    patched, stock = (model.cpu() for model in pair("llama", loss=True, num_hidden_layers=1))
    if is_adapted:
        patched, stock = map(with_lora_and_a_trained_head, (patched, stock))
    add_trls_head(patched, stock)
    inputs = {name: value.cpu()[rank, None] for name, value in labelled(size, 9).items()}
    mesh, rounding = init_device_mesh("cpu", (size,)), MixedPrecisionPolicy(None, None, torch.half)
    fully_shard(patched.get_submodule(name), mesh=mesh, mp_policy=rounding)
    fully_shard(patched, mesh=mesh)
    (outputs, grads), expected = (outputs_and_gradients(m, inputs) for m in (patched, stock))
    for grad in expected[1].values():
        dist.all_reduce(grad.div_(size))
    grads = {name: grad.full_tensor() for name, grad in grads.items()}
    torch.testing.assert_close((outputs, grads), expected, rtol=1e-5, atol=1e-5)
    loss = patched(**inputs).loss
    torch.testing.assert_close(loss, stock(**inputs).loss, rtol=1e-6, atol=0)


def test_a_head_that_fsdp_shards_on_its_own():
    run_ranks(check_sharded_heads, 2, backend="reference")
