"""Attention backward for Hopper, in Gluon: one pass of five GEMMs, on a persistent grid.

As in FlashAttention-3 (Shah et al., 2024), two warp groups each hold dK and dV of 64 keys, Q and dO
stream past by TMA, and dS passes through shared memory. Here the third warp group, which starts the
loads, also multiplies dS @ K and adds the result to global memory from its registers, so the other
two never wait for atomics. To leave it registers they have at most 216, and so start dP only
once S is consumed. At head size 256 a block has 64 keys: one group forms S, P and dV, and the other
dP, dS and dK.

Tiles of scores are [64 keys, BLOCK_M]. sm90_tiles.py prepares the list of work.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedops.attention.kernels.backward.sm90_tiles import NUM_BLOCK_FIELDS, KeyBlock
from fusedops.attention.kernels.common.operands import Spec
from fusedops.attention.kernels.common.scores import LOG2_E, NEG_INF
from fusedops.attention.kernels.forward.sm90_loads import MMA_LAYOUT
from fusedops.attention.kernels.forward.sm90_tiles import PLAIN_LAYOUT
from fusedops.runtime.gluon_names import reinterpret, sync_warps, tma_load, tma_store
from fusedops.runtime.ragged_tma import RAGGED_LAYOUT, ragged_corner
from fusedops.runtime.rings import make_barriers, pinned, stage_and_phase, stage_of
from fusedops.runtime.tile_queue import draw_tile
from fusedops.runtime.wgmma import (
    add_in_register_order,
    as_operand,
    mma_layout,
    one_per_thread,
    start_product,
    widen_late,
)

STATS_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32))


class Descriptors(NamedTuple):
    q: gl.base_value
    do: gl.base_value
    stats: gl.base_value
    k: gl.base_value
    v: gl.base_value


class Shared(NamedTuple):
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    q: gl.shared_memory_descriptor  # a ring, with `do` and `stats`
    do: gl.shared_memory_descriptor
    stats: gl.shared_memory_descriptor
    ds: gl.shared_memory_descriptor  # [2, BLOCK_N, BLOCK_M]
    work_id: gl.shared_memory_descriptor
    work_full: gl.shared_memory_descriptor  # this and the rest are mbarriers
    kv_full: gl.shared_memory_descriptor
    rows_full: gl.shared_memory_descriptor
    ds_full: gl.shared_memory_descriptor
    ds_free: gl.shared_memory_descriptor


class WorkList(NamedTuple):
    blocks: gl.tensor  # a table of `KeyBlock`
    order: gl.tensor  # of its rows, with those that have nothing to do last
    last: gl.tensor
    alternates: gl.tensor


class Work(NamedTuple):
    """One block of keys, against the `spec.GQA_GROUP` query heads of one head of the gradients."""

    block: KeyBlock
    head: gl.tensor
    steps: gl.tensor  # 0 if no work is left
    start: gl.tensor  # the row tile of its first step
    direction: gl.tensor


@gluon.jit
def find_work(work_list: WorkList, work_id: gl.tensor, spec: Spec) -> Work:
    index = gl.load(work_list.order + gl.minimum(work_id // spec.KV_HEADS, work_list.last))
    fields: gl.tuple = ()
    for i in gl.static_range(NUM_BLOCK_FIELDS):
        fields += (gl.load(work_list.blocks + index * NUM_BLOCK_FIELDS + i),)
    block = KeyBlock(*fields)
    # Programs share Q, dO and dQ in L2 only if they reach a row at about the same time. In one long
    # causal sequence the first wave starts together at the last row. Its blocks end as far apart as
    # the next wave's diagonals are, so that wave goes the other way.
    down = 1 - work_id // gl.num_programs(0) % 2 * work_list.alternates
    return Work(
        block, work_id % spec.KV_HEADS, block.num_tiles * spec.GQA_GROUP,
        down * (block.num_tiles - 1), 1 - 2 * down,
    )


@gluon.jit
def next_work(shared: Shared, work_list: WorkList, count: gl.tensor, spec: Spec) -> Work:
    mbarrier.wait(shared.work_full.index(0), count % 2)
    return find_work(work_list, gl.max(shared.work_id.load(one_per_thread(4)), axis=0), spec)


@gluon.jit
def locate(work: Work, step: gl.tensor, spec: Spec) -> gl.tuple:
    """A step's first row, its query head, and its row tile."""
    unsigned = gl.to_tensor(step).to(gl.uint32)
    tile = work.start + work.direction * (unsigned // spec.GQA_GROUP).to(gl.int32)
    head = work.head * spec.GQA_GROUP + (unsigned % spec.GQA_GROUP).to(gl.int32)
    Q_HEADS: gl.constexpr = spec.KV_HEADS * spec.GQA_GROUP
    return tile * spec.BLOCK_M, head, (work.block.first_tile + tile) * Q_HEADS + head


@gluon.jit
def key_corner(work: Work, head: gl.tensor, first_key: gl.constexpr) -> gl.tuple:
    return ragged_corner(work.block.key_end, work.block.keys_left - first_key, head)


@gluon.jit
def key_tile(buffer: gl.shared_memory_descriptor, spec: Spec) -> gl.shared_memory_descriptor:
    """K or V. With a known index, LLVM hoists every wgmma descriptor, and ptxas spills them."""
    return buffer.index(pinned(gl.to_tensor(0))).reshape([spec.BLOCK_N, spec.HEAD_DIM])


@gluon.jit
def load_rows(
    shared: Shared, descs: Descriptors, work: Work, done: gl.tensor, step: gl.tensor, spec: Spec
) -> None:
    """`done` counts the steps of this program's earlier work."""
    if step < work.steps:
        stage = pinned(stage_of(done + step, shared.q.shape[0]))  # or each address takes a register
        row, head, tile = locate(work, step, spec)
        full = shared.rows_full.index(stage)
        corner = ragged_corner(work.block.row_end, work.block.rows_left - row, head)
        mbarrier.expect(full, spec.BLOCK_M * (4 * spec.HEAD_DIM + 8))
        tma_load(descs.q, corner, full, shared.q.index(stage))
        tma_load(descs.do, corner, full, shared.do.index(stage))
        tma_load(descs.stats, [tile, 0], full, shared.stats.index(stage))


@gluon.jit
def wait_for_rows(shared: Shared, step: gl.tensor, spec: Spec) -> gl.tuple:
    """Q, dO, the lse and -delta."""
    stage, phase = stage_and_phase(step, shared.q.shape[0])
    mbarrier.wait(shared.rows_full.index(stage), phase)
    stats = reinterpret(shared.stats.index(stage), [2 * spec.BLOCK_M], PLAIN_LAYOUT)
    q = shared.q.index(stage).reshape([spec.BLOCK_M, spec.HEAD_DIM])
    do = shared.do.index(stage).reshape([spec.BLOCK_M, spec.HEAD_DIM])
    return q, do, stats.slice(0, spec.BLOCK_M), stats.slice(spec.BLOCK_M, spec.BLOCK_M)


@gluon.jit
def per_row(buffer: gl.shared_memory_descriptor) -> gl.tensor:
    return buffer.load(gl.SliceLayout(0, mma_layout(buffer.shape[0])))[None, :]


@gluon.jit
def compute_p(
    k: gl.shared_memory_descriptor, q: gl.shared_memory_descriptor,
    lse_buffer: gl.shared_memory_descriptor, work: Work, step: gl.tensor, scale: gl.tensor,
    spec: Spec, FIRST_KEY: gl.constexpr,
) -> gl.tensor:
    """P^T of the 64 keys from FIRST_KEY. Rows past the sequence have an lse of +inf."""
    pending = start_product(k, q.permute([1, 0]))
    lse = per_row(lse_buffer)
    scores = warpgroup_mma_wait(0, deps=(pending,))
    shift = FIRST_KEY - locate(work, step, spec)[0]
    first_row, end_row = work.block.first_row + shift, work.block.end_row + shift
    keys_left = work.block.keys_left - FIRST_KEY
    needs_mask = (first_row > -64) | (keys_left < 64)
    if spec.SLIDING_WINDOW:
        needs_mask |= end_row < spec.BLOCK_M
    if needs_mask:
        keys = gl.arange(0, 64, gl.SliceLayout(1, scores.type.layout))[:, None]
        rows = gl.arange(0, spec.BLOCK_M, gl.SliceLayout(0, scores.type.layout))[None, :]
        # Only bits 1 and 2 of a row depend on the lane, so the right sides take no registers.
        first = gl.where(keys < keys_left, first_row + keys, 2 * spec.BLOCK_M)
        is_visible = first - (rows & 6) <= (rows & ~6)
        if spec.SLIDING_WINDOW:
            is_visible &= end_row + keys - (rows & 6) > (rows & ~6)
        scores = gl.where(is_visible, scores, NEG_INF)
    return gl.exp2(scores * (scale * LOG2_E) - lse)


@gluon.jit
def publish_ds(
    shared: Shared, buffer: gl.shared_memory_descriptor, ds: gl.tensor, stage: gl.tensor
) -> None:
    buffer.store(ds)
    fence_async_shared()
    sync_warps()
    mbarrier.arrive(shared.ds_full.index(stage))


# Head sizes 64 and 128


@gluon.jit
def store_by_tma(
    buffer: gl.shared_memory_descriptor, desc: gl.base_value, grad: gl.tensor, corner: gl.tuple
) -> None:
    rounded = grad.to(buffer.dtype)
    tma.store_wait(0)
    sync_warps()
    buffer.reshape([64, grad.shape[1]]).store(rounded)
    fence_async_shared()
    sync_warps()
    tma_store(desc, corner, buffer)


@gluon.jit
def key_group(
    shared: Shared, staging: gl.shared_memory_descriptor, dk_desc: gl.base_value,
    dv_desc: gl.base_value, work_list: WorkList, scale: gl.tensor, spec: Spec,
    FIRST_KEY: gl.constexpr,
) -> None:
    """dK and dV of the 64 keys from FIRST_KEY."""
    done, count = gl.to_tensor(0), gl.to_tensor(0)
    work = next_work(shared, work_list, count, spec)
    while work.steps > 0:
        dk = gl.zeros([64, spec.HEAD_DIM], gl.float32, mma_layout(spec.HEAD_DIM))
        dv = gl.zeros([64, spec.HEAD_DIM], gl.float32, mma_layout(spec.HEAD_DIM))
        mbarrier.wait(shared.kv_full.index(0), count % 2)
        for step in range(work.steps):
            k = key_tile(shared.k, spec).slice(FIRST_KEY, 64)
            v = key_tile(shared.v, spec).slice(FIRST_KEY, 64)
            q, do, lse, minus_delta = wait_for_rows(shared, done + step, spec)
            p = compute_p(k, q, lse, work, step, scale, spec, FIRST_KEY).to(q.dtype)
            p_operand = as_operand(p, spec.HEAD_DIM)
            # This wait's branch also keeps ptxas from starting dP while S holds its registers.
            stage, phase = stage_and_phase(done + step, 2)
            mbarrier.wait(shared.ds_free.index(stage), 1 - phase)

            pending = start_product(v, do.permute([1, 0]))
            dv = warpgroup_mma(p_operand, do, dv, is_async=True)
            offset = per_row(minus_delta)
            dp = warpgroup_mma_wait(1, deps=(pending,)) + offset
            # From the rounded P, which lets dV's GEMM run meanwhile.
            ds = (widen_late(p) * dp).to(q.dtype)
            ds_operand = as_operand(ds, spec.HEAD_DIM)
            dk = warpgroup_mma(ds_operand, q, dk, is_async=True)
            publish_ds(shared, shared.ds.index(stage).slice(FIRST_KEY, 64), ds, stage)
            dv, dk, _, _ = warpgroup_mma_wait(0, deps=(dv, dk, p_operand, ds_operand))
        store_by_tma(staging, dv_desc, dv, key_corner(work, work.head, FIRST_KEY))
        store_by_tma(staging, dk_desc, dk * scale, key_corner(work, work.head, FIRST_KEY))
        done, count = done + work.steps, count + 1
        work = next_work(shared, work_list, count, spec)
    tma.store_wait(0)


# Head size 256, where shared memory has no room to stage dK and dV


@gluon.jit
def store_from_registers(out: gl.tensor, grad: gl.tensor, work: Work, spec: Spec) -> None:
    keys = gl.arange(0, 64, gl.SliceLayout(1, grad.type.layout))[:, None]
    offs_d = gl.arange(0, spec.HEAD_DIM, gl.SliceLayout(0, grad.type.layout))[None, :]
    token = (work.block.key_end - work.block.keys_left).to(gl.int64)
    first = out + (token * spec.KV_HEADS + work.head) * spec.HEAD_DIM
    pointers = first + keys * (spec.KV_HEADS * spec.HEAD_DIM) + offs_d
    gl.store(pointers, grad.to(out.dtype.element_ty), keys < work.block.keys_left)


@gluon.jit
def wide_value_group(
    shared: Shared, handover: gl.tuple, grad_v: gl.tensor, work_list: WorkList, scale: gl.tensor,
    spec: Spec,
) -> None:
    """S, P and dV."""
    p_buffer, p_full, p_free, rows_free = handover
    done, count = gl.to_tensor(0), gl.to_tensor(0)
    work = next_work(shared, work_list, count, spec)
    while work.steps > 0:
        dv = gl.zeros([64, spec.HEAD_DIM], gl.float32, mma_layout(spec.HEAD_DIM))
        mbarrier.wait(shared.kv_full.index(0), count % 2)
        for step in range(work.steps):
            q, do, lse, _ = wait_for_rows(shared, done + step, spec)
            p = compute_p(key_tile(shared.k, spec), q, lse, work, step, scale, spec, 0).to(q.dtype)
            mbarrier.wait(p_free.index(0), 1 - (done + step) % 2)
            p_buffer.store(p)
            sync_warps()
            mbarrier.arrive(p_full.index(0))
            p_operand = as_operand(p, spec.HEAD_DIM)
            pending = warpgroup_mma(p_operand, do, dv, is_async=True)
            dv, p_operand = warpgroup_mma_wait(0, deps=(pending, p_operand))
            sync_warps()
            mbarrier.arrive(rows_free.index((done + step) % 2))
        store_from_registers(grad_v, dv, work, spec)
        done, count = done + work.steps, count + 1
        work = next_work(shared, work_list, count, spec)


@gluon.jit
def wide_key_group(
    shared: Shared, handover: gl.tuple, descs: Descriptors, grad_k: gl.tensor, work_list: WorkList,
    scale: gl.tensor, spec: Spec,
) -> None:
    """dP, dS and dK. It is the last to use a stage of Q and dO, so it refills it."""
    p_buffer, p_full, p_free, rows_free = handover
    done, count = gl.to_tensor(0), gl.to_tensor(0)
    work = next_work(shared, work_list, count, spec)
    while work.steps > 0:
        dk = gl.zeros([64, spec.HEAD_DIM], gl.float32, mma_layout(spec.HEAD_DIM))
        mbarrier.wait(shared.kv_full.index(0), count % 2)
        for step in range(work.steps):
            next_stage, next_phase = stage_and_phase(done + step + 1, 2)
            mbarrier.wait(rows_free.index(next_stage), 1 - next_phase)
            sync_warps()
            load_rows(shared, descs, work, done, step + 1, spec)
            q, do, _, minus_delta = wait_for_rows(shared, done + step, spec)
            pending = start_product(key_tile(shared.v, spec), do.permute([1, 0]))
            offset = per_row(minus_delta)
            dp = warpgroup_mma_wait(0, deps=(pending,)) + offset
            stage, phase = stage_and_phase(done + step, 2)
            mbarrier.wait(p_full.index(0), stage)
            ds = (p_buffer.load(dp.type.layout).to(gl.float32) * dp).to(q.dtype)
            ds_operand = as_operand(ds, spec.HEAD_DIM)
            mbarrier.wait(shared.ds_free.index(stage), 1 - phase)
            dk = warpgroup_mma(ds_operand, q, dk, is_async=True)
            publish_ds(shared, shared.ds.index(stage), ds, stage)
            mbarrier.arrive(p_free.index(0))
            dk, ds_operand = warpgroup_mma_wait(0, deps=(dk, ds_operand))
        store_from_registers(grad_k, dk * scale, work, spec)
        done, count = done + work.steps, count + 1
        work = next_work(shared, work_list, count, spec)


# The group that draws work, starts the loads and forms dQ


@gluon.jit
def add_to_dq(
    shared: Shared, dq_sums: gl.tensor, work: Work, done: gl.tensor, step: gl.tensor, spec: Spec
) -> None:
    """dS @ K, in pieces of [64, 64]."""
    ACROSS: gl.constexpr = spec.HEAD_DIM // 64
    PIECES: gl.constexpr = spec.BLOCK_M // 64 * ACROSS
    stage, phase = stage_and_phase(done + step, 2)
    for i in gl.static_range(PIECES):
        if i > 0:  # It ends at once. Its branch keeps ptxas from holding two pieces in registers.
            mbarrier.wait(shared.ds_full.index(stage), phase)
        ds = shared.ds.index(stage).slice(i // ACROSS * 64, 64, dim=1).permute([1, 0])
        k = key_tile(shared.k, spec).slice(i % ACROSS * 64, 64, dim=1)
        dq = warpgroup_mma_wait(0, deps=(start_product(ds, k),))
        if i == PIECES - 1:
            sync_warps()
            mbarrier.arrive(shared.ds_free.index(stage))
        tile = locate(work, step, spec)[2].to(gl.int64)
        add_in_register_order(dq_sums + (tile * PIECES + i) * (64 * 64), dq)


@gluon.jit
def announce(
    shared: Shared, descs: Descriptors, work_id: gl.tensor, work: Work, done: gl.tensor, spec: Spec,
    HEAD_SPLITS: gl.constexpr,
) -> None:
    """Name the next work, and load all of it that is free to load: K is still in use."""
    shared.work_id.store(gl.full([32], work_id, gl.int32, one_per_thread(4)))
    sync_warps()
    mbarrier.arrive(shared.work_full.index(0))
    full, exists = shared.kv_full.index(0), work.steps > 0
    mbarrier.expect(full, spec.BLOCK_N * 4 * spec.HEAD_DIM, pred=exists)
    corner = key_corner(work, work.head // HEAD_SPLITS, 0)
    tma_load(descs.v, corner, full, shared.v.index(0), pred=exists)
    for step in gl.static_range(shared.q.shape[0] - 1):
        load_rows(shared, descs, work, done, step, spec)


@gluon.jit
def query_group(
    shared: Shared, descs: Descriptors, dq_sums: gl.tensor, work_list: WorkList,
    work_counter: gl.tensor, spec: Spec, HEAD_SPLITS: gl.constexpr,
) -> None:
    """It must be the default partition: with a `red` in a worker, ptxas spills its descriptors."""
    done, work_id = gl.to_tensor(0), gl.program_id(0)
    work = find_work(work_list, work_id, spec)
    announce(shared, descs, work_id, work, done, spec, HEAD_SPLITS)
    while work.steps > 0:
        corner = key_corner(work, work.head // HEAD_SPLITS, 0)
        tma_load(descs.k, corner, shared.kv_full.index(0), shared.k.index(0))
        for step in range(work.steps - 1):
            # Once this step's dS is full, the previous step's Q and dO are free.
            stage, phase = stage_and_phase(done + step, 2)
            mbarrier.wait(shared.ds_full.index(stage), phase)
            if spec.HEAD_DIM < 256:
                load_rows(shared, descs, work, done, step + shared.q.shape[0] - 1, spec)
            add_to_dq(shared, dq_sums, work, done, step, spec)
        work_id = draw_tile(work_counter)
        upcoming = find_work(work_list, work_id, spec)
        stage, phase = stage_and_phase(done + work.steps - 1, 2)
        mbarrier.wait(shared.ds_full.index(stage), phase)  # after which V is free too
        announce(shared, descs, work_id, upcoming, done + work.steps, spec, HEAD_SPLITS)
        add_to_dq(shared, dq_sums, work, done, work.steps - 1, spec)
        done, work = done + work.steps, upcoming


@gluon.jit(do_not_specialize=["last_block", "alternates"])
def attention_backward_hopper_kernel(
    dq_sums: gl.tensor,
    grad_k: gl.base_value, grad_v: gl.base_value,  # descriptors, or pointers at head size 256
    blocks: gl.tensor, order: gl.tensor, last_block: gl.tensor, alternates: gl.tensor,
    work_counter: gl.tensor, q_desc: gl.base_value, do_desc: gl.base_value,
    stats_desc: gl.base_value, k_desc: gl.base_value, v_desc: gl.base_value, scale: gl.tensor,
    spec: Spec,  # in which each KV head counts as HEAD_SPLITS, which share out its query heads
    HEAD_SPLITS: gl.constexpr, STAGES: gl.constexpr,
) -> None:
    dtype: gl.constexpr = q_desc.dtype
    KEYS: gl.constexpr = [1, 1, 1, 1, spec.BLOCK_N, spec.HEAD_DIM]
    ROWS: gl.constexpr = [STAGES, 1, 1, 1, spec.BLOCK_M, spec.HEAD_DIM]
    shared = Shared(
        gl.allocate_shared_memory(dtype, KEYS, RAGGED_LAYOUT),
        gl.allocate_shared_memory(dtype, KEYS, RAGGED_LAYOUT),
        gl.allocate_shared_memory(dtype, ROWS, RAGGED_LAYOUT),
        gl.allocate_shared_memory(dtype, ROWS, RAGGED_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [STAGES, 1, 2 * spec.BLOCK_M], STATS_LAYOUT),
        gl.allocate_shared_memory(dtype, [2, spec.BLOCK_N, spec.BLOCK_M], MMA_LAYOUT),
        gl.allocate_shared_memory(gl.int32, [32], PLAIN_LAYOUT),
        make_barriers(1, 1), make_barriers(1, 1), make_barriers(STAGES, 1),
        make_barriers(2, spec.BLOCK_N // 64), make_barriers(2, 1),
    )
    descs = Descriptors(q_desc, do_desc, stats_desc, k_desc, v_desc)
    work_list = WorkList(blocks, order, last_block, alternates)
    REGISTERS: gl.constexpr = 208 if spec.HEAD_DIM == 256 else 216
    if spec.HEAD_DIM == 256:
        p_buffer = gl.allocate_shared_memory(dtype, [64, spec.BLOCK_M], MMA_LAYOUT)
        handover = p_buffer, make_barriers(1, 1), make_barriers(1, 1), make_barriers(2, 1)
        gl.warp_specialize(
            [
                (query_group, (shared, descs, dq_sums, work_list, work_counter, spec, HEAD_SPLITS)),
                (wide_value_group, (shared, handover, grad_v, work_list, scale, spec)),
                (wide_key_group, (shared, handover, descs, grad_k, work_list, scale, spec)),
            ],
            [4, 4], [REGISTERS, REGISTERS],
        )
    else:
        staging = gl.allocate_shared_memory(dtype, [2, 1, 1, 1, 64, spec.HEAD_DIM], RAGGED_LAYOUT)
        gl.warp_specialize(
            [
                (query_group, (shared, descs, dq_sums, work_list, work_counter, spec, HEAD_SPLITS)),
                (key_group, (shared, staging.index(0), grad_k, grad_v, work_list, scale, spec, 0)),
                (key_group, (shared, staging.index(1), grad_k, grad_v, work_list, scale, spec, 64)),
            ],
            [4, 4], [REGISTERS, REGISTERS],
        )
