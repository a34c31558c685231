"""`from_quantized` on models whose stored names or layers are not those of a plain decoder."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fusedops.integrations.transformers import from_quantized
from fusedops.nn import QuantizedLinear
from tests.engine.makers import MAKERS, save_quantized
from tests.engine.tiny import edit_json, edit_tensors

TOKENS = torch.tensor([[5, 9, 30, 2, 17]])
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": 96, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 64}
MODELS = {
    "gpt2": {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 96, "n_positions": 8},
    "qwen2_5_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN_VISION | {"num_heads": 2}},
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "llava": {"text_config": TEXT, "vision_config": VISION},
    "mistral3": {"text_config": TEXT, "vision_config": VISION},
}
LINEAR_LAYERS = tuple(f"{name}.weight" for name in ("_proj", "c_attn", "c_fc", "fc1", "qkv"))


def save_awq(folder, family, settings=None):
    """Under the names that `save_pretrained` writes. Returns the dequantized model."""
    auto = transformers.AutoModelForImageTextToText
    auto = transformers.AutoModelForCausalLM if family == "gpt2" else auto
    config = transformers.AutoConfig.for_model(family, **settings or MODELS[family])
    auto.from_config(config).save_pretrained(folder)
    plain = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    stored, turned = dict(plain), torch.t if family == "gpt2" else torch.clone
    for name in [name for name in plain if name.endswith(LINEAR_LAYERS) and ".head." not in name]:
        tensors, meaning = MAKERS["awq"].pack(10 * turned(stored.pop(name)))
        stored |= {name.removesuffix("weight") + k: x.contiguous() for k, x in tensors.items()}
        plain[name] = turned(meaning).contiguous()
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    model = auto.from_pretrained(folder, disable_mmap=True)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=MAKERS["awq"].config)
    return model


@pytest.mark.parametrize("family", MODELS)
def test_transformers_renamings_apply(tmp_path, family):
    plain = save_awq(tmp_path, family)
    model, report = from_quantized(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    assert sum(isinstance(each, QuantizedLinear) for each in model.modules()) >= 4
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits, rtol=0, atol=1e-4)
    torch.testing.assert_close(model.dequantize().state_dict(), plain.state_dict(), rtol=0, atol=0)

    headless = from_quantized(tmp_path, model_class=transformers.AutoModel, dtype="bfloat16")
    assert {p.dtype for p in headless.parameters()} == {torch.bfloat16, torch.int32}
    name = max(name for name in load_file(tmp_path / "model.safetensors") if "qzeros" in name)
    edit_tensors(tmp_path, {name: None})
    with pytest.raises(ValueError, match=f"{name} is missing"):
        from_quantized(tmp_path)


def test_an_adapter_merges_into_a_conv1d(tmp_path):
    peft = pytest.importorskip("peft")
    save_awq(tmp_path, "gpt2")
    config = peft.LoraConfig(target_modules=["c_attn", "c_proj"], init_lora_weights=False)
    model = peft.get_peft_model(from_quantized(tmp_path), config).eval()
    expected = model(TOKENS).logits
    model.dequantize()
    torch.testing.assert_close(model.merge_and_unload()(TOKENS).logits, expected, rtol=0, atol=1e-4)


def test_a_classifier_gets_a_new_head_but_keeps_a_stored_one(tmp_path):
    save_quantized(tmp_path, MAKERS["awq"])
    options = {"model_class": transformers.AutoModelForSequenceClassification}
    _, report = from_quantized(tmp_path, output_loading_info=True, **options)
    assert report["missing_keys"] == {"score.weight"}
    edit_json(tmp_path / "config.json", architectures=["LlamaForSequenceClassification"])
    with pytest.raises(ValueError, match=r"score\.weight is missing"):
        from_quantized(tmp_path, **options)


def test_the_causal_masks_that_old_versions_stored_are_passed_over(tmp_path):
    plain, mask = save_awq(tmp_path, "gpt2"), torch.ones(1, 1, 8, 8, dtype=torch.uint8).tril()
    old = {"causal_mask": mask, "masked_bias": torch.tensor(-1e4), "attention.bias": mask}
    edit_tensors(tmp_path, {f"transformer.h.0.attn.{name}": each for name, each in old.items()})
    logits = from_quantized(tmp_path)(TOKENS).logits
    torch.testing.assert_close(logits, plain(TOKENS).logits, rtol=0, atol=1e-4)
    edit_tensors(tmp_path, {"transformer.h.0.attn.attention.bias": mask / 2})
    with pytest.raises(ValueError, match=r"these tensors: transformer.h.0.attn.attention.bias\."):
        from_quantized(tmp_path)


def test_a_text_model_passes_over_its_checkpoints_vision_tower(tmp_path):
    text = TEXT | {"intermediate_size_mlp": 64, "moe_layers": []}
    widths = ("vision_output_dim", "projector_input_dim", "projector_output_dim")
    vision = VISION | dict.fromkeys(widths, 64)
    plain = save_awq(tmp_path, "llama4", {"text_config": text, "vision_config": vision})
    model = from_quantized(tmp_path)
    assert type(model) is transformers.Llama4ForCausalLM
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits, rtol=0, atol=1e-4)
    edit_tensors(tmp_path, {"vision_model.model.layers.1.mlp.fc1.weight": torch.ones(4)})
    with pytest.raises(ValueError, match=r"these tensors: vision_model\.model\.layers\.1"):
        from_quantized(tmp_path, model_class=transformers.AutoModelForImageTextToText)
