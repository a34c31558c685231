"""The W4A4 product with its weights widened first, into scratch.

With many tokens, each weight is then unpacked once, and not once for every tile of tokens.

In fp8 the codes are exact only without integer scales: e4m3 has four significant bits, and a code
times its multiplier up to seven. With float scales they are, and a group's sum arrives as a float.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import GemmConfig
from fusedops.gemm.format import RUN
from fusedops.gemm.kernels.dequantize import load_codes, load_group_scales
from fusedops.gemm.kernels.products import finish
from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.launch import launch, product_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import banded_tile

_WIDEN_CHANNELS = 64


@triton.jit
def widen_kernel(
    codes: tl.tensor, group_scales: tl.tensor, wide: tl.tensor,
    CHANNELS: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    channels = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    values = load_codes(codes, channels, CHANNELS)
    if group_scales.dtype.element_ty == tl.int32:
        values *= load_group_scales(group_scales, channels, CHANNELS, GROUP_SIZE)[:, :, None]
    starts = (channels * tl.num_programs(1) + tl.program_id(1)) * 128
    values = tl.reshape(values, (BLOCK, 128)).to(wide.dtype.element_ty)
    tl.store(wide + starts + tl.arange(0, 128)[None, :], values, channels < CHANNELS)


@triton.jit(do_not_specialize=["num_tokens"])
def w4a4_widened_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, y: tl.tensor, num_tokens: tl.tensor,
    CHANNELS: tl.constexpr, DEPTH: tl.constexpr, STEP: tl.constexpr, BAND: tl.constexpr,
    TMA: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """A step is a group, if the scales are floats."""
    CHANNEL_TILES: tl.constexpr = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    token_tiles = tl.cdiv(num_tokens, BLOCK_TOKENS)
    token_tile, channel_tile = banded_tile(tl.program_id(0), token_tiles, CHANNEL_TILES, BAND)
    tokens = token_tile * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    channels = channel_tile * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    # Rows past the end repeat the first, so that the loop needs no mask. They are never stored.
    x_rows = tl.where(tokens < num_tokens, tokens, 0).to(tl.int64)
    w_rows = channels
    if CHANNELS % BLOCK_CHANNELS != 0:
        w_rows = tl.where(channels < CHANNELS, channels, 0)
    if TMA:
        x_tiles = tl.make_tensor_descriptor(
            x[0], [num_tokens, DEPTH], [DEPTH, 1], [BLOCK_TOKENS, STEP]
        )
        w_tiles = tl.make_tensor_descriptor(
            w[0], [CHANNELS, DEPTH], [DEPTH, 1], [BLOCK_CHANNELS, STEP]
        )

    IS_FLOAT: tl.constexpr = w[2].dtype.element_ty == tl.float32
    IS_FP8: tl.constexpr = w[0].dtype.element_ty != tl.int8
    sums = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32 if IS_FLOAT else tl.int32)
    for depth in range(0, DEPTH, STEP):
        if TMA:
            inputs = x_tiles.load([token_tile * BLOCK_TOKENS, depth])
            weights = w_tiles.load([channel_tile * BLOCK_CHANNELS, depth])
        else:
            steps = depth + tl.arange(0, STEP)[None, :]
            inputs = tl.load(x[0] + x_rows * DEPTH + steps)
            weights = tl.load(w[0] + w_rows[:, None].to(tl.int64) * DEPTH + steps)
        if IS_FLOAT:
            group = tl.dot(inputs, tl.trans(weights), out_dtype=tl.float32 if IS_FP8 else tl.int32)
            scaled = group.to(tl.float32)
            if len(x) == 3:
                scaled *= tl.load(x[2] + x_rows * (DEPTH // STEP) + depth // STEP)
            sums += scaled * tl.load(w[2] + depth // STEP * CHANNELS + w_rows)[None, :]
        else:
            sums = tl.dot(inputs, tl.trans(weights), sums, out_dtype=tl.int32)
    finish(sums, x[1], w[1], bias, y, tokens, channels[None, :], num_tokens, CHANNELS)


def multiply_widened(
    x: tuple[Any, ...], w: tuple[Any, ...], bias: Tensor | None, y: Tensor, group_size: int,
    config: GemmConfig,
) -> None:
    (codes, row_scales, group_scales), num_tokens, depth = w, x[1].numel(), x[0].shape[-1]
    channels = len(codes)
    # Only 4-bit activations have float groups, and only they are exact in fp8.
    dtype = torch.float8_e4m3fn if config.widen == "fp8" and len(x) == 3 else torch.int8
    wide = codes.new_empty(channels, depth, dtype=dtype)
    launch(
        widen_kernel, (ceil_div(channels, _WIDEN_CHANNELS), depth // RUN),
        codes, group_scales, wide, CHANNELS=channels, GROUP_SIZE=group_size, BLOCK=_WIDEN_CHANNELS,
    )
    launch(
        w4a4_widened_kernel,
        (ceil_div(num_tokens, config.block_tokens) * ceil_div(channels, config.block_channels),),
        (x[0].to(dtype), *x[1:]), (wide, row_scales, group_scales), strided_or_none(bias), y,
        num_tokens, CHANNELS=channels, DEPTH=depth,
        STEP=group_size if group_scales.is_floating_point() else RUN, BAND=config.band,
        TMA=config.tma, BLOCK_TOKENS=config.block_tokens, BLOCK_CHANNELS=config.block_channels,
        **product_options(config),
    )
