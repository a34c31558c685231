"""Quantized layers that other libraries pack, each with the matrix that they say it means."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.tiny import edit_json, save_tiny


class Maker(NamedTuple):
    config: dict  # the `quantization_config`
    pack: Callable  # from a float weight to its stored tensors and their fp32 meaning
    format: str
    act_bits: int = 16


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def _grid(weight, size, symmetric):
    """fp16 scales and zero points [N, G]."""
    groups = weight.unflatten(1, (-1, weight.shape[1] if size == -1 else size))
    scales = (groups.abs().amax(-1) / 7).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else torch.randint_like(scales, 5, 12)
    return scales, zeros


def pack_gptq(weight, size, symmetric, version=1, act_order=False):
    """AutoRound has AutoGPTQ's layer, for either convention of zero points."""
    name = "auto_round_extension.torch.qlinear_torch" + "_zp" * (version == 1)
    (rows, features), module = weight.shape, pytest.importorskip(name)
    layer = module.QuantLinear(4, size, features, rows, False, g_idx=True)
    order = torch.randperm(features) if act_order else torch.arange(features)
    layer.device = "cpu"
    layer.pack(_linear(weight), *_grid(weight, size, symmetric), device="cpu")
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
    scales, zeros = (each.T.contiguous() for each in _grid(weight, size, symmetric=False))
    layer = awq.WQLinear_GEMM.from_linear(_linear(weight), 4, size, False, scales, zeros, "cpu")
    tensors = dict(layer.state_dict())
    converted = converters.AutoAWQConverter(group_size=size).process(
        {f"x.{key}": tensor for key, tensor in tensors.items()}
    )
    scheme = _ct_scheme(_int4(strategy="group", group_size=size, symmetric=False), None)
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


def pack_gpt_oss(weight):
    """Any bytes are a valid MXFP4 weight. `weight` gives its shape, [E, K, N]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, features, rows = weight.shape
    blocks = torch.randint(256, (experts, rows, features // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    meaning = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"blocks": blocks, "scales": scales}, meaning


def _gptq(format, size, symmetric, version=1, act_order=False):
    config = {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": symmetric}
    config |= {"desc_act": act_order, "checkpoint_format": "gptq" + "_v2" * (version == 2)}
    options = {"size": size, "symmetric": symmetric, "version": version, "act_order": act_order}
    return Maker(config, partial(pack_gptq, **options), format)


def _compressed(format, layout, weights, inputs=None, act_bits=16):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"g": group}}
    return Maker(config, partial(pack_compressed, weights=weights, inputs=inputs), format, act_bits)


def _args(type, num_bits, **settings):
    return {"type": type, "num_bits": num_bits, "symmetric": True, "dynamic": False} | settings


_int4, _fp8, _fp4 = partial(_args, "int", 4), partial(_args, "float", 8), partial(_args, "float", 4)
_NVFP4 = _fp4(strategy="tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn")
_MXFP4 = _fp4(strategy="group", group_size=32, scale_dtype="torch.uint8")
MAKERS = {
    "gptq": _gptq("int4", 64, True),
    "gptq-channel": _gptq("int4", -1, True),
    "gptq-asymmetric": _gptq("uint4", 32, False),
    "gptq-v2": _gptq("uint4", 64, False, version=2),
    "gptq-act-order": _gptq("uint4", 32, False, act_order=True),
    "awq": Maker(
        {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"},
        partial(pack_awq, size=64),
        "uint4",
    ),
    "ct-int4-a8": _compressed(
        "int4",
        "int-quantized",
        _int4(strategy="group", group_size=32),
        _args("int", 8, strategy="token", dynamic=True),
        8,
    ),
    "ct-asymmetric": _compressed(
        "uint4", "pack-quantized", _int4(strategy="group", group_size=32, symmetric=False)
    ),
    "ct-asymmetric-channel": _compressed(
        "uint4", "pack-quantized", _int4(strategy="channel", symmetric=False)
    ),
    "ct-fp8-static": _compressed(
        "fp8", "float-quantized", _fp8(strategy="tensor"), _fp8(strategy="tensor"), 8
    ),
    "ct-fp8-dynamic": _compressed(
        "fp8", "float-quantized", _fp8(strategy="channel"), _fp8(strategy="token", dynamic=True), 8
    ),
    "ct-fp8-block": _compressed(
        "fp8",
        "float-quantized",
        _fp8(strategy="block", block_structure=[128, 128]),
        _fp8(strategy="group", group_size=128, dynamic=True),
        8,
    ),
    "ct-nvfp4": _compressed(
        "nvfp4", "nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}, 4
    ),
    "ct-nvfp4-a16": _compressed("nvfp4", "nvfp4-pack-quantized", _NVFP4),
    "ct-mxfp4": _compressed("mxfp4", "mxfp4-pack-quantized", _MXFP4, _MXFP4 | {"dynamic": True}),
    "modelopt": Maker(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, pack_modelopt, "nvfp4", 4
    ),
    "fp8": Maker(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        partial(pack_fp8_blocks, block=(128, 128)),
        "fp8",
        8,
    ),
}
GPT_OSS = Maker({"quant_method": "mxfp4"}, pack_gpt_oss, "mxfp4")
_PROJECTIONS = ("_proj_with_mqa", "_proj", ".w1", ".w2", ".w3")


def save_quantized(folder, maker, family="llama", choose=None, **sizes):
    """Save a tiny quantized model, and return transformers' model of the dequantized weights.

    `choose` gives each module's maker, or None to leave it in floats.
    """
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1} | sizes
    save_tiny(folder / "plain", family, **sizes)
    plain, stored = load_file(folder / "plain" / "model.safetensors"), {}
    for name, tensor in plain.items():
        module, joint = name.removesuffix(".weight"), "." if name.endswith(".weight") else "_"
        is_usual = module.endswith(_PROJECTIONS) and (maker is not GPT_OSS or joint == "_")
        own = (choose or (lambda _, usual: usual))(module, maker if is_usual else None)
        if own is None or name.endswith("bias"):
            stored[name] = tensor
            continue
        tensors, meaning = own.pack(tensor / 2)
        stored |= {f"{module}{joint}{key}": each.contiguous() for key, each in tensors.items()}
        plain[name] = meaning.contiguous()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    plain = {name: tensor.clone() for name, tensor in plain.items()}
    save_file(plain, folder / "plain" / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text((folder / "plain" / "config.json").read_text())
    edit_json(folder / "config.json", quantization_config=maker.config)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "plain").requires_grad_(False)
