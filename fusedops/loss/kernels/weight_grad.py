"""The weight's gradient, grad_logits.T @ x, and the bias's."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.loss.configs import ROW_ALIGNMENT, grads_config
from fusedops.loss.kernels.coefficients import fp16_scale
from fusedops.loss.kernels.gemm import (
    Spec,
    add_to_sums,
    choose_tiles,
    halves,
    mainloop,
    matrix,
    persistent_grid,
    store_tile,
    tiles_of,
)
from fusedops.loss.kernels.packing import rows_in_use
from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.launch import gemm_options, launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_rows, swizzle_tile

_BIAS_COLUMNS = 64


@triton.jit
def head_weight_grad_kernel(
    grad_logits: tl.tuple, x: tl.tuple, grad_weight: tl.tuple, num_kept: tl.tensor,
    bound: tl.tensor | None, factor: tl.tensor | None, spec: Spec,
) -> None:
    HALF: tl.constexpr = spec.BLOCK_N // 2
    NUM_PID_N: tl.constexpr = (spec.H + spec.BLOCK_N - 1) // spec.BLOCK_N
    num_pid_m, num_rows = tl.cdiv(grad_weight[1], spec.BLOCK_M), rows_in_use(num_kept)
    grad_tiles = tiles_of(grad_logits, spec.BLOCK_K, spec.BLOCK_M, spec)
    x_tiles = tiles_of(x, spec.BLOCK_K, spec.BLOCK_N, spec)
    out_tiles = tiles_of(grad_weight, spec.BLOCK_M, HALF, spec)
    unscale = fp16_scale(bound, INVERSE=True)
    if factor is not None:
        unscale *= tl.load(factor)
    num_tiles = num_pid_m * NUM_PID_N
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=spec.TMA):
        pid_m, pid_n = swizzle_tile(tile, num_pid_m, NUM_PID_N, spec.GROUP_M)
        m, n = pid_m * spec.BLOCK_M, pid_n * spec.BLOCK_N
        acc = mainloop(grad_tiles, x_tiles, m, n, 0, num_rows, spec, TRANS_A=True)
        left, right = halves(acc * unscale)  # [BLOCK_M, HALF]
        store_tile(out_tiles, m, n, left, spec)
        store_tile(out_tiles, m, n + HALF, right, spec)


@triton.jit(do_not_specialize=["chunk"])
def head_weight_grad_sums_kernel(
    grad_logits: tl.tuple, x: tl.tuple, sums: tl.tensor, num_kept: tl.tensor, chunk: tl.tensor,
    V: tl.constexpr, spec: Spec,
) -> None:
    NUM_PID_M: tl.constexpr = (V + spec.BLOCK_M - 1) // spec.BLOCK_M
    NUM_PID_N: tl.constexpr = (spec.H + spec.BLOCK_N - 1) // spec.BLOCK_N
    if (chunk > 0) & (tl.load(num_kept) == 0):
        return
    pid_m, pid_n = swizzle_tile(tl.program_id(0), NUM_PID_M, NUM_PID_N, spec.GROUP_M)
    m, n = pid_m * spec.BLOCK_M, pid_n * spec.BLOCK_N
    grad_tiles = tiles_of(grad_logits, spec.BLOCK_K, spec.BLOCK_M, spec)
    x_tiles = tiles_of(x, spec.BLOCK_K, spec.BLOCK_N, spec)
    acc = mainloop(grad_tiles, x_tiles, m, n, 0, rows_in_use(num_kept), spec, TRANS_A=True)
    add_to_sums((sums, V, spec.H, spec.H, 1), m, n, acc, chunk > 0)


@triton.jit
def head_bias_grad_kernel(
    grad_logits: tl.tuple, grad_bias: tl.tensor, num_kept: tl.tensor, bound: tl.tensor | None,
    row_scales: tl.tensor | None, num_columns: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    acc = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, rows_in_use(num_kept), BLOCK_ROWS):
        rows = first + tl.arange(0, BLOCK_ROWS)
        tile = load_rows(grad_logits, rows, columns, True)
        acc += tile if row_scales is None else tile * tl.load(row_scales + rows)[:, None]
    total = tl.sum(acc, 0) * fp16_scale(bound, INVERSE=True)
    tl.store(grad_bias + columns, total, columns < num_columns)


def weight_grad(
    grad_logits: Tensor, x: Tensor, num_kept: Tensor, out: Tensor, *,
    bound: Tensor | None = None, factor: Tensor | None = None,
) -> None:
    """The finished gradient of the rows of the weight that `grad_logits` has columns for."""
    config, spec = choose_tiles(grads_config, out)
    num_tiles = ceil_div(len(out), config.block_m) * ceil_div(out.shape[1], config.block_n)
    launch(
        head_weight_grad_kernel,
        persistent_grid(num_tiles, config, out),
        matrix(grad_logits), matrix(x), matrix(out), num_kept, bound, factor, spec,
        **gemm_options(config),
    )


def add_weight_grad(
    grad_logits: Tensor, x: Tensor, num_kept: Tensor, chunk: int, sums: Tensor
) -> None:
    """Add a chunk of tokens to the fp32 `sums`, which chunk 0 fills."""
    vocab_size, hidden = sums.shape
    config, spec = choose_tiles(grads_config, x[:, :hidden])
    launch(
        head_weight_grad_sums_kernel,
        (ceil_div(vocab_size, config.block_m) * ceil_div(hidden, config.block_n),),
        matrix(grad_logits), matrix(x), sums, num_kept, chunk, vocab_size, spec,
        **gemm_options(config),
    )


def bias_grad(
    grad_logits: Tensor, num_kept: Tensor, out: Tensor, *,
    bound: Tensor | None = None, row_scales: Tensor | None = None,
) -> None:
    launch(
        head_bias_grad_kernel,
        (ceil_div(len(out), _BIAS_COLUMNS),),
        as_matrix(grad_logits), out, num_kept, bound, row_scales, len(out),
        BLOCK_ROWS=ROW_ALIGNMENT, BLOCK_COLUMNS=_BIAS_COLUMNS, num_warps=8,
    )
