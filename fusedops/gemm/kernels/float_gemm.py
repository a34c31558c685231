"""The weight-only, FP8 and NVFP4 GEMMs, y [M, N] = x [M, K] @ w [N, K].T.

At small M, split-K keeps every SM loading.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.float_configs import FloatConfig, float_config_for, quantized_loop
from fusedops.gemm.formats.base import INT8_MMA, WEIGHT_ONLY, PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import quant_params
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.kernels.dequantize import dequantize
from fusedops.gemm.kernels.epilogue import finish_tile
from fusedops.gemm.kernels.float_mainloop import Input, Weight, float_mainloop
from fusedops.gemm.kernels.quantize_integers import quantize_activation
from fusedops.runtime.arguments import as_matrix, constants, strided_or_none
from fusedops.runtime.counters import zeroed_counters
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.pdl import lines_to_prefetch, pdl_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import pdl_wait, prefetch_rows, swizzle_tile


class Spec(NamedTuple):
    """The compile-time constants. Never assign it in a kernel: that makes tensors of them."""

    N: tl.constexpr
    K: tl.constexpr  # padded
    FEATURES: tl.constexpr  # K, as x has it
    FORMAT: tl.constexpr
    GROUP_SIZE: tl.constexpr
    LOOP: tl.constexpr
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    GROUP_M: tl.constexpr
    STAGES: tl.constexpr
    USE_PTX: tl.constexpr


@triton.jit(do_not_specialize=["M"])
def float_gemm_kernel(
    x: Input, w: Weight, bias: tl.tuple | None, y: tl.tensor, M: tl.tensor,
    partials: tl.tensor | None, counters: tl.tensor | None, spec: Spec,
    ROW_WORDS: tl.constexpr, SPLIT_K: tl.constexpr, PREFETCH_LINES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`partials` is [M, SPLIT_K, N]."""
    NUM_PID_N: tl.constexpr = (spec.N + spec.BLOCK_N - 1) // spec.BLOCK_N
    pid_m, pid_n = swizzle_tile(tl.program_id(0), tl.cdiv(M, spec.BLOCK_M), NUM_PID_N, spec.GROUP_M)
    offs_m = pid_m * spec.BLOCK_M + tl.arange(0, spec.BLOCK_M)
    offs_n = pid_n * spec.BLOCK_N + tl.arange(0, spec.BLOCK_N)
    # Rows past the end repeat the first, so that the loop needs no mask. They are never stored.
    x_rows, w_rows = tl.where(offs_m < M, offs_m, 0), offs_n
    if spec.N % spec.BLOCK_N != 0:
        w_rows = tl.where(offs_n < spec.N, offs_n, 0)
    split = tl.program_id(1) if SPLIT_K > 1 else 0

    first_words = w_rows.to(tl.int64) * ROW_WORDS + split * (ROW_WORDS // SPLIT_K)
    prefetch_rows(w.data + first_words, PREFETCH_LINES)
    pdl_wait(USE_PDL)
    acc = float_mainloop(x, x_rows, w, 0, w_rows, split, spec, SPLIT_K)  # [BLOCK_N, BLOCK_M]
    finish_tile(
        acc, x.row_scales, w.row_scales, bias, y, offs_m, offs_n, M, partials, counters, spec.N,
        SPLIT_K,
    )


def weight_only_linear(x: Tensor, w: PackedWeight, bias: Tensor | None) -> Tensor:
    y, m = x.new_empty(*x.shape[:-1], w.shape[0]), x.shape[:-1].numel()
    config = float_config_for(m, w, WEIGHT_ONLY, 8 * x.itemsize, device_facts(x))
    return _launch(weight_only_input(x, w), w, bias, y, WEIGHT_ONLY, config)


def dequantize_then_linear(x: Tensor, w: PackedWeight, bias: Tensor | None) -> Tensor:
    return F.linear(x, dequantize(w, x), None if bias is None else bias.to(x.dtype))


def float_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, dtype: torch.dtype, source: Tensor | None,
    loop: str | None = None,
) -> Tensor:
    y, facts = x.values.new_empty(*x.row_scales.shape, w.shape[0], dtype=dtype), device_facts(x[0])
    loop = loop or quantized_loop(w, facts)
    config = float_config_for(x.row_scales.numel(), w, loop, w.bits, facts)
    return _launch(input_operand(x), w, bias, y, loop, config)


def weight_only_input(x: Tensor, w: PackedWeight) -> Input:
    """x in the weight's basis. For an int4 weight, a launch smooths and rotates it."""
    if w.mainloop != INT8_MMA:
        return Input(*as_matrix(x), None, None)
    return input_operand(quantize_activation(x, quant_params(w, 16)))


def input_operand(x: PackedInput) -> Input:
    group_scales = x.group_scales if x.group_scales.shape[-1] else None
    return Input(x.values, x.values.shape[-1], x.row_scales, group_scales)


def weight_operand(w: PackedWeight) -> Weight:
    has_groups = w.group_scales.shape[-2] > 0
    return Weight(w.codes, w.row_scales, w.group_scales if has_groups else None, w.order)


def _launch(
    x: Input, w: PackedWeight, bias: Tensor | None, y: Tensor, loop: str, config: FloatConfig
) -> Tensor:
    m, n, row_words, split_k = y.shape[:-1].numel(), *w.codes.shape, config.split_k
    num_tiles, pdl = ceil_div(m, config.block_m) * ceil_div(n, config.block_n), pdl_options(y, m)
    partials = y.new_empty(m, split_k, n, dtype=torch.float32) if split_k > 1 else None
    counters = zeroed_counters(y, num_tiles) if split_k > 1 else None
    spec = constants(
        Spec, N=n, K=w.columns, FEATURES=w.in_features, FORMAT=w.format,
        GROUP_SIZE=w.group_size or K_BLOCK, LOOP=loop,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k,
        GROUP_M=config.group_m, STAGES=config.num_stages, USE_PTX=device_facts(y).runs_ptx,
    )
    prefetches = bool(pdl["USE_PDL"]) and m <= 64  # else compute is the bound
    launch(
        float_gemm_kernel,
        (num_tiles, split_k),
        x, weight_operand(w), strided_or_none(bias), y, m, partials, counters, spec,
        ROW_WORDS=row_words, SPLIT_K=split_k,
        PREFETCH_LINES=lines_to_prefetch(n * split_k, 4 * row_words // split_k) * prefetches,
        **gemm_options(config), **pdl,
    )
    return y
