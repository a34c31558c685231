"""Each fault in a model's files gives one line that names it."""

import re

import huggingface_hub
import pytest
import torch

from fusedops import LLM
from tests.engine.tiny import edit_json, edit_tensors, save_tiny

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


FAULTS = {
    "model type": (config(model_type="gpt2"), "model type 'gpt2' is not supported; use llama"),
    "remote code": (config(model_type="custom", auto_map={"AutoConfig": "a.B"}), "'custom' is not"),
    "no head": (config(architectures=["LlamaForTokenClassification"]), "does not generate text"),
    "rope": (config(rope_parameters={"rope_type": "proportional"}), "RoPE type 'proportional' is"),
    "old rope": (config(rope_scaling={"type": "dynamic", "factor": 2}), "RoPE type 'dynamic'"),
    "activation": (config(hidden_act="relu"), "activation 'relu' is not supported"),
    "gptq": (
        config(quantization_config={"quant_method": "gptq"}),
        "quantization method 'gptq' is not supported",
    ),
    "bad field": (config(hidden_size="wide"), "config.json is not a valid llama config"),
    "no layers": (config(num_hidden_layers=0), "num_hidden_layers is 0"),
    "no config": (lambda f: (f / "config.json").unlink(), "has no config.json"),
    "cut config": (lambda f: truncate(f / "config.json", 40), "config.json is not valid JSON"),
    "pickle": (
        lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
        "has no model.safetensors",
    ),
    "cut data": (lambda f: truncate(f / "model.safetensors", -9), "model.safetensors is truncated"),
    "cut header": (
        lambda f: truncate(f / "model.safetensors", 3),
        "model.safetensors is truncated",
    ),
    "missing": (lambda f: edit_tensors(f, {K_PROJ: None}), f"tensor {K_PROJ} is missing"),
    "no lm_head": (
        lambda f: edit_tensors(f, {"lm_head.weight": None}),
        "lm_head.weight is missing",
    ),
    "misshapen": (
        lambda f: edit_tensors(f, {K_PROJ: torch.zeros(64, 32)}),
        f"{K_PROJ} has shape [64, 32], and config.json implies [32, 64]",
    ),
    "integers": (
        lambda f: edit_tensors(f, {K_PROJ: torch.zeros(32, 64, dtype=torch.int8)}),
        f"{K_PROJ} has dtype I8",
    ),
    "tokenizer": (lambda f: (f / "tokenizer.json").write_text("{"), "the tokenizer in"),
}


def assert_refused(model, message, **options):
    with pytest.raises((ValueError, OSError), match=re.escape(message)) as caught:
        LLM(model, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_folder(tmp_path, fault):
    save_tiny(tmp_path)
    damage, message = FAULTS[fault]
    damage(tmp_path)
    assert_refused(tmp_path, message)


def test_a_missing_shard(tmp_path):
    save_tiny(tmp_path, save_options={"max_shard_size": "100KB"})
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    assert_refused(tmp_path, f"{shard.name} is missing")


def test_a_missing_expert(tmp_path):
    save_tiny(tmp_path, "mixtral")
    name = "model.layers.0.block_sparse_moe.experts.3.w2.weight"
    edit_tensors(tmp_path, {name: None})
    assert_refused(tmp_path, f"{name} is missing")


def test_a_missing_model(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_refused(tmp_path / "absent", "absent not found")
    assert_refused("nobody/nothing", "model nobody/nothing not found")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"device": "cuda:99"}, "device is 'cuda:99', and this machine has"),
        ({"quantization": "awq"}, "quantization is 'awq'"),
        ({"max_num_seqs": None}, "max_num_seqs is None"),
        ({"page_size": 0}, "page_size is 0"),
        ({"max_model_len": 129}, "max_model_len is 129, expected 1 to 128"),
    ],
)
def test_a_bad_option(tmp_path, options, message):
    save_tiny(tmp_path)
    assert_refused(tmp_path, message, **options)
