"""A linear layer with a quantized weight."""

import torch
from torch import Tensor

from fusedops.gemm.activation_ops import check_fit, check_is_quantized, quantize_checked
from fusedops.gemm.float_configs import has_mma
from fusedops.gemm.float_ops import float_gemm, weight_only_linear
from fusedops.gemm.formats.base import INT8_MMA
from fusedops.gemm.formats.tensors import (
    QuantizedActivation,
    QuantizedWeight,
    basis_of,
    format_of,
    supported_act_bits,
    unwrap_input,
    unwrap_weight,
)
from fusedops.gemm.int4_ops import int4_gemm, int4_linear
from fusedops.runtime.backends import runs_kernels
from fusedops.runtime.checks import check_choice
from fusedops.runtime.devices import facts_of
from fusedops.runtime.precision import autocast


def quantized_linear(
    x: Tensor | QuantizedActivation,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    act_bits: int | None = None,
) -> Tensor:
    """A linear layer with a quantized weight of any format, which stays packed.

    With 16 bits it computes ``x @ weight.dequantize().T + bias``. With fewer, ``x`` first goes
    through `quantize_activation`. Backward goes straight through:
    ``grad_x = grad_y @ weight.dequantize()``.

    Args:
        x: [..., K], or a `QuantizedActivation`, whose own bits override ``act_bits``.
        weight: [N, K].
        bias: [N].
        act_bits: 16 for any format, 4 or 8 for int4, 4 for NVFP4 and 8 for FP8. ``None`` is what
            the weight was made for.

    Returns:
        [..., N], in ``x``'s dtype.
    """
    check_is_quantized(weight)
    w = unwrap_weight(weight)
    act_bits = weight.act_bits if act_bits is None else act_bits
    if w.row_scales.ndim != 1:
        raise ValueError(f"weight has shape {list(weight.shape)}, expected [N, K]")
    if isinstance(x, QuantizedActivation):
        check_choice("act_bits", act_bits, (4, 8, 16))
        if basis_of(x) != basis_of(weight):
            raise ValueError(
                f"x was quantized for {basis_of(x)}, expected weight's {basis_of(weight)}"
            )
    else:
        check_choice("act_bits", act_bits, supported_act_bits(weight))
        check_fit(x, weight, act_bits)
        if act_bits == 16:
            return weight_only_linear(autocast(x), w, bias)
        if w.mainloop == INT8_MMA:
            return int4_linear(autocast(x), w, bias, act_bits)
        x = quantize_checked(x, weight, act_bits)
    packed, source = unwrap_input(x)
    if w.mainloop == INT8_MMA:
        return int4_gemm(packed, w, bias, x._bits, x.dtype, source)
    return float_gemm(packed, w, bias, x.dtype, source)


def w4a4_linear(
    x: Tensor | QuantizedActivation,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    act_bits: int | None = None,
) -> Tensor:
    """`quantized_linear`, named for what it computes on `quantize_weight`'s default weight."""
    return quantized_linear(x, weight, bias, act_bits=act_bits)


def has_tensor_cores(weight: QuantizedWeight, act_bits: int, device: torch.device) -> bool:
    """Whether `device` multiplies such activations by this weight with no emulation."""
    if act_bits == 16:
        return True
    if device.type != "cuda" or act_bits not in supported_act_bits(weight):
        return False
    return runs_kernels(device) and has_mma(format_of(weight).mainloop, facts_of(device))
