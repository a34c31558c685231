"""The W4A4 product. Its main loop is integers alone; floats first appear in the epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import gemm_config, token_class
from fusedops.gemm.format import RUN
from fusedops.gemm.kernels.unpack import multiply_int4
from fusedops.runtime.launch import device_facts, launch, strided_or_none
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import banded_tile, load_vector

_BAND = tl.constexpr(8)


@triton.jit(do_not_specialize=["num_tokens"])
def w4a4_gemm_kernel(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, multipliers: tl.tensor,
    w_scales: tl.tensor, bias: tl.tuple | None, y: tl.tensor, num_tokens: tl.tensor,
    CHANNELS: tl.constexpr, DEPTH: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:
    CHANNEL_TILES: tl.constexpr = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    token_tile, channel_tile = banded_tile(tl.cdiv(num_tokens, BLOCK_TOKENS), CHANNEL_TILES, _BAND)
    tokens = token_tile * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    channels = channel_tile * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    is_token = tokens < num_tokens
    is_channel = channels < CHANNELS
    # Rows past the end repeat the first, so that the loop needs no mask. They are never stored.
    inputs = x + tl.where(is_token, tokens, 0).to(tl.int64) * DEPTH
    rows = channels if CHANNELS % BLOCK_CHANNELS == 0 else tl.where(is_channel, channels, 0)
    words = codes + rows.to(tl.int64) * (DEPTH // 8)
    sums = multiply_int4(words, multipliers + rows, inputs, CHANNELS, DEPTH, GROUP_SIZE)

    result = sums.to(tl.float32) * tl.load(w_scales + channels, is_channel, other=0.0)[:, None]
    result *= tl.load(x_scales + tokens, is_token, other=0.0)[None, :]
    if bias is not None:
        result += load_vector(bias, channels, is_channel)[:, None]
    targets = y + tokens[None, :].to(tl.int64) * CHANNELS + channels[:, None]
    tl.store(targets, result, is_channel[:, None] & is_token[None, :])


def w4a4_gemm(
    x_values: Tensor,
    x_scales: Tensor,
    codes: Tensor,
    multipliers: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    group_size: int | None,
    dtype: torch.dtype,
) -> Tensor:
    num_tokens, channels, depth = x_scales.numel(), codes.shape[0], x_values.shape[-1]
    y = x_values.new_empty(*x_scales.shape, channels, dtype=dtype)
    config = gemm_config(token_class(num_tokens), channels, depth, device_facts(y))
    launch(
        w4a4_gemm_kernel,
        (ceil_div(num_tokens, config.block_tokens) * ceil_div(channels, config.block_channels),),
        x_values, x_scales, codes, multipliers, w_scales, strided_or_none(bias), y, num_tokens,
        CHANNELS=channels, DEPTH=depth, GROUP_SIZE=group_size or RUN,
        BLOCK_TOKENS=config.block_tokens, BLOCK_CHANNELS=config.block_channels,
        num_warps=config.num_warps, num_stages=config.num_stages,
    )
    return y
