"""What a consumer does with its [64, 256] results. It stores them from its registers, because the
ring leaves no shared memory to stage them in.

It takes strips of 32 columns, in which a thread has 8 adjacent values of each of two rows. Each
strip is behind a branch, even where all exist. ptxas would otherwise start them all, and spill.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedops.activation.kernels.gating import gated
from fusedops.moe.kernels.sm90.pipeline import (
    BLOCK,
    BLOCK_N,
    GROUPS,
    RIGHT_BLOCKS,
    Loads,
    Pipeline,
    Tile,
    release_step,
    wait_for_step,
)
from fusedops.runtime.wgmma import pack_pairs, split_columns, unpack_pairs

STRIP = gl.constexpr(32)
_STRIPS = gl.constexpr(8)


class Spec(NamedTuple):
    """Each expert computes y [M, N] = x [M, K] @ w [N, K].T. N and K are multiples of STRIP."""

    N: gl.constexpr
    K: gl.constexpr
    TOP_K: gl.constexpr
    # The weights' rows were loaded in the order that leaves a strip's columns adjacent.
    IS_PERMUTED: gl.constexpr
    HAS_HALVES: gl.constexpr  # a tile's columns are half of gate and half of up
    ZERO_TAIL: gl.constexpr
    ACTIVATION: gl.constexpr
    INTERLEAVED: gl.constexpr


@gluon.constexpr_function
def _layout(in_thread: list[int], in_quad: list[int]) -> gl.DistributedLinearLayout:
    """wgmma's rows, with these bits of the column within a thread and across four threads."""
    registers, lanes = ([[0, bit] for bit in bits] for bits in (in_thread, in_quad))
    return gl.DistributedLinearLayout(
        [*registers, [8, 0]], [*lanes, [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [],
        [64, 2 ** len(in_thread + in_quad)],
    )


_STRIP_LAYOUT = gl.constexpr(_layout([1, 2, 4], [8, 16]))
_HALFWAY_LAYOUT = gl.constexpr(_layout([1, 2, 16], [8, 4]))
_PAIRS_LAYOUT = gl.constexpr(_layout([1, 2, 4, 8], [16, 32]))


@gluon.jit
def split_strips(tile: gl.tensor) -> gl.tuple:
    if tile.shape[1] == STRIP:
        strips: gl.tuple = (tile,)
    else:
        left, right = split_columns(tile)
        strips = split_strips(left) + split_strips(right)
    return strips


@gluon.jit
def columns_of(strip: gl.tensor) -> gl.tensor:
    return gl.arange(0, strip.shape[1], gl.SliceLayout(0, strip.type.layout))[None, :]


@gluon.jit
def finish_strip(
    strip: gl.tensor, bias: gl.tuple | None, tile: Tile, first: gl.tensor, dtype: gl.constexpr,
    spec: Spec,
) -> gl.tensor:
    """A strip in `_STRIP_LAYOUT`, with its bias. It may be rounded to `dtype`."""
    if spec.IS_PERMUTED:
        strip = strip.reshape([BLOCK, 4, 4, 2]).permute(0, 2, 1, 3).reshape([BLOCK, STRIP])
        strip = gl.convert_layout(strip, _STRIP_LAYOUT, assert_trivial=True)
    else:
        if bias is None:
            strip = strip.to(dtype)  # which halves the shuffles
        # In one step, Triton would go through shared memory.
        strip = gl.convert_layout(gl.convert_layout(strip, _HALFWAY_LAYOUT), _STRIP_LAYOUT)
    if bias is not None:
        pointer, expert_stride, stride = bias
        pointer += tile.expert.to(gl.int64) * expert_stride + first.to(gl.int64) * stride
        strip += gl.load(pointer + columns_of(strip).to(gl.int64) * stride).to(gl.float32)
    return strip


@gluon.jit
def store_strip(
    matrix: gl.tensor, strip: gl.tensor, tile: Tile, first: gl.tensor, WIDTH: gl.constexpr
) -> None:
    rows = gl.arange(0, BLOCK, gl.SliceLayout(1, strip.type.layout))[:, None]
    starts = matrix + (tile.first_row + rows).to(gl.int64) * WIDTH + columns_of(strip)
    gl.store(starts + first, strip.to(matrix.dtype.element_ty), rows < tile.num_rows)


@gluon.jit
def deinterleave(pairs: gl.tensor) -> gl.tuple:
    return gl.split(pairs.reshape([BLOCK, pairs.shape[1] // 2, 2]))


@gluon.jit
def store_results(acc: gl.tensor, tile: Tile, outputs: gl.tuple, spec: Spec) -> None:
    y, bias = outputs
    strips = split_strips(acc)
    for i in gl.static_range(_STRIPS):
        first = tile.pid_n * BLOCK_N + i * STRIP
        if first < spec.N:
            strip = finish_strip(strips[i], bias, tile, first, y.dtype.element_ty, spec)
            store_strip(y, strip, tile, first, spec.N)


@gluon.jit
def activate(
    strips: gl.tuple, tile: Tile, feature: gl.tensor, outputs: gl.tuple, spec: Spec
) -> None:
    """`strips` is one of gate and one of up, or a single one in which they alternate."""
    hidden, pre_activation, bias = outputs
    parts: gl.tuple = ()
    for i in gl.static_range(len(strips)):
        first = 2 * feature if spec.INTERLEAVED else feature + i * (spec.N // 2)
        strip = finish_strip(strips[i], bias, tile, first, hidden.dtype.element_ty, spec)
        if pre_activation is not None:
            store_strip(pre_activation, strip, tile, first, spec.N)
        parts += (strip.to(gl.float32),)
    gate, up = deinterleave(parts[0]) if spec.INTERLEAVED else parts
    result, _, _ = gated(gate, up, spec.ACTIVATION, APPROXIMATE=True)
    store_strip(hidden, result, tile, feature, spec.N // 2)


@gluon.jit
def store_activations(acc: gl.tensor, tile: Tile, outputs: gl.tuple, spec: Spec) -> None:
    strips = split_strips(acc)
    FEATURES: gl.constexpr = STRIP // 2 if spec.INTERLEAVED else STRIP
    for i in gl.static_range(BLOCK_N // 2 // FEATURES):
        feature = tile.pid_n * (BLOCK_N // 2) + i * FEATURES
        if feature < spec.N // 2:
            if spec.INTERLEAVED:
                activate((strips[i],), tile, feature, outputs, spec)
            else:
                activate((strips[i], strips[_STRIPS // 2 + i]), tile, feature, outputs, spec)


@gluon.jit
def load_gate_and_up(blocks: gl.tuple, HALF: gl.constexpr, spec: Spec) -> gl.tuple:
    """One of the two strips of features whose pre-activations are in a pair of blocks."""
    if spec.INTERLEAVED:
        gate, up = deinterleave(blocks[HALF].load(_PAIRS_LAYOUT))
        gate = gl.convert_layout(gate, _STRIP_LAYOUT, assert_trivial=True)
        up = gl.convert_layout(up, _STRIP_LAYOUT, assert_trivial=True)
    else:
        gate = blocks[0].slice(HALF * STRIP, STRIP, dim=1).load(_STRIP_LAYOUT)
        up = blocks[1].slice(HALF * STRIP, STRIP, dim=1).load(_STRIP_LAYOUT)
    return gate.to(gl.float32), up.to(gl.float32)


@gluon.jit
def strip_grads(
    grads: gl.tensor, gate: gl.tensor, up: gl.tensor, weight: gl.tensor, tile: Tile,
    first: gl.tensor, results: gl.tuple, spec: Spec,
) -> gl.tensor:
    """Store a strip's results, and return each row's term of its routing weight's gradient."""
    grad_pre, weighted_hidden = results
    hidden, d_gate, d_up = gated(gate, up, spec.ACTIVATION, APPROXIMATE=True)
    if weighted_hidden is not None:
        store_strip(weighted_hidden, hidden * weight, tile, first, spec.N)
    if grad_pre is not None:
        of_gate, of_up = grads * weight * d_gate, grads * weight * d_up
        if spec.INTERLEAVED:
            pairs = gl.join(of_gate, of_up).reshape([BLOCK, 2 * STRIP])
            store_strip(grad_pre, pairs, tile, 2 * first, 2 * spec.N)
        else:
            store_strip(grad_pre, of_gate, tile, first, 2 * spec.N)
            store_strip(grad_pre, of_up, tile, first + spec.N, 2 * spec.N)
    return gl.sum(grads * hidden, axis=1)


@gluon.jit
def round_strips(acc: gl.tensor, tile: Tile, dtype: gl.constexpr, spec: Spec) -> gl.tuple:
    """The strips as `pack_pairs` gives them, and each row's factor that restores their values.

    In fp32 they would leave no registers for the activation. No routing weight has multiplied them
    yet, so in fp16 they are scaled to fit its range.
    """
    strips = split_strips(acc)
    factors = gl.full([BLOCK], 1.0, gl.float32, gl.SliceLayout(1, strips[0].type.layout))
    if dtype == gl.float16:
        largest = 1e-30 * factors
        for i in gl.static_range(_STRIPS):
            wider = gl.maximum(largest, gl.max(gl.abs(strips[i]), axis=1))
            largest = gl.where(tile.pid_n * BLOCK_N + i * STRIP < spec.N, wider, largest)
        factors = largest * 2.0**-15
    pairs: gl.tuple = ()
    for i in gl.static_range(_STRIPS):
        strip = strips[i] * (1.0 / factors)[:, None]
        strip = finish_strip(strip, None, tile, 0, dtype, spec)
        pairs += (pack_pairs(strip.to(gl.float32), dtype),)
    return pairs, gl.convert_layout(factors, gl.SliceLayout(1, _STRIP_LAYOUT), assert_trivial=True)


@gluon.jit
def through_activation(
    acc: gl.tensor, tile: Tile, outputs: gl.tuple, spec: Spec, pipeline: Pipeline,
    first_step: gl.tensor, loads: Loads, GROUP: gl.constexpr,
) -> None:
    """The results of `activation_grad.py`. Each further step brings 64 features' gate and up."""
    assignment_of_row, weights, weight_terms, results = outputs
    dtype: gl.constexpr = pipeline.left.dtype
    rows = gl.arange(0, BLOCK, gl.SliceLayout(1, _STRIP_LAYOUT))
    assignments = gl.load(assignment_of_row + tile.first_row + rows, rows < tile.num_rows, other=0)
    pairs, factors = round_strips(acc, tile, dtype, spec)
    weight = gl.load(weights + assignments).to(gl.float32)[:, None]
    terms = gl.zeros_like(factors)
    # Unrolled for each of three groups, it would double the kernel's code and its compile time.
    for step in range(loads.EPILOGUE_STEPS):
        stage = wait_for_step(pipeline, first_step + step)
        blocks = (
            pipeline.left.index(stage * GROUPS + GROUP),
            pipeline.right.index(stage * RIGHT_BLOCKS + GROUP),
        )
        for half in gl.static_range(2):
            first = tile.pid_n * BLOCK_N + step * BLOCK + half * STRIP
            if first < spec.N:
                grads = unpack_pairs(pairs[half], dtype)
                grads = gl.convert_layout(grads, _STRIP_LAYOUT, assert_trivial=True)
                grads = grads.to(gl.float32) * factors[:, None]
                gate, up = load_gate_and_up(blocks, half, spec)
                terms += strip_grads(grads, gate, up, weight, tile, first, results, spec)
        release_step(first_step + step, loads)
        pairs = pairs[2:] + pairs[-2:]
    NUM_PID_N: gl.constexpr = (spec.N + BLOCK_N - 1) // BLOCK_N
    own_terms = weight_terms + assignments.to(gl.int64) * NUM_PID_N + tile.pid_n
    gl.store(own_terms, terms, rows < tile.num_rows)
