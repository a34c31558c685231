"""Argument checks that the attention ops share."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from fusedops.attention.call import RopeTables
from fusedops.runtime.checks import (
    FLOATS,
    INDICES,
    check_ascending,
    check_dtype,
    check_range,
    check_shape,
    check_values_in_range,
    host_values,
)
from fusedops.runtime.precision import is_autocasting

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_HEAD_DIM = 512
MAX_ROPE_DIM = 128  # MLA's rotated features, which come on top of that
_LONGEST_WINDOW = 2**30  # so that a position plus a window fits in 32 bits


def check_heads(name: str, tensor: Tensor, **dims: int | None) -> None:
    check_shape(name, tensor, **dims)
    check_dtype(name, tensor, FLOATS)


def check_indices(name: str, tensor: Tensor, **dims: int | None) -> None:
    check_shape(name, tensor, **dims)
    check_dtype(name, tensor, INDICES)


def check_caches(
    k_cache: Tensor, v_cache: Tensor, k_scale: Tensor | None, v_scale: Tensor | None
) -> None:
    check_shape("k_cache", k_cache, pages=None, page_size=None, Hkv=None, D=None)
    pages, page_size, kv_heads, _ = k_cache.shape
    check_shape("v_cache", v_cache, pages=pages, page_size=page_size, Hkv=kv_heads, Dv=None)
    check_range("k_cache's page size", page_size, 1)
    check_dtype("k_cache", k_cache, FLOATS + FP8)
    check_dtype("v_cache", v_cache, (k_cache.dtype,))
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if scale is None:
            continue
        if k_cache.dtype not in FP8:
            raise ValueError(f"{name} is for an fp8 cache, and this one is {k_cache.dtype}")
        check_dtype(name, scale, (torch.float32,))
        if scale.shape not in ((), (1,)):
            check_shape(name, scale, Hkv=kv_heads)


def check_cache_dtype(name: str, tensor: Tensor, k_cache: Tensor) -> None:
    """Check a tensor's dtype against the KV cache's.

    Public functions call it, since autocast excuses a mismatch and compiled graphs drop autocast.
    """
    are_tensors = isinstance(tensor, Tensor) and isinstance(k_cache, Tensor)
    if not are_tensors or tensor.dtype is k_cache.dtype:
        return
    if tensor.dtype in FLOATS and not is_autocasting(tensor.device):
        check_dtype("k_cache", k_cache, (tensor.dtype, *FP8))


def check_head_counts(q_heads: int, kv_heads: int) -> None:
    if kv_heads < 1 or q_heads < 1 or q_heads % kv_heads:
        raise ValueError(f"q has {q_heads} heads, expected a multiple of the {kv_heads} KV heads")


def check_head_sizes(q_heads: int, kv_heads: int, head_dim: int, head_dim_v: int) -> None:
    check_head_counts(q_heads, kv_heads)
    check_range("the head size D", head_dim, 1, MAX_HEAD_DIM)
    check_range("the value head size Dv", head_dim_v, 1, MAX_HEAD_DIM)


def window_bounds(causal: bool, window: Sequence[int] | None) -> tuple[int, int]:
    """How far left and right of its position a query sees, -1 meaning without bound."""
    if window is None:
        return -1, 0 if causal else -1
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not is_pair or not all(isinstance(reach, Integral) and reach >= -1 for reach in window):
        raise ValueError(f"window is {window!r}, expected (left, right), integers of at least -1")
    left, right = (-1 if reach >= _LONGEST_WINDOW else reach for reach in window)
    return left, 0 if causal else right


def check_boundaries(name: str, cu_seqlens: np.ndarray, num_tokens: int) -> None:
    check_values_in_range(name, cu_seqlens, 0, num_tokens)
    check_ascending(name, cu_seqlens)
    if cu_seqlens[0] != 0:
        raise ValueError(f"{name} starts at {cu_seqlens[0]}, expected 0")


def check_positions(tables: RopeTables) -> None:
    check_values_in_range("positions", host_values(tables.positions), 0, len(tables.cos) - 1)


def check_rope_tables(tables: RopeTables, num_tokens: int, head_dim: int) -> None:
    positions, cos, sin = tables
    check_indices("positions", positions, T=num_tokens)
    check_heads("cos", cos, max_position=None, half_R=None)
    check_heads("sin", sin, max_position=cos.shape[0], half_R=cos.shape[1])
    check_range(
        "cos's last dimension, half of the rotated features", cos.shape[1], 1, head_dim // 2
    )
