"""A linear layer with a quantized weight."""

from torch import Tensor

from fusedops.gemm.activation_ops import check_fit, check_is_quantized
from fusedops.gemm.float_ops import weight_only_linear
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
    weight_format, w = format_of(weight), unwrap_weight(weight)
    act_bits = weight.act_bits if act_bits is None else act_bits
    if w.row_scales.ndim != 1:
        raise ValueError(f"weight has shape {list(weight.shape)}, expected [N, K]")
    if isinstance(x, QuantizedActivation):
        check_choice("act_bits", act_bits, (4, 8, 16))
        if basis_of(x) != basis_of(weight):
            raise ValueError(
                f"x was quantized for {basis_of(x)}, expected weight's {basis_of(weight)}"
            )
        packed, source = unwrap_input(x)
        return weight_format.linear(packed, w, bias, x._bits, x.dtype, source)
    check_choice("act_bits", act_bits, weight_format.act_bits)
    check_fit(x, weight, act_bits)
    if act_bits == 16:
        return weight_only_linear(autocast(x), w, bias)
    return weight_format.quantize_linear(autocast(x), w, bias, act_bits)


def w4a4_linear(
    x: Tensor | QuantizedActivation,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    act_bits: int | None = 4,
) -> Tensor:
    """`quantized_linear`, with 4-bit activations unless ``act_bits`` says otherwise."""
    return quantized_linear(x, weight, bias, act_bits=act_bits)
