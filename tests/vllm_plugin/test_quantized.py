"""Folders from `fusedops quantize` in vLLM."""

import pytest
import torch
from safetensors.torch import save_file
from vllm.platforms import current_platform

from fusedops.engine.quantizing.pipeline import quantize_model
from fusedops.integrations.transformers import from_quantized
from tests.engine.tiny import assert_logprobs_match, edit_json, edit_tensors, random_prompts
from tests.vllm_plugin.serving import (
    ON_GPU,
    OUR_NORMS,
    add_lora,
    assert_same,
    engine_logprobs,
    running_kernels,
    save_for_vllm,
    start_vllm,
    vllm_logprobs,
)


def quantized(folder, family, recipe="integer", act_bits=16):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
    if family in ("qwen3_moe", "glm4_moe"):
        sizes["moe_intermediate_size"] = 128
    save_for_vllm(folder / "float", family, **sizes)
    quantize_model(
        str(folder / "float"), folder / "int4", calibration=None, act_bits=act_bits, recipe=recipe,
        count=2, seed=0, device=torch.device("cpu"), progress=lambda layers, _: layers,
    )  # fmt: skip
    return folder / "int4"


@pytest.mark.parametrize(
    ("family", "recipe", "act_bits"),
    [("llama", "integer", 4), ("qwen2", "apex4-mixed", 8), ("mixtral", "integer", 4)],
)
def test_the_kernels_give_the_engines_tokens(tmp_path, family, recipe, act_bits):
    folder, prompts = quantized(tmp_path, family, recipe, act_bits), random_prompts(3, 18)
    with start_vllm(folder) as llm, running_kernels("gemm"):
        results = vllm_logprobs(llm, prompts, 3)
    expected = engine_logprobs(folder, prompts, 3)
    assert [tokens for tokens, _ in results] == [tokens for tokens, _ in expected]


@pytest.mark.parametrize(
    "family", ["llama", "phi3", "gemma3_text", "qwen3_moe", "granitemoe", "gpt_oss", "glm4_moe"]
)
def test_every_tensor_of_a_folder_finds_its_layer(tmp_path, family):
    """With float activations, since a last bit can change a quantized one by a whole step."""
    folder, prompts = quantized(tmp_path, family), random_prompts(3, 18)
    with start_vllm(folder) as llm:
        results = vllm_logprobs(llm, prompts, 2)
    assert_same(results, engine_logprobs(folder, prompts, 2), atol=1e-3)


@pytest.mark.parametrize(("family", "is_expert_parallel"), [("gpt_oss", False), ("mixtral", True)])
def test_two_ranks(tmp_path, family, is_expert_parallel):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    folder, prompts = quantized(tmp_path, family), random_prompts(3, 18)
    ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": is_expert_parallel}
    with start_vllm(folder, **ranks) as llm:
        results = vllm_logprobs(llm, prompts, 2)
    assert_same(results, engine_logprobs(folder, prompts, 2), atol=1e-3)


def test_it_compiles_with_our_norms(tmp_path):
    folder, prompts = quantized(tmp_path, "mixtral"), random_prompts(3, 18)
    compiled = {"enforce_eager": False, "compilation_config": {"mode": 3, "custom_ops": ["none"]}}
    compiled["kernel_config"] = {"enable_jit_warmup": ON_GPU}  # it takes no interpreted kernels
    with start_vllm(folder, **compiled | OUR_NORMS) as llm, running_kernels("norm", "gemm"):
        results = vllm_logprobs(llm, prompts, 2)
    assert_same(results, engine_logprobs(folder, prompts, 2), atol=1e-3)


@pytest.mark.skipif(ON_GPU, reason="vLLM's LoRA kernels take no fp32")
def test_lora_on_a_dense_folder(tmp_path):
    folder, prompts = quantized(tmp_path, "llama"), random_prompts(3, 18)
    model = from_quantized(str(folder), dtype="float32").requires_grad_(False)
    names = ("q_proj", "v_proj", "o_proj", "up_proj", "down_proj")
    adapter = add_lora(model, tmp_path / "adapter", names)
    with start_vllm(folder, enable_lora=True) as llm:
        results = vllm_logprobs(llm, prompts, 2, lora_request=adapter)
    assert_logprobs_match(model, prompts, results)


@pytest.mark.skipif(ON_GPU, reason="vLLM's LoRA kernels take no fp32")
def test_an_adapter_for_other_activations_is_refused(tmp_path):
    folder = quantized(tmp_path, "llama", act_bits=4)
    adapter = add_lora(from_quantized(folder), tmp_path / "adapter", ("q_proj",))
    record = {"fusedops_act_bits": {"*": 16}}
    edit_json(tmp_path / "adapter/adapter_config.json", auto_mapping=record)
    with (
        start_vllm(folder, enable_lora=True) as llm,
        pytest.raises(ValueError, match="trained with 16-bit activations"),
    ):
        llm.llm_engine.add_lora(adapter)


@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"cpu_offload_gb": 1}, {}, "can't be served with --cpu-offload-gb"),
        ({"enable_sleep_mode": True}, {}, "can't be served with --enable-sleep-mode"),
        ({}, {"model.norm.weight": None}, "model.norm.weight is missing"),
        ({}, {"model.norm.bias": torch.ones(128)}, "no place for these tensors: model.norm.bias"),
    ],
)
def test_it_is_refused_at_start_up(tmp_path, monkeypatch, options, tensors, message):
    # On a CPU, vLLM would refuse sleep mode itself.
    monkeypatch.setattr(type(current_platform), "is_sleep_mode_available", lambda _: True)
    folder = quantized(tmp_path, "llama")
    edit_tensors(folder, tensors)
    with pytest.raises(ValueError, match=message), start_vllm(folder, **options):
        pass


def test_a_stray_file_and_a_refused_reload_change_nothing(tmp_path):
    folder, prompts = quantized(tmp_path, "llama"), random_prompts(3)
    save_file({"model.norm.weight": torch.zeros(128)}, folder / "old.safetensors")
    with start_vllm(folder) as llm:
        with pytest.raises(ValueError, match="can't be reloaded"):
            llm.collective_rpc("reload_weights")
        results = vllm_logprobs(llm, prompts, 2)
    assert_same(results, engine_logprobs(folder, prompts, 2), atol=1e-3)


def test_a_float_model_is_sent_to_the_other_method(tmp_path):
    save_for_vllm(tmp_path, "mixtral")
    with (
        pytest.raises(ValueError, match="use --quantization fusedops_experts"),
        start_vllm(tmp_path, quantization="fusedops"),
    ):
        pass
