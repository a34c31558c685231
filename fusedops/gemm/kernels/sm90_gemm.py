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
from fusedops.gemm.sm90_configs import (
    MOST_TOKENS,
    PersistentConfig,
    persistent_config_for,
    round_tokens,
)
from fusedops.runtime.launch import device_facts
from fusedops.runtime.sizes import clamp
from fusedops.runtime.trials import MAX_BYTES, Trial

_LONG = 1024  # from so many tokens, the fallback has other tiles or is another kernel


class ShapeClass(NamedTuple):
    format: str
    group_size: int | None
    act_order: bool
    x_bits: int
    tokens_up_to: int
    is_long: bool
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
        w.format, w.group_size, w.order is not None, x_bits, round_tokens(m), m >= _LONG,
        w.shape[0], w.in_features, dtype, None if bias is None else bias.dtype, config,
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
        if _dequantizes(x, w):
            return float_gemm.dequantize_then_linear(x, w, bias)
        return float_gemm.weight_only_linear(x, w, bias)
    if w.mainloop == INT8_MMA:
        return int8_gemm.int4_gemm(x, w, bias, 8, dtype, None)
    return float_gemm.float_gemm(x, w, bias, dtype, None)


def _dequantizes(x: Tensor | PackedInput, w: PackedWeight) -> bool:
    """Whether the fallback writes the weight out in 16 bits, for cuBLAS."""
    if not isinstance(x, Tensor):
        return False
    return float_config_for(x.shape[:-1].numel(), w, WEIGHT_ONLY, 16, device_facts(x)).dequantize


def _leading_shape(x: Tensor | PackedInput) -> torch.Size:
    return x.shape[:-1] if isinstance(x, Tensor) else x.row_scales.shape


def noise_sizes(m: int, w: PackedWeight, dequantizes: bool) -> tuple[int, int]:
    """A trial's tokens and channels: the call's own, as far as they fit its memory.

    A size that is cut becomes a power of two, so that the last wave of tiles is nearly full.
    """

    def cut(size: int, limit: int) -> int:
        return size if size <= limit else 1 << (limit.bit_length() - 1)

    n, k, values = w.shape[0], w.columns, MAX_BYTES // 16  # of the tokens, and of a result
    row_bytes = 2 * k if dequantizes else (w.codes.nbytes + w.group_scales.nbytes) // n
    n = cut(n, clamp(MAX_BYTES // 4 // row_bytes, 8, values // _LONG))
    m = cut(m, clamp(values // k, _LONG, MOST_TOKENS))
    if dequantizes and m * n > values:
        # With fewer tokens, dequantizing would take too large a share of the fallback's time.
        return m, values // MOST_TOKENS
    return cut(m, values // n), n


def _noise(
    generator: torch.Generator, x: Tensor | PackedInput, w: PackedWeight, bias: Tensor | None,
    dtype: torch.dtype, config: PersistentConfig,
) -> tuple[Any, ...]:
    m, n = noise_sizes(_leading_shape(x).numel(), w, _dequantizes(x, w))
    weight = noise_weight(generator, w, n)
    tokens: Tensor | PackedInput
    tokens = floats = normal_like(generator, w.row_scales, m, w.in_features, dtype=dtype)
    if not isinstance(x, Tensor) and w.mainloop == INT8_MMA:
        tokens = quantize_activation(floats, quant_params(weight, 4))
    elif not isinstance(x, Tensor):
        tokens = quantize_floats(floats, w.format, w.group_size, None)
    return tokens, weight, None if bias is None else normal_like(generator, bias, n), dtype, config


TRIAL = Trial[ShapeClass]("Hopper quantized GEMM", "gemm", _launch, _launch_fallback, _noise)
