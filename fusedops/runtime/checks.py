"""Argument checks. Each error names the argument, what came and what was expected."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
_PYTHON_TYPES: dict[str, tuple[Any, str]] = {
    "Tensor": (Tensor, "a tensor"),
    "float": (Real | torch.SymFloat, "a number"),
    "int": (Integral | torch.SymInt, "an integer"),
    "bool": (Integral, "True or False"),
    "str": (str, "a string"),
}


def check_types(types: Mapping[str, str], args: Sequence[Any]) -> None:
    """`types` holds each parameter's type as a schema writes it, such as "Tensor?" or "int"."""
    for (name, kind), arg in zip(types.items(), args, strict=True):
        required = kind.removesuffix("?")
        if required in _PYTHON_TYPES and not (arg is None and required != kind):
            accepted, noun = _PYTHON_TYPES[required]
            if not isinstance(arg, accepted) and not isinstance(arg, torch.dtype):
                raise TypeError(
                    f"{name} is of type {type(arg).__name__}, expected {noun}"
                ) from None


def check_dtype(name: str, tensor: Tensor, allowed: Collection[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected {_either(map(str, allowed))}")


def check_shape(name: str, tensor: Tensor, /, **dims: int | None) -> None:
    """`dims` names the dimensions in order; None admits any size."""
    shape = tensor.shape
    if len(shape) == len(dims):
        for size, expected in zip(shape, dims.values(), strict=True):
            if expected is not None and size != expected:
                break
        else:
            return
    wanted = ", ".join(dim if size is None else f"{dim}={size}" for dim, size in dims.items())
    raise ValueError(f"{name} has shape {list(shape)}, expected [{wanted}]")


def check_same_shape(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.shape != other.shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, expected {other_name}'s {list(other.shape)}"
        )


def check_not_scalar(name: str, tensor: Tensor) -> None:
    if tensor.ndim == 0:
        raise ValueError(f"{name} has shape [], expected at least one dimension")


def check_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}, expected {_either(map(repr, allowed))}")


def check_range(name: str, value: float, low: float, high: float | None = None) -> None:
    """Both ends are inclusive, and NaN fails."""
    if not (value >= low and (high is None or value <= high)):
        expected = f"at least {low}" if high is None else f"{low} to {high}"
        raise ValueError(f"{name} is {value}, expected {expected}")


def host_values(tensor: Tensor) -> np.ndarray:
    """For an op's `check_values` alone: on a GPU it waits for the device."""
    return tensor.cpu().numpy()


def check_values_in_range(name: str, values: np.ndarray, low: int, high: int) -> None:
    outside = values[(values < low) | (values > high)]
    if outside.size:
        raise ValueError(f"{name} holds {outside[0]}, expected {low} to {high}")


def check_ascending(name: str, values: np.ndarray) -> None:
    (falls,) = (values[1:] < values[:-1]).nonzero()
    if falls.size:
        index = falls[0] + 1
        raise ValueError(
            f"{name} falls from {values[index - 1]} to {values[index]} at index {index}, "
            "expected values that never decrease"
        )


def _either(options: Iterable[str]) -> str:
    *others, last = dict.fromkeys(options)
    return f"{', '.join(others)} or {last}" if others else last
