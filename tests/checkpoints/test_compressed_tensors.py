"""Checkpoints written by the compressed-tensors library itself."""

import pytest
import torch

from fusedops import LLM
from fusedops.engine.loading.opened import OpenedModel
from fusedops.engine.model.linear import QuantizedLinear, SplitLinear
from tests.engine.test_tensor_parallel import assert_shards_make_up_the_whole
from tests.engine.tiny import greedy, save_tiny

pytestmark = pytest.mark.slow


def save_compressed(folder, ignore=("lm_head",), act_bits=None, **weights):
    """Returns the weights that the checkpoint stands for."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    compressors = pytest.importorskip("compressed_tensors.compressors")
    model = save_tiny(folder, hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    inputs = act_bits and {
        "num_bits": act_bits,
        "type": "int",
        "strategy": "token",
        "dynamic": True,
    }
    scheme = {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, **weights},
        "input_activations": inputs,
    }
    config = quantization.QuantizationConfig(config_groups={"g": scheme}, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    expected = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.unflatten(1, (module.weight_scale.shape[1], -1))
            scales = groups.abs().amax(-1, keepdim=True) / 7.5
            module.weight_scale.copy_(scales[..., 0])
            module.quantization_status = quantization.QuantizationStatus.FROZEN
            expected[name] = ((groups / scales).round().clamp(-8, 7) * scales).flatten(1)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return {name.rpartition(".")[2]: weight for name, weight in expected.items()}


@pytest.mark.parametrize(
    ("weights", "act_bits"),
    [
        ({"strategy": "group", "group_size": 128}, 4),
        ({"strategy": "group", "group_size": 32}, None),
        ({"strategy": "group", "group_size": 256}, 8),
        ({"strategy": "channel"}, None),
    ],
    ids=["128-a4", "32", "256-a8", "channel"],
)
def test_the_weights_are_read_exactly(tmp_path, backend, weights, act_bits):
    expected = save_compressed(tmp_path, act_bits=act_bits, **weights)
    llm = LLM(tmp_path, device="cpu")
    (layer,) = llm._engine.model.layers
    for linear, names in (
        (layer.self_attn.qkv_proj, ["q_proj", "k_proj", "v_proj"]),
        (layer.self_attn.o_proj, ["o_proj"]),
        (layer.mlp.gate_up_proj, ["gate_proj", "up_proj"]),
        (layer.mlp.down_proj, ["down_proj"]),
    ):
        assert torch.equal(
            linear.weight.dequantize(), torch.cat([expected[name] for name in names])
        )
        assert (linear.act_bits, linear.bias is None) == (16, False)
    assert len(llm.generate([[1, 2]], greedy(2))[0].outputs[0].token_ids) == 2


def test_a_quantized_head_is_read_exactly(tmp_path):
    expected = save_compressed(tmp_path, ignore=[], strategy="channel")
    llm = LLM(tmp_path, device="cpu")
    assert torch.equal(llm._engine.model.lm_head.weight.dequantize(), expected["lm_head"])
    assert len(llm.generate([[1, 2]], greedy(2))[0].outputs[0].token_ids) == 2


def test_an_ignored_projection_stays_in_floats(tmp_path):
    save_compressed(tmp_path, ignore=["lm_head", "re:.*k_proj"], strategy="group", group_size=64)
    llm = LLM(tmp_path)
    qkv = llm._engine.model.layers[0].self_attn.qkv_proj
    assert isinstance(qkv, SplitLinear)
    assert [isinstance(part, QuantizedLinear) for part in qkv.parts] == [True, False, True]
    assert len(llm.generate([[1, 2]], greedy(2))[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize(
    "weights", [{"strategy": "group", "group_size": 256}, {"strategy": "channel"}]
)
def test_ranks_share_out_the_weights(tmp_path, weights):
    save_compressed(tmp_path, **weights)
    assert_shards_make_up_the_whole(OpenedModel(tmp_path))
