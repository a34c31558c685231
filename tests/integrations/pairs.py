"""Tiny models in pairs, one patched and one eager and unpatched, and ways to compare them."""

import copy

import pytest
import torch
import transformers

import fusedops
from tests.support import DEVICE

FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "mixtral": {"num_local_experts": 3, "sliding_window": 5},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "granitemoe": {"num_local_experts": 3, "attention_multiplier": 0.4, "residual_multiplier": 0.5},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 4},
}
every_family = pytest.mark.parametrize("family", FAMILIES)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def tiny(family, **overrides):
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 24, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **sizes | FAMILIES.get(family, {}) | overrides
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.set_experts_implementation("eager")
    for name, parameter in model.named_parameters():
        parameter.detach().normal_(mean=1.0 if "norm" in name else 0.0, std=0.2)
    return model.to(DEVICE).eval()


def pair(family, loss=False, **overrides):
    plain = tiny(family, **overrides)
    patched = copy.deepcopy(plain)
    report = fusedops.patch(patched, loss=loss)
    assert report.left == {}
    return patched, plain


def tokens(*shape):
    return torch.randint(1, 128, shape).to(DEVICE)


def with_gradients(model, logits):
    seed = torch.linspace(-1, 1, logits.numel(), device=DEVICE).view_as(logits).sin()
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    (logits * seed).mean(-1).sum().backward()
    grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named.items()}
    return logits, grads
