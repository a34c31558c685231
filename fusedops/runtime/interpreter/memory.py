"""A builder whose every memory access is checked and counted."""

import time
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl

from fusedops.runtime.compat import TensorHandle, ir
from fusedops.runtime.interpreter.bounds import Extent, OutOfBoundsError
from fusedops.runtime.interpreter.counts import Work
from fusedops.runtime.interpreter.numerics import GpuArithmetic, numpy_dtype

_CACHE_LINE = 128


class ArgumentPointer(tl.pointer_type):
    """A pointer type that knows its tensor. Pointer arithmetic hands a handle's type on."""

    def __init__(self, element_ty: tl.dtype, extent: Extent) -> None:
        super().__init__(element_ty)
        self.extent = extent


class CheckedBuilder(GpuArithmetic):
    def __init__(self) -> None:
        super().__init__()
        self.extents: list[Extent] = []
        self.work = Work()

    def create_masked_load(
        self, pointers: TensorHandle, mask: Any, other: Any, *args: Any, **kwargs: Any
    ) -> TensorHandle:
        mask = self._access("load", pointers, mask)
        # A GPU leaves such lanes undefined. All ones is NaN in every float type. Scalars are
        # spared, because Triton's front end takes an interpreted `other` of zero for none.
        if other is None and pointers.data.size > 1:
            dtype = pointers.get_element_ty()
            storage = numpy_dtype(dtype)
            ones = np.full(pointers.data.shape, -1, f"i{storage.itemsize}")
            other = TensorHandle(ones.view(storage), dtype)
        return super().create_masked_load(pointers, mask, other, *args, **kwargs)

    def create_masked_store(
        self, pointers: TensorHandle, values: TensorHandle, mask: Any, *args: Any, **kwargs: Any
    ) -> None:
        mask = self._access("store", pointers, mask)
        super().create_masked_store(pointers, values, mask, *args, **kwargs)

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, values: TensorHandle, mask: Any, *args: Any
    ) -> TensorHandle:
        mask = self._access("atomic", pointers, mask)
        if args == (ir.MEM_SEMANTIC.ACQUIRE, ir.MEM_SYNC_SCOPE.SYSTEM):
            # It polls for another process, which may need this core.
            time.sleep(0.001)
        return super().create_atomic_rmw(op, pointers, values, mask, *args)

    def create_atomic_cas(self, pointers: TensorHandle, *args: Any) -> TensorHandle:
        self._access("atomic", pointers, np.ones(pointers.data.shape, bool))
        return super().create_atomic_cas(pointers, *args)

    def create_inline_asm(self, text: str, constraints: str, operands: Any, *args: Any) -> Any:
        """PDL has nothing to wait for here, and a prefetch is only checked and counted."""
        if not text.startswith(("griddepcontrol.", "prefetch.")):
            return super().create_inline_asm(text, constraints, operands, *args)
        shape = operands[0].data.shape if operands else 1
        if operands:
            self._access("prefetch", operands[0], np.ones(shape, bool))
        result = TensorHandle(np.zeros(shape, np.int32), tl.int32)
        return SimpleNamespace(get_result=lambda _: result)

    def create_dot(self, a: TensorHandle, b: TensorHandle, *args: Any) -> TensorHandle:
        self.work.flops += 2 * a.data.size * b.data.shape[-1]
        return super().create_dot(a, b, *args)

    def create_bitcast(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        if isinstance(source.dtype, ArgumentPointer) and dtype.scalar.is_ptr():
            dtype = ArgumentPointer(dtype.scalar.element_ty, source.dtype.extent)
        return super().create_bitcast(source, dtype)

    def create_select(
        self, condition: TensorHandle, chosen: TensorHandle, other: TensorHandle
    ) -> TensorHandle:
        result = super().create_select(condition, chosen, other)
        if isinstance(other.dtype, ArgumentPointer) and chosen.dtype is not other.dtype:
            result.dtype = tl.pointer_type(other.dtype.element_ty)
        return result

    def _access(self, kind: str, pointers: TensorHandle, mask: Any) -> TensorHandle:
        """Check and count one access, and return its mask as a handle."""
        # Descriptors pass a bare array in some versions of Triton.
        lanes = mask if isinstance(mask, np.ndarray) else mask.data
        addresses = pointers.data[np.broadcast_to(lanes, pointers.data.shape)]
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        # A pointer made from an integer, or chosen between two arguments, may be in any of them.
        known = isinstance(pointers.dtype, ArgumentPointer)
        unclaimed = addresses
        for extent in [pointers.dtype.extent] if known else self.extents:
            outside = unclaimed[~extent.holds(unclaimed, width)]
            if touched := (unclaimed.size - outside.size) * width:
                if kind == "prefetch":
                    self.work.prefetched[extent.name] += touched // width * _CACHE_LINE
                if kind in ("load", "atomic"):
                    self.work.loaded[extent.name] += touched
                if kind in ("store", "atomic"):
                    self.work.stored[extent.name] += touched
            unclaimed = outside
        if unclaimed.size:
            where = "every argument"
            if known:
                offset = extent.byte_offsets(unclaimed)[0] // extent.itemsize
                where = f"{extent.name} {extent.shape}, at element offset {offset}"
            raise OutOfBoundsError(f"{kind} by program {self.grid_idx} outside {where}")
        return TensorHandle(lanes, tl.int1)
