"""The W4A4 product. With few tokens, its depth is split among programs to keep every SM loading."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import gemm_config, token_class
from fusedops.gemm.format import RUN
from fusedops.gemm.kernels.products import finish, multiply_quantized, operand
from fusedops.gemm.kernels.widened import multiply_widened
from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.chaining import chain_options
from fusedops.runtime.launch import device_facts, launch, product_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import banded_tile, join_chain

_FINISH_CHANNELS = 512


@triton.jit(do_not_specialize=["num_tokens"])
def w4a4_gemm_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, out: tl.tensor, num_tokens: tl.tensor,
    CHANNELS: tl.constexpr, DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BAND: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    join_chain(CHAINED)
    CHANNEL_TILES: tl.constexpr = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    token_tile, channel_tile = banded_tile(
        tl.program_id(0), tl.cdiv(num_tokens, BLOCK_TOKENS), CHANNEL_TILES, BAND
    )
    tokens = token_tile * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    channels = channel_tile * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    # Rows past the end repeat the first, so that the loop needs no mask. They are never stored.
    x_rows, w_rows = tl.where(tokens < num_tokens, tokens, 0), channels
    if CHANNELS % BLOCK_CHANNELS != 0:
        w_rows = tl.where(channels < CHANNELS, channels, 0)
    split = tl.program_id(1) if SPLITS > 1 else 0
    sums = multiply_quantized(x, x_rows, w, 0, w_rows, split, CHANNELS, DEPTH, GROUP_SIZE, SPLITS)

    tokens, channels = tokens[None, :], channels[:, None]
    if SPLITS == 1:
        finish(sums, x[1], w[1], bias, out, tokens, channels, num_tokens, CHANNELS)
    else:
        targets = out + (tokens.to(tl.int64) * SPLITS + split) * CHANNELS + channels
        tl.store(targets, sums, (tokens < num_tokens) & (channels < CHANNELS))


@triton.jit
def add_splits_kernel(
    partials: tl.tensor, x_scales: tl.tensor, w_scales: tl.tensor, bias: tl.tuple | None,
    y: tl.tensor, CHANNELS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    join_chain(CHAINED)
    token, channels = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    partials += token.to(tl.int64) * (SPLITS * CHANNELS) + channels
    sums = tl.zeros((BLOCK,), partials.dtype.element_ty)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partials + split * CHANNELS, channels < CHANNELS, other=0)
    finish(sums, x_scales, w_scales, bias, y, token, channels, tl.num_programs(0), CHANNELS)


def w4a4_gemm(*args: Any) -> Tensor:
    x, w, (bias, group_size, dtype) = operand(*args[:3]), operand(*args[3:6]), args[6:9]
    (values, x_scales), (codes, w_scales, group_scales) = args[:2], args[3:6]
    num_tokens, channels, depth = x_scales.numel(), codes.shape[0], values.shape[-1]
    y = values.new_empty(*x_scales.shape, channels, dtype=dtype)
    is_float = group_scales.is_floating_point()
    config = gemm_config(token_class(num_tokens), channels, depth, int(is_float), device_facts(y))
    if config.widen:
        multiply_widened(x, w, bias, y, group_size or RUN, config)
        return y
    out, chain = y, chain_options(y, num_tokens)
    if config.splits > 1:
        sums = torch.float32 if is_float else torch.int32
        out = y.new_empty(num_tokens, config.splits, channels, dtype=sums)
    tiles = ceil_div(num_tokens, config.block_tokens) * ceil_div(channels, config.block_channels)
    launch(
        w4a4_gemm_kernel,
        (tiles, config.splits),
        x, w, strided_or_none(bias), out, num_tokens,
        CHANNELS=channels, DEPTH=depth, GROUP_SIZE=group_size or RUN, SPLITS=config.splits,
        BLOCK_TOKENS=config.block_tokens, BLOCK_CHANNELS=config.block_channels,
        BAND=config.band, **product_options(config), **chain,
    )
    if config.splits > 1:
        launch(
            add_splits_kernel,
            (num_tokens, ceil_div(channels, _FINISH_CHANNELS)),
            out, x_scales, w_scales, strided_or_none(bias), y,
            CHANNELS=channels, SPLITS=config.splits, BLOCK=_FINISH_CHANNELS, **chain,
        )
    return y
