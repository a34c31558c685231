"""A warp group's store of a 16-bit result: into shared memory by stmatrix, and from there by TMA.

It goes in pieces of 64 x 64, so that the buffer takes 8 KiB and leaves the rest to the main loop's
ring. stmatrix also transposes, so the result may be a permuted accumulator.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fusedops.runtime.gluon_names import reinterpret, sync_warps, tma_store, unchecked_descriptor
from fusedops.runtime.ragged_tma import ragged_matrix_corner, ragged_matrix_descriptor
from fusedops.runtime.wgmma import split_columns, split_rows

_SIDE = gl.constexpr(64)
_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16))
STAGING_BYTES = 2 * _SIDE.value**2  # for each warp group


def output_descriptor(y: Tensor, is_ragged: bool) -> TensorDescriptor:
    """For a matrix that suits TMA. If `is_ragged`, each store says at which row it must stop."""
    block = [_SIDE.value, _SIDE.value]
    if is_ragged:
        return ragged_matrix_descriptor(y, block)
    return unchecked_descriptor(y, list(y.shape), list(y.stride()), block, _LAYOUT.value)


@gluon.jit
def make_staging(y: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(y.dtype, y.block_type.shape, y.layout)


@gluon.jit
def store_tile(
    y: tma.tensor_descriptor, staging: gl.shared_memory_descriptor, tile: gl.tensor,
    first_row: gl.tensor, end_row: gl.tensor, first_column: gl.tensor,
) -> None:  # fmt: skip
    """Store a tile of `y`'s dtype. The warp group must call `finish_stores` before it ends."""
    if tile.shape[0] > _SIDE:
        top, bottom = split_rows(tile)
        store_tile(y, staging, top, first_row, end_row, first_column)
        store_tile(y, staging, bottom, first_row + top.shape[0], end_row, first_column)
    elif tile.shape[1] > _SIDE:
        left, right = split_columns(tile)
        store_tile(y, staging, left, first_row, end_row, first_column)
        store_tile(y, staging, right, first_row, end_row, first_column + left.shape[1])
    else:
        tma.store_wait(0)  # by the one thread that issued the last store
        sync_warps()
        reinterpret(staging, [_SIDE, _SIDE], _LAYOUT).store(tile)
        fence_async_shared()
        sync_warps()
        if len(y.block_type.shape) == 2:
            tma_store(y, [first_row, first_column], staging)
        else:
            tma_store(y, ragged_matrix_corner(first_row, end_row, first_column), staging)


@gluon.jit
def finish_stores() -> None:
    """Shared memory must outlive the stores that read it."""
    tma.store_wait(0)
