"""DoRA in plain PyTorch.

The factored norm and the stable composition follow Zelenin and Zhuravlyova, "Scaling DoRA:
High-Rank Adaptation via Factored Norms and Fused Kernels" (arXiv:2603.22276).
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fusedops.dora.call import ComposeCall, ComposeGrads, empty_grads
from fusedops.gemm.formats.base import FORMATS, PackedWeight
from fusedops.runtime.precision import widen

# The most values of a weight that are widened or dequantized at once: 64 MiB in fp32.
MAX_CHUNK_VALUES = 2**24


def row_chunks(shape: torch.Size) -> Iterator[slice]:
    n, k = shape
    size = max(MAX_CHUNK_VALUES // max(k, 1), 1)
    return (slice(start, min(start + size, n)) for start in range(0, n, size))


def packed_rows(weight: PackedWeight, rows: slice) -> PackedWeight:
    if rows == slice(0, weight.shape[0]):
        return weight
    indices = torch.arange(rows.start, rows.stop, device=weight.codes.device)
    return FORMATS[weight.format].select_rows(weight, indices)


def times_gram(lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """B (A A^T), as [N, r] in fp32."""
    a = widen(lora_a)
    return widen(lora_b) @ (a @ a.T)


def root_of(squares: Tensor) -> Tensor:
    # Where the adapter cancels a row, rounding can leave the sum of the terms below zero.
    return squares.clamp_(min=0).sqrt_()


def dora_norm(lora_a: Tensor, lora_b: Tensor, weight: Tensor, scaling: float) -> Tensor:
    chunks = ((rows, widen(weight[rows])) for rows in row_chunks(weight.shape))
    return _factored_norm(lora_a, lora_b, chunks, scaling)


def dora_norm_quantized(
    lora_a: Tensor, lora_b: Tensor, weight: PackedWeight, scaling: float
) -> Tensor:
    chunks = ((rows, packed_rows(weight, rows).dequantize()) for rows in row_chunks(weight.shape))
    return _factored_norm(lora_a, lora_b, chunks, scaling)


def _factored_norm(
    lora_a: Tensor, lora_b: Tensor, chunks: Iterator[tuple[slice, Tensor]], scaling: float
) -> Tensor:
    """|W + s B A|^2 = |W|^2 + 2 s <W A^T, B> + s^2 <B A A^T, B>, for each row."""
    a, b = widen(lora_a), widen(lora_b)
    squares = scaling**2 * (times_gram(a, b) * b).sum(-1)
    for rows, w in chunks:
        squares[rows] += w.square().sum(-1) + 2 * scaling * (w @ a.T * b[rows]).sum(-1)
    return root_of(squares)


def inverse_of(norm: Tensor) -> Tensor:
    """1 / norm. A row of zeros has no direction, and gets 0, so that its scale is 1."""
    return widen(norm).reciprocal().masked_fill(norm == 0, 0)


def _scale_minus_one(call: ComposeCall) -> Tensor:
    # The difference comes first. It is exact where the two are close, as they usually are.
    return (widen(call.magnitude) - widen(call.norm)) * inverse_of(call.norm)


def _adapted(call: ComposeCall) -> Tensor:
    """x (W + s B A)^T."""
    rescaled = widen(call.rescaled)
    return (rescaled if call.bias is None else rescaled - call.bias) + call.lora


def dora_compose(call: ComposeCall) -> Tensor:
    change = call.lora + _scale_minus_one(call) * _adapted(call)
    return (call.base + change).to(call.base.dtype).contiguous()


def dora_compose_backward(grad_y: Tensor, call: ComposeCall) -> ComposeGrads:
    grads, grad = empty_grads(call), widen(grad_y)
    excess = grad * _scale_minus_one(call)
    grads.lora.copy_(grad + excess)
    grads.magnitude.copy_(_column_sums(grad * _adapted(call)) * inverse_of(call.norm))
    if call.dropped_base is not None:
        grads.dropped_base.copy_(excess)
    if call.bias is not None:
        grads.bias.copy_(-_column_sums(excess))
    return grads


def _column_sums(values: Tensor) -> Tensor:
    return values.sum_to_size(values.shape[-1:])
