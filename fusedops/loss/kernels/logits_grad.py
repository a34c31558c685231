"""Recomputes one strip of the logits, and stores its gradient in the inputs' dtype."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.loss.call import LossCall
from fusedops.loss.configs import logits_config
from fusedops.loss.kernels.coefficients import Coefficients, fp16_scale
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
from fusedops.loss.kernels.logits import LOWEST, compute_logits, fast_exp, logit_factors
from fusedops.loss.kernels.packing import Packed, rows_in_use
from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.launch import gemm_options, launch
from fusedops.runtime.tiles import swizzle_tile


@triton.jit(do_not_specialize=["first_column"])
def logits_grad_kernel(
    x: tl.tuple, weight: tl.tuple, bias: tl.tuple | None, targets: tl.tensor, num_kept: tl.tensor,
    coefficients: Coefficients, grad_logits: tl.tuple, first_column: tl.tensor,
    tanh_scale: tl.tensor | None, scale: tl.tensor | None, spec: Spec,
) -> None:
    """`weight` and `bias` are the strip's. Columns of `grad_logits` past their end get zeros."""
    HALF: tl.constexpr = spec.BLOCK_N // 2
    num_pid_m, num_pid_n = rows_in_use(num_kept) // spec.BLOCK_M, grad_logits[2] // spec.BLOCK_N
    x_tiles = tiles_of(x, spec.BLOCK_M, spec.BLOCK_K, spec)
    w_tiles = tiles_of(weight, spec.BLOCK_N, spec.BLOCK_K, spec)
    grad_tiles = tiles_of(grad_logits, spec.BLOCK_M, HALF, spec)
    grad_scale, offs_n = fp16_scale(coefficients.bound), tl.arange(0, HALF)
    num_tiles = num_pid_m * num_pid_n
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=spec.TMA):
        pid_m, pid_n = swizzle_tile(tile, num_pid_m, num_pid_n, spec.GROUP_M)
        m, n = pid_m * spec.BLOCK_M, pid_n * spec.BLOCK_N
        acc = mainloop(x_tiles, w_tiles, m, n, 0, spec.H, spec, TRANS_B=True)  # [BLOCK_M, BLOCK_N]

        rows = m + tl.arange(0, spec.BLOCK_M)[:, None]
        target, lse = tl.load(targets + rows) - first_column, tl.load(coefficients.lse + rows)
        of_p = tl.load(coefficients.of_p + rows) * grad_scale
        at_target = tl.load(coefficients.at_target + rows) * grad_scale
        parts = halves(acc)
        for half in tl.static_range(2):
            first = n + half * HALF
            logits, d_softcap = compute_logits(  # [BLOCK_M, HALF]
                parts[half], first + offs_n, weight[1], bias, tanh_scale, scale
            )
            log_p = logits - lse
            p = fast_exp(log_p)
            grad = p * of_p
            if coefficients.of_log_p is not None:
                of_log_p = tl.load(coefficients.of_log_p + rows) * grad_scale
                grad += p * tl.maximum(log_p, LOWEST) * of_log_p
            if coefficients.uniform is not None:
                grad += tl.load(coefficients.uniform + rows) * grad_scale
            grad = tl.where(offs_n[None, :] == target - first, at_target, grad) * d_softcap
            grad = tl.where(offs_n[None, :] < weight[1] - first, grad, 0.0)
            store_tile(grad_tiles, m, first, grad, spec)


def logits_grad(
    packed: Packed, weight: Tensor, call: LossCall, coefficients: Coefficients, strip: slice,
    grad_logits: Tensor,
) -> None:
    config, spec = choose_tiles(logits_config, weight)
    bias = None if call.bias is None else call.bias[strip]
    num_tiles = grad_logits.numel() // (config.block_m * config.block_n)
    launch(
        logits_grad_kernel,
        persistent_grid(num_tiles, config, weight),
        matrix(packed.x), matrix(weight[strip]), strided_or_none(bias), packed.targets,
        packed.num_kept, coefficients, matrix(grad_logits), strip.start, *logit_factors(call), spec,
        **gemm_options(config),
    )
