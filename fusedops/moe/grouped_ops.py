"""The product of runs of rows with their own matrices."""

from typing import Any

from torch import Tensor

from fusedops.moe import reference
from fusedops.moe.call import is_transposed
from fusedops.moe.configs import MAX_EXPERTS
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
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import Gradient, Op, register


def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each run of rows by its own matrix: ``x[start:end] @ w[e].T``.

    Args:
        x: [T, K].
        w: [E, N, K], in ``x``'s dtype and with any strides. E is at most 1,024.
        offsets: [E], the row at which each group ends. Rows past the last give zeros.

    Returns:
        [T, N].
    """
    return _grouped_gemm(autocast(x), autocast(w), offsets)


def _check(x: Tensor, w: Tensor, offsets: Tensor) -> None:
    check_shape("x", x, T=None, K=None)
    check_dtype("x", x, FLOATS)
    check_shape("w", w, E=None, N=None, K=x.shape[1])
    check_dtype("w", w, (x.dtype,))
    check_range("w's number of experts", w.shape[0], 0, MAX_EXPERTS)
    check_shape("offsets", offsets, E=w.shape[0])
    check_dtype("offsets", offsets, INDICES)


def _check_offsets(x: Tensor, w: Tensor, offsets: Tensor) -> None:
    ends = host_values(offsets)
    check_values_in_range("offsets", ends, 0, x.shape[0])
    check_ascending("offsets", ends)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    x, w, offsets = ctx.saved_tensors
    needs_x, needs_w, _ = ctx.needs_input_grad
    grad_x = _grouped_gemm(grad_y, w.mT, offsets) if needs_x else None
    if needs_w and is_transposed(w):
        return grad_x, _grouped_weight_grad(x, grad_y, offsets).mT, None
    return grad_x, _grouped_weight_grad(grad_y, x, offsets) if needs_w else None, None


_grouped_gemm = register(
    Op(
        "grouped_gemm(Tensor x, Tensor w, Tensor offsets) -> Tensor",
        reference=reference.grouped_gemm,
        kernel="fusedops.moe.kernels.grouped_gemm:grouped_gemm",
        fake=lambda x, w, offsets: x.new_empty(x.shape[0], w.shape[1]),
        check=_check,
        flops=lambda x, w, offsets: 2 * x.numel() * w.shape[1],
        check_values=_check_offsets,
        gradient=Gradient(_save, _backward),
    )
)

_grouped_weight_grad = register(
    Op(
        "_grouped_weight_grad(Tensor grad_y, Tensor x, Tensor offsets) -> Tensor",
        reference=reference.grouped_weight_grad,
        kernel="fusedops.moe.kernels.weight_grad:weight_grad",
        fake=lambda grad_y, x, offsets: x.new_empty(offsets.shape[0], grad_y.shape[1], x.shape[1]),
        flops=lambda grad_y, x, offsets: 2 * x.numel() * grad_y.shape[1],
    )
)
