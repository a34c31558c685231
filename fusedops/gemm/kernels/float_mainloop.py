"""The main loops that accumulate in fp32: weight-only for every format, FP8, and NVFP4.

The weights are the left operand, which wgmma takes straight from registers and of which sm_100
wants 128 rows, so the accumulator is [BLOCK_N, BLOCK_M].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.gemm.formats import base
from fusedops.gemm.kernels.decoding import (
    NVFP4,
    NVFP4_HALVINGS,
    decode_tile,
    decodes_scaled,
    is_int4,
    load_group_scale,
    scale_pointers,
    tile_features,
    words_in_k_block,
)

WEIGHT_ONLY = tl.constexpr(base.WEIGHT_ONLY)
_FP8_MMA = tl.constexpr(base.FP8_MMA)
_FP4_MMA = tl.constexpr(base.FP4_MMA)


class Input(NamedTuple):
    """Pointers to floats [M, K], or to quantized activations, whose data is in words."""

    data: tl.tensor
    row_stride: tl.tensor
    row_scales: tl.tensor | None
    group_scales: tl.tensor  # or None


class Weight(NamedTuple):
    data: tl.tensor
    row_scales: tl.tensor
    group_scales: tl.tensor  # or None
    order: tl.tensor | None


@triton.jit
def load_floats(
    x_ptrs: tl.tensor, order: tl.tensor | None, k_block: tl.tensor, TILE: tl.constexpr,
    FORMAT: tl.constexpr, TILE_K: tl.constexpr, FEATURES: tl.constexpr,
) -> tl.tensor:
    """The activations [BLOCK_M, TILE_K] that meet a decoded tile's columns."""
    columns = tl.arange(0, TILE_K)
    if FORMAT == NVFP4:
        pairs = 8 * tl.arange(0, TILE_K // 2)[:, None] + tl.arange(0, 2)[None, :]
        features = 128 * k_block + 2 * TILE + tl.reshape(pairs, (TILE_K,))
        features = tl.max_contiguous(tl.multiple_of(features, 2), 2)
    else:
        features = 128 * k_block + TILE * TILE_K + columns
    if order is not None:
        features = tl.load(order + features)
        x_tile = tl.load(x_ptrs + features[None, :], (features >= 0)[None, :], other=0.0)
    elif FEATURES % 128 != 0 and not is_int4(FORMAT):  # whose rotated input is padded
        x_tile = tl.load(x_ptrs + features[None, :], (features < FEATURES)[None, :], other=0.0)
    else:
        x_tile = tl.load(x_ptrs + features[None, :])
    return x_tile


@triton.jit
def decoding_step(
    acc: tl.tensor, x: Input, offs_m: tl.tensor, w: Weight, expert: tl.tensor, offs_n: tl.tensor,
    k_block: tl.tensor, spec: tl.tuple,
) -> tl.tensor:
    """Accumulate a K block on the 16-bit tensor cores.

    Quantized activations are decoded as the weights are. That is the fallback for the FP8 and FP4
    instructions, since every product is exact in both.
    """
    FORMAT: tl.constexpr = spec.FORMAT
    GROUP_SIZE: tl.constexpr = spec.GROUP_SIZE
    TILE_K: tl.constexpr = tile_features(FORMAT, GROUP_SIZE)
    WORDS: tl.constexpr = words_in_k_block(FORMAT)
    DTYPE: tl.constexpr = tl.float16 if x.data.dtype.element_ty == tl.float16 else tl.bfloat16
    SCALES_AFTER: tl.constexpr = w.group_scales is not None and not decodes_scaled(FORMAT)

    x_ptrs = x.data + offs_m[:, None].to(tl.int64) * x.row_stride
    ROW_WORDS: tl.constexpr = spec.K // 128 * WORDS
    code_ptrs = w.data + k_block * WORDS + (expert * spec.N + offs_n[:, None]) * ROW_WORDS
    w_scale_ptrs, x_scale_ptrs, order = None, None, None
    if w.group_scales is not None:
        w_scale_ptrs = scale_pointers(
            w.group_scales, expert, offs_n[:, None], k_block, FORMAT, GROUP_SIZE, spec.N, spec.K
        )
    if x.group_scales is not None and FORMAT == NVFP4:
        x_scale_ptrs = scale_pointers(
            x.group_scales, 0, offs_m[:, None], k_block, FORMAT, GROUP_SIZE, 0, spec.K
        )
    if w.order is not None:
        order = w.order + expert * spec.K

    GROUPS: tl.constexpr = 128 // GROUP_SIZE if SCALES_AFTER else 1
    TILES: tl.constexpr = 128 // GROUPS // TILE_K  # in a group
    for group in tl.static_range(GROUPS):
        group_acc = tl.zeros(acc.shape, tl.float32) if SCALES_AFTER else acc
        for tile in tl.static_range(group * TILES, (group + 1) * TILES):
            w_tile = decode_tile(code_ptrs, w_scale_ptrs, tile, DTYPE, spec)  # [BLOCK_N, TILE_K]
            if spec.LOOP == WEIGHT_ONLY:
                x_tile = load_floats(x_ptrs, order, k_block, tile, FORMAT, TILE_K, spec.FEATURES)
            else:
                x_tile = decode_tile(x_ptrs + k_block * WORDS, x_scale_ptrs, tile, DTYPE, spec)
            group_acc = tl.dot(
                w_tile.to(x_tile.dtype), tl.trans(x_tile), group_acc, input_precision="ieee"
            )
        if SCALES_AFTER:
            if x.group_scales is not None:
                group_acc *= load_input_scales(x, offs_m, k_block * GROUPS + group, spec)
            w_scales = load_group_scale(w_scale_ptrs, k_block, group, FORMAT, GROUP_SIZE, spec.N)
            acc = tl.fma(group_acc, w_scales, acc)
        else:
            acc = group_acc
    return acc


@triton.jit
def load_input_scales(x: Input, offs_m: tl.tensor, group: tl.tensor, spec: tl.tuple) -> tl.tensor:
    """The scales [1, BLOCK_M] of one group of FP8 activations."""
    rows = x.group_scales + offs_m[None, :].to(tl.int64) * (spec.K // spec.GROUP_SIZE)
    return tl.load(rows + group)


@triton.jit
def fp8_step(
    acc: tl.tensor, x: Input, offs_m: tl.tensor, w: Weight, expert: tl.tensor, offs_n: tl.tensor,
    k_block: tl.tensor, spec: tl.tuple,
) -> tl.tensor:
    """Accumulate a K block on the FP8 tensor cores.

    Their own accumulator keeps only about 14 bits, so each group starts from zero, and the CUDA
    cores add its result in fp32.
    """
    GROUP_SIZE: tl.constexpr = spec.GROUP_SIZE
    E4M3: tl.constexpr = tl.pointer_type(tl.float8e4nv)
    offs_k = 128 * k_block + tl.arange(0, GROUP_SIZE)[None, :]
    x_ptrs = x.data.to(E4M3) + offs_m[:, None].to(tl.int64) * spec.K + offs_k
    w_ptrs = w.data.to(E4M3) + (expert * spec.N + offs_n[:, None]) * spec.K + offs_k
    for part in tl.static_range(128 // GROUP_SIZE):
        w_tile, x_tile = tl.load(w_ptrs + part * GROUP_SIZE), tl.load(x_ptrs + part * GROUP_SIZE)
        group_acc = tl.dot(w_tile, tl.trans(x_tile))
        if w.group_scales is None:
            # Triton would fold a plain sum back into the dot's accumulator.
            acc = tl.fma(group_acc, tl.full((1, 1), 1.0, tl.float32), acc)
        else:
            group = k_block * (128 // GROUP_SIZE) + part
            w_scales = w.group_scales + (expert * (spec.K // GROUP_SIZE) + group) * spec.N
            group_acc *= load_input_scales(x, offs_m, group, spec)
            acc = tl.fma(group_acc, tl.load(w_scales + offs_n[:, None]), acc)
    return acc


@triton.jit
def fp4_step(
    acc: tl.tensor, x: Input, offs_m: tl.tensor, w: Weight, expert: tl.tensor, offs_n: tl.tensor,
    k_block: tl.tensor, spec: tl.tuple,
) -> tl.tensor:
    """Accumulate BLOCK_K features on the block-scaled FP4 tensor cores."""
    BYTES: tl.constexpr = tl.pointer_type(tl.uint8)
    E4M3: tl.constexpr = tl.pointer_type(tl.float8e4nv)
    x_rows, w_rows = offs_m[:, None].to(tl.int64), expert * spec.N + offs_n[:, None]
    pairs = 64 * k_block + tl.arange(0, spec.BLOCK_K // 2)[None, :]
    groups = 8 * k_block + tl.arange(0, spec.BLOCK_K // 16)[None, :]
    w_tile = tl.load(w.data.to(BYTES) + w_rows * (spec.K // 2) + pairs)  # [BLOCK_N, BLOCK_K / 2]
    x_tile = tl.load(x.data.to(BYTES) + x_rows * (spec.K // 2) + pairs)  # [BLOCK_M, BLOCK_K / 2]
    w_scales = tl.load(w.group_scales.to(E4M3) + w_rows * (spec.K // 16) + groups)
    x_scales = tl.load(x.group_scales.to(E4M3) + x_rows * (spec.K // 16) + groups)
    return tl.dot_scaled(w_tile, w_scales, "e2m1", tl.trans(x_tile), x_scales, "e2m1", acc)


@triton.jit
def float_mainloop(
    x: Input, offs_m: tl.tensor, w: Weight, expert: tl.tensor, offs_n: tl.tensor, split: tl.tensor,
    spec: tl.tuple, SPLIT_K: tl.constexpr,
) -> tl.tensor:
    """One split's [BLOCK_N, BLOCK_M] accumulator, before the row scales.

    Dense and grouped GEMMs share it, and `spec` is either's `Spec`. Every row in `offs_m` and
    `offs_n` must exist.
    """
    SPLIT_K_BLOCKS: tl.constexpr = spec.K // 128 // SPLIT_K
    STEP_K_BLOCKS: tl.constexpr = spec.BLOCK_K // 128
    expert = tl.cast(expert, tl.int64)
    acc = tl.zeros((offs_n.shape[0], offs_m.shape[0]), tl.float32)
    # Without `num_stages` here, Triton wouldn't prefetch the scales that multiply after a dot.
    for step in tl.range(0, SPLIT_K_BLOCKS // STEP_K_BLOCKS, num_stages=spec.STAGES):
        first = split * SPLIT_K_BLOCKS + step * STEP_K_BLOCKS
        if spec.LOOP == _FP4_MMA:
            acc = fp4_step(acc, x, offs_m, w, expert, offs_n, first, spec)
        else:
            for k_block in tl.static_range(STEP_K_BLOCKS):
                if spec.LOOP == _FP8_MMA:
                    acc = fp8_step(acc, x, offs_m, w, expert, offs_n, first + k_block, spec)
                else:
                    acc = decoding_step(acc, x, offs_m, w, expert, offs_n, first + k_block, spec)
    if spec.FORMAT == NVFP4 and spec.LOOP != _FP4_MMA:
        acc *= 2.0 ** (NVFP4_HALVINGS if spec.LOOP == WEIGHT_ONLY else 2 * NVFP4_HALVINGS)
    return acc
