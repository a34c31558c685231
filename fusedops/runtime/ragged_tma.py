"""TMA tiles of a packed [T, H, D] tensor that stop at a sequence's end, after Triton's ragged_tma.

The tokens are reached through three dimensions. The corner (FAR, end, head, FAR - left, 0) is token
end - left, because the two FARs' offsets add up to a multiple of 2 ** 64. From token `end` on, a
row is out of bounds, so it reads as zeros and is not written.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools import tensor_descriptor

from fusedops.runtime.gluon_names import unchecked_descriptor

RAGGED_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=5))
_MATRIX_LAYOUT = gl.NVMMASharedLayout(128, element_bitwidth=16, rank=4)
_FAR = gl.constexpr(2**30)
_UNBOUNDED = 2**31 - 2**16


def ragged_descriptor(x: Tensor, rows: int) -> TensorDescriptor:
    """For a Gluon kernel."""
    return unchecked_descriptor(x, *_geometry(x, rows), RAGGED_LAYOUT.value)


def triton_ragged_descriptor(x: Tensor, rows: int) -> tensor_descriptor.TensorDescriptor:
    return tensor_descriptor.TensorDescriptor(x, *_geometry(x, rows))


def _geometry(x: Tensor, rows: int) -> tuple[list[int], list[int], list[int]]:
    """The shape, the strides and the tile."""
    (_, heads, dim), (token, head, _) = x.shape, x.stride()
    shape = [_UNBOUNDED, _UNBOUNDED, heads, _FAR.value, dim]
    return shape, [2**34 - token, token, head, token, 1], [1, 1, 1, rows, dim]


@triton.jit
def load_ragged(
    descriptor: tl.tensor, end: tl.tensor, left: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """The tile that starts `left` tokens before `end`."""
    tile = descriptor.load([_FAR, end, head, _FAR - left, 0])
    return tile.reshape(tile.shape[3], tile.shape[4])


@gluon.jit
def ragged_corner(end: gl.tensor, left: gl.tensor, head: gl.tensor) -> gl.tuple:
    """Of the tile that starts `left` tokens before `end`."""
    return gl.to_tensor(_FAR), end, head, _FAR - left, gl.to_tensor(0)


def ragged_matrix_descriptor(x: Tensor, block: list[int]) -> TensorDescriptor:
    """The same for tiles of a 16-bit matrix whose rows are sorted into groups."""
    row = x.stride(0)
    return unchecked_descriptor(
        x, [_UNBOUNDED, _UNBOUNDED, _FAR.value, x.shape[1]], [2**34 - row, row, row, 1],
        [1, 1, *block], _MATRIX_LAYOUT,
    )  # fmt: skip


@gluon.jit
def ragged_matrix_corner(row: gl.tensor, end_row: gl.tensor, column: gl.tensor) -> gl.tuple:
    return gl.to_tensor(_FAR), end_row, _FAR - (end_row - row), column
