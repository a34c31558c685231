"""Layers that other libraries pack, each with the matrix that they say it means."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.checkpoints.test_schemes import assert_means
from tests.engine.makers import MAKERS, integer_grid

pytestmark = pytest.mark.slow


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def pack_gptq(weight, size, symmetric, version=1, act_order=False):
    """AutoRound has AutoGPTQ's layer, for either convention of zero points."""
    name = "auto_round_extension.torch.qlinear_torch" + "_zp" * (version == 1)
    (rows, features), module = weight.shape, pytest.importorskip(name)
    layer = module.QuantLinear(4, size, features, rows, False, g_idx=True)
    order = torch.randperm(features) if act_order else torch.arange(features)
    layer.device = "cpu"
    layer.pack(_linear(weight), *integer_grid(weight, size, symmetric), device="cpu")
    layer.g_idx = layer.g_idx[order]
    tensors = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    meaning = []
    for start in range(0, rows, 32):  # with a g_idx, its forward takes no more outputs than inputs
        layer.qweight, layer.scales = (
            tensors[k][:, start : start + 32] for k in ("qweight", "scales")
        )
        layer.qzeros, layer.outfeatures = tensors["qzeros"][:, start // 8 :][:, :4], 32
        meaning.append(layer.float()(torch.eye(features)).T)
    return tensors, torch.cat(meaning)


def pack_awq(weight, size):
    """AutoRound packs it, and compressed-tensors' converter reads it back."""
    awq = pytest.importorskip("auto_round.export.export_to_awq.utils")
    converters = pytest.importorskip("compressed_tensors.entrypoints.convert.converters")
    scales, zeros = (each.T.contiguous() for each in integer_grid(weight, size, symmetric=False))
    layer = awq.WQLinear_GEMM.from_linear(_linear(weight), 4, size, False, scales, zeros, "cpu")
    tensors = dict(layer.state_dict())
    converted = converters.AutoAWQConverter(group_size=size).process(
        {f"x.{key}": tensor for key, tensor in tensors.items()}
    )
    scheme = _ct_scheme(
        {"type": "int", "num_bits": 4, "strategy": "group", "group_size": size, "symmetric": False},
        None,
    )
    return tensors, _ct_decompress({key[2:]: each for key, each in converted.items()}, scheme)


def _ct_scheme(weights, inputs):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    return quantization.QuantizationScheme(
        targets=["Linear"], weights=weights, input_activations=inputs
    )


def _ct_compressor(scheme):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format

    return BaseCompressor.get_value_from_registry(
        infer_module_format(torch.nn.Linear, scheme).value
    )


def _ct_decompress(tensors, scheme):
    """In fp32, where the library would round to the scales' dtype, or for FP4 to bf16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    if (packed := tensors.get("weight_packed")) is None or packed.dtype != torch.uint8:
        wide = tensors | {"weight_scale": tensors["weight_scale"].float()}
        return _ct_compressor(scheme).decompress(wide, scheme)["weight"]
    plain = _ct_compressor(scheme).decompress(tensors, scheme)
    codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    scales, global_scale = plain["weight_scale"].float(), tensors.get("weight_global_scale")
    exact = dequantize(codes, scales, None, scheme.weights, global_scale=global_scale)
    assert torch.equal(exact.bfloat16(), plain["weight"])
    return exact


def pack_compressed(weight, weights, inputs):
    scheme = _ct_scheme(weights, inputs)
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, state = scheme.weights, {"weight": weight}
    if args.strategy == "tensor":
        groups = weight.view(1, -1)
    elif args.strategy == "block":
        rows, columns = args.block_structure
        padded = torch.nn.functional.pad(
            weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows)
        )
        groups = padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)
    else:
        groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(*weight.aminmax())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        *groups.aminmax(dim=-1), args, state.get("weight_global_scale")
    )
    if inputs and inputs["dynamic"] == "local":
        state["input_global_scale"] = generate_gparam(-8 - torch.rand(()), torch.tensor(8.0))
    elif inputs and not inputs["dynamic"]:
        state["input_scale"] = (8 + torch.rand(1)) / 448
    tensors = _ct_compressor(scheme).compress(state, scheme)
    return tensors, _ct_decompress(tensors, scheme)


def pack_modelopt(weight):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    packed, scales, scale_2 = qtensor.NVFP4QTensor.quantize(weight, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": scale_2}
    meaning = packed.dequantize(scale=scales, double_scale=scale_2, block_sizes={-1: 16})
    return tensors | {"input_scale": (8 + torch.rand(())) / (6 * 448)}, meaning


def pack_fp8_blocks(weight, block):
    """transformers packs whole blocks, so the weight is padded and then cut."""
    from compressed_tensors.entrypoints.convert.converters import FP8BlockDequantizer
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    rows, features = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -features % block[1], 0, -rows % block[0]))
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    tensors = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"x.weight": padded})
    tensors["x.weight"] = tensors["x.weight"][:rows, :features].contiguous()
    dequantizer = FP8BlockDequantizer(targets=["x"], weight_block_size=block, dtype=torch.float32)
    return {k[2:]: v for k, v in tensors.items()}, dequantizer.process(dict(tensors))["x.weight"]


@pytest.mark.parametrize("name", MAKERS)
def test_a_layer_means_what_its_library_says(name):
    """Our own maker, which the other tests use, has a namesake here and writes the same keys."""
    ours, weight = MAKERS[name].pack, torch.randn(160, 192)
    tensors, expected = globals()[ours.func.__name__](weight, **ours.keywords)
    assert_means(name, tensors, expected)
    layouts = [
        {k: (v.dtype, v.shape) for k, v in each.items()} for each in (ours(weight)[0], tensors)
    ]
    assert layouts[0] == layouts[1]
