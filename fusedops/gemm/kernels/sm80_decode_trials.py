"""Runs the decode GEMM where it has beaten the portable kernel in a first-use trial."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.gemm.decode_configs import (
    AnyWeight,
    DecodeConfig,
    bytes_of,
    choose_block_m,
    decode_config_for,
)
from fusedops.gemm.formats.base import PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import quant_params
from fusedops.gemm.kernels import float_gated_gemm, float_gemm, int8_gemm, sm80_decode_gemm
from fusedops.gemm.kernels.quantize_integers import quantize_activation
from fusedops.gemm.noise import noise_weight, normal_like
from fusedops.runtime.launch import device_facts
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import clamp
from fusedops.runtime.trials import MAX_BYTES, Trial

NOISE_BYTES = MAX_BYTES // 4


class ShapeClass(NamedTuple):
    block_m: int
    n: int
    k: int
    format: str
    act_bits: int
    dtype: torch.dtype
    bias: torch.dtype | None
    activation: str | None
    pdl: int
    config: DecodeConfig


def int4_linear(x: Tensor, w: PackedWeight, bias: Tensor | None, act_bits: int) -> Tensor:
    packed = quantize_activation(x, quant_params(w, act_bits))
    shape = _shape_class(packed.values, w, bias, act_bits, x.dtype)
    return _INT8_TRIAL.run(x, shape, packed, w, bias, act_bits, x.dtype, True)


def int4_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, act_bits: int, dtype: torch.dtype,
    source: Tensor | None,
) -> Tensor:
    shape = _shape_class(x.values, w, bias, act_bits, dtype)
    return _INT8_TRIAL.run(x.values, shape, x, w, bias, act_bits, dtype, False)


def weight_only_linear(x: Tensor, w: PackedWeight, bias: Tensor | None) -> Tensor:
    return _WEIGHT_ONLY_TRIAL.run(x, _shape_class(x, w, bias, 16, x.dtype), x, w, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    shape = _shape_class(x, weight, bias, 16, x.dtype, activation)
    return _GATED_TRIAL.run(x, shape, x, weight, bias, activation)


def _shape_class(
    x: Tensor, w: AnyWeight, bias: Tensor | None, act_bits: int, dtype: torch.dtype,
    activation: str | None = None,
) -> ShapeClass:
    m, (n, k) = x.shape[:-1].numel(), w.shape
    return ShapeClass(
        choose_block_m(m), n, k, describe_format(w), act_bits, dtype,
        None if bias is None else bias.dtype, activation, pdl_options(x, m)["USE_PDL"],
        decode_config_for(m, w, device_facts(x)),
    )


def describe_format(w: AnyWeight) -> str:
    if isinstance(w, Tensor):
        return "dense"
    return f"{w.format}/{w.group_size}" + ("" if w.order is None else "/act-order")


def weight_noise(generator: torch.Generator, w: AnyWeight, *rows: int) -> AnyWeight:
    """A weight [*rows, K] in `w`'s format."""
    if isinstance(w, Tensor):
        return normal_like(generator, w, *rows, w.shape[-1]).mul_(w.shape[-1] ** -0.5)
    return noise_weight(generator, w, *rows)


def _layer_noise(
    generator: torch.Generator, w: AnyWeight, bias: Tensor | None
) -> tuple[Any, Tensor | None]:
    """Past the memory limit it has fewer rows, in whole tiles."""
    n = clamp(NOISE_BYTES * w.shape[0] // bytes_of(w) // 64 * 64, min(64, w.shape[0]), w.shape[0])
    bias = None if bias is None else normal_like(generator, bias, n)
    return weight_noise(generator, w, n), bias


def _float_noise(
    generator: torch.Generator, x: Tensor, w: AnyWeight, bias: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    return normal_like(generator, x, *x.shape), *_layer_noise(generator, w, bias), *rest


def _int8_noise(
    generator: torch.Generator, x: PackedInput, w: PackedWeight, bias: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    # Not through the quantizer, which would be compiled for this alone.
    values = x.values.new_empty(x.values.shape).random_(-127, 128, generator=generator)
    row_scales = normal_like(generator, x.row_scales, *x.row_scales.shape) / 64
    group_scales = normal_like(generator, x.group_scales, *x.group_scales.shape)
    return PackedInput(values, row_scales, group_scales), *_layer_noise(generator, w, bias), *rest


def _portable_int4_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, act_bits: int, dtype: torch.dtype,
    follows_own_launch: bool,
) -> Tensor:
    return int8_gemm.int4_gemm(x, w, bias, act_bits, dtype, None)


# A trial synchronizes between making its noise and running the kernel, so that even inside
# `constant_weights` no kernel is still writing the weights that it loads early.
_INT8_TRIAL = Trial[ShapeClass](
    "W4A4 decode GEMM", "gemm", sm80_decode_gemm.int4_gemm, _portable_int4_gemm, _int8_noise,
    is_timed_cold=True,
)
_WEIGHT_ONLY_TRIAL = Trial[ShapeClass](
    "W4A16 decode GEMM", "gemm", partial(sm80_decode_gemm.float_linear, activation=None),
    float_gemm.weight_only_linear, _float_noise, is_timed_cold=True,
)
_GATED_TRIAL = Trial[ShapeClass](
    "gated decode GEMM", "gemm", sm80_decode_gemm.float_linear, float_gated_gemm.gated_linear,
    _float_noise, is_timed_cold=True,
)
