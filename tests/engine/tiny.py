"""Tiny random models, written by transformers and run by it as the judge."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fusedops import LLM, SamplingParams

VOCAB = 96
_GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
    "attention_bias": True,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 16},
}
_HYBRID_MOE = _HYBRID | {
    **{"num_experts": 4, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 32},
}
HYBRIDS = {
    "qwen3_next": _HYBRID_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3_5_text": _HYBRID | {"attention_bias": True},
    "qwen3_5_moe_text": _HYBRID_MOE,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5, "head_dim": 24},
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": {"head_dim": 32},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [0],
    },
    "granitemoe": {
        "num_local_experts": 4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
    },
    "ministral": {
        "sliding_window": 4,
        "head_dim": 16,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 5.0,
    },
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 6},
    "olmo2": {"attention_bias": True},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "sliding_window": 4,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "truncate": False,
            "original_max_position_embeddings": 32,
        },
    },
    "deepseek_v3": {
        **_GROUPED_EXPERTS,
        **{"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32},
        **{"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 16},
        "rope_parameters": {
            **{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
            **{"mscale": 1.0, "mscale_all_dim": 0.7},
        },
    },
    "glm4_moe": {**_GROUPED_EXPERTS, "n_shared_experts": 2, "head_dim": 32, "use_qk_norm": True},
    **HYBRIDS,
}


def save_tiny(folder, family="llama", save_options=None, **overrides):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    settings = copy.deepcopy(sizes | FAMILIES[family] | overrides)  # configs edit their dicts
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # The default initialisation leaves biases at 0 and norms at 1, which would hide mistakes.
    for name, parameter in model.named_parameters():
        parameter.normal_(mean=1.0 if "norm" in name else 0.0, std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)
    model.save_pretrained(folder, **save_options or {})
    return model


def greedy(max_tokens, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def random_prompts(*lengths):
    return [torch.randint(VOCAB, (length,)).tolist() for length in lengths]


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def assert_same_logits(folder, model, lengths=(19, 1), steps=3, **options):
    """Compares every log-probability of each step, prefill and decode."""
    prompts = random_prompts(*lengths)
    llm = LLM(folder, dtype="float32", **options)
    assert_logprobs_match(model, prompts, all_logprobs(llm, prompts, steps))


def all_logprobs(llm, prompts, steps):
    """For each prompt, its greedy tokens and their steps' [steps, V] logprobs."""
    outputs = [each.outputs[0] for each in llm.generate(prompts, greedy(steps, logprobs=-1))]
    return [
        (o.token_ids, torch.tensor([[s[t].logprob for t in range(len(s))] for s in o.logprobs]))
        for o in outputs
    ]


def assert_logprobs_match(model, prompts, results):
    for prompt, (tokens, logprobs) in zip(prompts, results, strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0]
        expected = logits[-len(tokens) :].log_softmax(-1)
        torch.testing.assert_close(logprobs, expected, rtol=0, atol=1e-4)


def assert_scored(model, result, count):
    """Compares `prompt_logprobs`, with the top `count` tokens at each position."""
    prompt, (first, *entries) = result.prompt_token_ids, result.prompt_logprobs
    assert first is None
    rows = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    for token, entry, row in zip(prompt[1:], entries, rows, strict=True):
        assert list(entry) == list(dict.fromkeys([token, *row.topk(count).indices.tolist()]))
        for candidate, found in entry.items():
            assert found.logprob == pytest.approx(row[candidate].item(), abs=1e-4)
            assert found.rank == (row > row[candidate]).sum() + 1


def edit_json(path, **changes):
    """A change to None removes the key."""
    settings = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({k: v for k, v in settings.items() if changes.get(k, 0) is not None})
    )


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file(
        {k: v.clone() for k, v in tensors.items() if v is not None}, folder / "model.safetensors"
    )


def add_byte_tokenizer(folder):
    """One token per byte, and token 256 to end the text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocab = {symbol: i for i, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}bot:"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def add_sentencepiece_tokenizer(folder):
    """Llama 2's kind: a few pieces, a token for each other byte, and a BOS. It has 268 tokens."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "E", "N", "D", "▁a", "▁b", "EN"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [("▁", "a"), ("▁", "b"), ("E", "N")]
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def make_model_say(monkeypatch, tokens):
    """Make the sampler give these tokens, one for each step."""
    script = iter(tokens)
    monkeypatch.setattr(
        "fusedops.engine.running.sampler.sample",
        lambda logits, **_: logits.new_full((len(logits),), next(script, 0), dtype=torch.int32),
    )
