"""Inverts a chunk's unit lower-triangular matrix on tensor cores.

The inverse of [[X, 0], [C, Z]] is [[X', 0], [-Z' C X', Z']]. So from the inverses of the diagonal
blocks of one size, two products give those of twice the size. Unlike a power series of the
matrix, this forms nothing larger than the inverse itself, even when all the keys are alike.
"""

import triton
import triton.language as tl

from fusedops.recurrent.kernels.delta.operands import Prepared, Spec, dot, low_part, store_square

_SMALL = tl.constexpr(16)  # the smallest tile of a tensor core


@triton.jit
def are_in_sibling_blocks(rows: tl.tensor, columns: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Whether two positions lie in the two halves of one aligned block of 2 * `size`."""
    return (rows & -size) ^ size == columns & -size


@triton.jit
def _double_blocks(
    inverse: tl.tensor, lower: tl.tensor, rows: tl.tensor, columns: tl.tensor, size: tl.tensor,
    spec: Spec,
) -> tl.tensor:
    dtype: tl.constexpr = tl.float16 if spec.INVERT_IN_FP16 else tl.float32
    corners = tl.where(are_in_sibling_blocks(rows, columns, size), lower, 0.0).to(dtype)
    left = tl.dot(inverse.to(dtype), corners, input_precision=spec.WIDE_PRECISION)
    return tl.dot(left.to(dtype), inverse.to(dtype), inverse, input_precision=spec.WIDE_PRECISION)


@triton.jit
def _invert(lower: tl.tensor, spec: Spec) -> tl.tensor:
    """The inverse of I - `lower`, which is fp32 [CHUNK, CHUNK] and zero from the diagonal up."""
    COUNT: tl.constexpr = spec.CHUNK // _SMALL
    blocks, indices = lower.reshape(COUNT, _SMALL, COUNT, _SMALL), tl.arange(0, COUNT)
    is_diagonal = indices[:, None, None, None] == indices[None, None, :, None]

    # The small diagonal blocks go as a batch, [COUNT, 16, 16], which is a sixteenth of the work.
    small = tl.sum(tl.where(is_diagonal, blocks, 0.0), axis=2)
    rows, columns = tl.arange(0, _SMALL)[None, :, None], tl.arange(0, _SMALL)[None, None, :]
    pairs = tl.where(are_in_sibling_blocks(rows, columns, 1), small, 0.0)
    inverses = tl.where(rows == columns, 1.0, pairs)
    for level in tl.static_range(1, 4):
        inverses = _double_blocks(inverses, small, rows, columns, 1 << level, spec)

    # Put back among the other blocks, and not among zeros, they take `lower`'s layout at no cost.
    lower = tl.where(is_diagonal, inverses[:, :, None, :], blocks).reshape(spec.CHUNK, spec.CHUNK)
    i, j = tl.arange(0, spec.CHUNK)[:, None], tl.arange(0, spec.CHUNK)[None, :]
    inverse = tl.where(i // _SMALL == j // _SMALL, lower, 0.0)
    if spec.WIDE_PRECISION == "tf32x3":
        # Unrolled, these products would need more tensor memory than a B200 has.
        for level in tl.range(4, 6, loop_unroll_factor=1):
            inverse = _double_blocks(inverse, lower, i, j, 1 << level, spec)
    else:
        for level in tl.static_range(4, 6):
            if 1 << level < spec.CHUNK:
                inverse = _double_blocks(inverse, lower, i, j, 1 << level, spec)
    return inverse


@triton.jit
def store_inverse(
    prepared: Prepared, block: tl.tensor, kk: tl.tensor, beta: tl.tensor, for_backward: tl.tensor,
    spec: Spec,
) -> tl.tuple:
    """Store M, and for backward also T. `kk` is A without its factor `beta`.

    Returns the high and low parts of what P is to be multiplied by: M, or for backward T.
    """
    dtype: tl.constexpr = prepared.mixing.dtype.element_ty
    inverse = _invert(kk * -beta[:, None], spec)
    mixing = inverse * beta[None, :]
    high, low = mixing.to(dtype), low_part(mixing, dtype)
    store_square(prepared.mixing, block, high, spec)
    if for_backward != 0:
        if not spec.IS_FP32:
            store_square(prepared.low_mixing, block, low, spec)
        high, low = inverse.to(dtype), low_part(inverse, dtype)
        store_square(prepared.inverse, block, high, spec)
        if not spec.IS_FP32:
            store_square(prepared.low_inverse, block, low, spec)
    return high, low


@triton.jit
def store_scores(
    prepared: Prepared, block: tl.tensor, scores: tl.tensor, parts: tl.tuple, spec: Spec
) -> None:
    """Store the product of P, in fp32, with the matrix whose `parts` `store_inverse` returned."""
    high, low = parts
    product = dot(scores, high, spec)
    if not spec.IS_FP32:
        product = dot(low_part(scores, high.dtype), high, spec, dot(scores, low, spec, product))
    store_square(prepared.scores, block, product, spec)
