"""Device code that reads tiles of keys and values, packed or through a page table."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.operands import Operands, Sizes, Spec


class Keys(NamedTuple):
    """One KV head of one sequence."""

    k: tl.tuple  # the pointer, and the strides of pages, slots and features
    v: tl.tuple
    table: tl.tuple  # the pointer to the sequence's row, and its stride
    last_page: tl.tensor
    first: tl.tensor  # only keys in [first, end) may be read: the others can be NaN or unmapped
    end: tl.tensor


@triton.jit
def head_of_cache(cache: tl.tuple, first_page: tl.tensor, head: tl.tensor) -> tl.tuple:
    pointer, page_stride, slot_stride, head_stride, feature_stride = cache
    pointer += tl.cast(first_page, tl.int64) * page_stride + head.to(tl.int64) * head_stride
    return pointer, page_stride, slot_stride, feature_stride


@triton.jit
def keys_of(
    operands: Operands, sizes: Sizes, number: tl.tensor, k_start: tl.tensor, kv_head: tl.tensor,
    first: tl.tensor, end: tl.tensor,
) -> Keys:
    table = (number, number)  # unused if packed; Triton can't return a None
    if operands.page_table is not None:
        pointer, stride = operands.page_table
        table = (pointer + number.to(tl.int64) * sizes.table_stride, stride)
    k = head_of_cache(operands.k, k_start, kv_head)
    v = head_of_cache(operands.v, k_start, kv_head)
    return Keys(k, v, table, (sizes.num_pages - 1).to(tl.uint32), first, end)


@triton.jit
def look_up_pages(keys: Keys, tile: tl.tensor, spec: Spec) -> tl.tensor:
    """The page of each key in a tile; one scalar, when a tile can't straddle two."""
    start = tile * spec.BLOCK_KEYS
    if spec.PAGE_SIZE == 0:
        pages = start
    else:
        pointer, stride = keys.table
        if spec.PAGE_SIZE % spec.BLOCK_KEYS == 0:
            index = start
            is_readable = start < keys.end
        else:
            index = start + tl.arange(0, spec.BLOCK_KEYS)
            is_readable = index < keys.end
            if spec.HAS_LEFT:
                is_readable &= index >= keys.first
        entry = (index.to(tl.uint32) // spec.PAGE_SIZE).to(tl.int32)
        pages = tl.load(pointer + entry * stride, is_readable, other=0)
    return pages


@triton.jit
def tile_pointers(
    cache: tl.tuple, keys: Keys, pages: tl.tensor, tile: tl.tensor, spec: Spec, BLOCK: tl.constexpr
) -> tl.tensor:
    """[keys, features] of `keys.k` or `keys.v`."""
    pointer, page_stride, slot_stride, feature_stride = cache
    lanes = tl.arange(0, spec.BLOCK_KEYS)
    start = tile * spec.BLOCK_KEYS
    if spec.PAGE_SIZE == 0:
        pointer += start.to(tl.int64) * page_stride
        offsets = lanes.to(tl.int64) * page_stride
    else:
        # As unsigned, one minimum keeps both a negative id and a large one inside the cache.
        page_offsets = tl.minimum(pages.to(tl.uint32), keys.last_page).to(tl.int64) * page_stride
        if spec.PAGE_SIZE % spec.BLOCK_KEYS == 0:
            pointer += page_offsets + (start % spec.PAGE_SIZE).to(tl.int64) * slot_stride
            offsets = lanes.to(tl.int64) * slot_stride
        elif spec.BLOCK_KEYS % spec.PAGE_SIZE == 0:
            offsets = page_offsets + (lanes % spec.PAGE_SIZE).to(tl.int64) * slot_stride
        else:
            offsets = page_offsets + ((start + lanes) % spec.PAGE_SIZE).to(tl.int64) * slot_stride
    return pointer + offsets[:, None] + tl.arange(0, BLOCK)[None, :].to(tl.int64) * feature_stride


@triton.jit
def tile_mask(
    keys: Keys, tile: tl.tensor, spec: Spec, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    mask = tl.arange(0, BLOCK)[None, :] < SIZE
    if MASKED:
        index = tile * spec.BLOCK_KEYS + tl.arange(0, spec.BLOCK_KEYS)[:, None]
        mask &= index < keys.end
        if spec.HAS_LEFT:
            mask &= index >= keys.first
    return mask


@triton.jit
def load_tiles(
    keys: Keys, pages: tl.tensor, tile: tl.tensor, spec: Spec, dtype: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """A tile of keys and one of values, in `dtype`."""
    k_mask = tile_mask(keys, tile, spec, spec.HEAD_DIM, spec.BLOCK_HEAD, MASKED)
    v_mask = tile_mask(keys, tile, spec, spec.VALUE_DIM, spec.BLOCK_VALUE, MASKED)
    k = tl.load(tile_pointers(keys.k, keys, pages, tile, spec, spec.BLOCK_HEAD), k_mask, other=0.0)
    v = tl.load(tile_pointers(keys.v, keys, pages, tile, spec, spec.BLOCK_VALUE), v_mask, other=0.0)
    return k.to(dtype), v.to(dtype)


@triton.jit
def describe(
    cache: tl.tuple, keys: Keys, spec: Spec, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor_descriptor:
    pointer, page_stride, slot_stride, _ = cache
    if spec.PAGE_SIZE == 0:
        descriptor = tl.make_tensor_descriptor(
            pointer, [tl.maximum(keys.end, 1), SIZE], [page_stride, 1], [spec.BLOCK_KEYS, BLOCK]
        )
    else:
        descriptor = tl.make_tensor_descriptor(
            pointer, [keys.last_page.to(tl.int32) + 1, spec.PAGE_SIZE, SIZE],
            [page_stride, slot_stride, 1], [1, spec.BLOCK_KEYS, BLOCK],
        )
    return descriptor


@triton.jit
def load_described(
    descriptor: tl.tensor_descriptor, page: tl.tensor, tile: tl.tensor, spec: Spec
) -> tl.tensor:
    """A tile that needs no mask. A page outside the cache reads as zeros."""
    if spec.PAGE_SIZE == 0:
        values = descriptor.load([tile * spec.BLOCK_KEYS, 0])
    else:
        values = descriptor.load([page.to(tl.int32), tile * spec.BLOCK_KEYS % spec.PAGE_SIZE, 0])
        values = tl.reshape(values, (values.shape[1], values.shape[2]))
    return values


@triton.jit
def tile_spans(
    first: tl.tensor, end: tl.tensor, first_common: tl.tensor, end_common: tl.tensor,
    BLOCK: tl.constexpr, HAS_LEADING_MASK: tl.constexpr,
) -> tl.tuple:
    """The tiles over [first, end), as four bounds: masked ones, those wholly inside the common
    span, which need no mask, and masked ones again.
    """
    first_tile = first // BLOCK
    end_tile = tl.where(first < end, tl.cdiv(end, BLOCK), first_tile)
    first_whole = first_tile
    if HAS_LEADING_MASK:
        first_whole = tl.minimum(tl.cdiv(tl.maximum(first_common, first), BLOCK), end_tile)
    end_whole = tl.maximum(tl.minimum(end_common, end) // BLOCK, first_whole)
    return first_tile, first_whole, end_whole, end_tile
