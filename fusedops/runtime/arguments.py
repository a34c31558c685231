"""Tensors and constants in the forms that kernels take them."""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.lru_cache(maxsize=None, typed=True)
def constants(spec: Any, **values: float | str) -> Any:
    """Fill the NamedTuple `spec` with compile-time constants, to pass them as one argument."""
    return spec(**{name: constant(value) for name, value in values.items()})


@functools.lru_cache(maxsize=None, typed=True)
def constant(value: float | str) -> Any:
    """The one `tl.constexpr` of this value. A launch hashes dozens, and these hash by identity."""
    return _interned_constexpr()(value)


@functools.cache
def _interned_constexpr() -> type:
    import triton.language as tl

    return type("constexpr", (tl.constexpr,), {"__hash__": object.__hash__})


def suits_tma(tensor: Tensor) -> bool:
    """Whether TMA can read a tensor: its last stride is 1, and all else is in whole 16 bytes."""
    *strides, last = tensor.stride()
    offsets = (tensor.shape[-1], *strides)
    is_aligned = not tensor.data_ptr() % 16 and not any(n * tensor.itemsize % 16 for n in offsets)
    return last == 1 and is_aligned and all(strides) and tensor.numel() > 0


def strided(tensor: Tensor) -> tuple[Any, ...]:
    """A kernel argument that unpacks to the pointer and each stride."""
    return (tensor, *tensor.stride())


def strided_or_none(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else strided(tensor)


def dense_rows(tensor: Tensor) -> Tensor:
    """`tensor` with a last stride of 1, copied only if it has another."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def as_matrix(tensor: Tensor) -> tuple[Tensor, int]:
    """A kernel argument for [..., N] seen as a matrix: the pointer and the row stride."""
    if tensor.ndim != 2:
        tensor = tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])
    matrix = dense_rows(tensor)
    return matrix, matrix.stride(0)
