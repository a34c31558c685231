"""Device code that reads tiles of keys and values through a page table."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.spec import Spec


class Keys(NamedTuple):
    """One KV head of one sequence."""

    k: tl.tuple  # the pointer, and the strides of pages, slots and features
    v: tl.tuple
    table: tl.tuple  # the pointer to the sequence's row, and its stride
    last_page: tl.tensor
    first: tl.tensor  # only keys in [first, end) may be read: the others can be NaN or unmapped
    end: tl.tensor


@triton.jit
def head_of_cache(cache: tl.tuple, head: tl.tensor) -> tl.tuple:
    pointer, page_stride, slot_stride, head_stride, feature_stride = cache
    return pointer + head.to(tl.int64) * head_stride, page_stride, slot_stride, feature_stride


@triton.jit
def look_up_pages(keys: Keys, tile: tl.tensor, spec: Spec) -> tl.tensor:
    """The page of each key in a tile; one scalar, when a tile can't straddle two."""
    pointer, stride = keys.table
    start = tile * spec.BLOCK_KEYS
    if spec.PAGE_SIZE % spec.BLOCK_KEYS == 0:
        index = start
        is_readable = start < keys.end
    else:
        index = start + tl.arange(0, spec.BLOCK_KEYS)
        is_readable = index < keys.end
        if spec.HAS_LEFT:
            is_readable &= index >= keys.first
    return tl.load(pointer + (index // spec.PAGE_SIZE) * stride, is_readable, other=0)


@triton.jit
def load_tile(
    cache: tl.tuple, keys: Keys, pages: tl.tensor, tile: tl.tensor, spec: Spec,
    SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:
    """[keys, features] of `keys.k` or `keys.v`."""
    pointer, page_stride, slot_stride, feature_stride = cache
    lanes = tl.arange(0, spec.BLOCK_KEYS)
    start = tile * spec.BLOCK_KEYS
    # As unsigned, one minimum keeps both a negative id and a large one inside the cache.
    page_offsets = tl.minimum(pages.to(tl.uint32), keys.last_page).to(tl.int64) * page_stride
    if spec.PAGE_SIZE % spec.BLOCK_KEYS == 0:
        pointer += page_offsets + (start % spec.PAGE_SIZE).to(tl.int64) * slot_stride
        offsets = lanes.to(tl.int64) * slot_stride
    elif spec.BLOCK_KEYS % spec.PAGE_SIZE == 0:
        offsets = page_offsets + (lanes % spec.PAGE_SIZE).to(tl.int64) * slot_stride
    else:
        offsets = page_offsets + ((start + lanes) % spec.PAGE_SIZE).to(tl.int64) * slot_stride

    features = tl.arange(0, BLOCK_SIZE)[None, :]
    pointers = pointer + offsets[:, None] + features.to(tl.int64) * feature_stride
    mask = features < SIZE
    if MASKED:
        mask &= ((start + lanes >= keys.first) & (start + lanes < keys.end))[:, None]
    return tl.load(pointers, mask, other=0.0)
