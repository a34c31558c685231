"""`load_quantized_weight`, on single layers of every scheme."""

import copy

import pytest
import torch
import transformers

from fusedops import load_quantized_weight, quantize_weight, quantized_linear
from tests.engine.makers import GPT_OSS, MAKERS, pack_gptq


def layer(name, rows=160, features=192):
    return MAKERS[name].pack(torch.randn(rows, features))


@pytest.mark.parametrize("name", MAKERS)
def test_a_layer_means_what_its_makers_say(name):
    assert_means(name, *layer(name))


def assert_means(name, tensors, expected):
    maker = MAKERS[name]
    with torch.device("meta"):  # the default device must not matter
        weight = load_quantized_weight(tensors, maker.config)
    assert (weight.format, weight.act_bits) == (maker.format, maker.act_bits)
    # We multiply by the reciprocal of compressed-tensors' global scale, where it divides.
    rtol = 2**-22 if name.startswith("ct-nvfp4") else 0
    torch.testing.assert_close(weight.dequantize(), expected, rtol=rtol, atol=0)
    assert weight.nbytes < 2 * sum(tensor.nbytes for tensor in tensors.values())
    x = torch.randn(8, 192)
    error = quantized_linear(x, weight) - x @ expected.T
    assert error.norm() < {4: 0.15, 8: 0.05, 16: 1e-5}[maker.act_bits] * (x @ expected.T).norm()


@pytest.mark.parametrize("prefix", ["", "gate_up_proj_"])
def test_gpt_oss_experts(prefix):
    tensors, expected = GPT_OSS.pack(torch.empty(3, 96, 10))
    named = {prefix + key: tensor for key, tensor in tensors.items()}
    assert torch.equal(load_quantized_weight(named, GPT_OSS.config).dequantize(), expected.mT)


def test_our_own_layer():
    weight = quantize_weight(torch.randn(2, 8, 128), inputs=torch.randn(9, 128))
    config = {"quant_method": "fusedops", "format_version": 1, "act_bits": 8}
    loaded = load_quantized_weight(weight.state_dict(), config)
    assert (torch.equal(loaded.dequantize(), weight.dequantize()), loaded.act_bits) == (True, 8)


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"checkpoint_format": "gptq_v2"}, 0x76543210),
        ({}, 0x6543210F),  # each nibble wraps
        ({"meta": {"quantizer": ["gptqmodel:7.7.0"]}}, 0x76543210 - 0x11111111),
    ],
    ids=["v2", "autogptq", "gptqmodel"],
)
def test_a_gptq_zero_point_of_0(settings, word):
    tensors = {
        "qweight": torch.zeros(4, 8, dtype=torch.int32),
        "qzeros": torch.tensor([[word]], dtype=torch.int32),
        "scales": torch.ones(1, 8).half(),
    }
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False} | settings
    assert load_quantized_weight(tensors, config).dequantize()[:, 0].tolist() == [*range(0, -8, -1)]


def test_compressed_tensors_with_a_byte_for_each_code():
    codes, scales = torch.randint(-8, 8, (8, 64), dtype=torch.int8), torch.rand(8, 2).half()
    tensors, config = {"weight": codes, "weight_scale": scales}, MAKERS["ct-int4-a8"].config
    expected = codes * scales.float().repeat_interleave(32, 1)
    assert torch.equal(load_quantized_weight(tensors, config).dequantize(), expected)


def test_compressed_tensors_with_act_order():
    """Its older releases wrote `weight_g_idx`, which means what GPTQ's does."""
    (tensors, in_order), config = (
        layer("ct-asymmetric"),
        copy.deepcopy(MAKERS["ct-asymmetric"].config),
    )
    config["config_groups"]["g"]["weights"]["actorder"] = "group"
    with pytest.raises(ValueError, match="tensor weight_g_idx is missing"):
        load_quantized_weight(tensors, config)
    order = torch.randperm(24)  # of whole words, so that the codes need no unpacking
    features = (8 * order[:, None] + torch.arange(8)).flatten()
    tensors |= {"weight_packed": tensors["weight_packed"][:, order], "weight_g_idx": features // 32}
    assert torch.equal(load_quantized_weight(tensors, config).dequantize(), in_order[:, features])


@pytest.mark.parametrize("name", MAKERS)
def test_every_faulty_tensor_is_named(name):
    tensors, _ = layer(name, 32, 128)
    for key, tensor in tensors.items():
        faults = [tensor.to(torch.complex64), tensor[None, None]]
        if tensor.is_floating_point() and key != "weight":
            faults.append(torch.full_like(tensor, torch.nan))
        if key == "g_idx":
            faults.append(tensor + 4)
        if key not in ("g_idx", "weight_shape") and not key.startswith("input_"):
            faults.append(None)
        for fault in faults:
            faulty = {k: v for k, v in (tensors | {key: fault}).items() if v is not None}
            with pytest.raises(ValueError, match=f"^tensor {key}"):
                load_quantized_weight(faulty, MAKERS[name].config)


WEIGHTS, INPUTS = "config_groups.g.weights", "config_groups.g.input_activations"


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gptq", "quant_method", "bitsandbytes"),
        ("gptq", "bits", 8),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "pack_dtype", "int16"),
        ("gptq", "group_size", 0),
        ("gptq", "group_size", 2**40),
        ("fp8", "weight_block_size", [2**40, 128]),
        ("gptq", "rotation", "hadamard"),
        ("awq", "version", "gemv"),
        ("awq", "bits", 3),
        ("awq", "backend", "llm-awq"),
        ("modelopt", "quant_algo", "W4A8_AWQ"),
        ("modelopt", "group_size", 32),
        ("fp8", "weight_block_size", None),
        ("fp8", "weight_block_size", [128, 48]),
        ("fp8", "fmt", "e5m2"),
        ("fp8", "activation_scheme", "static"),
        ("ct-asymmetric", f"{WEIGHTS}.num_bits", 8),
        ("ct-asymmetric", f"{WEIGHTS}.type", "codebook"),
        ("ct-asymmetric", f"{WEIGHTS}.strategy", "tensor"),
        ("ct-asymmetric", "format", "marlin-24"),
        ("ct-asymmetric", "transform_config", {"config_groups": {}}),
        ("ct-asymmetric", "kv_cache_scheme", {"num_bits": 8}),
        ("ct-int4-a8", f"{INPUTS}.type", "float"),
        ("ct-fp8-static", f"{WEIGHTS}.symmetric", False),
        ("ct-fp8-static", f"{INPUTS}.strategy", "channel"),
        ("ct-nvfp4", f"{WEIGHTS}.group_size", 64),
        ("ct-mxfp4", f"{WEIGHTS}.num_bits", 6),
    ],
    ids=str,
)
def test_other_schemes_are_refused_by_name(name, setting, value):
    *path, key = setting.split(".")
    inner = config = copy.deepcopy(MAKERS[name].config)
    for step in path:
        inner = inner[step]
    inner[key] = value
    with pytest.raises(ValueError, match="is not supported") as refusal:
        load_quantized_weight({}, config)
    assert f"{key.replace('quant_method', 'method')} {value!r}" in str(refusal.value)


def test_gptq_settings_for_some_modules():
    (tensors, expected), config = layer("gptq-asymmetric"), MAKERS["gptq"].config
    dynamic = {"-:.*lm_head": {}, r"+:.*\.0\..*": {"group_size": 32, "sym": False}}
    weight = load_quantized_weight(tensors, config | {"dynamic": dynamic})
    assert torch.equal(weight.dequantize(), expected)
    with pytest.raises(ValueError, match="gptq bits 8 is not supported"):
        load_quantized_weight(tensors, config | {"dynamic": {".*": {"bits": 8}}})


def test_transformers_own_config_objects():
    (tensors, expected), config = layer("awq"), transformers.AwqConfig(bits=4, group_size=64)
    assert torch.equal(load_quantized_weight(tensors, config.to_dict()).dequantize(), expected)


@pytest.mark.parametrize("size", [256, -1])
def test_symmetric_groups_larger_than_the_kernels_stay_int4(size):
    tensors, expected = pack_gptq(torch.randn(8, 512), size, symmetric=True)
    weight = load_quantized_weight(tensors, MAKERS["gptq"].config | {"group_size": size})
    assert (weight.format, torch.equal(weight.dequantize(), expected)) == ("int4", True)


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("writer", [{}, {"pack_dtype": "int32"}], ids=["autogptq", "gptqmodel"])
@pytest.mark.parametrize(("version", "label"), [(1, "gptq_v2"), (2, "gptq")])
def test_symmetric_gptq_has_zero_point_8_under_either_label(version, label, writer, act_order):
    tensors, expected = pack_gptq(torch.randn(16, 128), 64, True, version, act_order)
    config = MAKERS["gptq"].config | writer | {"checkpoint_format": label, "desc_act": act_order}
    assert torch.equal(load_quantized_weight(tensors, config).dequantize(), expected)
    with pytest.raises(ValueError, match=f"qzeros is not stored as checkpoint_format '{label}'"):
        load_quantized_weight(tensors, config | {"dynamic": {".*o_proj": {"sym": False}}})


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("gptq-asymmetric", {"sym": True}, "qzeros has zero points other than 8"),
        ("ct-asymmetric", {"symmetric": True}, "no place for these tensors: weight_zero_point"),
    ],
)
def test_zero_points_in_a_symmetric_scheme_are_refused(name, setting, message):
    config = copy.deepcopy(MAKERS[name].config)
    (config["config_groups"]["g"]["weights"] if "config_groups" in config else config).update(
        setting
    )
    with pytest.raises(ValueError, match=message):
        load_quantized_weight(layer(name)[0], config)


def test_a_layers_other_tensors_are_harmless_or_refused():
    (tensors, expected), config = layer("ct-int4"), MAKERS["ct-int4"].config
    tensors |= {"bias": torch.ones(160), "weight_zero_point": torch.zeros(160, 3, dtype=torch.int8)}
    assert torch.equal(load_quantized_weight(tensors, config).dequantize(), expected)
    with pytest.raises(ValueError, match="no place for these tensors: pre_quant_scale"):
        load_quantized_weight(tensors | {"pre_quant_scale": torch.ones(192)}, config)
