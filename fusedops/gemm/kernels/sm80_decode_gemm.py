"""The decode GEMM, y [M, N] = x [M, K] @ w [N, K].T for up to 16 tokens, on every card from sm_80.

It takes int4, uint4, MXFP4 and 16-bit weights. sm80_decode_trials.py decides whether it runs.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedops.gemm.decode_configs import (
    DENSE,
    NUM_WARPS,
    AnyWeight,
    choose_block_m,
    count_k_blocks,
    count_scale_words,
    decode_config_for,
    is_aligned,
)
from fusedops.gemm.formats.base import INT8_MMA, PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import quant_params
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.kernels.gather import gather_columns
from fusedops.gemm.kernels.quantize_integers import quantize_activation
from fusedops.gemm.kernels.sm80_decode_mainloop import (
    Input,
    Tokens,
    Weight,
    finish_tile,
    prefetch_weights,
    start_ring,
)
from fusedops.gemm.kernels.sm80_decode_step import Spec
from fusedops.runtime.arguments import as_matrix, constant, constants
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.pdl import has_constant_weights, lines_to_prefetch, pdl_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import pdl_wait

# Two programs must fit in an SM's registers. The epilogue rounds as the reference does.
OPTIONS = {"num_warps": NUM_WARPS, "maxnreg": 128, "enable_fp_fusion": False}


@gluon.jit(do_not_specialize=["M"])
def decode_gemm_kernel(
    x: Input, w: Weight, bias: gl.tuple | None, y: gl.tensor, M: gl.tensor, spec: Spec,
    ACTIVATION: gl.constexpr, LOADS_EARLY: gl.constexpr, PREFETCH_LINES: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    pid_n = gl.program_id(0)
    if not LOADS_EARLY:
        prefetch_weights(w, pid_n, PREFETCH_LINES, spec)
        pdl_wait(USE_PDL)
    ring = start_ring(w, 0, pid_n, spec)
    if LOADS_EARLY:
        pdl_wait(USE_PDL)
    finish_tile(ring, x, Tokens(0, M, None), w, 0, pid_n, bias, y, ACTIVATION, spec)


def int4_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, act_bits: int, dtype: torch.dtype,
    follows_own_launch: bool,
) -> Tensor:
    y = x.values.new_empty(*x.row_scales.shape, w.shape[0], dtype=dtype)
    return _launch(_packed_operand(x), w, bias, y, None, follows_own_launch)


def float_linear(x: Tensor, w: AnyWeight, bias: Tensor | None, activation: str | None) -> Tensor:
    """With an activation, w holds the gate's rows and then the up projection's."""
    y = x.new_empty(*x.shape[:-1], w.shape[0] // (2 if activation else 1))
    inputs, has_launched = input_operand(x, w, 16)
    return _launch(inputs, w, bias, y, activation, has_launched)


def input_operand(x: Tensor, w: AnyWeight, act_bits: int) -> tuple[Input, bool]:
    """x as the main loop reads it, and whether it took a launch of ours to make it so."""
    if isinstance(w, PackedWeight) and w.mainloop == INT8_MMA:
        return _packed_operand(quantize_activation(x, quant_params(w, act_bits))), True
    order, columns = (None, w.shape[-1]) if isinstance(w, Tensor) else (w.order, w.columns)
    matrix, row_stride = as_matrix(x)
    if order is None and columns == x.shape[-1] and is_aligned(matrix):
        return Input(matrix, row_stride, None, None), False
    return Input(gather_columns(matrix, order, columns), columns, None, None), True


def _packed_operand(x: PackedInput) -> Input:
    group_scales = x.group_scales if x.group_scales.shape[-1] else None
    return Input(x.values, x.values.shape[-1], x.row_scales, group_scales)


def weight_operand(w: AnyWeight) -> Weight:
    data = w if isinstance(w, Tensor) else w.codes
    scales = (None, None) if isinstance(w, Tensor) else (w.row_scales, w.group_scales)
    return Weight(data, data.stride(0) if data.ndim == 3 else 0, constant(data.stride(-2)), *scales)


def bias_operand(bias: Tensor | None) -> tuple[Any, ...] | None:
    if bias is None:
        return None
    return bias, bias.stride(0) if bias.ndim == 2 else 0, bias.stride(-1)


def spec_of(w: AnyWeight, num_tokens: int, has_halves: bool, like: Tensor) -> Spec:
    form, group_size = (DENSE, None) if isinstance(w, Tensor) else (w.format, w.group_size)
    config = decode_config_for(num_tokens, w, device_facts(like))
    return constants(
        Spec, N=w.shape[-2], K_BLOCKS=count_k_blocks(w), FORMAT=form,
        GROUP_SIZE=group_size or K_BLOCK, SCALE_WORDS=count_scale_words(w), HAS_HALVES=has_halves,
        BLOCK_M=choose_block_m(num_tokens), BLOCK_N=config.block_n, STAGES=config.num_stages,
    )


def _launch(
    x: Input, w: AnyWeight, bias: Tensor | None, y: Tensor, activation: str | None,
    follows_own_launch: bool,
) -> Tensor:
    m, weight = y.shape[:-1].numel(), weight_operand(w)
    spec, pdl = spec_of(w, m, activation is not None, y), pdl_options(y, m)
    n, row_bytes = len(weight.data), weight.data.shape[-1] * weight.data.itemsize
    # runtime/pdl.py says why no kernel can then be writing the weight.
    loads_early = bool(pdl["USE_PDL"]) and (follows_own_launch or has_constant_weights(y))
    prefetches = pdl["USE_PDL"] and not loads_early
    launch(
        decode_gemm_kernel, (ceil_div(n, spec.BLOCK_N.value),),
        x, weight, bias_operand(bias), y, m, spec,
        ACTIVATION=activation, LOADS_EARLY=loads_early,
        PREFETCH_LINES=lines_to_prefetch(n, row_bytes) if prefetches else 0, **OPTIONS, **pdl,
    )
    return y
