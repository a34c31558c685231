"""Launches Hopper's persistent GEMM, for one weight or for experts."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fusedops.gemm.formats.base import FP8_MMA, INT8_MMA, PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import quant_params
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.kernels.gather import gather_columns
from fusedops.gemm.kernels.quantize_floats import quantize_floats
from fusedops.gemm.kernels.quantize_integers import quantize_activation
from fusedops.gemm.kernels.sm90_kernel import Pointers, persistent_gemm_kernel
from fusedops.gemm.kernels.sm90_stages import SCALES_LAYOUT, Spec
from fusedops.gemm.sm90_configs import BLOCK_M, PersistentConfig
from fusedops.runtime.arguments import as_matrix, constant, constants, suits_tma
from fusedops.runtime.counters import zeroed_counters
from fusedops.runtime.devices import KIB
from fusedops.runtime.gluon_names import unchecked_descriptor
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.rings import NamedBarriers
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tile_scheduler import most_row_tiles
from fusedops.runtime.tma_epilogue import STAGING_BYTES, output_descriptor
from fusedops.runtime.wgmma import MEAN_REGISTERS

_MAX_STAGES = 8
_RESERVED_BYTES = 2 * STAGING_BYTES + 3 * KIB  # the rest is for barriers and the epilogue's scales


class Rows(NamedTuple):
    """Activations in the weight's columns."""

    values: Tensor  # [M, K]
    row_scales: Tensor | None = None
    group_scales: Tensor | None = None


def quantized_rows(x: PackedInput) -> Rows:
    values = x.values.view(-1, x.values.shape[-1])
    return Rows(values, x.row_scales, x.group_scales if x.group_scales.shape[-1] else None)


def rows_for(x: Tensor, w: PackedWeight, act_bits: int) -> Rows:
    """Floats [..., K] as the kernel takes them. If TMA can read x itself, it pads K with zeros."""
    if w.mainloop == INT8_MMA:
        return quantized_rows(quantize_activation(x, quant_params(w, act_bits)))
    if act_bits != 16:
        return quantized_rows(quantize_floats(x, w.format, w.group_size, w.input_scale))
    matrix, _ = as_matrix(x)
    if w.order is not None or not suits_tma(matrix):
        matrix = gather_columns(matrix, w.order, w.columns)
    return Rows(matrix)


def launch_persistent_gemm(
    y: Tensor, x: Rows, w: PackedWeight, bias: Tensor | None, config: PersistentConfig,
    row_tiles: Tensor | None = None,
) -> Tensor:
    """Fill the matrix `y`. For experts, only the rows in the list `row_tiles` are written."""
    (m, n), facts, block_n, split_k = y.shape, device_facts(y), config.block_n, config.split_k
    values, codes, k_blocks = x.values, w.codes, w.columns // K_BLOCK
    if w.mainloop == FP8_MMA:
        values, codes = values.view(torch.float8_e4m3fn), codes.view(torch.float8_e4m3fn)
    if row_tiles is None:
        num_pid_m, pdl = ceil_div(m, BLOCK_M), pdl_options(y, m)
    else:
        num_pid_m, pdl = most_row_tiles(m, len(codes), BLOCK_M), {"USE_PDL": False}
    num_tiles = num_pid_m * ceil_div(n, block_n)

    partials = counters = scales = None
    if split_k > 1:
        dtype = torch.int32 if values.dtype == torch.int8 else torch.float32
        partials = y.new_empty(num_tiles, split_k, BLOCK_M * block_n, dtype=dtype)
        counters = zeroed_counters(y, 4 * num_tiles)
    if scale_rows := ceil_div(w.group_scales.shape[-2], k_blocks):
        scales = unchecked_descriptor(
            w.group_scales, [w.group_scales.numel() // n, n], [n, 1], [1, block_n],
            SCALES_LAYOUT.value,
        )
    stage_bytes = BLOCK_M * K_BLOCK * values.itemsize + block_n * (16 * w.bits + 4 * scale_rows)
    spec = _spec(
        facts.stages_that_fit(stage_bytes, _MAX_STAGES, _RESERVED_BYTES),
        N=n, K_BLOCKS=k_blocks // split_k, SPLIT_K=split_k, FORMAT=w.format,
        GROUP_SIZE=w.group_size or K_BLOCK, SCALE_ROWS=scale_rows,
        EXPERT_SCALE_ROWS=w.group_scales.shape[-2], BLOCK_M=BLOCK_M, BLOCK_N=block_n,
        NUM_PID_N=ceil_div(n, block_n), GROUP_M=config.group_m,
    )
    bias = None if bias is None else bias.contiguous()
    launch(
        persistent_gemm_kernel,
        (num_tiles * split_k if split_k > 1 else min(num_tiles, facts.num_sms),),
        Pointers(w.row_scales, x.row_scales, x.group_scales, bias, partials, counters), row_tiles,
        _operand(values, BLOCK_M, K_BLOCK), _operand(codes, block_n, codes.shape[-1] // k_blocks),
        scales, output_descriptor(y, is_ragged=row_tiles is not None), m, spec,
        # The epilogue rounds as the reference does.
        num_warps=4, maxnreg=MEAN_REGISTERS.value, enable_fp_fusion=False, **pdl,
    )
    return y


@functools.cache
def _spec(stages: int, **values: int | str) -> Spec:
    empty = constants(NamedBarriers, FIRST=4, COUNT=stages, THREADS=2 * 128 + 32)
    fields = {name: constant(value) for name, value in values.items()}
    return Spec(**fields, STAGES=constant(stages), EMPTY=empty)


def _operand(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Tiles of a matrix, or of the experts' matrices laid end to end."""
    shape = [tensor.shape[:-1].numel(), tensor.shape[-1]]
    layout = _swizzled(min(columns * tensor.itemsize, 128), 8 * tensor.itemsize)
    return unchecked_descriptor(tensor, shape, [tensor.stride(-2), 1], [rows, columns], layout)


_swizzled = functools.cache(gl.NVMMASharedLayout)
