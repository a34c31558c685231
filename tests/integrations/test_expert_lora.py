"""PEFT's LoRA on experts runs in `fused_moe`, and means the same on float and packed experts."""

import copy

import pytest
import torch
from torch.nn.utils import parametrize

import fusedops
from fusedops.integrations.transformers import from_quantized
from tests.engine.makers import GPT_OSS, MAKERS, save_quantized
from tests.integrations.test_qlora import TOKENS, gradients, peft, with_lora

PROJECTIONS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(scope="module", params=["mixtral", "gpt_oss"])
def saved(request, tmp_path_factory):
    """A 4-bit folder, and its dequantized copy. GPT-OSS's floats lie transposed, with biases."""
    folder = tmp_path_factory.mktemp(request.param)
    maker = GPT_OSS if request.param == "gpt_oss" else MAKERS["ct-nvfp4"]
    return folder, save_quantized(folder, maker, request.param)


def on_experts(model, parameters=PROJECTIONS):
    return with_lora(model, [], target_parameters=parameters, lora_alpha=2)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("is_packed", [True, False], ids=["packed", "patched"])
def test_logits_and_gradients_are_pefts_with_no_merged_weight(saved, is_packed, monkeypatch):
    folder, plain = saved
    stock = on_experts(copy.deepcopy(plain))
    expected = stock(TOKENS).logits, gradients(stock)
    ours = on_experts(from_quantized(folder) if is_packed else copy.deepcopy(plain))
    fusedops.patch(ours, attention=False)
    monkeypatch.delattr(parametrize, "register_parametrization")  # through which PEFT merges
    assert_close((ours(TOKENS).logits, gradients(ours)), expected)
    assert all(gradient.any() for gradient in expected[1].values())
    with ours.disable_adapter():
        assert_close(ours(TOKENS).logits, plain(TOKENS).logits)


def test_an_adapter_moves_between_float_and_packed_experts_and_merges(saved, tmp_path):
    folder, plain = saved
    stock = on_experts(copy.deepcopy(plain))
    stock.save_pretrained(tmp_path / "from-float")
    packed = peft.PeftModel.from_pretrained(from_quantized(folder), tmp_path / "from-float")
    assert_close(packed(TOKENS).logits, expected := stock(TOKENS).logits)
    packed.save_pretrained(tmp_path / "from-packed")
    back = peft.PeftModel.from_pretrained(copy.deepcopy(plain), tmp_path / "from-packed")
    assert torch.equal(back(TOKENS).logits, expected)
    natively = from_quantized(folder)
    natively.load_adapter(str(tmp_path / "from-float"))
    assert_close(natively(TOKENS).logits, expected)

    with pytest.raises(AttributeError, match=r"dequantize\(\)"):
        packed.merge_and_unload()
    packed.dequantize()
    assert_close(packed(TOKENS).logits, expected)
    assert_close(packed.merge_and_unload()(TOKENS).logits, expected)


def test_two_adapters_at_once_on_one_projection_and_compiled(saved):
    folder, plain = saved
    models = [
        on_experts(m, PROJECTIONS[1:]) for m in (from_quantized(folder), copy.deepcopy(plain))
    ]
    for model in models:
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=3, target_modules=[], target_parameters=PROJECTIONS[1:], init_lora_weights=False
        )
        model.add_adapter("second", config)
        model.base_model.set_adapter(["default", "second"])
    assert_close(*map(gradients, models))
    mlp = models[0].get_base_model().model.layers[0].mlp
    x = torch.randn(1, 5, plain.config.hidden_size)
    assert_close(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), mlp(x))


def test_all_linear_reaches_the_experts_that_it_does_in_floats(saved):
    folder, plain = saved
    ours, stock = (
        with_lora(m, "all-linear") for m in (from_quantized(folder), copy.deepcopy(plain))
    )
    assert_close(gradients(ours), gradients(stock))
    assert not any(name.endswith("_proj") for name in ours.state_dict())
