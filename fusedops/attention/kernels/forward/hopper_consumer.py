"""The Hopper kernel's consumer warp groups: each runs the online softmax for 64 rows of a Q tile.

Two things keep the tensor cores busy during a softmax. A group starts the next QK^T together with
the previous P @ V, and computes the softmax while the latter runs. And the groups take turns to
start their GEMMs (ping-pong), so that one's GEMMs cover the rest of the other's softmax.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedops.attention.kernels.common.operands import (
    Operands,
    Rows,
    Sizes,
    Spec,
    flat_rows,
    head_starts,
)
from fusedops.attention.kernels.common.scores import (
    NEG_INF,
    ScoreParams,
    compute_scores,
    load_score_params,
    scale_log2,
)
from fusedops.attention.kernels.common.varlen import describe_rows
from fusedops.attention.kernels.forward.hopper_pipeline import (
    CONSUMER_ROWS,
    WARP_LAYOUT,
    Pipeline,
    Ring,
    Work,
    find_work,
    pinned,
    release,
    row_major_layout,
    wait_until_full,
)
from fusedops.attention.kernels.forward.online_softmax import (
    Softmax,
    finish_softmax,
    update_softmax,
)
from fusedops.runtime.gluon_names import sync_warps


class Consumer(NamedTuple):
    """What stays the same over one Q tile's key blocks."""

    pipeline: Pipeline
    q: gl.shared_memory_descriptor  # [64, D]
    params: ScoreParams


class State(NamedTuple):
    """The loop runs one GEMM behind: P has yet to be multiplied by its block of V."""

    acc: gl.tensor  # [64, D]
    packed_p: gl.tensor  # [64, BLOCK_N / 2]
    softmax: Softmax
    step: gl.tensor  # in the K and V rings, of the block that P belongs to


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How wgmma spreads a [64, columns] result over a warp group's registers."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def wait_for_tile(ring: Ring, step: gl.tensor, spec: Spec) -> gl.shared_memory_descriptor:
    return wait_until_full(ring, step).reshape([spec.BLOCK_N, spec.HEAD_DIM])


@gluon.jit
def start_qk(consumer: Consumer, step: gl.tensor, spec: Spec, GROUP: gl.constexpr) -> gl.base_value:
    """Wait for K and for this group's turn, and start Q @ K^T. Group 0 has the first turn."""
    k = wait_for_tile(consumer.pipeline.k, step, spec)
    fence_async_shared()  # cp.async may have written K and V, and wgmma reads by another proxy
    mbarrier.wait(consumer.pipeline.turns.index(GROUP), (step + 1 - GROUP) % 2)
    unused = gl.zeros((CONSUMER_ROWS, spec.BLOCK_N), gl.float32, mma_layout(spec.BLOCK_N))
    return warpgroup_mma(consumer.q, k.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def pass_turn(consumer: Consumer, GROUP: gl.constexpr) -> None:
    mbarrier.arrive(consumer.pipeline.turns.index(1 - GROUP), count=1)


@gluon.jit
def softmax_of_block(
    softmax: Softmax, qk: gl.tensor, consumer: Consumer, operands: Operands, n_block: gl.tensor,
    spec: Spec, MASKED: gl.constexpr,
) -> gl.tuple:
    keys = n_block * spec.BLOCK_N + gl.arange(0, spec.BLOCK_N, gl.SliceLayout(0, qk.type.layout))
    scores, _ = compute_scores(qk, operands, consumer.params, keys, spec, 1, MASKED)
    to_log2 = scale_log2(consumer.params, spec)
    return update_softmax(softmax, scores, to_log2, consumer.q.dtype, MASKED)


@gluon.jit
def pack_p(p: gl.tensor, consumer: Consumer) -> gl.tensor:
    """Round P, two values to an int32. LLVM would unpack 16-bit values that cross a loop's end."""
    even, odd = gl.split(p.reshape([p.shape[0], p.shape[1] // 2, 2]))
    TYPE: gl.constexpr = "bf16x2" if consumer.q.dtype == gl.bfloat16 else "f16x2"
    return gl.inline_asm_elementwise(
        f"cvt.rn.{TYPE}.f32 $0, $2, $1;", "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def unpack_p(pairs: gl.tensor, consumer: Consumer, spec: Spec) -> gl.tensor:
    """P as wgmma's left operand. That is the registers as they are, so this costs nothing."""
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    p = halves.reshape([CONSUMER_ROWS, spec.BLOCK_N]).to(consumer.q.dtype, bitcast=True)
    layout: gl.constexpr = gl.DotOperandLayout(0, mma_layout(spec.HEAD_DIM), k_width=2)
    return gl.convert_layout(p, layout, assert_trivial=True)


@gluon.jit
def scale_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    return acc * gl.convert_layout(factors, layout, assert_trivial=True)[:, None]


@gluon.jit
def inner_loop(
    state: State, consumer: Consumer, operands: Operands, first_block: gl.tensor,
    end_block: gl.tensor, spec: Spec, GROUP: gl.constexpr, MASKED: gl.constexpr,
) -> State:
    """Fold in the key blocks of [first_block, end_block), from the last to the first."""
    acc, packed_p, softmax, step = state
    pipeline = consumer.pipeline
    for n_block in range(end_block - 1, first_block - 1, -1):
        p, v = unpack_p(packed_p, consumer, spec), wait_for_tile(pipeline.v, step, spec)
        pending_qk = start_qk(consumer, step + 1, spec, GROUP)
        pending_pv = warpgroup_mma(p, v, acc, is_async=True)
        pass_turn(consumer, GROUP)

        qk = warpgroup_mma_wait(1, deps=(pending_qk,))  # [64, BLOCK_N]; P @ V goes on
        release(pipeline.k, step + 1)
        softmax, next_p, alpha = softmax_of_block(
            softmax, qk, consumer, operands, n_block, spec, MASKED
        )
        # This wait ends at once. Its branch keeps ptxas from moving the next above the softmax.
        wait_until_full(pipeline.v, step)

        acc, _ = warpgroup_mma_wait(0, deps=(pending_pv, p))
        release(pipeline.v, step)
        acc, packed_p, step = scale_rows(acc, alpha), pack_p(next_p, consumer), step + 1
    return State(acc, packed_p, softmax, step)


@gluon.jit
def rows_in_layout(work: Work, layout: gl.constexpr, spec: Spec, GROUP: gl.constexpr) -> Rows:
    offs_m = GROUP * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, layout))
    return describe_rows(work.seq, pinned(work.first_row) + offs_m, work.kv_head, spec)


@gluon.jit
def load_q(
    buffer: gl.shared_memory_descriptor, work: Work, operands: Operands, spec: Spec,
    GROUP: gl.constexpr,
) -> None:
    """GQA packs any number of heads into the rows, which is why TMA doesn't load them."""
    layout: gl.constexpr = row_major_layout(spec.HEAD_DIM)
    rows = rows_in_layout(work, layout, spec, GROUP)
    offs_d = gl.arange(0, spec.HEAD_DIM, gl.SliceLayout(0, layout))
    pointers = head_starts(operands.q, rows)[:, None] + offs_d[None, :]
    buffer.store(gl.load(pointers, rows.mask[:, None], other=0.0))
    fence_async_shared()
    sync_warps()


@gluon.jit
def store_out(
    out: gl.tensor, tile: gl.tensor, buffer: gl.shared_memory_descriptor, work: Work, spec: Spec,
    GROUP: gl.constexpr,
) -> None:
    """It passes through Q's buffer, so that each thread stores 16 adjacent bytes."""
    layout: gl.constexpr = row_major_layout(spec.HEAD_DIM)
    buffer.store(tile.to(buffer.dtype))
    rows = rows_in_layout(work, layout, spec, GROUP)
    offs_d = gl.arange(0, spec.HEAD_DIM, gl.SliceLayout(0, layout))
    pointers = out + flat_rows(rows, spec)[:, None] * spec.HEAD_DIM + offs_d[None, :]
    gl.store(pointers, buffer.load(layout), rows.mask[:, None])


@gluon.jit
def attend(
    out: gl.tensor, lse: gl.tensor, pipeline: Pipeline, q: gl.shared_memory_descriptor, work: Work,
    step: gl.tensor, operands: Operands, sizes: Sizes, spec: Spec, GROUP: gl.constexpr,
) -> None:
    """Attention for this group's rows of one Q tile, whose first block is `step` of the rings."""
    load_q(q, work, operands, spec, GROUP)
    layout: gl.constexpr = mma_layout(spec.BLOCK_N)
    rows = rows_in_layout(work, layout, spec, GROUP)
    params = load_score_params(operands, sizes, rows, work.kv_head, work.end_key, spec)
    consumer = Consumer(pipeline, q, params)

    # The last block goes first. It has no P @ V before it, and it is the one that needs a mask.
    last = work.end_block - 1
    pending_qk = start_qk(consumer, step, spec, GROUP)
    pass_turn(consumer, GROUP)
    qk = warpgroup_mma_wait(0, deps=(pending_qk,))
    release(pipeline.k, step)
    zeros = gl.zeros((CONSUMER_ROWS,), gl.float32, gl.SliceLayout(1, layout))
    softmax = Softmax(zeros, zeros + NEG_INF)
    softmax, p, _ = softmax_of_block(softmax, qk, consumer, operands, last, spec, True)
    acc = gl.zeros((CONSUMER_ROWS, spec.HEAD_DIM), gl.float32, mma_layout(spec.HEAD_DIM))
    state = State(acc, pack_p(p, consumer), softmax, step)

    # The rest of the causal diagonal, the full blocks, and then the window's left edge.
    first_full, end_full = gl.minimum(work.first_full, last), gl.minimum(work.end_full, last)
    state = inner_loop(state, consumer, operands, end_full, last, spec, GROUP, True)
    state = inner_loop(state, consumer, operands, first_full, end_full, spec, GROUP, False)
    if spec.SLIDING_WINDOW:
        first = work.first_block
        state = inner_loop(state, consumer, operands, first, first_full, spec, GROUP, True)

    acc, packed_p, softmax, step = state
    p, v = unpack_p(packed_p, consumer, spec), wait_for_tile(pipeline.v, step, spec)
    fence_async_shared()
    pending_pv = warpgroup_mma(p, v, acc, is_async=True)
    rows = rows_in_layout(work, layout, spec, GROUP)
    has_sink = work.seq.idx < sizes.batch
    out_scale, row_lse = finish_softmax(softmax, operands, params, rows, has_sink, spec)
    gl.store(lse + flat_rows(rows, spec), row_lse, rows.mask)
    acc, _ = warpgroup_mma_wait(0, deps=(pending_pv, p))
    release(pipeline.v, step)
    store_out(out, scale_rows(acc, out_scale), q, work, spec, GROUP)


@gluon.jit
def next_work_id(work_ids: Ring, count: gl.tensor) -> gl.tensor:
    # After a reduction the compiler knows that a warp's lanes agree, and uses uniform registers.
    work_id = gl.max(wait_until_full(work_ids, count).load(WARP_LAYOUT), axis=0)
    release(work_ids, count)
    return work_id


@gluon.jit
def consume(
    out: gl.tensor, lse: gl.tensor, pipeline: Pipeline, q: gl.shared_memory_descriptor,
    num_work: gl.tensor, operands: Operands, sizes: Sizes, spec: Spec, GROUP: gl.constexpr,
) -> None:
    count, step = gl.to_tensor(0), gl.to_tensor(0)
    work_id = next_work_id(pipeline.work_ids, count)
    while work_id < num_work:
        work = find_work(work_id, num_work, operands, sizes, spec)
        attend(out, lse, pipeline, q, work, step, operands, sizes, spec, GROUP)
        count, step = count + 1, step + work.end_block - work.first_block
        work_id = next_work_id(pipeline.work_ids, count)
