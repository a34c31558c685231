"""A decoder layer's four projections back to back, so that each can load during the one before."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import fusedops
from bench.case import OURS, Case, Settings
from bench.cases.gemm import QUANTIZATION_NOISE
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import LLAMA_3_8B, ModelShape
from fusedops.devtools.timing import Call
from fusedops.runtime.pdl import constant_weights

Layers = list[tuple[Tensor, Tensor]]  # each projection's input and weight


def cases(settings: Settings) -> Iterator[Case]:
    (model,) = settings.models(LLAMA_3_8B)
    shapes = _shapes(model)
    size = sum(n * k for n, k in shapes)
    for name, form, act_bits, weight_bits in (
        ("w4a4", "int4", 4, 4.125),
        ("w4a16", "uint4", 16, 4.25),
    ):
        for tokens in settings.sizes(1, 16):
            yield Case(
                f"four_linears/{name}/{model.name}",
                tokens,
                partial(_inputs, tokens, shapes),
                partial(_ours, form, act_bits, True),
                {
                    "cublas-bf16": _cublas,
                    f"{OURS}, outside the engine": partial(_ours, form, act_bits, False),
                },
                flops=2 * tokens * size,
                nbytes=int(size * weight_bits / 8) + 2 * tokens * sum(map(sum, shapes)),
                peer_tolerance=QUANTIZATION_NOISE,
            )


def _shapes(model: ModelShape) -> list[tuple[int, int]]:
    return [
        ((model.q_heads + 2 * model.kv_heads) * model.head_dim, model.hidden),
        (model.hidden, model.q_heads * model.head_dim),
        (2 * model.intermediate, model.hidden),
        (model.hidden, model.intermediate),
    ]


def _inputs(tokens: int, shapes: list[tuple[int, int]], make: Inputs) -> Layers:
    return [(make.normal(tokens, k), make.weight(n, k)) for n, k in shapes]


def _ours(form: str, act_bits: int, as_in_engine: bool, layers: Layers) -> Call:
    packed = [(x, fusedops.quantize_weight(w, format=form)) for x, w in layers]

    def call() -> tuple[Tensor, ...]:
        with constant_weights(layers[0][0]) if as_in_engine else contextlib.nullcontext():
            return tuple(fusedops.quantized_linear(x, w, act_bits=act_bits) for x, w in packed)

    return call


def _cublas(layers: Layers) -> Call:
    return lambda: tuple(F.linear(x, w) for x, w in layers)
