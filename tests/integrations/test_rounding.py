"""`from_quantized` rounds a float checkpoint as it loads."""

import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

import fusedops
from fusedops.integrations.transformers import from_quantized, rounding
from fusedops.integrations.transformers.dequantizing_experts import DequantizingExperts
from fusedops.integrations.transformers.quantized_experts import QuantizedExperts
from fusedops.nn import QuantizedLinear
from tests.engine.tiny import edit_tensors, save_tiny
from tests.integrations.tiny_families import tiny_model
from tests.support import slow_except

TOKENS = torch.arange(3, 15).view(1, 12)
FAMILIES = ("gpt2", "mamba", "gpt_oss", "deepseek_v3", "falcon", "gpt_neox", "gemma3", "jamba")
FAMILIES += ("qwen3_omni_moe_thinker", "ernie4_5_vl_moe", "nemotron_h")


def round_like(plain, ours, format):
    """Round the float model's weights in place, wherever `ours` is packed. Return their names."""
    names = []
    for name, packed in ours.named_modules():
        if isinstance(packed, QuantizedLinear | QuantizedExperts | DequantizingExperts):
            names.append(name)
            module = plain.get_submodule(name)
            is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            is_transposed &= not isinstance(packed, DequantizingExperts)
            for key, weight in module.named_parameters():
                if not key.endswith("bias"):
                    weight = weight.data.mT if is_transposed else weight.data
                    weight.copy_(fusedops.quantize_weight(weight, format=format).dequantize())
    return names


def check_rounded(folder, plain, format="nvfp4"):
    ours, report = from_quantized(folder, format=format, output_loading_info=True)
    assert not any(report.values()), report
    names = round_like(plain, ours, format)
    actual, expected = (model(TOKENS, use_cache=False).logits for model in (ours, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    return names


@pytest.mark.parametrize("format", ["nvfp4", "int4", "uint4", "mxfp4", "fp8"])
def test_every_format_gives_quantize_weights_values(tmp_path, format):
    names = check_rounded(tmp_path, save_tiny(tmp_path, "mixtral", num_hidden_layers=1), format)
    own = [name.rpartition(".")[2] for name in names]
    assert own == ["q_proj", "k_proj", "v_proj", "o_proj", "experts"]


@pytest.mark.parametrize("family", slow_except(FAMILIES, *FAMILIES[:4]))
def test_other_families(tmp_path, family):
    plain = tiny_model(family).eval()
    plain.save_pretrained(tmp_path)
    assert check_rounded(tmp_path, plain)


@pytest.mark.parametrize("family", slow_except(["llama4_text", "lfm2_moe"], "llama4_text"))
def test_experts_that_fused_moe_lacks_stay_packed_and_take_adapters(tmp_path, family):
    peft = pytest.importorskip("peft")
    plain = tiny_model(family).eval()
    plain.save_pretrained(tmp_path)
    ours = from_quantized(tmp_path, format="nvfp4", experts_implementation="eager")
    assert any(name.endswith(".experts") for name in round_like(plain, ours, "nvfp4"))
    config = peft.LoraConfig(
        r=2,
        target_modules=[],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    plain = peft.get_peft_model(plain, config)
    plain.save_pretrained(tmp_path / "adapter")
    ours = peft.PeftModel.from_pretrained(ours, tmp_path / "adapter", is_trainable=True)
    results = []
    for model in (ours, plain):
        loss = model.eval()(TOKENS, labels=TOKENS, use_cache=False).loss
        leaves = [each for each in model.parameters() if each.requires_grad]
        results.append((loss, *torch.autograd.grad(loss, leaves)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    ours.dequantize()
    merged = ours.merge_and_unload()(TOKENS, labels=TOKENS, use_cache=False).loss
    torch.testing.assert_close(merged, results[1][0], rtol=1e-3, atol=1e-4)


def test_one_layers_floats_are_held_at_a_time(tmp_path, monkeypatch):
    save_tiny(tmp_path, "mixtral", num_hidden_layers=3).bfloat16().save_pretrained(tmp_path)
    read, stacked = rounding.StoredNames.read, []

    def watched(self, name):
        assert not any(each() is not None for each in stacked)
        tensor = read(self, name)
        stacked.extend([weakref.ref(tensor.untyped_storage())] * ("experts" in name))
        return tensor

    monkeypatch.setattr(rounding.StoredNames, "read", watched)
    model = from_quantized(tmp_path, format="int4", act_bits=8)
    assert len(stacked) == 6
    assert model.model.layers[0].self_attn.q_proj.act_bits == 8
    assert model(TOKENS).logits.dtype == torch.bfloat16


def test_a_new_head_stays_in_floats(tmp_path):
    save_tiny(tmp_path, "llama", num_hidden_layers=1)
    kind = transformers.AutoModelForSequenceClassification
    model = from_quantized(tmp_path, format="nvfp4", model_class=kind)
    assert type(model.score) is torch.nn.Linear
    assert isinstance(model.model.layers[0].mlp.up_proj, QuantizedLinear)


EXPERT = "model.layers.0.block_sparse_moe.experts.%d.w1.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {QUERY: None}, "q_proj.weight is missing"),
        (lambda t: {QUERY: t[QUERY][1:]}, "q_proj.weight has shape"),
        (lambda t: {QUERY: t[QUERY].to(torch.float8_e4m3fn)}, "has dtype"),
        (lambda t: {QUERY: t[QUERY] * torch.nan}, "q_proj can't be rounded"),
        (lambda t: {"extra": torch.ones(1)}, "no place for these tensors: extra"),
        (lambda t: {EXPERT % 9: t[EXPERT % 1], EXPERT % 1: None}, "1.w1.weight is missing"),
        (lambda t: {EXPERT % 3: None}, "make up"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, edit, message):
    save_tiny(tmp_path, "mixtral", num_hidden_layers=1, num_local_experts=4)
    edit_tensors(tmp_path, edit(load_file(tmp_path / "model.safetensors")))
    with pytest.raises(ValueError, match=message):
        from_quantized(tmp_path, format="nvfp4")


def test_bad_options_are_refused_before_the_folder_is_read():
    with pytest.raises(ValueError, match="format is 'nf4', expected"):
        from_quantized("no-such-folder", format="nf4")
    with pytest.raises(ValueError, match="act_bits, for mxfp4, is 4, expected 16"):
        from_quantized("no-such-folder", format="mxfp4", act_bits=4)
