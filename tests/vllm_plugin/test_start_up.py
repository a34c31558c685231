"""What the plug-in does before it is chosen, and what it refuses."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from fusedops.integrations.vllm import register
from fusedops.integrations.vllm._backend import FusedopsBackend
from tests.engine.tiny import edit_tensors, save_tiny
from tests.vllm_plugin.serving import OUR_EXPERTS, save_for_vllm, start_vllm


@pytest.mark.parametrize(
    ("family", "settings", "options", "message"),
    [
        ("llama", {"head_dim": 576}, {}, "head_size above 512"),
        ("llama", {}, {"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ("llama", {}, {"kv_cache_dtype": "float16"}, "incompatible with dtype"),
        ("llama", {}, {"attention_config": {"use_non_causal": True}}, "non-causal"),
        ("mixtral", {}, OUR_EXPERTS | {"enable_lora": True}, "--enable-lora"),
    ],
)
def test_it_is_refused_at_start_up(tmp_path, family, settings, options, message):
    save_tiny(tmp_path, family, **settings)
    with pytest.raises(ValueError, match=message), start_vllm(tmp_path, **options):
        pass


@pytest.mark.parametrize(
    ("capability", "cache", "reasons"),
    [
        ((7, 5), "auto", ["compute capability not supported"]),
        ((8, 6), "fp8", ["an fp8 KV cache needs sm_89 or newer: use fp8_e5m2"]),
        ((8, 0), "fp8_e5m2", []),
        ((8, 9), "fp8", []),
    ],
)
def test_what_an_older_gpu_is_refused(capability, cache, reasons):
    layer = AttentionSelectorConfig(128, torch.float16, cache, None)._asdict()
    gpu = DeviceCapability(*capability)
    assert FusedopsBackend.validate_configuration(device_capability=gpu, **layer) == reasons


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn.o_proj", "block_sparse_moe.gate"])
def test_our_experts_leave_the_check_for_missing_weights_on(tmp_path, name):
    save_tiny(tmp_path, "mixtral")
    edit_tensors(tmp_path, {f"model.layers.1.{name}.weight": None})
    with (
        pytest.raises(ValueError, match=f"not initialized from checkpoint.*{name}"),
        start_vllm(tmp_path, **OUR_EXPERTS),
    ):
        pass


@pytest.mark.parametrize(("name", "projection"), [("w1", "gate"), ("w3", "up"), ("w2", "down")])
def test_one_missing_expert_is_named(tmp_path, name, projection):
    save_tiny(tmp_path, "mixtral")
    edit_tensors(tmp_path, {f"model.layers.1.block_sparse_moe.experts.2.{name}.weight": None})
    message = f"the {projection} projection of model.layers.1.block_sparse_moe.experts.2 is missing"
    with pytest.raises(ValueError, match=message), start_vllm(tmp_path, **OUR_EXPERTS):
        pass


def test_a_model_with_its_own_mla_prefill_is_refused(tmp_path, monkeypatch):
    """DeepSeek stands in for Kimi-Linear, whose code in vLLM needs CUDA's libraries to import."""
    monkeypatch.setattr("fusedops.integrations.vllm._refusals._OWN_MLA_PREFILL", ("DeepseekV3",))
    save_for_vllm(tmp_path, "deepseek_v3")
    with pytest.raises(ValueError, match="can't serve DeepseekV3ForCausalLM"), start_vllm(tmp_path):
        pass


def test_nothing_is_ours_until_it_is_chosen(tmp_path):
    save_tiny(tmp_path)
    with start_vllm(tmp_path) as llm:
        config = llm.llm_engine.vllm_config
    assert config.quant_config is None
    assert "fusedops" not in repr(config.kernel_config)


def test_a_spawned_process_unpickles_the_backend_before_it_loads_plug_ins():
    register()
    script = "import pickle, sys; assert pickle.load(sys.stdin.buffer).name == 'FUSEDOPS'"
    backend = pickle.dumps(AttentionBackendEnum["FUSEDOPS"])
    subprocess.run([sys.executable, "-c", script], input=backend, check=True)


def test_under_another_version_it_says_so_once_and_registers_nothing(tmp_path):
    (tmp_path / "vllm-0.36.0.dist-info").mkdir()
    (tmp_path / "vllm-0.36.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.36.0\n")
    twice = "from fusedops.integrations.vllm import register; register(); register()"
    script = f"""{twice}
import subprocess, sys
subprocess.run([sys.executable, "-c", {twice!r}], check=True)
assert "vllm" not in sys.modules
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stderr == "fusedops' plug-in is off: it needs vLLM 0.35.0, not 0.36.0.\n"
