"""Device code that turns a tile of x @ weight.T into logits, and the GEMM that stores them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.loss.call import LossCall
from fusedops.loss.configs import logits_config
from fusedops.loss.kernels.gemm import (
    Spec,
    choose_tiles,
    halves,
    mainloop,
    matrix,
    tile_pointers,
    tiles_of,
)
from fusedops.runtime.launch import gemm_options, launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_vector, swizzle_tile, tanh

# Stands for -inf wherever that would give NaN, as in 0 * -inf.
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_LOG2_E = tl.constexpr(1.4426950408889634)


def logit_factors(call: LossCall) -> tuple[float | None, float | None]:
    """A logit is scale * tanh(tanh_scale * (x . w + bias)). None leaves that step out."""
    if call.softcap is not None:
        return 1 / call.softcap, call.softcap / call.temperature
    return None, None if call.temperature == 1 else 1 / call.temperature


@triton.jit
def fast_exp(x: tl.tensor) -> tl.tensor:
    """exp that flushes subnormal results, in two instructions where `tl.exp` takes five."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def compute_logits(
    acc: tl.tensor, columns: tl.tensor, num_columns: tl.tensor, bias: tl.tuple | None,
    tanh_scale: tl.tensor | None, scale: tl.tensor | None,
) -> tl.tuple:
    """A tile's logits, and the softcap's derivative for backward."""
    logits, d_softcap = acc, 1.0
    if bias is not None:
        # After a K loop of one step, Triton would turn `+` into the accumulator's first value, and
        # every product would be rounded at the bias's size.
        logits = tl.fma(logits, 1.0, load_vector(bias, columns, columns < num_columns)[None, :])
    if tanh_scale is not None:
        logits = tanh(logits * tanh_scale)
        d_softcap = 1.0 - logits * logits
    if scale is not None:
        logits *= scale
    return logits, d_softcap


@triton.jit(do_not_specialize=["num_rows"])
def logits_kernel(
    x: tl.tuple, weight: tl.tuple, logits: tl.tensor, num_rows: tl.tensor, V: tl.constexpr,
    spec: Spec,
) -> None:
    NUM_PID_N: tl.constexpr = (V + spec.BLOCK_N - 1) // spec.BLOCK_N
    num_pid_m = tl.cdiv(num_rows, spec.BLOCK_M)
    pid_m, pid_n = swizzle_tile(tl.program_id(0), num_pid_m, NUM_PID_N, spec.GROUP_M)
    m, n = pid_m * spec.BLOCK_M, pid_n * spec.BLOCK_N
    x_tiles = tiles_of((x[0], num_rows, spec.H, x[1], x[2]), spec.BLOCK_M, spec.BLOCK_K, spec)
    w_tiles = tiles_of(weight, spec.BLOCK_N, spec.BLOCK_K, spec)
    acc = mainloop(x_tiles, w_tiles, m, n, 0, spec.H, spec, TRANS_B=True)  # [BLOCK_M, BLOCK_N]
    HALF: tl.constexpr = spec.BLOCK_N // 2
    parts = halves(acc)
    for half in tl.static_range(2):
        pointers, mask = tile_pointers(
            (logits, num_rows, V, V, 1), m, n + half * HALF, spec.BLOCK_M, HALF
        )
        tl.store(pointers, parts[half], mask)


def linear_logits(x: Tensor, weight: Tensor) -> Tensor:
    logits = x.new_empty(len(x), len(weight), dtype=torch.float32)
    config, spec = choose_tiles(logits_config, weight, x)
    launch(
        logits_kernel,
        (ceil_div(len(x), config.block_m) * ceil_div(len(weight), config.block_n),),
        (x, *x.stride()), matrix(weight), logits, len(x), len(weight), spec, **gemm_options(config),
    )
    return logits
