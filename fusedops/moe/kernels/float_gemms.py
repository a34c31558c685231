"""The four GEMMs of float experts. Each runs Hopper's kernel where that suits the call and has won
its own first-use trial, and the portable kernel otherwise.
"""

from typing import Any

import torch
from torch import Tensor

from fusedops.moe.call import MoeCall, SortedAssignments, is_transposed
from fusedops.moe.configs import MAX_BLOCK_M, choose_block_m
from fusedops.moe.kernels import activation_grad as portable_activation_grad
from fusedops.moe.kernels import gate_up as portable_gate_up
from fusedops.moe.kernels import weight_grad as portable_weight_grad
from fusedops.moe.kernels.grouped_gemm import launch_grouped_gemm
from fusedops.moe.kernels.lora import Expansion
from fusedops.moe.kernels.operands import float_operands
from fusedops.moe.kernels.sm90 import rows_gemm as hopper
from fusedops.moe.kernels.sm90 import weight_grad as hopper_weight_grad
from fusedops.moe.kernels.sm90.epilogues import STRIP
from fusedops.moe.kernels.sm90.trials import Noise, ShapeClass, shape_class, suits_hopper
from fusedops.runtime.trials import Trial


def _takes(max_rows: int, w: Tensor, lora: Expansion | None, *matrices: Tensor) -> bool:
    return not lora and suits_hopper(max_rows, w.shape, 1, *matrices) and hopper.takes_weights(w)


def _dtype(bias: Tensor | None) -> torch.dtype | None:
    return None if bias is None else bias.dtype


def _options(w: Tensor, call: MoeCall) -> tuple[Any, ...]:
    return is_transposed(w), call.ids.shape[1], call.activation, call.interleaved


# Gate and up


def gate_up(
    x: Tensor, w: Tensor, call: MoeCall, assignments: SortedAssignments, for_backward: bool,
    max_rows: int, lora: Expansion | None,
) -> tuple[Tensor, Tensor | None]:
    """The activations by sorted row and, for backward, the pre-activations."""
    args = x, w, call, assignments, for_backward
    if not _takes(max_rows, w, lora, x) or w.shape[1] // 2 % STRIP.value:
        return _portable_gate_up(*args, max_rows, lora)
    options = *_options(w, call), _dtype(call.gate_up_bias), for_backward
    return GATE_UP.run(x, shape_class(x, w.shape, call.ids.numel(), *options), *args)


def _portable_gate_up(
    x: Tensor, w: Tensor, call: MoeCall, assignments: SortedAssignments, for_backward: bool,
    max_rows: int = MAX_BLOCK_M, lora: Expansion | None = None,
) -> tuple[Tensor, Tensor | None]:
    operands = float_operands(
        x, w, max_rows, is_gathered=True, has_halves=not call.interleaved, has_lora=lora is not None
    )
    return portable_gate_up.gate_up(operands, x, call, assignments, for_backward, lora)


def _gate_up_noise(
    generator: torch.Generator, x: Tensor, w: Tensor, call: MoeCall, _: SortedAssignments,
    for_backward: bool,
) -> tuple[Any, ...]:
    experts, n, k = w.shape
    make = Noise(generator, x, experts, call.ids.numel(), call.ids.shape[1], n * k, k + 3 * n)
    x = make.normal(make.tokens, k)
    return x, make.weight(w), make.call(call), make.assignments, for_backward


GATE_UP = Trial[ShapeClass](
    "Hopper experts' gate and up", "moe", hopper.gate_up, _portable_gate_up, _gate_up_noise
)


# Rows that are sorted already: down, x's gradient and `grouped_gemm`


def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    max_rows = choose_block_m(len(x), len(w), len(x))
    return sorted_gemm(x, w, None, offsets, max_rows, None, zeroes_tail=True)


def sorted_gemm(
    x: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor, max_rows: int,
    lora: Expansion | None, zeroes_tail: bool = False,
) -> Tensor:
    """Without `zeroes_tail`, the rows past the last offset are left unset."""
    args = x, w, bias, offsets, zeroes_tail
    if not _takes(max_rows, w, lora, x):
        return _portable_sorted_gemm(*args, max_rows, lora)
    options = is_transposed(w), _dtype(bias), offsets.dtype, zeroes_tail
    return SORTED_GEMM.run(x, shape_class(x, w.shape, len(x), *options), *args)


def _portable_sorted_gemm(
    x: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor, zeroes_tail: bool,
    max_rows: int = MAX_BLOCK_M, lora: Expansion | None = None,
) -> Tensor:
    operands = float_operands(x, w, max_rows, has_lora=lora is not None)
    return launch_grouped_gemm(operands, bias, offsets, x, zeroes_tail, lora)


def _sorted_gemm_noise(
    generator: torch.Generator, x: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor,
    zeroes_tail: bool,
) -> tuple[Any, ...]:
    experts, n, k = w.shape
    make = Noise(generator, x, experts, len(x), 1, n * k, k + 2 * n)
    offsets = make.assignments.offsets.to(offsets.dtype)
    return make.normal(make.rows, k), make.weight(w), make.bias(bias), offsets, zeroes_tail


SORTED_GEMM = Trial[ShapeClass](
    "Hopper grouped GEMM", "moe", hopper.grouped_gemm, _portable_sorted_gemm, _sorted_gemm_noise
)


# Backward through the down GEMM and the activation


def activation_grad(
    grad_y: Tensor, w_down: Tensor, call: MoeCall, assignments: SortedAssignments,
    pre_activation: Tensor, needs_grad_pre: bool, needs_hidden: bool, max_rows: int,
    lora: Expansion | None,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    args = grad_y, w_down, call, assignments, pre_activation, needs_grad_pre, needs_hidden
    w = w_down.mT
    # A trial would hold the fp32 terms alone to fp32's tolerance, and Hopper's come from 16 bits.
    only_terms = not needs_grad_pre and not needs_hidden
    if only_terms or not _takes(max_rows, w, lora, grad_y, pre_activation):
        return portable_activation_grad.activation_grad(*args, max_rows, lora)
    options = *_options(w, call), call.weights.dtype, needs_grad_pre, needs_hidden
    shape = shape_class(grad_y, w.shape, call.ids.numel(), *options)
    return ACTIVATION_GRAD.run(grad_y, shape, *args)


def _activation_grad_noise(
    generator: torch.Generator, grad_y: Tensor, w_down: Tensor, call: MoeCall, *rest: Any
) -> tuple[Any, ...]:
    (experts, k, n), top_k = w_down.shape, call.ids.shape[1]
    make = Noise(generator, grad_y, experts, call.ids.numel(), top_k, n * k, k + 8 * n)
    grad_y, pre_activation = make.normal(make.tokens, k), make.normal(make.rows, 2 * n)
    w_down = make.weight(w_down.mT).mT
    return grad_y, w_down, make.call(call), make.assignments, pre_activation, *rest[-2:]


ACTIVATION_GRAD = Trial[ShapeClass](
    "Hopper experts' activation gradient", "moe", hopper.activation_grad,
    portable_activation_grad.activation_grad, _activation_grad_noise,
    # Each has a term for each of its own tiles of columns.
    comparable=lambda results: (*results[:2], results[2].sum(1)),
)


# The weights' gradients


def grouped_weight_grad(grad_y: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return weight_grad(grad_y, x, offsets, choose_block_m(len(x), len(offsets), len(x)))


def weight_grad(
    left: Tensor, right: Tensor, offsets: Tensor, max_rows: int, gather: str | None = None,
    assignment_of_row: Tensor | None = None, top_k: int = 1,
) -> Tensor:
    """Return [E, M, N]. `gather` names the operand, if any, that has a row for each token."""
    args = left, right, offsets, gather, assignment_of_row, top_k
    sizes = len(offsets), right.shape[1], left.shape[1]
    if not suits_hopper(max_rows, sizes, 2, left, right):
        return portable_weight_grad.weight_grad(*args)
    num_rows = len(right if gather == "left" else left)
    shape = shape_class(left, sizes, num_rows, gather, top_k, offsets.dtype)
    return WEIGHT_GRAD.run(left, shape, *args)


def _weight_grad_noise(
    generator: torch.Generator, left: Tensor, right: Tensor, offsets: Tensor, gather: str | None,
    _: Tensor | None, top_k: int,
) -> tuple[Any, ...]:
    m, n, num_rows = left.shape[1], right.shape[1], len(right if gather == "left" else left)
    make = Noise(generator, left, len(offsets), num_rows, top_k, 2 * m * n, m + n)
    left = make.normal(make.tokens if gather == "left" else make.rows, m)
    right = make.normal(make.tokens if gather == "right" else make.rows, n)
    ends, assignment_of_row, _ = make.assignments
    return left, right, ends.to(offsets.dtype), gather, assignment_of_row if gather else None, top_k


WEIGHT_GRAD = Trial[ShapeClass](
    "Hopper experts' weight gradient", "moe", hopper_weight_grad.weight_grad,
    portable_weight_grad.weight_grad, _weight_grad_noise,
    comparable=lambda grad: grad.flatten(0, 1),  # or a whole expert would be judged as one row
)
