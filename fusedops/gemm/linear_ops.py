"""The product of 4-bit weights and activations."""

from typing import Any

from torch import Tensor

from fusedops.gemm import reference
from fusedops.gemm.activation_ops import check_is_quantized, quantized_parts
from fusedops.gemm.tensors import Int4Weight, QuantizedActivation, basis_of
from fusedops.runtime.checks import FLOATS, check_choice, check_dtype, check_shape
from fusedops.runtime.registry import Gradient, Op, register


def w4a4_linear(
    x: Tensor | QuantizedActivation,
    weight: Int4Weight,
    bias: Tensor | None = None,
    *,
    act_bits: int = 4,
) -> Tensor:
    """``quantize_activation(x, weight).dequantize() @ weight.dequantize().T + bias``, on int8
    tensor cores. Backward goes straight through: ``grad_x = grad_y @ weight.dequantize()``.

    Args:
        x: [..., K], or a `QuantizedActivation`, whose own bits override ``act_bits``.
        weight: [N, K].
        bias: [N].
        act_bits: 4 or 8.

    Returns:
        [..., N], in ``x``'s dtype.
    """
    check_is_quantized(weight)
    check_choice("act_bits", act_bits, (4, 8))
    if weight._row_scales.ndim != 1:
        raise ValueError(f"weight has shape {list(weight.shape)}, expected [N, K]")
    if not isinstance(x, QuantizedActivation):
        parts, dtype, source = quantized_parts(x, weight, act_bits)
    elif basis_of(x) == basis_of(weight):
        parts, dtype, source = (x._values, x._row_scales, x._group_scales), x.dtype, x._source
    else:
        raise ValueError(f"x was quantized for {basis_of(x)}, expected weight's {basis_of(weight)}")
    return _w4a4_gemm(
        *parts, weight._codes, weight._row_scales, weight._group_scales, bias, weight._group_size,
        dtype, source, weight._smoothing, weight._rotation,
    )  # fmt: skip


def _check(*args: Any) -> None:
    weight, bias = args[3], args[6]
    if bias is not None:
        check_shape("bias", bias, N=weight.shape[0])
        check_dtype("bias", bias, FLOATS)


def _fake(x: Tensor, *args: Any) -> Tensor:
    weight, dtype = args[2], args[7]
    return x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *weight, bias, group_size, _, source, smoothing, rotation = inputs[3:]
    ctx.bias_dtype = bias is not None and bias.dtype
    ctx.basis = group_size, rotation, source is not None and source.shape[-1]
    ctx.save_for_backward(*weight, smoothing)


def _backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[_BIAS]:
        grads[_BIAS] = grad_y.float().sum_to_size(grad_y.shape[-1:]).to(ctx.bias_dtype)
    if ctx.needs_input_grad[_SOURCE]:
        grads[_SOURCE] = _w4a4_input_grad(grad_y, *ctx.saved_tensors, *ctx.basis)
    return tuple(grads)


_BIAS, _SOURCE = 6, 9
_WEIGHT = "Tensor weight, Tensor row_scales, Tensor group_scales"

# Forward reads none of the last three: `source` is there to receive the gradient.
_w4a4_gemm = register(
    Op(
        f"_w4a4_gemm(Tensor x, Tensor x_scales, Tensor x_group_scales, {_WEIGHT}, Tensor? bias,"
        " int? group_size, ScalarType dtype, Tensor? source, Tensor? smoothing, int rotation)"
        " -> Tensor",
        reference=reference.w4a4_gemm,
        kernel="fusedops.gemm.kernels.gemm:w4a4_gemm",
        fake=_fake,
        check=_check,
        flops=lambda x, *args: 2 * x.numel() * args[2].shape[0],  # K as it is padded
        gradient=Gradient(_save, _backward),
    )
)

_w4a4_input_grad = register(
    Op(
        f"_w4a4_input_grad(Tensor grad_y, {_WEIGHT}, Tensor? smoothing, int? group_size,"
        " int rotation, SymInt features) -> Tensor",
        reference=reference.w4a4_input_grad,
        kernel="fusedops.gemm.kernels.dequantize:w4a4_input_grad",
        fake=lambda grad_y, *args: grad_y.new_empty(*grad_y.shape[:-1], args[-1]),
        flops=lambda grad_y, *args: 2 * grad_y.numel() * args[-1],
    )
)
