"""Each fault in a model's files gives one line that names it."""

import re
import shutil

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
        config(quantization_config={"quant_method": "gptq", "bits": 3}),
        "config.json: gptq bits 3 is not supported",
    ),
    "bad field": (config(hidden_size="wide"), "config.json is not a valid llama config"),
    "not causal": (config(is_causal=False), "is_causal False is not supported"),
    "per layer": (config(per_layer_config={"1": {"head_dim": 8}}), "per_layer_config {'1'"),
    "other weights": (config(transformers_weights="b.safetensors"), "transformers_weights 'b."),
    "other config": (config(configuration_files=["config.4.0.0.json"]), "configuration_files"),
    "partial rope": (
        config(rope_scaling={"type": "linear", "factor": 2.0}, partial_rotary_factor=0.5),
        "partial_rotary_factor is not supported for llama",
    ),
    "kv heads": (config(num_key_value_heads=3), "num_key_value_heads is 3, which doesn't divide"),
    "no window": (config(model_type="mistral", sliding_window=0), "sliding_window is 0"),
    "chunked layers": (
        config(model_type="qwen3", layer_types=["full_attention", "chunked_attention"]),
        "layer type 'chunked_attention' is not supported",
    ),
    "bidirectional": (
        config(model_type="gemma3_text", rope_parameters=None, use_bidirectional_attention=True),
        "use_bidirectional_attention True is not supported",
    ),
    "hqq": (config(quantization_config={"quant_method": "hqq"}), "method 'hqq' is not"),
    "adapter": (
        lambda f: (f / "adapter_config.json").write_text('{"peft_type": "LORA"}'),
        "adapter_config.json: a PEFT or LoRA adapter is not supported",
    ),
    "float eos": (config(eos_token_id=1.0), "eos_token_id"),
    "text eos": (
        lambda f: edit_json(f / "generation_config.json", eos_token_id="</s>"),
        "generation_config.json: eos_token_id is '</s>', expected token ids",
    ),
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
        f"{K_PROJ} has dtype torch.int8",
    ),
    "tokenizer": (lambda f: (f / "tokenizer.json").write_text("{"), "the tokenizer in"),
}


def assert_refused(model, message, **options):
    with pytest.raises((ValueError, OSError), match=re.escape(message)) as caught:
        LLM(model, **options)
    assert "\n" not in str(caught.value)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("sound"))
    return folder


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_folder(tmp_path, sound, fault):
    shutil.copytree(sound, tmp_path, dirs_exist_ok=True)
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
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization is 1.5, expected above 0"),
        ({"revision": 3}, "revision is 3"),
        ({"page_size": 0}, "page_size is 0"),
        ({"max_model_len": 129}, "max_model_len is 129, expected 1 to 128"),
    ],
)
def test_a_bad_option(sound, options, message):
    assert_refused(sound, message, **options)
