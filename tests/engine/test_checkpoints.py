"""`LLM` on whole checkpoints of every quantized scheme."""

import json

import pytest
import torch
from safetensors.torch import load_file

from fusedops import LLM
from fusedops.checkpoints.sharding import Shard
from fusedops.engine.loading.opened import OpenedModel
from fusedops.engine.model.layer import DecoderLayer
from fusedops.runtime.devices import KNOWN_DEVICES
from tests.engine.makers import GPT_OSS, MAKERS, save_quantized
from tests.engine.test_tensor_parallel import logprobs_on_ranks
from tests.engine.tiny import (
    assert_logprobs_match,
    assert_same_logits,
    edit_json,
    edit_tensors,
    random_prompts,
)
from tests.ranks import run_ranks

CPU = torch.device("cpu")
EACH_FORMAT = ["gptq", "gptq-act-order", "awq", "ct-fp8-static", "ct-nvfp4", "ct-mxfp4", "fp8"]


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.slow), "mixtral"])
@pytest.mark.parametrize("name", MAKERS)
def test_a_model_gives_transformers_logits(tmp_path, name, family):
    model = save_quantized(tmp_path, MAKERS[name], family)
    assert_same_logits(tmp_path, model, steps=2, quantization="w4a16")


@pytest.mark.parametrize(
    ("maker", "family", "sizes"),
    [
        (GPT_OSS, "gpt_oss", {}),
        (MAKERS["awq"], "phi3", {}),
        (MAKERS["modelopt"], "qwen3_moe", {"num_hidden_layers": 2, "moe_intermediate_size": 48}),
        (MAKERS["fp8"], "deepseek_v3", {"num_hidden_layers": 2, "moe_intermediate_size": 32}),
    ],
    ids=["gpt_oss", "phi3", "qwen3_moe", "deepseek_v3"],
)
def test_other_families_layouts(tmp_path, maker, family, sizes):
    model = save_quantized(tmp_path, maker, family, **sizes)
    assert_same_logits(tmp_path, model, steps=2, quantization="w4a16")


@pytest.mark.slow
@pytest.mark.parametrize("name", EACH_FORMAT)
def test_through_the_kernels(tmp_path, kernels, name):
    model = save_quantized(tmp_path, MAKERS[name], "mixtral")
    assert_same_logits(tmp_path, model, lengths=[5], steps=2, quantization="w4a16")


@pytest.mark.parametrize("name", ["gptq-asymmetric", "ct-nvfp4", "fp8"])
def test_any_module_may_be_ignored_or_quantized(tmp_path, name):
    def choose(module, usual):
        if module.endswith(("lm_head", ".gate")):
            return MAKERS[name]
        return None if module.endswith("k_proj") else usual

    model = save_quantized(
        tmp_path, MAKERS[name], "mixtral", choose, num_local_experts=32, intermediate_size=32
    )
    assert_same_logits(tmp_path, model, steps=2, quantization="w4a16")


@pytest.mark.parametrize(
    ("ignored", "message"),
    [("1.w2", "experts are quantized differently"), ("w2", "only one of the two projections")],
)
def test_experts_must_be_quantized_alike(tmp_path, ignored, message):
    save_quantized(
        tmp_path,
        MAKERS["fp8"],
        "mixtral",
        lambda name, usual: None if name.endswith(ignored) else usual,
    )
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path)


def test_compressed_tensors_with_a_scheme_for_each_projection(tmp_path):
    names = {"q_proj": "ct-fp8-dynamic", "v_proj": "ct-fp8-static", "o_proj": "ct-asymmetric"}
    names |= {"gate_proj": "ct-mxfp4", "down_proj": "ct-nvfp4-a16", "Linear": "ct-nvfp4"}
    groups = {
        target: MAKERS[name].config["config_groups"]["g"]
        | {
            "format": MAKERS[name].config["format"],
            "targets": [target if target == "Linear" else f"re:.*{target}"],
        }
        for target, name in names.items()
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": groups,
    }
    model = save_quantized(
        tmp_path,
        MAKERS["ct-nvfp4"]._replace(config=config),
        choose=lambda module, usual: MAKERS.get(names.get(module.rpartition(".")[2]), usual),
    )
    assert_same_logits(tmp_path, model, steps=2, quantization="w4a16")
    mlp = LLM(tmp_path)._engine.model.layers[0].mlp
    assert [part.weight.act_bits for part in (*mlp.gate_up_proj.parts, mlp.down_proj)] == [
        16,
        4,
        16,
    ]


def test_experts_whose_projections_have_different_formats(tmp_path, monkeypatch):
    fp4, fp8 = MAKERS["ct-nvfp4"], MAKERS["ct-fp8-dynamic"]
    groups = {
        m.format: m.config["config_groups"]["g"] | {"format": m.config["format"]}
        for m in (fp4, fp8)
    }
    mixed = fp4._replace(config=fp4.config | {"config_groups": groups})
    model = save_quantized(
        tmp_path, mixed, "mixtral", lambda name, usual: fp8 if name.endswith("w2") else usual
    )
    assert_same_logits(tmp_path, model, steps=1, quantization="w4a16")
    monkeypatch.setattr("fusedops.checkpoints.schemes.base.has_tensor_cores", lambda *_: True)
    moe = LLM(tmp_path, device="cpu", dtype="float32")._engine.model.layers[0].mlp
    assert (moe.gate_up_proj.act_bits, moe.down_proj.act_bits) == (4, 8)
    x = torch.randn(16, 128)
    expected = model.model.layers[0].mlp(x[None])[0]
    assert 0.01 < (moe(x) - expected).norm() / expected.norm() < 0.3


def test_dummy_weights_have_the_checkpoints_format(tmp_path):
    save_quantized(tmp_path, MAKERS["fp8"])
    linear = LLM(tmp_path, load_format="dummy")._engine.model.layers[0].mlp.down_proj
    assert (linear.weight.format, linear.act_bits) == ("fp8", 8)


def test_modelopt_may_keep_its_settings_in_a_file_of_its_own(tmp_path):
    model = save_quantized(tmp_path, MAKERS["modelopt"])
    edit_json(tmp_path / "config.json", quantization_config=None)
    edit_tensors(tmp_path, {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())})
    for algo in ("NVFP4", "INT8_SQ"):
        settings = {"quant_algo": algo, "kv_cache_quant_algo": "FP8", "group_size": 16}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
        if algo == "NVFP4":
            assert_same_logits(tmp_path, model, steps=1, quantization="w4a16")
    with pytest.raises(ValueError, match=r"hf_quant_config\.json: modelopt quant_algo 'INT8_SQ'"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("name", "key"),
    [("gptq", "qzeros"), ("awq", "qweight"), ("ct-nvfp4", "weight_scale"), ("fp8", "weight")],
)
def test_a_faulty_tensor_names_its_file(tmp_path, name, key):
    save_quantized(tmp_path, MAKERS[name])
    name = f"model.layers.0.mlp.up_proj.{key}"
    tensor = load_file(tmp_path / "model.safetensors")[name].clone()
    for faulty, fault in ((tensor[1:], "shape"), (tensor.double(), "dtype")):
        edit_tensors(tmp_path, {name: faulty})
        with pytest.raises(ValueError, match=rf"model\.safetensors: tensor {name} has {fault}"):
            LLM(tmp_path)


@pytest.mark.parametrize(
    ("name", "by_arch"),
    [
        ("gptq", {"sm_90": 16}),
        ("ct-int4-a8", {"sm_80": 8}),
        ("fp8", {"sm_86": 16, "sm_89": 8, "sm_90": 8}),
        ("modelopt", {"sm_90": 16, "sm_100": 4, "sm_120": 4}),
        ("ct-nvfp4-a16", {"sm_120": 16}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_activations_are_quantized_only_where_that_is_fast(tmp_path, monkeypatch, name, by_arch):
    save_quantized(tmp_path, MAKERS[name])
    linear = LLM(tmp_path, device="cpu")._engine.model.layers[0].mlp.down_proj
    assert linear.act_bits == 16
    monkeypatch.setattr("fusedops.gemm.linear_ops.runs_kernels", lambda _: True)
    for arch, bits in by_arch.items():
        monkeypatch.setattr(
            "fusedops.gemm.linear_ops.facts_of", lambda _, arch=arch: KNOWN_DEVICES[arch]
        )
        reader = OpenedModel(tmp_path).reader
        assert reader.choose_act_bits(linear.weight, torch.device("cuda"), None) == bits


@pytest.mark.parametrize(
    ("name", "possible"), [("gptq", (4, 8)), ("awq", ()), ("fp8", (8,)), ("ct-nvfp4-a16", (4,))]
)
def test_quantization_overrides_the_activations(tmp_path, name, possible):
    save_quantized(tmp_path, MAKERS[name])
    for bits in (4, 8):
        if bits in possible:
            llm = LLM(tmp_path, quantization=f"w4a{bits}")
            assert llm._engine.model.layers[0].self_attn.qkv_proj.act_bits == bits
        else:
            with pytest.raises(ValueError, match=f"can't run with {bits}-bit activations"):
                LLM(tmp_path, quantization=f"w4a{bits}")


def matrices(layer):
    linears = (
        layer.self_attn.qkv_proj,
        layer.self_attn.o_proj,
        layer.mlp.gate_up_proj,
        layer.mlp.down_proj,
    )
    return [
        torch.cat([part.weight.dequantize() for part in getattr(linear, "parts", [linear])])
        for linear in linears
    ]


@pytest.mark.parametrize("name", MAKERS)
def test_a_ranks_weights_are_those_of_the_float_model(tmp_path, name):
    """Four ranks replicate the KV heads, and two cut the experts' K inside a group or a block."""
    save_quantized(tmp_path, MAKERS[name], "mixtral", num_local_experts=2, intermediate_size=384)
    ours, plain = OpenedModel(tmp_path), OpenedModel(tmp_path / "plain")
    for shard in (Shard(1, 2), Shard(2, 4)):
        loader = plain.loader(torch.float32, CPU, shard=shard)
        loader.repacks = False
        layer = DecoderLayer.load(plain.config, loader, 0)
        linears = (
            layer.self_attn.qkv_proj,
            layer.self_attn.o_proj,
            layer.mlp.gate_up_proj,
            layer.mlp.down_proj,
        )
        actual = matrices(DecoderLayer.load(ours.config, ours.loader(None, CPU, shard=shard), 0))
        torch.testing.assert_close(actual, [each.weight for each in linears], rtol=2**-22, atol=0)


def test_ranks_cannot_cut_a_group_of_quantized_activations(tmp_path):
    save_quantized(tmp_path, MAKERS["ct-nvfp4"], intermediate_size=96)
    with pytest.raises(ValueError, match=r"K of 96 into whole groups of 16: use 1, 2$"):
        OpenedModel(tmp_path).loader(None, CPU, shard=Shard(0, 4))


@pytest.mark.slow
def test_every_format_on_two_ranks(tmp_path):
    cases = [(MAKERS[name], "llama") for name in EACH_FORMAT]
    cases += [(MAKERS["gptq-act-order"], "mixtral"), (GPT_OSS, "gpt_oss")]
    folders, prompts = [tmp_path / str(index) for index in range(len(cases))], random_prompts(7)
    models = [
        save_quantized(folder, *case, intermediate_size=96 if case[0] is GPT_OSS else 192)
        for folder, case in zip(folders, cases, strict=True)
    ]
    results, _ = run_ranks(logprobs_on_ranks, 2, folders, prompts)
    for model, result in zip(models, results[::2], strict=True):
        assert_logprobs_match(model, prompts, result)
