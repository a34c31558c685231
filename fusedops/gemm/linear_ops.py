"""A linear layer with a quantized weight."""

from torch import Tensor

from fusedops.gemm.activation_ops import check_fit, check_is_quantized
from fusedops.gemm.tensors import (
    QuantizedActivation,
    QuantizedWeight,
    basis_of,
    format_of,
    unwrap_input,
    unwrap_weight,
)
from fusedops.runtime.checks import check_choice
from fusedops.runtime.precision import autocast


def w4a4_linear(
    x: Tensor | QuantizedActivation,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    act_bits: int = 4,
) -> Tensor:
    """A GEMM of quantized activations and a 4-bit weight, on int8 tensor cores.

    It computes ``quantize_activation(x, weight).dequantize() @ weight.dequantize().T + bias``.
    Backward goes straight through: ``grad_x = grad_y @ weight.dequantize()``.

    Args:
        x: [..., K], or a `QuantizedActivation`, whose own bits override ``act_bits``.
        weight: [N, K], from `quantize_weight`.
        bias: [N].
        act_bits: 4 or 8.

    Returns:
        [..., N], in ``x``'s dtype.
    """
    check_is_quantized(weight)
    check_choice("act_bits", act_bits, format_of(weight).act_bits)
    packed_weight = unwrap_weight(weight)
    if packed_weight.row_scales.ndim != 1:
        raise ValueError(f"weight has shape {list(weight.shape)}, expected [N, K]")
    if not isinstance(x, QuantizedActivation):
        check_fit(x, weight, act_bits)
        return format_of(weight).quantize_linear(autocast(x), packed_weight, bias, act_bits)
    if basis_of(x) != basis_of(weight):
        raise ValueError(f"x was quantized for {basis_of(x)}, expected weight's {basis_of(weight)}")
    packed, source = unwrap_input(x)
    return format_of(weight).linear(packed, packed_weight, bias, x.dtype, source)


# It serves any format, and this is its name inside the package.
quantized_linear = w4a4_linear
