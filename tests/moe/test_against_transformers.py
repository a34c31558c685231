"""Routers and experts against transformers' own, in outputs and in every gradient."""

import importlib

import pytest
import torch
import torch.nn.functional as F
import transformers

from fusedops import fused_moe, route
from tests.support import DEVICE, as_tuple, randn

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_experts_per_tok": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def plain_block(block, x, router, **options):
    experts = block.experts
    return fused_moe(
        x, experts.gate_up_proj, experts.down_proj, *route(F.linear(x, router.weight), 3, **options)
    )


def gpt_oss(block, x):
    experts = block.experts
    return fused_moe(
        x,
        experts.gate_up_proj.mT,
        experts.down_proj.mT,
        *route(F.linear(x, block.router.weight, block.router.bias), 3),
        activation="gpt_oss",
        interleaved=True,
        gate_up_bias=experts.gate_up_proj_bias,
        down_bias=experts.down_proj_bias,
    )


def deepseek(block, x):
    options = {"scoring": "sigmoid", "num_groups": 4, "top_groups": 2, "scale": 2.5}
    bias = block.gate.e_score_correction_bias
    return plain_block(block, x, block.gate, bias=bias, **options) + block.shared_experts(x)


BLOCKS = {
    "mixtral": (
        "MixtralSparseMoeBlock",
        {"num_local_experts": 8},
        lambda b, x: plain_block(b, x, b.gate),
    ),
    "qwen3_moe": (
        "Qwen3MoeSparseMoeBlock",
        {"num_experts": 8, "moe_intermediate_size": 24, "norm_topk_prob": False},
        lambda b, x: plain_block(b, x, b.gate, renormalize=False),
    ),
    "granitemoe": (
        "GraniteMoeMoE",
        {"num_local_experts": 8},
        lambda b, x: plain_block(b, x, b.router),
    ),
    "gpt_oss": ("GptOssMLP", {"num_local_experts": 8}, gpt_oss),
    "deepseek_v3": (
        "DeepseekV3MoE",
        {"n_routed_experts": 12, "moe_intermediate_size": 24, "n_group": 4, "topk_group": 2},
        deepseek,
    ),
}


@pytest.mark.parametrize("family", BLOCKS)
def test_outputs_and_gradients(backend, family):
    name, settings, ours = BLOCKS[family]
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    config._experts_implementation = "eager"
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    block = getattr(module, name)(config).to(DEVICE)
    for tensor in block.state_dict().values():
        tensor.copy_(randn(*tensor.shape, std=0.3))
    x, seed = randn(11, 32, std=3).requires_grad_(), randn(11, 32)

    outputs = ours(block, x), as_tuple(block(x[None]))[0][0]
    results = [(y, *torch.autograd.grad(y, (x, *block.parameters()), seed)) for y in outputs]
    for result, expected in zip(*results, strict=True):
        torch.testing.assert_close(
            result, expected, rtol=0, atol=2e-5 * expected.abs().max().item()
        )
