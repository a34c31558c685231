"""Device code that loads tiles of K and V, packed or from a paged KV cache."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.operands import Operands, Sizes, Spec


class KvView(NamedTuple):
    """The keys and values of one sequence and one KV head."""

    k: tl.tuple  # the pointer, and the strides of pages, slots and features
    v: tl.tuple
    page_table: tl.tuple  # the pointer to the sequence's row, and its stride
    last_page: tl.tensor
    first: tl.tensor  # only keys in [first, end) may be read: the others can be NaN or unmapped
    end: tl.tensor


@triton.jit
def select_head(cache: tl.tuple, first_page: tl.tensor, kv_head: tl.tensor) -> tl.tuple:
    pointer, page_stride, slot_stride, head_stride, feature_stride = cache
    pointer += tl.cast(first_page, tl.int64) * page_stride + kv_head.to(tl.int64) * head_stride
    return pointer, page_stride, slot_stride, feature_stride


@triton.jit
def view_kv(
    operands: Operands, sizes: Sizes, seq_idx: tl.tensor, k_start: tl.tensor, kv_head: tl.tensor,
    first: tl.tensor, end: tl.tensor,
) -> KvView:
    page_table = (seq_idx, seq_idx)  # unused if packed; Triton can't return a None
    if operands.page_table is not None:
        pointer, stride = operands.page_table
        page_table = (pointer + seq_idx.to(tl.int64) * sizes.table_stride, stride)
    k = select_head(operands.k, k_start, kv_head)
    v = select_head(operands.v, k_start, kv_head)
    return KvView(k, v, page_table, (sizes.num_pages - 1).to(tl.uint32), first, end)


@triton.jit
def load_page_ids(kv: KvView, n_block: tl.tensor, spec: Spec) -> tl.tensor:
    """The page of each key in a block: [BLOCK_N], or one scalar if pages hold whole blocks."""
    start = n_block * spec.BLOCK_N
    if spec.PAGE_SIZE == 0:
        page_ids = start  # unused
    else:
        pointer, stride = kv.page_table
        if spec.PAGE_SIZE % spec.BLOCK_N == 0:
            offs_n = start
            mask = start < kv.end
        else:
            offs_n = start + tl.arange(0, spec.BLOCK_N)
            mask = offs_n < kv.end
            if spec.SLIDING_WINDOW:
                mask &= offs_n >= kv.first
        column = (offs_n.to(tl.uint32) // spec.PAGE_SIZE).to(tl.int32)
        page_ids = tl.load(pointer + column * stride, mask, other=0)
    return page_ids


@triton.jit
def tile_pointers(
    cache: tl.tuple, kv: KvView, page_ids: tl.tensor, n_block: tl.tensor, spec: Spec,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK] pointers into `cache`, which is `kv.k` or `kv.v`."""
    pointer, page_stride, slot_stride, feature_stride = cache
    lanes = tl.arange(0, spec.BLOCK_N)
    start = n_block * spec.BLOCK_N
    if spec.PAGE_SIZE == 0:
        pointer += start.to(tl.int64) * page_stride
        offsets = lanes.to(tl.int64) * page_stride
    else:
        # As unsigned, one minimum keeps both a negative id and a large one inside the cache.
        page_offsets = tl.minimum(page_ids.to(tl.uint32), kv.last_page).to(tl.int64) * page_stride
        # The first two cases keep the slots' arithmetic out of the loop.
        if spec.PAGE_SIZE % spec.BLOCK_N == 0:
            pointer += page_offsets + (start % spec.PAGE_SIZE).to(tl.int64) * slot_stride
            offsets = lanes.to(tl.int64) * slot_stride
        elif spec.BLOCK_N % spec.PAGE_SIZE == 0:
            offsets = page_offsets + (lanes % spec.PAGE_SIZE).to(tl.int64) * slot_stride
        else:
            offsets = page_offsets + ((start + lanes) % spec.PAGE_SIZE).to(tl.int64) * slot_stride
    return pointer + offsets[:, None] + tl.arange(0, BLOCK)[None, :].to(tl.int64) * feature_stride


@triton.jit
def tile_mask(
    kv: KvView, n_block: tl.tensor, spec: Spec, DIM: tl.constexpr, BLOCK: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Masks a head's padding, and if MASKED also the keys outside [kv.first, kv.end)."""
    mask = tl.arange(0, BLOCK)[None, :] < DIM
    if MASKED:
        offs_n = n_block * spec.BLOCK_N + tl.arange(0, spec.BLOCK_N)[:, None]
        mask &= offs_n < kv.end
        if spec.SLIDING_WINDOW:
            mask &= offs_n >= kv.first
    return mask


@triton.jit
def load_kv(
    kv: KvView, page_ids: tl.tensor, n_block: tl.tensor, spec: Spec, dtype: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Load K [BLOCK_N, BLOCK_D] and V [BLOCK_N, BLOCK_DV], and convert them to `dtype`."""
    k_mask = tile_mask(kv, n_block, spec, spec.HEAD_DIM, spec.BLOCK_D, MASKED)
    v_mask = tile_mask(kv, n_block, spec, spec.HEAD_DIM_V, spec.BLOCK_DV, MASKED)
    k = tl.load(tile_pointers(kv.k, kv, page_ids, n_block, spec, spec.BLOCK_D), k_mask, other=0.0)
    v = tl.load(tile_pointers(kv.v, kv, page_ids, n_block, spec, spec.BLOCK_DV), v_mask, other=0.0)
    return k.to(dtype), v.to(dtype)


@triton.jit
def make_tma_descriptor(
    cache: tl.tuple, kv: KvView, spec: Spec, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor_descriptor:
    pointer, page_stride, slot_stride, _ = cache
    if spec.PAGE_SIZE == 0:
        descriptor = tl.make_tensor_descriptor(
            pointer, [tl.maximum(kv.end, 1), DIM], [page_stride, 1], [spec.BLOCK_N, BLOCK]
        )
    else:
        descriptor = tl.make_tensor_descriptor(
            pointer, [kv.last_page.to(tl.int32) + 1, spec.PAGE_SIZE, DIM],
            [page_stride, slot_stride, 1], [1, spec.BLOCK_N, BLOCK],
        )
    return descriptor


@triton.jit
def load_by_tma(
    descriptor: tl.tensor_descriptor, page_id: tl.tensor, n_block: tl.tensor, spec: Spec
) -> tl.tensor:
    """Load a K or V tile that needs no mask. A page outside the cache reads as zeros."""
    if spec.PAGE_SIZE == 0:
        tile = descriptor.load([n_block * spec.BLOCK_N, 0])
    else:
        tile = descriptor.load([page_id.to(tl.int32), n_block * spec.BLOCK_N % spec.PAGE_SIZE, 0])
        tile = tl.reshape(tile, (tile.shape[1], tile.shape[2]))
    return tile
