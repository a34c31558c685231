"""Turns `triton.language` and jitted functions into plain Python for the length of a launch."""

import ast
import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton import JITFunction

from fusedops.runtime import compat
from fusedops.runtime.interpreter.memory import CheckedBuilder
from fusedops.runtime.interpreter.numerics import is_raw_float, numpy_dtype

BUILDER = CheckedBuilder()
SEMANTIC = compat.TritonSemantic(BUILDER)

# What `triton.jit` makes. It is the second under TRITON_INTERPRET=1.
_JITTED = (JITFunction, compat.InterpretedFunction)
_OPERATORS = [f"__{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "and", "or")]


def run_interpreted(function: Callable[[], None]) -> None:
    """Call `function` with `triton.language` replaced, and restore it even after Ctrl-C."""
    replacements = _replacements()
    patch = [partial(setattr, owner, name, new) for (owner, name), new in replacements.items()]
    restore = [
        partial(setattr, owner, name, vars(owner)[name])
        if name in vars(owner)
        else partial(delattr, owner, name)
        for owner, name in replacements
    ]
    # Each runs as one call into C, which Python doesn't interrupt to raise KeyboardInterrupt.
    patch_all = partial(list[None], map(operator.call, patch))
    restore_all = partial(list[None], map(operator.call, restore))
    try:
        patch_all()
        function()
    finally:
        restore_all()


@functools.cache
def as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    """A jitted function's source, with numbers becoming tensors where the compiler makes them."""
    lines, first_line = inspect.getsourcelines(function)
    tree = ast.parse(textwrap.dedent("".join(lines)))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []
        elif isinstance(node, ast.Assign):
            node.value = _wrapped("__assigned__", node.value)
        elif isinstance(node, ast.If | ast.IfExp | ast.While):
            node.test = _wrapped("__condition__", node.test)
        elif isinstance(node, ast.BoolOp):
            node.values = [_wrapped("__condition__", value) for value in node.values]
    ast.increment_lineno(ast.fix_missing_locations(tree), first_line - 1)
    # A copy, so that the kernel's module is left as it was.
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    scope.update(__assigned__=_assigned, __condition__=_condition, range=_tensor_range)
    exec(compile(tree, inspect.getfile(function), "exec"), scope)
    return scope[function.__name__]


def _wrapped(function: str, argument: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), [argument], [])


class _Replacements(dict[tuple[Any, str], Any]):
    """Collects what Triton's own patching functions would set."""

    def set_attr(self, owner: Any, name: str, value: Any) -> None:
        self[owner, name] = value


@functools.cache
def _replacements() -> _Replacements:
    new = _Replacements()
    for owner in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base):
        for name, member in inspect.getmembers(owner):
            if tl.core.is_builtin(member):
                new[owner, name] = _with_semantic(member)
            elif owner is tl.tensor and isinstance(member, _JITTED):
                new[owner, name] = functools.partialmethod(_as_method, member)
    compat.patch_language_tensor(tl.tensor, new)
    for module in (tl, tl.core):
        compat.patch_language_core(module, new)
    for module in (tl, tl.core):
        new[module, "range"] = _tensor_range
        for name in ("reduce", "associative_scan"):
            new[module, name] = _in_fp32(new[module, name])
    new[tl.tensor, "__index__"] = lambda scalar: int(scalar.handle.data.item())
    for name in _OPERATORS:
        new[tl.constexpr, name] = _yielding_to_tensors(getattr(tl.constexpr, name))
    # A kernel's own constexpr parameters are plain numbers here, and a Spec's fields are not.
    new[tl.constexpr, "__rmod__"] = lambda divisor, number: tl.constexpr(number % divisor.value)
    new[compat.home_of("numpy_dtype")] = numpy_dtype
    for jitted in _JITTED:
        new[jitted, "__call__"] = _call
    return new


def _with_semantic(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return builtin(*args, _semantic=SEMANTIC, **kwargs)

    return call


def _yielding_to_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    """A constant on the left of a tensor would wrap the result as a constant."""
    return lambda a, b: NotImplemented if isinstance(b, tl.tensor) else method(a, b)


def _call(function: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
    return as_python(function.fn)(*args, **kwargs)


def _as_method(tensor: tl.tensor, function: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
    return _call(function, tensor, *args, **kwargs)


def _assigned(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_assigned, value))
    number = value.value if isinstance(value, tl.constexpr) else value
    return SEMANTIC.to_tensor(number) if isinstance(number, int | float) else value


def _tensor_range(*bounds: Any, step: Any = None, **_hints: Any) -> Iterator[tl.tensor]:
    """A loop variable is a tensor, so it wraps and divides as it does when compiled."""
    if step is not None:
        bounds = (*bounds, step)
    wide = any(isinstance(b, tl.tensor) and b.dtype.primitive_bitwidth == 64 for b in bounds)
    dtype, storage = (tl.int64, np.int64) if wide else (tl.int32, np.int32)
    for index in range(*bounds):
        yield tl.tensor(compat.TensorHandle(np.array([index], storage), dtype), dtype)


def _condition(value: Any) -> Any:
    """Python takes any block for true, where the compiler works lane by lane or refuses."""
    if isinstance(value, tl.tensor) and value.handle.data.size != 1:
        raise TypeError("a block has no truth value: use &, | or tl.where")
    return value


def _in_fp32(reduction: Callable[..., Any]) -> Callable[..., Any]:
    """The stock reductions and scans would add up the raw bits of bf16 and fp8."""

    def call(input: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, tuple) or not is_raw_float(input.dtype):
            return reduction(input, *args, **kwargs)
        return reduction(input.to(tl.float32), *args, **kwargs).to(input.dtype)

    return call
