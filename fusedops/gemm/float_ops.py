"""The private ops that accumulate in fp32: weight-only, FP8 and NVFP4."""

import torch
from torch import Tensor

from fusedops.gemm import reference
from fusedops.gemm.backward_ops import STRAIGHT_THROUGH, check_bias
from fusedops.gemm.decode_configs import takes_floats
from fusedops.gemm.float_configs import float_config_for, quantized_loop
from fusedops.gemm.formats.base import FORMATS, FP4_MMA, WEIGHT_ONLY, PackedInput, PackedWeight
from fusedops.gemm.sm90_configs import suits_persistent_gemm
from fusedops.runtime.arguments import suits_tma
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register


def _is_tuned_to_dequantize(facts: DeviceFacts, x: Tensor, w: PackedWeight, *_: object) -> bool:
    return float_config_for(x.shape[:-1].numel(), w, WEIGHT_ONLY, 8 * x.itemsize, facts).dequantize


def _weight_only_suits_hopper(facts: DeviceFacts, x: Tensor, w: PackedWeight, *_: object) -> bool:
    return suits_persistent_gemm(x.shape[:-1].numel(), w, 16, x.dtype, facts)


weight_only_linear = register(
    Op(
        "_weight_only_linear",
        reference.weight_only_linear,
        [
            Implementation(
                "fusedops.gemm.kernels.sm80_decode_trials:weight_only_linear",
                takes_floats,
                is_interpretable=False,
            ),
            Implementation(
                "fusedops.gemm.kernels.sm90_gemm:weight_only_linear",
                _weight_only_suits_hopper,
                is_interpretable=False,
            ),
            Implementation(
                "fusedops.gemm.kernels.float_gemm:dequantize_then_linear", _is_tuned_to_dequantize
            ),
            Implementation("fusedops.gemm.kernels.float_gemm:weight_only_linear"),
        ],
        fake=lambda x, w, bias: x.new_empty(*x.shape[:-1], w.shape[0]),
        check=lambda x, w, bias: check_bias(w, bias),
        flops=lambda x, w, bias: 2 * x.numel() * w.shape[0],
        gradient=STRAIGHT_THROUGH,
    )
)

quantize_floats = register(
    Op(
        "_quantize_floats",
        reference.quantize_floats,
        [Implementation("fusedops.gemm.kernels.quantize_floats:quantize_floats")],
        fake=lambda x, format, group_size, input_scale: FORMATS[format].empty_input(x, group_size),
    )
)


def _uses_tensor_memory(facts: DeviceFacts, x: PackedInput, w: PackedWeight, *_: object) -> bool:
    return facts.has_tensor_memory and quantized_loop(w, facts) == FP4_MMA


def _fp8_suits_hopper(
    facts: DeviceFacts,
    x: PackedInput,
    w: PackedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
    source: Tensor | None,
) -> bool:
    m = x.row_scales.numel()
    return suits_tma(x.values) and suits_persistent_gemm(m, w, w.bits, dtype, facts)


float_gemm = register(
    Op(
        "_float_gemm",
        reference.float_gemm,
        [
            Implementation(
                "fusedops.gemm.kernels.sm100_fp4_gemm:fp4_gemm",
                _uses_tensor_memory,
                is_interpretable=False,
            ),
            Implementation(
                "fusedops.gemm.kernels.sm90_gemm:fp8_gemm",
                _fp8_suits_hopper,
                is_interpretable=False,
            ),
            Implementation("fusedops.gemm.kernels.float_gemm:float_gemm"),
        ],
        fake=lambda x, w, bias, dtype, source: x.values.new_empty(
            *x.row_scales.shape, w.shape[0], dtype=dtype
        ),
        check=lambda x, w, bias, dtype, source: check_bias(w, bias),
        flops=lambda x, w, bias, dtype, source: 2 * x.row_scales.numel() * w.shape.numel(),
        gradient=STRAIGHT_THROUGH,
    )
)
