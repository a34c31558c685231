"""Runs one launch, a program at a time."""

import itertools
import threading
import warnings
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor
from triton import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedops.runtime.compat import TensorHandle, mangle_type
from fusedops.runtime.devices import GRID_LIMITS
from fusedops.runtime.interpreter.bounds import Extent, OutOfBoundsError
from fusedops.runtime.interpreter.counts import Launch, Work, record
from fusedops.runtime.interpreter.language import (
    BUILDER,
    SEMANTIC,
    as_python,
    run_interpreted,
)
from fusedops.runtime.interpreter.memory import ArgumentPointer

_COMPILER_OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion", "launch_pdl")
_ONE_LAUNCH_AT_A_TIME = threading.Lock()


def interpret(kernel: JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Do what `kernel[grid](*args, **options)` would, in place on CPU tensors."""
    if not isinstance(kernel, JITFunction):  # TRITON_INTERPRET=1 is set
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    grid = (*grid, 1, 1)[:3]
    if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise ValueError(f"{kernel.__name__}: grid {grid} is past a GPU's limit of {GRID_LIMITS}")
    keywords = {name: value for name, value in options.items() if name not in _COMPILER_OPTIONS}
    bound = kernel.signature.bind(*args, **keywords)
    bound.apply_defaults()
    program = as_python(kernel.fn)
    launch = Launch(kernel.__name__)
    # Its first call imports Gluon, which would keep the interpreter's `triton.language` for good.
    mangle_type(0)

    def run_programs() -> None:
        BUILDER.extents = []
        types = [type(value) for value in bound.args]
        arguments = [
            value
            if param.is_constexpr
            else _argument(param.name, value, param.do_not_specialize, types.count(type(value)) > 1)
            for param, value in zip(kernel.params, bound.args, strict=True)
        ]
        BUILDER.set_grid_dim(*grid)
        for index in itertools.product(*map(range, grid)):
            BUILDER.set_grid_idx(*index)
            BUILDER.work = launch.programs[index] = Work()
            try:
                program(*arguments)
            except OutOfBoundsError as error:
                error.args = (f"{kernel.__name__}: {error}",)
                raise

    with (
        _ONE_LAUNCH_AT_A_TIME,
        # A GPU makes infinities and NaNs without complaint.
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        np.errstate(all="ignore"),
    ):
        run_interpreted(run_programs)
    record(launch)


def _argument(
    name: str, value: Any, do_not_specialize: bool = False, has_twin: bool = False
) -> Any:
    """What a compiled kernel would see for `value`.

    A NamedTuple's tensors go by their fields' names, or as `w.data` if another has its type.
    """
    if isinstance(value, Tensor):
        extent = Extent(name, value)
        BUILDER.extents.append(extent)
        dtype = tl.str_to_ty(mangle_type(value), None)
        address = np.array([value.data_ptr()], np.uint64)
        return tl.tensor(TensorHandle(address, ArgumentPointer(dtype.element_ty, extent)), dtype)
    if isinstance(value, tuple):
        # Any integer counts, since another call may bring a 1, which Triton makes a constant.
        nested = [item for item in value if isinstance(item, tuple)]
        has_constant = any(x is None or type(x) is int for each in nested for x in each)
        if has_constant and len(nested) < len(value) and value[-1] is not None:
            raise TypeError(f"{name} holds a tuple that may have a constant: end it with None")
        if hasattr(value, "_fields"):
            names = (f"{name}.{field}" if has_twin else field for field in value._fields)
            return type(value)(*map(_argument, names, value))
        if all(isinstance(item, Tensor) for item in value):
            return tuple(_argument(f"{name}[{i}]", item) for i, item in enumerate(value))
        return tuple(_argument(name, item) for item in value)
    if isinstance(value, TensorDescriptor):
        return SEMANTIC.make_tensor_descriptor(
            _argument(name, value.base),
            [SEMANTIC.to_tensor(size) for size in value.shape],
            [*map(SEMANTIC.to_tensor, value.strides[:-1]), tl.constexpr(1)],
            [tl.constexpr(size) for size in value.block_shape],
            value.padding,
        )
    if isinstance(value, float):
        return SEMANTIC.scalar_constant(value, tl.float32)
    if isinstance(value, bool):
        return SEMANTIC.to_tensor(value)
    # The compiler makes a constant of a 1, which then has no tensor methods.
    if isinstance(value, int) and (value != 1 or do_not_specialize):
        return SEMANTIC.scalar_constant(value, tl.int32 if -(2**31) <= value < 2**31 else tl.int64)
    return value
