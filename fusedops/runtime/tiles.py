"""Device code that kernels of several families share. Only kernels import it."""

import triton
import triton.language as tl


@triton.jit
def join_chain(CHAINED: tl.constexpr) -> None:
    """Before any access: wait until the kernel before is over, and let the next one be set up."""
    if CHAINED:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents;", "=r", [], tl.int32,
            is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def uniform(scalar: tl.tensor) -> tl.tensor:
    """The same int32, known to be alike in every lane.

    From Triton 3.8 the result of a reduction over several warps isn't. A loop that it bounds then
    loses the uniform registers, in which wgmma's descriptors belong.
    """
    return tl.sum(tl.where(tl.arange(0, 32) == 0, scalar, 0))


@triton.jit
def load_rows(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A tile of an `as_matrix` argument, in fp32 and zero where masked."""
    pointer, row_stride = matrix
    pointers = pointer + rows[:, None].to(tl.int64) * row_stride + columns[None, :]
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def load_vector(vector: tl.tuple, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Elements of a `strided` vector, in fp32 and zero where masked."""
    pointer, stride = vector
    return tl.load(pointer + indices.to(tl.int64) * stride, mask, other=0.0).to(tl.float32)


@triton.jit
def banded_tile(
    program: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr, BAND: tl.constexpr
) -> tl.tuple:
    """A program's row and column tile, walking down `BAND` rows before moving right.

    The programs that run together then share both operands of a product through L2.
    """
    first_row = program // (BAND * COLUMN_TILES) * BAND
    height = tl.minimum(row_tiles - first_row, BAND)
    within = program % (BAND * COLUMN_TILES)
    return first_row + within % height, within // height


@triton.jit
def load_index(vector: tl.tuple, index: tl.tensor) -> tl.tensor:
    """One element of a `strided` int32 or int64 vector, in 64 bits."""
    pointer, stride = vector
    return tl.load(pointer + index.to(tl.int64) * stride).to(tl.int64)


@triton.jit
def load_clamped(
    vector: tl.tuple, indices: tl.tensor, mask: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    """Elements of a `strided` index vector, as int32 and `low` where masked.

    Indices are unchecked on a GPU. Clamped, a bad one gives a wrong answer but no stray access.
    """
    pointer, stride = vector
    values = tl.load(pointer + indices.to(tl.int64) * stride, mask, other=0)
    return tl.where(mask, tl.minimum(tl.maximum(values, low), high), low).to(tl.int32)
