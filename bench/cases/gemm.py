"""Our GEMMs against cuBLAS and torch's low-precision ones. Quantizing activations is timed too."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from bench.case import OURS, Case, Implementation, Settings, Unavailable
from bench.cases.peers import compiled, need_gpu, on_tensors
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import LLAMA_3_8B, LLAMA_3_70B, ModelShape
from fusedops.devtools.timing import Call
from fusedops.engine.quantizing.recipes import RECIPES
from fusedops.gemm.ops import fp8_weight, gated_linear

# Peers round differently, so they agree with 4-bit codes only to within those codes' error.
QUANTIZATION_NOISE = 0.5


def cases(settings: Settings) -> Iterator[Case]:
    yield from _quantized_cases(settings)
    yield from _format_cases(settings)
    (model,) = settings.models(LLAMA_3_8B)
    n, k = 2 * model.intermediate, model.hidden
    for tokens in settings.sizes(1, 16, 64):
        yield Case(
            f"gated_linear/{model.name}",
            tokens,
            partial(_inputs, tokens, n, k),
            on_tensors(gated_linear),
            {"cublas-bf16, then swiglu": on_tensors(lambda x, w: fusedops.swiglu(F.linear(x, w)))},
            flops=2 * tokens * n * k,
            nbytes=2 * n * k + tokens * (n + 2 * k),
        )


def _layers(model: ModelShape) -> dict[str, tuple[int, int]]:
    return {
        "gate-up": (2 * model.intermediate, model.hidden),
        "down": (model.hidden, model.intermediate),
        "qkv": ((model.q_heads + 2 * model.kv_heads) * model.head_dim, model.hidden),
    }


def _format_cases(settings: Settings) -> Iterator[Case]:
    """Weight-only at the sizes of decode, and each kind of narrow tensor core at prefill's."""
    (model,) = settings.models(LLAMA_3_8B)
    w4a16: dict[str, Implementation] = {
        "torch._weight_int4pack_mm": partial(_w4a16, group=min(128, model.hidden)),
        **{
            f"{OURS}, {name}": partial(_in_format, {"format": name}, 16)
            for name in ("int4", "nvfp4", "mxfp4", "fp8")
        },
    }
    fp8: dict[str, Implementation] = {"torch._scaled_mm": _fp8}
    # The name, `quantize_weight`'s options, the bits of x and of a stored weight, tokens and peers.
    rows: list[
        tuple[str, dict[str, Any], int, float, tuple[int, ...], dict[str, Implementation]]
    ] = [
        ("w4a16", {"format": "uint4"}, 16, 4.25, (1, 16, 256, 4096), w4a16),
        ("fp8-channel", {"format": "fp8", "group_size": None}, 8, 8, (4096, 16), fp8),
        ("fp8-block", {"block": (128, 128)}, 8, 8.25, (4096, 256), fp8),
        ("grouped-fp8", {"format": "fp8"}, 8, 8.25, (4096,), fp8),
        ("nvfp4", {"format": "nvfp4"}, 4, 4.5, (4096,), {}),
        ("apex4", {"scales": "float", "group_size": 128}, 4, 4.25, (4096,), {}),
    ]
    for name, options, act_bits, weight_bits, sizes, peers in rows:
        for layer, (n, k) in list(_layers(model).items())[:2]:
            for tokens in settings.sizes(*sizes):
                yield Case(
                    f"quantized_linear/{name}/{model.name}/{layer}",
                    tokens,
                    partial(_inputs, tokens, n, k),
                    partial(_in_format, options, act_bits),
                    {"cublas-bf16": on_tensors(F.linear), **peers},
                    flops=2 * tokens * n * k,
                    nbytes=int(n * k * weight_bits / 8) + 2 * tokens * (n + k),
                    peer_tolerance=QUANTIZATION_NOISE,
                )


def _in_format(options: dict[str, Any], act_bits: int, inputs: tuple[Tensor, Tensor]) -> Call:
    x, w = inputs
    quantize = _in_fp8_blocks if "block" in options else fusedops.quantize_weight
    return partial(fusedops.quantized_linear, x, quantize(w, **options), act_bits=act_bits)


def _in_fp8_blocks(w: Tensor, block: tuple[int, int]) -> fusedops.QuantizedWeight:
    """As DeepSeek's and Qwen's checkpoints have it. `quantize_weight` scales each row apart."""
    scales = F.max_pool2d(w.abs().float()[None], block, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    values = (w / spread[: len(w), : w.shape[1]]).to(torch.float8_e4m3fn)
    return fp8_weight(values, scales, block=block)


def _quantized_cases(settings: Settings) -> Iterator[Case]:
    for model in settings.models(LLAMA_3_8B, LLAMA_3_70B):
        for layer, (n, k) in _layers(model).items():
            for tokens in settings.sizes(4096, 1, 16, 256):
                peers: dict[str, Implementation] = {
                    "cublas-bf16": on_tensors(F.linear),
                    "torch._scaled_mm": _fp8,
                    "torch._int_mm": _int8,
                    "torch._weight_int4pack_mm": _w4a16,
                }
                if model is not LLAMA_3_70B:
                    for name, recipe in RECIPES.items():
                        if options := recipe.sensitive if layer == "down" else recipe.usual:
                            peers[f"{OURS}, {name}"] = partial(_ours, options)
                yield Case(
                    f"w4a4_linear/{model.name}/{layer}",
                    tokens,
                    partial(_inputs, tokens, n, k),
                    partial(_ours, {}),
                    peers,
                    flops=2 * tokens * n * k,
                    nbytes=n * k * 33 // 64 + 2 * tokens * (n + k),
                    peer_tolerance=QUANTIZATION_NOISE,
                )


def _ours(options: dict[str, Any], inputs: tuple[Tensor, Tensor]) -> Call:
    x, w = inputs
    return partial(fusedops.w4a4_linear, x, fusedops.quantize_weight(w, **options))


def _inputs(tokens: int, n: int, k: int, make: Inputs) -> tuple[Tensor, Tensor]:
    return make.normal(tokens, k), make.weight(n, k)


def _by_row(x: Tensor, dtype: torch.dtype, largest: float) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(1, keepdim=True).float() / largest
    scaled = x / scales
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales


def _fp8_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    x_codes, x_scales = _by_row(x, codes.dtype, 448)
    return torch._scaled_mm(x_codes, codes.T, x_scales, scales.T, out_dtype=x.dtype)


def _int8_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    x_codes, x_scales = _by_row(x, codes.dtype, 127)
    return (torch._int_mm(x_codes, codes.T) * x_scales * scales.T).to(x.dtype)


def _fp8(inputs: tuple[Tensor, Tensor]) -> Call:
    x, w = inputs
    return partial(compiled(_fp8_linear), x, *_by_row(w, torch.float8_e4m3fn, 448))


def _int8(inputs: tuple[Tensor, Tensor]) -> Call:
    x, w = inputs
    if len(x) <= 16:
        raise Unavailable("needs more than 16 rows")
    return partial(compiled(_int8_linear), x, *_by_row(w, torch.int8, 127))


def _w4a16(inputs: tuple[Tensor, Tensor], group: int = 64) -> Call:
    x, w = inputs
    need_gpu(x)
    codes, scales = _by_row(w.view(-1, group), torch.int8, 7)
    nibbles = (codes + 8).to(torch.uint8).view_as(w)
    packed = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8)
    scales = scales.view(len(w), -1).T.to(x.dtype)
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], dim=-1).contiguous()
    return partial(torch._weight_int4pack_mm, x, packed, group, scales_and_zeros)
