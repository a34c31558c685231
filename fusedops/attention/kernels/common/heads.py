"""Device code for kernels that stream one token's heads: RoPE and cache writes."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.arguments import dense_rows
from fusedops.runtime.tiles import load_index, load_rows, load_vector


def token_heads(tensor: Tensor) -> tuple[Any, ...]:
    """A kernel argument for [T, H, D]: the pointer, and the strides of tokens and heads."""
    tensor = dense_rows(tensor)
    return tensor, tensor.stride(0), tensor.stride(1)


def per_head(scale: Tensor | None) -> tuple[Any, ...] | None:
    """A kernel argument for a scalar or [H] tensor: the pointer and the stride of heads."""
    return None if scale is None else (scale, scale.stride(0) if scale.numel() > 1 else 0)


@triton.jit
def head_pointers(tensor: tl.tuple, token: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The start of each head of a `token_heads` argument, as a column."""
    pointer, token_stride, head_stride = tensor
    return pointer + token * token_stride + heads[:, None].to(tl.int64) * head_stride


@triton.jit
def load_angles(
    positions: tl.tuple, cos: tl.tuple, sin: tl.tuple, max_position: tl.tensor, token: tl.tensor,
    HALF: tl.constexpr,
) -> tl.tuple:
    """The token's cosines and sines, as rows. A position outside the tables gives zeros."""
    position = load_index(positions, token)
    row = position + tl.zeros((1,), tl.int64)
    pairs = tl.arange(0, triton.next_power_of_2(HALF))
    mask = (pairs < HALF)[None, :] & (position >= 0) & (position < max_position)
    return load_rows(cos, row, pairs, mask), load_rows(sin, row, pairs, mask)


@triton.jit
def rotate(first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def find_slot(
    slots: tl.tuple, token: tl.tensor, num_pages: tl.tensor, page_size: tl.tensor
) -> tl.tuple:
    """The token's page, its offset there, and whether that is inside the cache."""
    slot = load_index(slots, token)
    page = slot // page_size
    return page, slot - page * page_size, (slot >= 0) & (page < num_pages)


@triton.jit
def write_cache(
    cache: tl.tuple, scale: tl.tuple | None, slot: tl.tuple,
    heads: tl.tensor, features: tl.tensor, values: tl.tensor, mask: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    """Store a [heads, features] tile in its slot. A slot outside the cache is skipped."""
    pointer, page_stride, slot_stride, head_stride, feature_stride = cache
    if scale is not None:
        values = tl.div_rn(values.to(tl.float32), load_vector(scale, heads, heads < HEADS)[:, None])
    if pointer.dtype.element_ty.is_fp8():
        # Before sm_89 the conversion doesn't saturate by itself.
        LARGEST: tl.constexpr = 448.0 if pointer.dtype.element_ty == tl.float8e4nv else 57344.0
        values = tl.clamp(values.to(tl.float32), -LARGEST, LARGEST, tl.PropagateNan.ALL)
    page, offset, is_inside = slot
    pointer += page * page_stride + offset * slot_stride
    offsets = (
        heads[:, None].to(tl.int64) * head_stride + features[None, :].to(tl.int64) * feature_stride
    )
    tl.store(pointer + offsets, values, mask & is_inside)


@triton.jit
def copy_to_cache(
    source: tl.tuple, cache: tl.tuple, scale: tl.tuple | None, token: tl.tensor, slot: tl.tuple,
    heads: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:
    features = tl.arange(0, triton.next_power_of_2(HEAD_DIM))
    mask = (heads < HEADS)[:, None] & (features < HEAD_DIM)[None, :]
    values = tl.load(head_pointers(source, token, heads) + features[None, :], mask)
    write_cache(cache, scale, slot, heads, features, values, mask, HEADS)
