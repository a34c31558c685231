"""The Hopper kernel's producer warp group: it draws Q tiles, and streams their K and V."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from fusedops.attention.kernels.common.kv_tiles import (
    KvView,
    clamp_page_ids,
    load_page_id,
    may_read,
    view_kv,
)
from fusedops.attention.kernels.common.operands import Operands, Sizes, Spec
from fusedops.attention.kernels.forward.hopper_pipeline import (
    WARP_LAYOUT,
    Pipeline,
    Ring,
    Work,
    find_work,
    pinned,
    row_major_layout,
    wait_until_free,
)
from fusedops.runtime.gluon_names import cp_async, sync_warps, tma_load

# The keys whose addresses are in registers at once. The producer has few registers.
_KEYS_PER_COPY = gl.constexpr(16)


@gluon.jit
def copy_with_mask(
    buffer: gl.shared_memory_descriptor, is_full: gl.shared_memory_descriptor, cache: gl.tuple,
    kv: KvView, start: gl.tensor, spec: Spec,
) -> None:
    """Copy a block of keys with cp.async, which takes any page size and fills in zeros."""
    pointer, page_stride, slot_stride, _ = cache
    layout: gl.constexpr = row_major_layout(spec.HEAD_DIM)
    tile = buffer.reshape([spec.BLOCK_N, spec.HEAD_DIM])
    offs_d = gl.arange(0, spec.HEAD_DIM, gl.SliceLayout(0, layout))
    for row in gl.static_range(0, spec.BLOCK_N, _KEYS_PER_COPY):
        first = pinned(start + row)
        keys = first + gl.arange(0, _KEYS_PER_COPY, gl.SliceLayout(1, layout))
        mask = may_read(kv, keys, spec)
        if spec.PAGE_SIZE == 0:
            offsets = keys.to(gl.int64) * page_stride
        else:
            if spec.PAGE_SIZE % _KEYS_PER_COPY == 0:
                # These keys share a page, so its id takes one register and not one for each key.
                any_is_read = (first < kv.end) & (first + _KEYS_PER_COPY > kv.first)
                pages = load_page_id(kv, first, any_is_read, spec)
            else:
                pages = load_page_id(kv, keys, mask, spec)
            slots = (keys.to(gl.uint32) % spec.PAGE_SIZE).to(gl.int64)
            offsets = clamp_page_ids(pages, kv) * page_stride + slots * slot_stride
        pointers = pointer + offsets[:, None] + offs_d[None, :]
        cp_async(tile.slice(row, _KEYS_PER_COPY), pointers, mask[:, None])
    # Each thread holds the phase open until its own copies land, and then one thread closes it.
    async_copy.mbarrier_arrive(is_full, increment_count=True)
    sync_warps()
    mbarrier.arrive(is_full, count=1)


@gluon.jit
def load_block(
    ring: Ring, step: gl.tensor, descriptor: gl.base_value | None, cache: gl.tuple, kv: KvView,
    work: Work, n_block: gl.tensor, spec: Spec,
) -> None:
    """Start to load one block of K or V into its ring."""
    start = n_block * spec.BLOCK_N
    buffer, is_full = wait_until_free(ring, step)
    # TMA has no mask, and what lies outside the sequence or behind its window may be NaN.
    is_whole = (start >= kv.first) & (start + spec.BLOCK_N <= work.seq.seqlen_k) & (start < kv.end)
    if descriptor is not None and is_whole:
        page, slot = 0, work.seq.k_start + start
        if spec.PAGE_SIZE != 0:
            page, slot = load_page_id(kv, start, True, spec).to(gl.int32), start % spec.PAGE_SIZE
        mbarrier.expect(is_full, descriptor.block_type.nbytes)
        tma_load(descriptor, [page, work.kv_head, slot, 0], is_full, buffer)
    else:
        copy_with_mask(buffer, is_full, cache, kv, start, spec)


@gluon.jit
def announce(work_ids: Ring, count: gl.tensor, work_id: gl.tensor) -> None:
    buffer, is_full = wait_until_free(work_ids, count)
    buffer.store(gl.full(buffer.shape, work_id, gl.int32, WARP_LAYOUT))
    mbarrier.arrive(is_full, count=1)


@gluon.jit
def produce(
    pipeline: Pipeline, k_desc: gl.base_value | None, v_desc: gl.base_value | None,
    work_counter: gl.tensor, num_work: gl.tensor, operands: Operands, sizes: Sizes, spec: Spec,
) -> None:
    work_id, count, step = gl.program_id(0), 0, 0
    while work_id < num_work:
        work = find_work(work_id, num_work, operands, sizes, spec)
        seq = work.seq
        if work.first_row < seq.seqlen_q * spec.GQA_GROUP:
            announce(pipeline.work_ids, count, work_id)
            count += 1
            kv = view_kv(
                operands, sizes, seq.idx, seq.k_start, work.kv_head, work.first_key, work.end_key
            )
            for n_block in range(work.end_block - 1, work.first_block - 1, -1):
                load_block(pipeline.k, step, k_desc, kv.k, kv, work, n_block, spec)
                load_block(pipeline.v, step, v_desc, kv.v, kv, work, n_block, spec)
                step += 1
        work_id = gl.num_programs(0) + gl.atomic_add(work_counter, 1, sem="relaxed")
    announce(pipeline.work_ids, count, num_work)  # which tells the consumers to stop
