"""Device code that loads tiles of K and V, packed or from a paged KV cache."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.common.fp8_cache import unpack_pairs
from fusedops.attention.kernels.common.head_tiles import feature_offsets
from fusedops.attention.kernels.common.operands import Operands, Sizes, Spec


class KvView(NamedTuple):
    """The keys and values of one sequence and one KV head."""

    k: tl.tuple  # the pointer, and the strides of pages, slots and features
    v: tl.tuple
    k_rope: tl.tuple  # empty unless it is MLA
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
    k_rope: tl.tuple = ()
    if operands.k_rope is not None:
        k_rope = select_head(operands.k_rope, k_start, kv_head)
    return KvView(k, v, k_rope, page_table, (sizes.num_pages - 1).to(tl.uint32), first, end)


@triton.jit
def load_page_ids(kv: KvView, n_block: tl.tensor, spec: Spec) -> tl.tensor:
    """The page of each key in a block: [BLOCK_N], or one scalar if pages hold whole blocks."""
    start = n_block * spec.BLOCK_N
    if spec.PAGE_SIZE == 0:
        page_ids = start  # unused
    elif spec.PAGE_SIZE % spec.BLOCK_N == 0:
        page_ids = load_page_id(kv, start, start < kv.end, spec)
    elif spec.BLOCK_N % spec.PAGE_SIZE == 0:
        # One load for each page, and not for each key, takes fewer registers.
        starts = start + spec.PAGE_SIZE * tl.arange(0, spec.BLOCK_N // spec.PAGE_SIZE)
        mask = starts < kv.end
        if spec.SLIDING_WINDOW:
            mask &= starts + spec.PAGE_SIZE > kv.first
        page_ids = load_page_id(kv, starts, mask, spec)[:, None]
        page_ids = tl.broadcast_to(page_ids, (page_ids.shape[0], spec.PAGE_SIZE))
        page_ids = tl.reshape(page_ids, (spec.BLOCK_N,))
    else:
        keys = block_keys(n_block, spec)
        page_ids = load_page_id(kv, keys, may_read(kv, keys, spec), spec)
    return page_ids


@triton.jit
def load_page_id(kv: KvView, keys: tl.tensor, mask: tl.tensor, spec: Spec) -> tl.tensor:
    pointer, stride = kv.page_table
    column = (keys.to(tl.uint32) // spec.PAGE_SIZE).to(tl.int32)
    return tl.load(pointer + column * stride, mask, other=0)


@triton.jit
def tile_pointers(
    cache: tl.tuple, kv: KvView, page_ids: tl.tensor, n_block: tl.tensor, offs_d: tl.tensor,
    spec: Spec,
) -> tl.tensor:
    """Pointers to the features `offs_d` of a block of keys in `cache`, which is kv.k or kv.v."""
    pointer, page_stride, slot_stride, feature_stride = cache
    lanes = tl.arange(0, spec.BLOCK_N)
    start = n_block * spec.BLOCK_N
    if spec.PAGE_SIZE == 0:
        pointer += start.to(tl.int64) * page_stride
        offsets = lanes.to(tl.int64) * page_stride
    else:
        page_offsets = clamp_page_ids(page_ids, kv) * page_stride
        # The first two cases keep the slots' arithmetic out of the loop.
        if spec.PAGE_SIZE % spec.BLOCK_N == 0:
            pointer += page_offsets + (start % spec.PAGE_SIZE).to(tl.int64) * slot_stride
            offsets = lanes.to(tl.int64) * slot_stride
        elif spec.BLOCK_N % spec.PAGE_SIZE == 0:
            offsets = page_offsets + (lanes % spec.PAGE_SIZE).to(tl.int64) * slot_stride
        else:
            offsets = page_offsets + ((start + lanes) % spec.PAGE_SIZE).to(tl.int64) * slot_stride
    return pointer + offsets[:, None] + offs_d.to(tl.int64) * feature_stride


@triton.jit
def clamp_page_ids(page_ids: tl.tensor, kv: KvView) -> tl.tensor:
    """As unsigned, one minimum keeps both a negative id and a large one inside the cache."""
    return tl.minimum(page_ids.to(tl.uint32), kv.last_page).to(tl.int64)


@triton.jit
def may_read(kv: KvView, offs_n: tl.tensor, spec: Spec) -> tl.tensor:
    """Whether each key is in [kv.first, kv.end)."""
    mask = offs_n < kv.end
    if spec.SLIDING_WINDOW:
        mask &= offs_n >= kv.first
    return mask


@triton.jit
def block_keys(n_block: tl.tensor, spec: Spec) -> tl.tensor:
    return n_block * spec.BLOCK_N + tl.arange(0, spec.BLOCK_N)


@triton.jit
def load_keys(
    cache: tl.tuple, kv: KvView, page_ids: tl.tensor, n_block: tl.tensor, spec: Spec,
    DIM: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tuple:
    """Load a head tile [BLOCK_N, DIM] of K or V. If MASKED, keys that can't be read are zeros."""
    tile: tl.tuple = ()
    offs_d = feature_offsets(DIM)
    for i in tl.static_range(len(offs_d)):
        mask = offs_d[i] < DIM
        if MASKED:
            mask &= may_read(kv, block_keys(n_block, spec), spec)[:, None]
        pointers = tile_pointers(cache, kv, page_ids, n_block, offs_d[i], spec)
        tile += (tl.load(pointers, mask, other=0.0),)
    return tile


@triton.jit
def load_converted(
    cache: tl.tuple, kv: KvView, page_ids: tl.tensor, n_block: tl.tensor, spec: Spec,
    dtype: tl.constexpr, DIM: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tuple:
    """Load a head tile [BLOCK_N, DIM], and convert it to `dtype`."""
    if spec.FP8_PAIRS == "":
        tile = load_keys(cache, kv, page_ids, n_block, spec, DIM, MASKED)
    else:
        pairs = load_keys(cache, kv, page_ids, n_block, spec, DIM // 2, MASKED)
        tile = unpack_pairs(pairs[0], spec)
    return [part.to(dtype) for part in tile]


@triton.jit
def load_kv(
    kv: KvView, page_ids: tl.tensor, n_block: tl.tensor, spec: Spec, dtype: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Load K [BLOCK_N, D] and V [BLOCK_N, Dv]. In MLA one load of the latents serves both."""
    k = load_converted(kv.k, kv, page_ids, n_block, spec, dtype, spec.HEAD_DIM, MASKED)
    if spec.ROPE_DIM:
        rope = load_converted(kv.k_rope, kv, page_ids, n_block, spec, dtype, spec.ROPE_DIM, MASKED)
        k, v = k + rope, k
    else:
        v = load_converted(kv.v, kv, page_ids, n_block, spec, dtype, spec.HEAD_DIM_V, MASKED)
    return k, v


@triton.jit
def make_tma_descriptors(cache: tl.tuple, kv: KvView, spec: Spec, DIM: tl.constexpr) -> tl.tuple:
    """One descriptor for each part of a head tile of `cache`, which is kv.k or kv.v."""
    pointer, page_stride, slot_stride, _ = cache
    if spec.PAGE_SIZE == 0:
        # It spans only the keys that may be read, so TMA fills in zeros for the others.
        pointer += kv.first.to(tl.int64) * page_stride
        shape = [tl.maximum(kv.end - kv.first, 1), DIM]
        descriptors = [
            tl.make_tensor_descriptor(pointer, shape, [page_stride, 1], [spec.BLOCK_N, d.shape[1]])
            for d in feature_offsets(DIM)
        ]
    else:
        descriptors = [
            tl.make_tensor_descriptor(
                pointer, [kv.last_page.to(tl.int32) + 1, spec.PAGE_SIZE, DIM],
                [page_stride, slot_stride, 1], [1, spec.BLOCK_N, d.shape[1]],
            )
            for d in feature_offsets(DIM)
        ]
    return descriptors


@triton.jit
def load_by_tma(
    descriptors: tl.tuple, kv: KvView, page_id: tl.tensor, n_block: tl.tensor, spec: Spec,
    dtype: tl.constexpr,
) -> tl.tuple:
    """Load a head tile of K or V. From a page it takes every slot, used or not."""
    start = n_block * spec.BLOCK_N
    tile: tl.tuple = ()
    for i in tl.static_range(len(descriptors)):
        feature = i * descriptors[0].block_shape[-1]
        if spec.PAGE_SIZE == 0:
            part = descriptors[i].load([start - kv.first, feature])
        else:
            # A page outside the cache reads as zeros.
            part = descriptors[i].load([page_id.to(tl.int32), start % spec.PAGE_SIZE, feature])
            part = tl.reshape(part, (part.shape[1], part.shape[2]))
        tile += (part.to(dtype),)
    return tile
