"""The parts of Gluon that are private, or whose names differ between versions of Triton."""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def _first_of(module: Any, *names: str) -> Any:
    return next(getattr(module, name) for name in names if hasattr(module, name))


# The newest name comes first.
sync_warps = _first_of(gl, "barrier", "thread_barrier")
tma_load = _first_of(tma, "async_load", "async_copy_global_to_shared")
tma_store = _first_of(tma, "async_store", "async_copy_shared_to_global")
cp_async = _first_of(async_copy, "async_load", "async_copy_global_to_shared")


@gluon.jit
def reinterpret(
    buffer: gl.shared_memory_descriptor, SHAPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same bytes under another shape and layout. Gluon has only a private name for this."""
    return buffer._reinterpret(buffer.dtype, SHAPE, LAYOUT)


def unchecked_descriptor(
    base: Tensor, shape: list[int], strides: list[int], block_shape: list[int], layout: Any
) -> TensorDescriptor:
    """For a tensor that is known to suit TMA. The constructor's checks take microseconds."""
    descriptor = object.__new__(TensorDescriptor)  # whose other fields default to the class's
    vars(descriptor).update(
        base=base, shape=shape, strides=strides, block_shape=block_shape, layout=layout
    )
    return descriptor
