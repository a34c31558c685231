"""Arithmetic as a GPU does it. numpy has no bf16 or fp8, so those are held as raw bits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from fusedops.runtime import compat
from fusedops.runtime.compat import InterpreterBuilder, TensorHandle, ir

# Triton's name for the type -> torch's, and the integer that holds its bits.
_RAW_FLOATS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}
_TF32_BITS = np.uint32(0xFFFFE000)
_cached_numpy_dtype = functools.cache(compat.numpy_dtype)


def numpy_dtype(dtype: tl.dtype) -> np.dtype:
    """Triton's own builds its table anew at each call, which is a seventh of a launch's time."""
    return _cached_numpy_dtype(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def is_raw_float(dtype: tl.dtype) -> bool:
    return dtype.scalar.name in _RAW_FLOATS


def decode(handle: TensorHandle) -> np.ndarray:
    """The handle's values, as an array that numpy can compute on."""
    name = handle.dtype.scalar.name
    if name not in _RAW_FLOATS:
        return handle.data
    if name == "bf16":
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return torch.from_numpy(np.array(handle.data)).view(_RAW_FLOATS[name][0]).float().numpy()


def encode(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """Convert as PTX's `cvt` does: to nearest even, and saturating for fp8 and float to int."""
    if dtype.name in _RAW_FLOATS:
        torch_dtype, bits = _RAW_FLOATS[dtype.name]
        tensor = torch.from_numpy(np.array(values, dtype=np.float32))
        if dtype.is_fp8():
            largest = torch.finfo(torch_dtype).max
            tensor = tensor.clamp(-largest, largest)
        return TensorHandle(tensor.to(torch_dtype).view(bits).numpy(), dtype)
    storage = numpy_dtype(dtype)
    if values.dtype.kind == "f" and storage.kind in "iu":
        limits = np.iinfo(storage)
        values = np.nan_to_num(values.astype(np.float64)).clip(limits.min, limits.max)
    return TensorHandle(values.astype(storage, copy=False), dtype)


class GpuArithmetic(InterpreterBuilder):
    def __init__(self) -> None:
        super().__init__()
        # The overflow arithmetic doubles the work, and its verdict is thrown away.
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)

    def get_bf16(self, value: float) -> TensorHandle:
        return encode(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return encode(decode(source), dtype.scalar)

    def create_fp_to_fp(self, source: TensorHandle, dtype: tl.dtype, rounding: Any) -> TensorHandle:
        if rounding == ir.ROUNDING_MODE.RTZ:
            return super().create_fp_to_fp(source, dtype, rounding)
        return self.cast_impl(source, dtype)

    def unary_op(self, operand: TensorHandle, op: Callable[..., np.ndarray]) -> TensorHandle:
        return encode(op(decode(operand)), operand.dtype.scalar)

    def binary_op(
        self, left: TensorHandle, right: TensorHandle, op: Callable[..., np.ndarray]
    ) -> TensorHandle:
        result = op(decode(left), decode(right))
        return encode(result, tl.int1 if result.dtype == bool else left.dtype.scalar)

    def create_maxnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmin)

    def create_clampf(
        self, value: TensorHandle, low: TensorHandle, high: TensorHandle, propagate_nan: Any
    ) -> TensorHandle:
        if propagate_nan == ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(value, low), high)
        return self.create_minimumf(self.create_maximumf(value, low), high)

    def create_fma(self, a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
        return encode(decode(a).astype(np.float64) * decode(b) + decode(c), c.dtype.scalar)

    def create_dot(
        self, a: TensorHandle, b: TensorHandle, acc: TensorHandle, precision: Any, *_: Any
    ) -> TensorHandle:
        left, right = decode(a), decode(b)
        if a.dtype.scalar.is_int():
            # Exact, and unlike numpy's integer matmul it runs in BLAS.
            product = (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64)
        else:
            if a.dtype.scalar.is_fp32() and precision == ir.INPUT_PRECISION.TF32:
                left, right = _truncate_to_tf32(left), _truncate_to_tf32(right)
            wide = np.promote_types(left.dtype, np.float32)
            product = left.astype(wide, copy=False) @ right.astype(wide, copy=False)
        return encode(product + decode(acc), acc.dtype.scalar)


def _truncate_to_tf32(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) & _TF32_BITS).view(np.float32)
