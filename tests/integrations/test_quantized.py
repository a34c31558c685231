"""transformers loads quantized checkpoints with their weights packed."""

import copy
import re

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM
from transformers.quantizers import auto

import fusedops
from fusedops import LLM
from fusedops.engine.quantizing.pipeline import quantize_model
from fusedops.integrations.transformers import from_quantized, register
from fusedops.nn import QuantizedLinear
from tests.cli.test_quantize import VERSION_1
from tests.engine.makers import GPT_OSS, MAKERS, save_quantized
from tests.engine.tiny import (
    FAMILIES,
    HYBRIDS,
    all_logprobs,
    assert_logprobs_match,
    edit_tensors,
    save_tiny,
)

PROMPTS = [[5, 9, 30, 2, 17]]
OWN_NAMES = ("llama", "phi3", "granitemoe", "gpt_oss")  # the others name their modules as these do


def our_folder(folder, family="llama", recipe="integer", act_bits=16, **sizes):
    """What `fusedops quantize` makes of a tiny model."""
    sizes = {"max_position_embeddings": 16, "num_hidden_layers": 1} | sizes
    if family in ("ministral", "gemma3_text", "qwen3_moe", "glm4_moe", *HYBRIDS):
        sizes["num_hidden_layers"] = 2
    save_tiny(folder / "float", family, **sizes)
    return quantize_tiny(folder, recipe, act_bits)


def quantize_tiny(folder, recipe, act_bits=16):
    quantize_model(
        str(folder / "float"), folder / "int4", calibration=None, act_bits=act_bits, recipe=recipe,
        count=2, seed=0, device=torch.device("cpu"), progress=lambda layers, _: layers,
    )  # fmt: skip
    return folder / "int4"


def load(folder, **options):
    register()
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def assert_the_engines_logits(folder, model):
    llm = LLM(folder, dtype="float32", device="cpu")
    assert_logprobs_match(model, PROMPTS, all_logprobs(llm, PROMPTS, 1))


def assert_is_packed(model):
    for name, parameter in model.model.layers.named_parameters():
        is_small = parameter.ndim == 1 or name.endswith(("_bias", ".gate.weight", "router.weight"))
        assert is_small or re.search("conv1d|in_proj_[ab]|shared_expert_gate", name), name


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        *(
            pytest.param(family, "integer", marks=[pytest.mark.slow] * (family not in OWN_NAMES))
            for family in FAMILIES
            if family != "deepseek_v3"  # which `fusedops quantize` refuses
        ),
        ("llama", "apex4-mixed"),
        ("phi3", "apex4-mixed"),
    ],
)
def test_our_folder_gives_the_engines_logits(tmp_path, family, recipe):
    folder = our_folder(tmp_path, family, recipe)
    model = load(folder)
    assert_is_packed(model)
    assert_the_engines_logits(folder, model)
    assert_the_engines_logits(folder, model.dequantize())
    model.save_pretrained(tmp_path / "plain")
    assert_the_engines_logits(tmp_path / "plain", model)


@pytest.mark.parametrize("recipe", ["integer", "apex4-mixed"])
def test_a_version_1_folder_loads(recipe):
    assert_the_engines_logits(VERSION_1 / recipe, load(VERSION_1 / recipe))


@pytest.mark.parametrize("model_class", [AutoModelForCausalLM, AutoModel])
def test_without_register_our_folder_fails_to_load(tmp_path, monkeypatch, model_class):
    folder = our_folder(tmp_path)
    for registry in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        monkeypatch.delitem(registry, "fusedops", raising=False)
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        model_class.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("gptq-act-order", "mixtral"),
        ("awq", "phi3"),
        ("ct-nvfp4", "llama"),
        ("fp8", "mixtral"),
        ("", "gpt_oss"),
    ],
)
def test_other_tools_checkpoints_load_packed(tmp_path, name, family):
    plain = save_quantized(tmp_path, MAKERS.get(name, GPT_OSS), family)
    model, report = from_quantized(tmp_path, output_loading_info=True, use_cache=False)
    assert not any(report.values()), report
    assert not model.config.use_cache
    if name:
        assert_is_packed(model)
    tokens = torch.tensor(PROMPTS)
    torch.testing.assert_close(model(tokens).logits, plain(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["gptq", "modelopt", "fp8"])
def test_a_quantized_router_and_head(tmp_path, name):
    def choose(module, usual):
        return MAKERS[name] if module.endswith(("lm_head", ".gate")) else usual

    sizes = {"num_local_experts": 32, "intermediate_size": 64}
    plain, tokens = (
        save_quantized(tmp_path, MAKERS[name], "mixtral", choose, **sizes),
        torch.tensor(PROMPTS),
    )
    model, report = from_quantized(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    logits = model.requires_grad_(True)(tokens).logits
    torch.testing.assert_close(logits, plain(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "act_bits"), [("llama", 4), ("phi3", 16), ("gemma3_text", 16)])
def test_compressed_tensors_reads_our_nvfp4_folder(tmp_path, family, act_bits):
    pytest.importorskip("compressed_tensors")
    folder = our_folder(tmp_path, family, "nvfp4", act_bits)
    options = transformers.CompressedTensorsConfig(run_compressed=False)
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        theirs = AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=options, dtype="bfloat16"
        )
    ours = dict(from_quantized(folder).named_modules())
    for name, layer in theirs.named_modules():
        if name.endswith("_proj"):
            torch.testing.assert_close(layer.weight, ours[name].weight.dequantize().bfloat16())
            assert hasattr(layer, "input_global_scale") == (act_bits == 4)
    if family == "llama":  # vLLM fuses these, and keeps one global scale
        block = theirs.model.layers[0].self_attn
        assert block.q_proj.weight_global_scale == block.v_proj.weight_global_scale


@pytest.mark.parametrize("family", ["llama", "phi3", "mixtral"])
def test_our_nvfp4_folder_gives_the_engines_logits(tmp_path, family):
    folder = our_folder(tmp_path, family, "nvfp4")
    assert_the_engines_logits(folder, from_quantized(folder))


def test_loading_options(tmp_path):
    folder, tokens = our_folder(tmp_path, "mixtral", act_bits=4), torch.tensor(PROMPTS)
    model = load(folder, dtype="bfloat16", device_map="auto", attn_implementation="fusedops")
    assert model.model.layers[0].self_attn.q_proj.act_bits == 4
    assert model.generate(tokens.to(model.device), max_new_tokens=2).shape == (1, 7)
    model = from_quantized(folder, act_bits=16)
    headless = from_quantized(folder, act_bits=16, model_class=AutoModel)
    assert torch.equal(headless(tokens).last_hidden_state, model.model(tokens).last_hidden_state)
    patched = copy.deepcopy(model)
    assert "runs fused_moe already" in fusedops.patch(patched).left["model.layers.0.mlp.experts"]
    torch.testing.assert_close(patched(tokens).logits, model(tokens).logits, rtol=0, atol=1e-4)
    assert isinstance(patched.model.layers[0].self_attn.o_proj, QuantizedLinear)


def test_a_quantized_layer_that_the_model_omits_is_passed_over(tmp_path):
    """DeepSeek-V3's checkpoint has a layer 61, for multi-token prediction."""
    plain, tokens = save_quantized(tmp_path, MAKERS["fp8"], "deepseek_v3"), torch.tensor(PROMPTS)
    extra, _ = MAKERS["fp8"].pack(torch.randn(128, 128))
    edit_tensors(tmp_path, {f"model.layers.61.self_attn.o_proj.{k}": v for k, v in extra.items()})
    model, report = from_quantized(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(model(tokens).logits, plain(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        (
            {"self_attn.o_proj.weight_scale_inv": None},
            "o_proj.weight has dtype torch.float8_e4m3fn",
        ),
        (
            {
                f"block_sparse_moe.experts.{expert}.w{number}.weight_scale_inv": None
                for expert in range(2)
                for number in (1, 2, 3)
            },
            "experts.0.w1.weight has dtype torch.float8_e4m3fn",
        ),
        ({"input_layernorm.weight": torch.ones(1)}, r"input_layernorm.weight has shape \[1\]"),
    ],
)
def test_a_tensor_that_is_not_the_models_float_names_its_file(tmp_path, changes, fault):
    save_quantized(tmp_path, MAKERS["fp8"], "mixtral", num_local_experts=2)
    edit_tensors(tmp_path, {f"model.layers.0.{name}": each for name, each in changes.items()})
    with pytest.raises(ValueError, match=rf"model\.safetensors: tensor .*{fault}"):
        from_quantized(tmp_path)


def test_what_cannot_be_loaded_or_saved_is_refused(tmp_path):
    folder = our_folder(tmp_path)
    with pytest.raises(
        ValueError, match=r"isn't quantized; give format= .* run `fusedops quantize`"
    ):
        from_quantized(tmp_path / "float")
    with pytest.raises(ValueError, match="can't be offloaded"):
        load(folder, device_map={"model": "disk", "lm_head": "cpu"})
    with pytest.raises(ValueError, match="not serializable"):
        load(folder).save_pretrained(tmp_path / "copy")
    edit_tensors(folder, {"model.embed_tokens.codes": torch.zeros(2, dtype=torch.uint8)})
    with pytest.raises(ValueError, match=r"these tensors: model\.embed_tokens\.codes"):
        load(folder)
    edit_tensors(folder, {"model.layers.0.mlp.down_proj.codes": torch.zeros(2, dtype=torch.uint8)})
    with pytest.raises(
        ValueError, match=r"model\.safetensors: tensor .*down_proj\.codes has shape"
    ):
        load(folder)
