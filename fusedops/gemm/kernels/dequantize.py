"""The straight-through backward: the weight is widened into scratch, for one cuBLAS product."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.format import RUN
from fusedops.gemm.kernels.products import split_words
from fusedops.gemm.kernels.rounding import hadamard
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div

_BLOCK_CHANNELS = 32


@triton.jit
def load_codes(codes: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """fp32 [channels, 4, 32], of the run that the grid's second axis names."""
    words = (channels * tl.num_programs(1) + tl.program_id(1)) * 16 + tl.arange(0, 16)[None, :]
    pairs = split_words(tl.load(codes + words, channels < CHANNELS, other=0))
    halves = tl.permute(tl.join(pairs & 15, (pairs >> 4) & 15), (0, 2, 1))
    return tl.reshape(halves - 8, (channels.shape[0], 4, 32)).to(tl.float32)


@triton.jit
def load_group_scales(
    group_scales: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """fp32 [channels, 4], for `load_codes`."""
    is_channel, run = channels < CHANNELS, tl.program_id(1)
    spans = 4 * run + tl.arange(0, 4)[None, :]  # of 32 features
    if group_scales.dtype.element_ty == tl.float32:
        groups = spans // (GROUP_SIZE // 32)
        scales = tl.load(group_scales + groups * CHANNELS + channels, is_channel, other=0.0)
    else:
        words = tl.load(group_scales + run // 2 * CHANNELS + channels, is_channel, other=0)
        if GROUP_SIZE == 32:
            scales = (((words >> (spans % 8 * 4)) & 15) + 1).to(tl.float32)
        else:
            scales = ((words >> (spans % 8 // 2 * 8)) & 255).to(tl.float32)
    return scales


@triton.jit
def dequantize_kernel(
    codes: tl.tensor, row_scales: tl.tensor, group_scales: tl.tensor, smoothing: tl.tensor,
    matrix: tl.tensor, CHANNELS: tl.constexpr, FEATURES: tl.constexpr, GROUP_SIZE: tl.constexpr,
    ROTATION: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    channels = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    is_channel, run = channels < CHANNELS, tl.program_id(1)
    values = load_codes(codes, channels, CHANNELS)
    values *= load_group_scales(group_scales, channels, CHANNELS, GROUP_SIZE)[:, :, None]
    values = hadamard(tl.reshape(values, (BLOCK, 128)), ROTATION)
    values *= tl.load(row_scales + channels, is_channel, other=0.0) * NORM
    features = run * 128 + tl.arange(0, 128)[None, :]
    if smoothing is not None:
        values *= tl.load(smoothing + features, features < FEATURES, other=0.0)
    tl.store(matrix + channels * FEATURES + features, values, is_channel & (features < FEATURES))


def w4a4_input_grad(
    grad_y: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    group_scales: Tensor,
    smoothing: Tensor | None,
    group_size: int | None,
    rotation: int,
    features: int,
) -> Tensor:
    matrix = grad_y.new_empty(len(weight), features)
    launch(
        dequantize_kernel,
        (ceil_div(len(weight), _BLOCK_CHANNELS), ceil_div(features, RUN)),
        weight, row_scales, group_scales, smoothing, matrix,
        CHANNELS=len(weight), FEATURES=features, GROUP_SIZE=group_size or RUN, ROTATION=rotation,
        NORM=rotation**-0.5, BLOCK=_BLOCK_CHANNELS,
    )
    return grad_y @ matrix
