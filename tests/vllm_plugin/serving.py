"""Runs the real vLLM on tiny models, and compares it with our engine or with transformers."""

import contextlib
import json

import pytest
import torch
import vllm
from safetensors.torch import save_file
from vllm.distributed.parallel_state import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest

import fusedops
from fusedops.runtime.interpreter.counts import count_launches
from tests.engine.tiny import FAMILIES, all_logprobs, save_tiny

ON_GPU = torch.cuda.is_available()
# A budget of 16 tokens cuts longer prompts into chunks, which share their steps with decodes.
OPTIONS = {
    "attention_backend": "FUSEDOPS",
    "skip_tokenizer_init": True,
    "dtype": "float32",
    "enforce_eager": not ON_GPU,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,
    "block_size": 32,
    "kv_cache_memory_bytes": 2**22,
    "gpu_memory_utilization": 0.05,
    "max_logprobs": -1,
    "compilation_config": {"custom_ops": ["none"]},
}
OUR_NORMS = {"ir_op_priority": {"rms_norm": ["fusedops"], "fused_add_rms_norm": ["fusedops"]}}
OUR_EXPERTS = {"quantization": "fusedops_experts"}


def save_for_vllm(folder, family="llama", **settings):
    if family == "deepseek_v3":
        if ON_GPU:
            pytest.skip("there vLLM wants an MLA prefill kernel of its own, and has none for fp32")
        # vLLM's model has no attention bias, and reads two settings that transformers assumes.
        settings |= {"attention_bias": False, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    if family == "glm4_moe":
        settings |= {"attention_bias": False}
    if family == "gpt_oss":
        betas = {"beta_fast": 32.0, "beta_slow": 1.0}  # transformers' defaults, which vLLM requires
        settings |= {"rope_parameters": FAMILIES[family]["rope_parameters"] | betas}
    return save_tiny(folder, family, **settings)


def add_lora(model, folder, names, rank=8):
    """Gives the model a random adapter, and saves it as PEFT does."""
    tensors = {}
    for name, layer in model.named_modules():
        if name.endswith(names):
            a, b = torch.randn(rank, layer.in_features), torch.randn(layer.out_features, rank)
            a, b = a / 16, b / 4
            layer.register_forward_hook(lambda _, x, y, a=a, b=b: y + x[0] @ a.T @ b.T)
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": names}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest("adapter", 1, str(folder))


@contextlib.contextmanager
def start_vllm(folder, **options):
    llm = None
    try:
        llm = vllm.LLM(str(folder), **OPTIONS | options)
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


@contextlib.contextmanager
def running_kernels(*expected):
    """Runs our Triton kernels. On a CPU it checks that one with each word in its name ran."""
    with fusedops.backend("triton"), count_launches() as launches:
        yield
    names = {launch.kernel for launch in launches}
    assert ON_GPU or all(any(word in name for name in names) for word in expected), names


def vllm_logprobs(llm, prompts, steps, **options):
    """For each prompt, its greedy tokens and their steps' [steps, V] logprobs."""
    params = vllm.SamplingParams(
        temperature=0, max_tokens=steps, logprobs=-1, ignore_eos=True, detokenize=False
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = [each.outputs[0] for each in llm.generate(prompts, params, use_tqdm=False, **options)]
    return [
        (
            list(output.token_ids),
            torch.tensor([[s[t].logprob for t in range(len(s))] for s in output.logprobs]),
        )
        for output in outputs
    ]


def engine_logprobs(folder, prompts, steps, **options):
    with fusedops.LLM(folder, **{"dtype": "float32"} | options) as llm:
        return all_logprobs(llm, prompts, steps)


def assert_same(results, expected, atol=1e-4):
    for (tokens, logprobs), (wanted_tokens, wanted) in zip(results, expected, strict=True):
        assert tokens == wanted_tokens
        torch.testing.assert_close(logprobs, wanted, rtol=0, atol=atol)
