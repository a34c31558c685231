"""The decode GEMM's main loop, which dense layers and experts share.

A program owns BLOCK_N rows of the weight and all of K, which its warps split. So there are no
partial sums in global memory. The weights come through a ring of `cp.async` stages, which a kernel
can fill before its PDL wait, and x goes from L2 straight to registers. Weights loaded straight to
registers would not work: ptxas sinks such loads to the end of the loop, and spills.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fusedops.activation.kernels.gating import gated
from fusedops.gemm.decode_configs import NUM_WARPS
from fusedops.gemm.kernels.sm80_decode_step import (
    DENSE,
    FLOAT_SCALES,
    INTEGER_SCALES,
    Spec,
    axis,
    input_words,
    multiply_step,
)
from fusedops.runtime.gluon_names import cp_async, sync_warps

_WARPS = gl.constexpr(NUM_WARPS)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [NUM_WARPS, 1, 1], [1, 16, 8]))
_FRAGMENT = gl.constexpr(gl.BlockedLayout([1, 1, 4], [1, 8, 4], [NUM_WARPS, 1, 1], [2, 1, 0]))
# A thread holds every warp's sums for a token and two neighbouring rows, such as a gate and its up.
_SUMS = gl.constexpr(gl.BlockedLayout([NUM_WARPS, 2, 1], [1, 16, 2], [1, 1, NUM_WARPS], [1, 2, 0]))


class Input(NamedTuple):
    """Activations [M, padded K], with rows that start at multiples of 16 bytes."""

    data: gl.tensor
    row_stride: gl.tensor
    row_scales: gl.tensor | None
    group_scales: gl.tensor | None


class Weight(NamedTuple):
    data: gl.tensor
    expert_stride: gl.tensor
    row_stride: gl.tensor  # a constant, which becomes offsets inside the load instructions
    row_scales: gl.tensor | None
    group_scales: gl.tensor | None


class Tokens(NamedTuple):
    """A tile's `count` rows of x: those from `first` on, or the ones that `table` lists there."""

    first: gl.tensor
    count: gl.tensor
    table: gl.tensor | None


@gluon.jit
def input_rows(tokens: Tokens, offs_m: gl.tensor) -> gl.tensor:
    """Rows past the end repeat the last, so that the loop needs no mask. They are never stored."""
    rows = tokens.first + gl.minimum(offs_m, tokens.count - 1)
    if tokens.table is not None:
        rows = gl.load(tokens.table + rows)
    return rows.to(gl.int64)


@gluon.jit
def weight_rows(pid_n: gl.tensor, offs_n: gl.tensor, spec: Spec) -> gl.tensor:
    """Here too, rows past the end repeat the last."""
    HALVES: gl.constexpr = 2 if spec.HAS_HALVES else 1
    rows = pid_n * (spec.BLOCK_N // HALVES) + offs_n // HALVES
    if spec.N % spec.BLOCK_N != 0:
        rows = gl.minimum(rows, spec.N // HALVES - 1)
    return (rows + offs_n % HALVES * (spec.N // HALVES)).to(gl.int64)


@gluon.jit
def weight_words(w: Weight, expert: gl.tensor, rows: gl.tensor) -> gl.tensor:
    starts = w.data + gl.cast(expert, gl.int64) * w.expert_stride + rows * w.row_stride
    return starts.to(gl.pointer_type(gl.int32))


@gluon.jit
def prefetch_weights(w: Weight, pid_n: gl.tensor, LINES: gl.constexpr, spec: Spec) -> None:
    """Start moving each row's first cache lines into L2, which is safe before the PDL wait."""
    if LINES > 0:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 2, 16], [1, _WARPS, 1], [2, 1, 0])
        rows = weight_rows(pid_n, axis(spec.BLOCK_N, 1, LAYOUT), spec)
        lines = weight_words(w, 0, rows) + 32 * axis(LINES, 2, LAYOUT)
        gl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [lines], gl.int32, is_pure=False, pack=1
        )


@gluon.constexpr_function
def ring_layout(rows: int, words: int) -> gl.SwizzledSharedLayout | gl.SharedLinearLayout:
    """Neighbouring rows start in opposite halves of the banks, so no 16-byte access conflicts."""
    if words == 32:
        return gl.SwizzledSharedLayout(16, 1, 2, [2, 1, 0])
    bases = [[0, 0, 1 << bit] for bit in range(4)] + [[1, 0, 0], [1, 1, 0], [2, 0, 0], [4, 0, 0]]
    bases += [[0, 1 << bit, 0] for bit in range(1, rows.bit_length() - 1)]
    return gl.SharedLinearLayout(bases)


@gluon.jit
def k_block_mask(step: gl.tensor, like: gl.tensor, spec: Spec) -> gl.tensor:
    """Which warps have a K block in this step. The others multiply zeros."""
    LAYOUT: gl.constexpr = like.type.layout
    k_blocks = step * _WARPS + axis(_WARPS, 0, LAYOUT)
    return (k_blocks < spec.K_BLOCKS) | (spec.K_BLOCKS % _WARPS == 0)


@gluon.jit
def fill_stage(ring: gl.tuple, stage: gl.tensor, step: gl.tensor, spec: Spec) -> None:
    codes, code_ptrs = ring[0], ring[1]
    mask = k_block_mask(step, code_ptrs, spec)
    cp_async(codes.index(stage), code_ptrs + step * (_WARPS * code_ptrs.shape[2]), mask)
    IN_STEP: gl.constexpr = _WARPS // 2 if spec.FORMAT == INTEGER_SCALES else _WARPS
    for word in gl.static_range(spec.SCALE_WORDS):
        scales, scale_ptrs = ring[2], ring[3]
        offset = (gl.cast(step, gl.int64) * (IN_STEP * spec.SCALE_WORDS) + word) * spec.N
        mask = k_block_mask(step, scale_ptrs, spec)
        cp_async(scales.index(stage * spec.SCALE_WORDS + word), scale_ptrs + offset, mask)


@gluon.jit
def start_ring(w: Weight, expert: gl.tensor, pid_n: gl.tensor, spec: Spec) -> gl.tuple:
    """Start loading every stage. Returns the codes' buffers and pointers, and then the scales'."""
    WORDS: gl.constexpr = 32 if spec.FORMAT == DENSE else 16  # in a K block
    COPY: gl.constexpr = gl.BlockedLayout(  # a warp copies 512 neighbouring bytes
        [1, 1, 4], [128 // WORDS, 1, WORDS // 4], [WORDS // 16, 128 // WORDS, 1], [2, 0, 1]
    )
    rows = weight_rows(pid_n, axis(spec.BLOCK_N, 1, COPY), spec)
    words = axis(_WARPS, 0, COPY) * WORDS + axis(WORDS, 2, COPY)
    codes = gl.allocate_shared_memory(
        gl.int32, [spec.STAGES, _WARPS, spec.BLOCK_N, WORDS], ring_layout(spec.BLOCK_N, WORDS)
    )
    ring: gl.tuple = (codes, weight_words(w, expert, rows) + words)
    if w.group_scales is not None:
        SCALES: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 32, 1], [_WARPS, 1, 1], [1, 0, 2])
        # A word of integer scales serves two K blocks.
        SHARERS: gl.constexpr = 2 if spec.FORMAT == INTEGER_SCALES else 1
        first = gl.cast(expert, gl.int64) * ((spec.K_BLOCKS + SHARERS - 1) // SHARERS)
        groups = (first + axis(_WARPS, 0, SCALES) // SHARERS) * spec.SCALE_WORDS
        offsets = groups * spec.N + weight_rows(pid_n, axis(spec.BLOCK_N, 1, SCALES), spec)
        scales = gl.allocate_shared_memory(
            gl.int32, [spec.STAGES * spec.SCALE_WORDS, _WARPS, spec.BLOCK_N, 1],
            gl.SwizzledSharedLayout(1, 1, 1, [1, 0, 2]),
        )
        ring += (scales, w.group_scales.to(gl.pointer_type(gl.int32)) + offsets)
    for stage in gl.static_range(spec.STAGES):
        fill_stage(ring, stage, stage, spec)
        async_copy.commit_group()
    return ring


@gluon.jit
def load_input(pointers: gl.tuple, step: gl.tensor, DTYPE: gl.constexpr, spec: Spec) -> gl.tuple:
    """A step's tiles of x, and its groups' scales if it has any."""
    WORDS: gl.constexpr = 32 if spec.FORMAT == DENSE else 16  # in a tile
    TILES: gl.constexpr = 1 if spec.FORMAT == DENSE else DTYPE.primitive_bitwidth // 4
    k_blocks = pointers[0] + step * (_WARPS * TILES * WORDS)
    tiles: gl.tuple = ()
    for tile in gl.static_range(TILES):
        words = input_words(axis(WORDS, 2, _FRAGMENT), tile, DTYPE, spec)
        tiles += (gl.load(k_blocks + words, k_block_mask(step, k_blocks, spec), other=0),)
    scales: gl.tuple = ()
    if len(pointers) > 1:
        GROUPS: gl.constexpr = 128 // spec.GROUP_SIZE
        for group in gl.static_range(GROUPS):
            groups = pointers[1] + (step * (_WARPS * GROUPS) + group)
            scales += (gl.load(groups, k_block_mask(step, groups, spec), other=0.0),)
    return tiles, scales


@gluon.jit
def accumulate(ring: gl.tuple, x: Input, tokens: Tokens, spec: Spec) -> gl.tensor:
    """Each warp's sums [warps, BLOCK_N, BLOCK_M], before the row scales."""
    DTYPE: gl.constexpr = x.data.dtype.element_ty
    STEPS: gl.constexpr = (spec.K_BLOCKS + _WARPS - 1) // _WARPS
    X_WORDS: gl.constexpr = 32 if spec.FORMAT == DENSE else 4 * DTYPE.primitive_bitwidth
    # x loads two steps ahead where there are registers for it.
    ROOM: gl.constexpr = 256 if spec.FORMAT == DENSE else 512
    HAS_ROOM: gl.constexpr = spec.SCALE_WORDS <= 1 and spec.BLOCK_M * X_WORDS <= ROOM
    AHEAD: gl.constexpr = 2 if HAS_ROOM and STEPS % 2 == 0 else 1

    starts = x.data + input_rows(tokens, axis(spec.BLOCK_M, 1, _FRAGMENT)) * x.row_stride
    starts = starts.to(gl.pointer_type(gl.int32))
    x_ptrs: gl.tuple = (starts + axis(_WARPS, 0, _FRAGMENT) * X_WORDS,)
    if x.group_scales is not None:
        rows = input_rows(tokens, axis(spec.BLOCK_M, 2, _MMA))
        k_blocks = rows * spec.K_BLOCKS + axis(_WARPS, 0, _MMA)
        x_ptrs += (x.group_scales + k_blocks * (128 // spec.GROUP_SIZE),)
    inputs: gl.tuple = ()
    for early in gl.static_range(AHEAD):
        inputs += (load_input(x_ptrs, early, DTYPE, spec),)

    IS_INTEGER: gl.constexpr = spec.FORMAT == INTEGER_SCALES and gl.int8 == DTYPE
    ACC: gl.constexpr = gl.int32 if IS_INTEGER else gl.float32
    acc = gl.zeros([_WARPS, spec.BLOCK_N, spec.BLOCK_M], ACC, _MMA)
    # This is STEPS, in a form that ptxas can't unroll. It would load x so far ahead that it spills.
    steps = gl.minimum(tokens.count * STEPS, STEPS) if STEPS > AHEAD else STEPS
    for first in range(0, steps, AHEAD):
        for offset in gl.static_range(AHEAD):
            step = first + offset
            stage = step % spec.STAGES
            async_copy.wait_group(spec.STAGES - 1)
            sync_warps()  # a warp reads what the others copied
            words = ring[0].index(stage).load(_FRAGMENT)
            scales: gl.tuple = ()
            for word in gl.static_range(spec.SCALE_WORDS):
                scales += (ring[2].index(stage * spec.SCALE_WORDS + word).load(_FRAGMENT),)
            if spec.STAGES < STEPS:
                sync_warps()  # all have read the stage that is refilled
                if step + spec.STAGES < STEPS:
                    fill_stage(ring, stage, step + spec.STAGES, spec)
            async_copy.commit_group()
            acc = multiply_step(acc, words, scales, inputs[0][0], inputs[0][1], DTYPE, spec)
            later = gl.minimum(step + AHEAD, STEPS - 1)
            inputs = inputs[1:] + (load_input(x_ptrs, later, DTYPE, spec),)
    async_copy.wait_group(0)
    return acc


@gluon.jit
def finish_tile(
    ring: gl.tuple, x: Input, tokens: Tokens, w: Weight, expert: gl.tensor, pid_n: gl.tensor,
    bias: gl.tuple | None, y: gl.tensor, ACTIVATION: gl.constexpr, spec: Spec,
) -> None:
    """Run the main loop, and store the rows of y from `tokens.first` on. Call it after the wait.

    `bias` is a pointer and its strides along the experts and N. With an ACTIVATION, the tile's rows
    are gate and up in turn, and y is half as wide.
    """
    LAYOUT: gl.constexpr = gl.SliceLayout(0, _SUMS)
    offs_n = gl.arange(0, spec.BLOCK_N, gl.SliceLayout(1, LAYOUT))[:, None]
    offs_m = gl.arange(0, spec.BLOCK_M, gl.SliceLayout(0, LAYOUT))[None, :]
    rows, expert = weight_rows(pid_n, offs_n, spec), gl.cast(expert, gl.int64)
    # These come first, so that the loop hides their latency.
    if w.row_scales is not None:
        w_scales = gl.load(w.row_scales + expert * spec.N + rows)
    if x.row_scales is not None:
        x_scales = gl.load(x.row_scales + input_rows(tokens, offs_m))

    acc = gl.convert_layout(accumulate(ring, x, tokens, spec), _SUMS)
    result = gl.sum(acc, 0).to(gl.float32)  # [BLOCK_N, BLOCK_M]
    if spec.FORMAT == FLOAT_SCALES and x.data.dtype.element_ty == gl.int8:
        result *= 0.0625  # its codes were 16 times their values
    if w.row_scales is not None:
        result *= w_scales
    if x.row_scales is not None:
        result *= x_scales
    if bias is not None:
        result += gl.load(bias[0] + expert * bias[1] + rows * bias[2]).to(gl.float32)

    result = gl.permute(result, (1, 0)).to(y.dtype.element_ty)
    WIDTH: gl.constexpr = spec.N // 2 if ACTIVATION is not None else spec.N
    if ACTIVATION is not None:
        # Rounded first, as the GEMM's own output would be.
        gate, up = gl.split(gl.reshape(result.to(gl.float32), (spec.BLOCK_M, spec.BLOCK_N // 2, 2)))
        result = gated(gate, up, ACTIVATION)[0].to(y.dtype.element_ty)
    COLUMNS: gl.constexpr = result.shape[1]
    own = gl.arange(0, spec.BLOCK_M, gl.SliceLayout(1, result.type.layout))[:, None]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, result.type.layout))[None, :]
    columns += pid_n * COLUMNS
    targets = y + (tokens.first + own).to(gl.int64) * WIDTH + columns
    gl.store(targets, result, (own < tokens.count) & (columns < WIDTH))
