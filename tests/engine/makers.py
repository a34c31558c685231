"""Layers in every scheme, packed with plain torch, each with the matrix that it means.

The slow tests in tests/checkpoints hold these layouts to the libraries that define them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.tiny import edit_json, save_tiny

_E2M1 = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


class Maker(NamedTuple):
    config: dict  # the `quantization_config`
    pack: Callable  # from a float weight to its stored tensors and their fp32 meaning
    format: str
    act_bits: int = 16


def integer_grid(weight, size, symmetric):
    """fp16 scales and zero points [N, G]."""
    groups = weight.unflatten(1, (-1, weight.shape[1] if size == -1 else size))
    scales = (groups.abs().amax(-1) / 7).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else torch.randint_like(scales, 5, 12)
    return scales, zeros


def _integers(weight, scales, zeros, g_idx=None):
    """Codes from 0 to 15, and what they mean."""
    features = weight.shape[1]
    g_idx = torch.arange(features) // (features // scales.shape[1]) if g_idx is None else g_idx
    scales, zeros = scales[:, g_idx], zeros[:, g_idx]
    codes = ((weight / scales).round() + zeros).clamp(0, 15)
    return codes, (codes - zeros) * scales


def _words(codes, order=range(8)):
    """Eight codes of the last dimension to an int32, with `order[0]` in the lowest nibble."""
    nibbles = F.pad(codes.long(), (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))[..., [*order]]
    return (nibbles << 4 * torch.arange(8)).sum(-1).int()


def _e2m1(values):
    """The nearest e2m1 codes, two to a byte, and their values."""
    codes = (values[..., None] - _E2M1).abs().argmin(-1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), _E2M1[codes]


def _largest(weight, rows, columns):
    """The largest magnitude in each block."""
    return F.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]


def _spread(scales, weight, rows, columns):
    wide = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return wide[: len(weight), : weight.shape[1]]


def _e4m3(weight, rows, columns):
    """The values, their blocks' scales, and what they mean."""
    scales = _largest(weight, rows, columns) / 448
    each = _spread(scales, weight, rows, columns)
    values = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, scales, values.float() * each


def _nvfp4(weight):
    """The codes, their scales, the scale that multiplies those, and the codes' values."""
    global_scale = weight.abs().max() / (6 * 448)
    scales = (_largest(weight, 1, 16) / 6 / global_scale).clamp(max=448).to(torch.float8_e4m3fn)
    pairs, values = _e2m1(weight / _spread(scales, weight, 1, 16) / global_scale)
    return pairs, scales, global_scale, values


def pack_gptq(weight, size, symmetric, version=1, act_order=False):
    (scales, zeros), features = integer_grid(weight, size, symmetric), weight.shape[1]
    order = torch.randperm(features) if act_order else torch.arange(features)
    g_idx = order // (features if size == -1 else size)
    codes, meaning = _integers(weight, scales, zeros, g_idx)
    tensors = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - int(version == 1))}
    return tensors | {"scales": scales.T.half(), "g_idx": g_idx.int()}, meaning


def pack_awq(weight, size):
    (scales, zeros), order = integer_grid(weight, size, False), (0, 2, 4, 6, 1, 3, 5, 7)
    codes, meaning = _integers(weight, scales, zeros)
    tensors = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
    return tensors | {"scales": scales.T.half()}, meaning


def pack_compressed(weight, weights, inputs):
    size, (rows, features) = weights.get("group_size"), weight.shape
    if weights["type"] == "int":
        scales, zeros = integer_grid(weight, size or -1, weights["symmetric"])
        codes, meaning = _integers(weight, scales, zeros)
        tensors = {"weight_packed": _words(codes), "weight_shape": torch.tensor(weight.shape)}
        if not weights["symmetric"]:
            tensors["weight_zero_point"] = _words(zeros.T).T
    elif weights["num_bits"] == 8:
        blocks = {"tensor": (rows, features), "channel": (1, features)}
        block = weights.get("block_structure") or blocks[weights["strategy"]]
        values, scales, meaning = _e4m3(weight, *block)
        tensors, scales = {"weight": values}, scales[0] if block == (rows, features) else scales
    elif size == 16:
        pairs, scales, global_scale, values = _nvfp4(weight)
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / global_scale[None]}
        meaning = values * (_spread(scales, weight, 1, 16) / tensors["weight_global_scale"])
    else:
        exponents = _largest(weight, 1, 32).log2().floor() - 2
        pairs, values = _e2m1(weight / (each := _spread(2**exponents, weight, 1, 32)))
        tensors, scales = {"weight_packed": pairs}, (exponents + 127).to(torch.uint8)
        meaning = values * each
    if inputs and inputs["dynamic"] == "local":
        tensors["input_global_scale"] = 6 * 448 / (8 + torch.rand(1))
    elif inputs and not inputs["dynamic"]:
        tensors["input_scale"] = (8 + torch.rand(1)) / 448
    return tensors | {"weight_scale": scales}, meaning


def pack_modelopt(weight):
    pairs, scales, global_scale, values = _nvfp4(weight)
    tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": global_scale}
    meaning = values * (_spread(scales, weight, 1, 16) * global_scale)
    return tensors | {"input_scale": (8 + torch.rand(())) / (6 * 448)}, meaning


def pack_fp8_blocks(weight, block):
    values, scales, meaning = _e4m3(weight, *block)
    return {"weight": values, "weight_scale_inv": scales}, meaning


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
    "ct-int4": _compressed("int4", "pack-quantized", _int4(strategy="group", group_size=64)),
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
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(pack_modelopt), "nvfp4", 4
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
