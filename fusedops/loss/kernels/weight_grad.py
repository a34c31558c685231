"""One strip of the weight's gradient, grad_logits.T @ x, and of the bias's. Each is final."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.loss.configs import ROW_ALIGNMENT, grads_config
from fusedops.loss.kernels.coefficients import fp16_scale
from fusedops.loss.kernels.gemm import (
    Spec,
    choose_tiles,
    halves,
    mainloop,
    matrix,
    persistent_grid,
    store_tile,
    tiles_of,
)
from fusedops.loss.kernels.packing import Packed, rows_in_use
from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.launch import gemm_options, launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_rows, swizzle_tile

_BIAS_COLUMNS = 64


@triton.jit
def head_weight_grad_kernel(
    grad_logits: tl.tuple, x: tl.tuple, grad_weight: tl.tuple, num_kept: tl.tensor,
    bound: tl.tensor | None, spec: Spec,
) -> None:
    HALF: tl.constexpr = spec.BLOCK_N // 2
    NUM_PID_N: tl.constexpr = (spec.H + spec.BLOCK_N - 1) // spec.BLOCK_N
    num_pid_m, num_rows = tl.cdiv(grad_weight[1], spec.BLOCK_M), rows_in_use(num_kept)
    grad_tiles = tiles_of(grad_logits, spec.BLOCK_K, spec.BLOCK_M, spec)
    x_tiles = tiles_of(x, spec.BLOCK_K, spec.BLOCK_N, spec)
    out_tiles = tiles_of(grad_weight, spec.BLOCK_M, HALF, spec)
    unscale = fp16_scale(bound, INVERSE=True)
    num_tiles = num_pid_m * NUM_PID_N
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=spec.TMA):
        pid_m, pid_n = swizzle_tile(tile, num_pid_m, NUM_PID_N, spec.GROUP_M)
        m, n = pid_m * spec.BLOCK_M, pid_n * spec.BLOCK_N
        acc = mainloop(grad_tiles, x_tiles, m, n, 0, num_rows, spec, TRANS_A=True)
        left, right = halves(acc * unscale)  # [BLOCK_M, HALF]
        store_tile(out_tiles, m, n, left, spec)
        store_tile(out_tiles, m, n + HALF, right, spec)


@triton.jit
def head_bias_grad_kernel(
    grad_logits: tl.tuple, grad_bias: tl.tensor, num_kept: tl.tensor, bound: tl.tensor | None,
    num_columns: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    acc = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, rows_in_use(num_kept), BLOCK_ROWS):
        acc += load_rows(grad_logits, first + tl.arange(0, BLOCK_ROWS), columns, True)
    total = tl.sum(acc, 0) * fp16_scale(bound, INVERSE=True)
    tl.store(grad_bias + columns, total, columns < num_columns)


def weight_grad(grad_logits: Tensor, packed: Packed, bound: Tensor | None, out: Tensor) -> None:
    config, spec = choose_tiles(grads_config, out)
    num_tiles = ceil_div(len(out), config.block_m) * ceil_div(out.shape[1], config.block_n)
    launch(
        head_weight_grad_kernel,
        persistent_grid(num_tiles, config, out),
        matrix(grad_logits), matrix(packed.x), matrix(out), packed.num_kept, bound, spec,
        **gemm_options(config),
    )


def bias_grad(grad_logits: Tensor, packed: Packed, bound: Tensor | None, out: Tensor) -> None:
    launch(
        head_bias_grad_kernel,
        (ceil_div(len(out), _BIAS_COLUMNS),),
        as_matrix(grad_logits), out, packed.num_kept, bound, len(out),
        BLOCK_ROWS=ROW_ALIGNMENT, BLOCK_COLUMNS=_BIAS_COLUMNS, num_warps=8,
    )
