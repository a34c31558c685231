"""The grouped GEMM: groups of rows, each with its own matrix."""

from torch import Tensor

from fusedops.moe import reference, sharding
from fusedops.moe.call import is_transposed
from fusedops.moe.configs import MAX_EXPERTS, MAX_ROWS
from fusedops.runtime.checks import (
    FLOATS,
    INDICES,
    check_ascending,
    check_dtype,
    check_range,
    check_shape,
    check_values_in_range,
    host_values,
)
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import register


def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each group of rows by its own matrix: ``x[start:end] @ w[e].T``.

    Args:
        x: [T, K]. T is at most 2 ** 30.
        w: [E, N, K], in ``x``'s dtype and with any strides. E is at most 1,024.
        offsets: [E], the row at which each group ends. Rows past the last give zeros.

    Returns:
        [T, N].
    """
    return _grouped_gemm(autocast(x), autocast(w), offsets)


def _check(x: Tensor, w: Tensor, offsets: Tensor) -> None:
    check_shape("x", x, T=None, K=None)
    check_dtype("x", x, FLOATS)
    check_range("x's number of rows", x.shape[0], 0, MAX_ROWS)
    check_shape("w", w, E=None, N=None, K=x.shape[1])
    check_dtype("w", w, (x.dtype,))
    check_range("w's number of experts", w.shape[0], 0, MAX_EXPERTS)
    check_shape("offsets", offsets, E=w.shape[0])
    check_dtype("offsets", offsets, INDICES)


def _check_offsets(x: Tensor, w: Tensor, offsets: Tensor) -> None:
    ends = host_values(offsets)
    check_values_in_range("offsets", ends, 0, x.shape[0])
    check_ascending("offsets", ends)


def _backward(x: Tensor, w: Tensor, offsets: Tensor, grad_y: Tensor, needed: set[str]) -> Grads:
    grads = {}
    if "x" in needed:
        grads["x"] = _grouped_gemm(grad_y, w.mT, offsets)
    if "w" in needed and is_transposed(w):
        grads["w"] = _grouped_weight_grad(x, grad_y, offsets).mT
    elif "w" in needed:
        grads["w"] = _grouped_weight_grad(grad_y, x, offsets)
    return grads


_grouped_gemm = register(
    Op(
        "grouped_gemm",
        reference.grouped_gemm,
        [Implementation("fusedops.moe.kernels.float_gemms:grouped_gemm")],
        fake=lambda x, w, offsets: x.new_empty(x.shape[0], w.shape[1]),
        check=_check,
        check_values=_check_offsets,
        flops=lambda x, w, offsets: 2 * x.numel() * w.shape[1],
        gradient=Gradient(lambda y, x, w, offsets: (x, w, offsets), _backward),
        sharding=sharding.grouped_gemm,
    )
)

_grouped_weight_grad = register(
    Op(
        "_grouped_weight_grad",
        reference.grouped_weight_grad,
        [Implementation("fusedops.moe.kernels.float_gemms:grouped_weight_grad")],
        fake=lambda grad_y, x, offsets: x.new_empty(offsets.shape[0], grad_y.shape[1], x.shape[1]),
        flops=lambda grad_y, x, offsets: 2 * x.numel() * grad_y.shape[1],
        is_backward=True,
        sharding=sharding.grouped_weight_grad,
    )
)
