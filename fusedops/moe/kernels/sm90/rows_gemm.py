"""The GEMMs whose left operand is an expert's rows: gate and up, down, and their inputs' gradients.

They share a producer, and differ in their epilogues.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusedops.moe.call import MoeCall, SortedAssignments
from fusedops.moe.kernels.sm90.epilogues import (
    STRIP,
    Spec,
    store_activations,
    store_results,
    through_activation,
)
from fusedops.moe.kernels.sm90.pipeline import (
    BLOCK,
    BLOCK_BYTES,
    BLOCK_LAYOUT,
    BLOCK_M,
    BLOCK_N,
    GROUPS,
    RIGHT_BLOCKS,
    Loads,
    Pipeline,
    Tile,
    block_columns,
    end_step,
    expect_blocks,
    gathered,
    launch_persistent,
    load_box,
    load_tokens,
    run_partitions,
    start_step,
    token_pointers,
    unpack_tile,
)
from fusedops.runtime.arguments import constants, strided_or_none, suits_tma
from fusedops.runtime.gluon_names import cp_async, unchecked_descriptor
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tile_queue import announce, draw_tile, pack_fields, unpack_fields
from fusedops.runtime.tiles import load_clamped, swizzle_tile

_GROUP_M = gl.constexpr(16)  # row tiles that run together, and so share the weights through L2
_RANK_3, _RANK_5 = (gl.NVMMASharedLayout(128, element_bitwidth=16, rank=rank) for rank in (3, 5))


class Rows(NamedTuple):
    """Which sorted rows are each expert's, and the counter from which their tiles are drawn."""

    counter: gl.tensor
    offsets: gl.tuple
    num_experts: gl.tensor
    num_rows: gl.tensor


@gluon.jit
def end_of(rows: Rows, expert: gl.tensor, start: gl.tensor, spec: Spec) -> gl.tensor:
    end = load_clamped(rows.offsets, expert, expert < rows.num_experts, start, rows.num_rows)
    if spec.ZERO_TAIL:  # the rows past the last offset are one more expert's
        end = gl.where(expert == rows.num_experts, rows.num_rows, end)
    return end


@gluon.jit
def find_tile(rows: Rows, index: gl.tensor, cursor: gl.tensor, spec: Spec) -> gl.tuple:
    """Tile `index` and the new cursor, both packed.

    A program's tiles only go up, so it walks through the experts once. The cursor holds the expert
    that it has reached, and that one's first row and first tile.
    """
    NUM_PID_N: gl.constexpr = (spec.N + BLOCK_N - 1) // BLOCK_N
    expert, start, first_index = unpack_fields(cursor, 3)
    end = end_of(rows, expert, start, spec)
    num_pid_m = gl.cdiv(end - start, BLOCK_M)
    while (index >= first_index + num_pid_m * NUM_PID_N) & (expert < rows.num_experts):
        expert, start, first_index = expert + 1, end, first_index + num_pid_m * NUM_PID_N
        end = end_of(rows, expert, start, spec)
        num_pid_m = gl.cdiv(end - start, BLOCK_M)

    entry = pack_fields((0,))
    if index < first_index + num_pid_m * NUM_PID_N:
        pid_m, pid_n = swizzle_tile(index - first_index, num_pid_m, NUM_PID_N, _GROUP_M)
        # Blocks of rows are shared out evenly: a lone one would wait for its weights at each step.
        blocks = gl.cdiv(end - start, BLOCK)
        size, larger = blocks // num_pid_m, blocks % num_pid_m
        first_row = start + BLOCK * (pid_m * size + gl.minimum(pid_m, larger))
        num_rows = gl.minimum(BLOCK * (size + (pid_m < larger)), end - first_row)
        steps = gl.where(expert < rows.num_experts, (spec.K + BLOCK - 1) // BLOCK, 0)
        entry = pack_fields(Tile(num_rows, first_row, pid_n, expert, steps))
    return entry, pack_fields((expert, start, first_index))


@gluon.jit
def load_weights(
    w: gl.tuple, tile: Tile, k: gl.tensor, is_full: gl.shared_memory_descriptor,
    pipeline: Pipeline, stage: gl.tensor, spec: Spec,
) -> None:
    source, strips_per_expert = w
    for half in gl.static_range(2):
        if spec.HAS_HALVES:
            first = tile.pid_n * (BLOCK_N // 2) + half * (spec.N // 2)
        else:
            first = tile.pid_n * BLOCK_N + half * (BLOCK_N // 2)
        if spec.IS_PERMUTED:
            corner = [tile.expert * strips_per_expert + first // STRIP, 0, 0, 0, k]
        else:
            corner = [tile.expert, k, first]
        load_box(source, corner, is_full, pipeline.right, 2 * stage + half)


@gluon.jit
def load_pre_activations(
    pipeline: Pipeline, source: gl.base_value, tile: Tile, first_step: gl.tensor, spec: Spec,
    loads: Loads,
) -> None:
    """For `through_activation`, which has no registers to load them ahead into."""
    for step in range(loads.EPILOGUE_STEPS):
        stage, is_full = start_step(pipeline, first_step + step, loads)
        expect_blocks(is_full, tile.num_rows, 0, 2)
        feature = tile.pid_n * BLOCK_N + step * BLOCK
        first = 2 * feature if spec.INTERLEAVED else feature
        second = first + (BLOCK if spec.INTERLEAVED else spec.N)
        for group in gl.static_range(GROUPS):
            row, has_rows = tile.first_row + BLOCK * group, BLOCK * group < tile.num_rows
            left, right = stage * GROUPS + group, stage * RIGHT_BLOCKS + group
            load_box(source, [row, first], is_full, pipeline.left, left, has_rows)
            load_box(source, [row, second], is_full, pipeline.right, right, has_rows)
        end_step(is_full, loads)


@gluon.jit
def produce(pipeline: Pipeline, inputs: gl.tuple, spec: Spec, loads: Loads) -> gl.tensor:
    """A block may run past its expert's rows, or repeat token 0. Those results are not stored."""
    rows, x, w, assignment_of_row, pre_activation = inputs
    count, step = gl.to_tensor(0), gl.to_tensor(0)
    entry, cursor = find_tile(rows, gl.program_id(0), pack_fields((0,)), spec)
    while unpack_tile(entry).num_rows > 0:
        announce(pipeline.tiles, count, entry)
        tile = unpack_tile(entry)
        tokens: gl.tuple = ()
        for group in gl.static_range(GROUPS * loads.GATHERS):
            first_row, num_rows = tile.first_row + BLOCK * group, tile.num_rows - BLOCK * group
            tokens += (load_tokens(assignment_of_row, first_row, num_rows, spec.TOP_K),)
        for k in range(0, tile.steps * BLOCK, BLOCK):
            stage, is_full = start_step(pipeline, step, loads)
            if loads.GATHERS:
                mbarrier.expect(is_full, RIGHT_BLOCKS * BLOCK_BYTES)
            else:
                expect_blocks(is_full, tile.num_rows, RIGHT_BLOCKS, 1)
            load_weights(w, tile, k, is_full, pipeline, stage, spec)
            for group in gl.static_range(GROUPS):
                index, has_rows = stage * GROUPS + group, BLOCK * group < tile.num_rows
                if loads.GATHERS:
                    mask = has_rows
                    if spec.K % BLOCK != 0:
                        mask &= k + block_columns() < spec.K
                    cp_async(pipeline.left.index(index), token_pointers(x, tokens[group], k), mask)
                else:
                    corner = [tile.first_row + BLOCK * group, k]
                    load_box(x, corner, is_full, pipeline.left, index, has_rows)
            end_step(is_full, loads)
            step += 1
        if loads.EPILOGUE_STEPS:
            load_pre_activations(pipeline, pre_activation, unpack_tile(entry), step, spec, loads)
        count, step = count + 1, step + loads.EPILOGUE_STEPS
        entry, cursor = find_tile(rows, draw_tile(rows.counter), cursor, spec)
    return count


@gluon.jit(do_not_specialize=["num_experts", "num_rows", "strips_per_expert"])
def grouped_gemm_hopper_kernel(
    counter: gl.tensor, offsets: gl.tuple, num_experts: gl.tensor, num_rows: gl.tensor,
    w: gl.base_value, strips_per_expert: gl.tensor, spec: Spec, loads: Loads, x: gl.base_value,
    bias: gl.tuple | None, y: gl.tensor,
) -> None:
    rows = Rows(counter, offsets, num_experts, num_rows)
    run_partitions(
        w.dtype, produce, (rows, x, (w, strips_per_expert), None, None),
        store_results, (y, bias), spec, loads,
    )


@gluon.jit(do_not_specialize=["num_experts", "num_rows", "strips_per_expert"])
def gate_up_hopper_kernel(
    counter: gl.tensor, offsets: gl.tuple, num_experts: gl.tensor, num_rows: gl.tensor,
    w: gl.base_value, strips_per_expert: gl.tensor, spec: Spec, loads: Loads, x: gl.tuple,
    assignment_of_row: gl.tensor, bias: gl.tuple | None, hidden: gl.tensor,
    pre_activation: gl.tensor | None,
) -> None:
    rows = Rows(counter, offsets, num_experts, num_rows)
    run_partitions(
        w.dtype, produce, (rows, x, (w, strips_per_expert), assignment_of_row, None),
        store_activations, (hidden, pre_activation, bias), spec, loads,
    )


@gluon.jit(do_not_specialize=["num_experts", "num_rows", "strips_per_expert"])
def activation_grad_hopper_kernel(
    counter: gl.tensor, offsets: gl.tuple, num_experts: gl.tensor, num_rows: gl.tensor,
    w: gl.base_value, strips_per_expert: gl.tensor, spec: Spec, loads: Loads, grad_y: gl.tuple,
    assignment_of_row: gl.tensor, pre_activation: gl.base_value, weights: gl.tensor,
    weight_terms: gl.tensor, grad_pre: gl.tensor | None, weighted_hidden: gl.tensor | None,
) -> None:
    rows = Rows(counter, offsets, num_experts, num_rows)
    run_partitions(
        w.dtype, produce, (rows, grad_y, (w, strips_per_expert), assignment_of_row, pre_activation),
        through_activation, (assignment_of_row, weights, weight_terms, (grad_pre, weighted_hidden)),
        spec, loads,
    )


def takes_weights(w: Tensor) -> bool:
    """Whether `_describe_weights` can describe [E, N, K]."""
    if w.stride(2) == 1:
        return suits_tma(w) and w.stride(0) % (STRIP.value * w.stride(1)) == 0
    return suits_tma(w.mT)


def _describe_weights(w: Tensor) -> tuple[Any, int]:
    """A descriptor of half a tile, and the strips of rows from one expert to the next."""
    (experts, n, k), (expert_stride, stride_n, stride_k) = w.shape, w.stride()
    half, strip = BLOCK_N.value // 2, STRIP.value
    if stride_k != 1:
        strides, box = [expert_stride, stride_k, 1], [1, BLOCK.value, half]
        return unchecked_descriptor(w, [experts, k, n], strides, box, _RANK_3), 0
    # Row 8 b + 2 a + c of a strip lands in place 8 a + 2 b + c, whose result wgmma gives to thread
    # b of four. Each thread then holds 8 adjacent columns, and stores them with no shuffle.
    per_expert = expert_stride // (strip * stride_n)
    shape = [(experts - 1) * per_expert + n // strip, 4, 4, 2, k]
    strides = [strip * stride_n, 2 * stride_n, 8 * stride_n, stride_n, 1]
    box = [half // strip, 4, 4, 2, BLOCK.value]
    return unchecked_descriptor(w, shape, strides, box, _RANK_5), per_expert


def _describe_rows(x: Tensor) -> Any:
    box = [BLOCK.value, BLOCK.value]
    return unchecked_descriptor(x, list(x.shape), list(x.stride()), box, BLOCK_LAYOUT.value)


def _launch(
    kernel: Any, w: Tensor, offsets: Tensor, num_rows: int, args: tuple[Any, ...],
    call: MoeCall | None = None, has_halves: bool = False, zeroes_tail: bool = False,
    epilogue_steps: int = 0,
) -> None:
    """With a `call`, the rows are gathered from its tokens."""
    (num_experts, n, k), is_k_major = w.shape, w.stride(2) == 1
    spec = constants(
        Spec, N=n, K=k, IS_PERMUTED=is_k_major, HAS_HALVES=has_halves, ZERO_TAIL=zeroes_tail,
        TOP_K=call.ids.shape[1] if call else 0, ACTIVATION=call.activation if call else "",
        INTERLEAVED=call.interleaved if call else False,
    )
    loads = constants(
        Loads, GATHERS=call is not None, LEFT_IS_K_MAJOR=True, RIGHT_IS_K_MAJOR=is_k_major,
        EPILOGUE_STEPS=epilogue_steps,
    )
    most_tiles = (num_rows // BLOCK_M.value + num_experts + 1) * ceil_div(n, BLOCK_N.value)
    common = offsets, num_experts, num_rows, *_describe_weights(w), spec, loads
    launch_persistent(kernel, most_tiles, *common, *args)


def grouped_gemm(
    x: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor, zeroes_tail: bool
) -> Tensor:
    y = x.new_empty(len(x), w.shape[1])
    args = _describe_rows(x), strided_or_none(bias), y
    _launch(grouped_gemm_hopper_kernel, w, offsets, len(x), args, zeroes_tail=zeroes_tail)
    return y


def gate_up(
    x: Tensor, w: Tensor, call: MoeCall, assignments: SortedAssignments, for_backward: bool
) -> tuple[Tensor, Tensor | None]:
    (offsets, assignment_of_row, _), num_rows = assignments, call.ids.numel()
    hidden = x.new_empty(num_rows, w.shape[1] // 2)
    pre_activation = x.new_empty(num_rows, w.shape[1]) if for_backward else None
    bias = strided_or_none(call.gate_up_bias)
    args = gathered(x), assignment_of_row, bias, hidden, pre_activation
    _launch(gate_up_hopper_kernel, w, offsets, num_rows, args, call, not call.interleaved)
    return hidden, pre_activation


def activation_grad(
    grad_y: Tensor, w_down: Tensor, call: MoeCall, assignments: SortedAssignments,
    pre_activation: Tensor, needs_grad_pre: bool, needs_hidden: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    num_rows, width = call.ids.numel(), w_down.shape[2]
    grad_pre = grad_y.new_empty(num_rows, 2 * width) if needs_grad_pre else None
    hidden = grad_y.new_empty(num_rows, width) if needs_hidden else None
    terms = grad_y.new_empty(num_rows, ceil_div(width, BLOCK_N.value), dtype=torch.float32)
    args = (
        gathered(grad_y), assignments.assignment_of_row, _describe_rows(pre_activation),
        call.weights.contiguous(), terms, grad_pre, hidden,
    )
    _launch(
        activation_grad_hopper_kernel, w_down.mT, assignments.offsets, num_rows, args, call,
        epilogue_steps=BLOCK_N.value // BLOCK.value,
    )
    return grad_pre, hidden, terms
