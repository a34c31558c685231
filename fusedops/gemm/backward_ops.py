"""What the linear ops of every format share: the bias check and the straight-through gradient."""

import torch
from torch import Tensor

from fusedops.gemm import reference
from fusedops.gemm.formats.base import PackedWeight
from fusedops.runtime.checks import FLOATS, check_dtype, check_shape
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register


def check_bias(w: PackedWeight, bias: Tensor | None) -> None:
    if bias is not None:
        check_shape("bias", bias, N=w.shape[0])
        check_dtype("bias", bias, FLOATS)


def _save(
    y: Tensor, x: object, w: PackedWeight, bias: Tensor | None, *_: object
) -> tuple[PackedWeight, torch.dtype]:
    return w, (y if bias is None else bias).dtype


def _backward(w: PackedWeight, bias_dtype: torch.dtype, grad_y: Tensor, needed: set[str]) -> Grads:
    grads = {}
    if "bias" in needed:
        grads["bias"] = grad_y.float().sum_to_size(grad_y.shape[-1:]).to(bias_dtype)
    # The float activations are `source` to a GEMM, and `x` to a linear layer.
    for name in needed & {"source", "x"}:
        grads[name] = _input_grad(grad_y, w)
    return grads


STRAIGHT_THROUGH = Gradient(_save, _backward)

_input_grad = register(
    Op(
        "_quantized_input_grad",
        reference.input_grad,
        [Implementation("fusedops.gemm.kernels.dequantize:input_grad")],
        fake=lambda grad_y, w: grad_y.new_empty(*grad_y.shape[:-1], w.in_features),
        flops=lambda grad_y, w: 2 * grad_y.numel() * w.in_features,
        is_backward=True,
    )
)
