"""Runs Hopper's persistent GEMM, once it has beaten the portable kernels in a first-use trial."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.gemm.float_configs import float_config_for
from fusedops.gemm.formats.base import INT8_MMA, WEIGHT_ONLY, PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import quant_params
from fusedops.gemm.kernels import float_gemm, int8_gemm
from fusedops.gemm.kernels.quantize_floats import quantize_floats
from fusedops.gemm.kernels.quantize_integers import quantize_activation
from fusedops.gemm.kernels.sm90_launcher import (
    launch_persistent_gemm,
    quantized_rows,
    rows_for,
)
from fusedops.gemm.noise import noise_weight, normal_like
from fusedops.gemm.sm90_configs import PersistentConfig, persistent_config_for, round_tokens
from fusedops.runtime.launch import device_facts
from fusedops.runtime.trials import MAX_BYTES, Trial


class ShapeClass(NamedTuple):
    format: str
    group_size: int | None
    act_order: bool
    x_bits: int
    tokens_up_to: int
    n: int
    k: int
    dtype: torch.dtype
    bias: torch.dtype | None
    config: PersistentConfig


def int4_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, act_bits: int, dtype: torch.dtype,
    source: Tensor | None,
) -> Tensor:
    return _run(x, x.row_scales.numel(), w, bias, 8, dtype)


def fp8_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, dtype: torch.dtype, source: Tensor | None
) -> Tensor:
    return _run(x, x.row_scales.numel(), w, bias, 8, dtype)


def weight_only_linear(x: Tensor, w: PackedWeight, bias: Tensor | None) -> Tensor:
    return _run(x, x.shape[:-1].numel(), w, bias, 16, x.dtype)


def _run(
    x: Tensor | PackedInput, m: int, w: PackedWeight, bias: Tensor | None, x_bits: int,
    dtype: torch.dtype,
) -> Tensor:
    config = persistent_config_for(m, w, x_bits, device_facts(w.codes))
    shape = ShapeClass(
        w.format, w.group_size, w.order is not None, x_bits, round_tokens(m), w.shape[0],
        w.in_features, dtype, None if bias is None else bias.dtype, config,
    )
    return TRIAL.run(w.codes, shape, x, w, bias, dtype, config)


def _launch(
    x: Tensor | PackedInput, w: PackedWeight, bias: Tensor | None, dtype: torch.dtype,
    config: PersistentConfig,
) -> Tensor:
    rows = rows_for(x, w, 16) if isinstance(x, Tensor) else quantized_rows(x)
    y = rows.values.new_empty(*_leading_shape(x), w.shape[0], dtype=dtype)
    launch_persistent_gemm(y.view(-1, w.shape[0]), rows, w, bias, config)
    return y


def _launch_fallback(
    x: Tensor | PackedInput, w: PackedWeight, bias: Tensor | None, dtype: torch.dtype,
    config: PersistentConfig,
) -> Tensor:
    """What the call runs on a card without the persistent GEMM."""
    if isinstance(x, Tensor):
        if float_config_for(x.shape[:-1].numel(), w, WEIGHT_ONLY, 16, device_facts(x)).dequantize:
            return float_gemm.dequantize_then_linear(x, w, bias)
        return float_gemm.weight_only_linear(x, w, bias)
    if w.mainloop == INT8_MMA:
        return int8_gemm.int4_gemm(x, w, bias, 8, dtype, None)
    return float_gemm.float_gemm(x, w, bias, dtype, None)


def _leading_shape(x: Tensor | PackedInput) -> torch.Size:
    return x.shape[:-1] if isinstance(x, Tensor) else x.row_scales.shape


def _noise(
    generator: torch.Generator, x: Tensor | PackedInput, w: PackedWeight, bias: Tensor | None,
    dtype: torch.dtype, config: PersistentConfig,
) -> tuple[Any, ...]:
    """Past the memory limit it has fewer channels, and then fewer tokens."""
    k, budget = max(w.columns, 2048), MAX_BYTES // 8
    n = min(budget // k // 256 * 256, w.shape[0])  # the fallback may dequantize it
    # From 1,024 tokens the fallback is another kernel.
    m = min(max(budget // (2 * max(n, k)), 1024), _leading_shape(x).numel(), 4096)
    weight = noise_weight(generator, w, n)
    tokens: Tensor | PackedInput
    tokens = floats = normal_like(generator, w.row_scales, m, w.in_features, dtype=dtype)
    if not isinstance(x, Tensor) and w.mainloop == INT8_MMA:
        tokens = quantize_activation(floats, quant_params(weight, 4))
    elif not isinstance(x, Tensor):
        tokens = quantize_floats(floats, w.format, w.group_size, None)
    return tokens, weight, None if bias is None else normal_like(generator, bias, n), dtype, config


TRIAL = Trial[ShapeClass]("Hopper quantized GEMM", "gemm", _launch, _launch_fallback, _noise)
