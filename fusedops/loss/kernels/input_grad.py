"""x's gradient: each strip adds grad_logits @ weight to fp32 sums, which are rounded once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.loss.configs import choose_k_splits, grads_config
from fusedops.loss.kernels.coefficients import fp16_scale
from fusedops.loss.kernels.gemm import (
    Spec,
    add_to_sums,
    choose_tiles,
    mainloop,
    matrix,
    tiles_of,
)
from fusedops.loss.kernels.packing import BLOCK_FEATURES, BLOCK_TOKENS, Packed
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import swizzle_tile


@triton.jit(do_not_specialize=["first_column"])
def head_input_grad_kernel(
    grad_logits: tl.tuple, weight: tl.tuple, sums: tl.tensor, num_kept: tl.tensor,
    first_column: tl.tensor, spec: Spec, PADDED_H: tl.constexpr,
) -> None:
    NUM_PID_N: tl.constexpr = (PADDED_H + spec.BLOCK_N - 1) // spec.BLOCK_N
    num_pid_m = tl.cdiv(tl.load(num_kept), spec.BLOCK_M)
    if tl.program_id(0) >= num_pid_m * NUM_PID_N:
        return
    pid_m, pid_n = swizzle_tile(tl.program_id(0), num_pid_m, NUM_PID_N, spec.GROUP_M)
    m, n, split = pid_m * spec.BLOCK_M, pid_n * spec.BLOCK_N, tl.program_id(1)
    k_per_split = tl.cdiv(weight[1], tl.num_programs(1) * spec.BLOCK_K) * spec.BLOCK_K
    k_start = split * k_per_split
    grad_tiles = tiles_of(grad_logits, spec.BLOCK_M, spec.BLOCK_K, spec)
    w_tiles = tiles_of(weight, spec.BLOCK_K, spec.BLOCK_N, spec)
    acc = mainloop(  # [BLOCK_M, BLOCK_N]
        grad_tiles, w_tiles, m, n, k_start, tl.minimum(k_start + k_per_split, weight[1]), spec
    )
    num_rows = grad_logits[1]
    own = sums + split.to(tl.int64) * num_rows * PADDED_H
    add_to_sums((own, num_rows, PADDED_H, PADDED_H, 1), m, n, acc, first_column > 0)


@triton.jit(do_not_specialize=["num_tokens", "num_rows", "num_splits"])
def unpack_rows_kernel(
    sums: tl.tensor, grad_x: tl.tensor, token_of_row: tl.tensor, num_kept: tl.tensor,
    bound: tl.tensor | None, row_scales: tl.tensor | None, num_tokens: tl.tensor,
    num_rows: tl.tensor, num_splits: tl.tensor, H: tl.constexpr, PADDED_H: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_FEATURES: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    features = tl.program_id(1) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)[None, :]
    tokens, is_kept = tl.load(token_of_row + rows), rows < tl.load(num_kept)
    mask, offsets = is_kept & (features < PADDED_H), rows.to(tl.int64) * PADDED_H + features
    acc = tl.zeros((BLOCK_TOKENS, BLOCK_FEATURES), tl.float32)
    for _ in range(num_splits):
        acc += tl.load(sums + offsets, mask, other=0.0)
        offsets += num_rows.to(tl.int64) * PADDED_H
    acc *= fp16_scale(bound, INVERSE=True)
    if row_scales is not None:
        acc *= tl.load(row_scales + rows, is_kept, other=0.0)
    pointers = grad_x + tokens.to(tl.int64) * H + features
    tl.store(pointers, acc, (tokens < num_tokens) & (features < H))


def empty_sums(packed: Packed, weight: Tensor, strip_width: int) -> Tensor:
    """[K splits, R, H], which the first strip fills."""
    config, _ = choose_tiles(grads_config, weight)
    num_rows, hidden = packed.x.shape
    num_tiles = num_rows // config.block_m * ceil_div(hidden, config.block_n)
    num_splits = choose_k_splits(num_tiles, strip_width, device_facts(weight))
    return weight.new_empty(num_splits, num_rows, hidden, dtype=torch.float32)


def add_input_grad(
    grad_logits: Tensor, weight: Tensor, strip: slice, num_kept: Tensor, sums: Tensor
) -> None:
    config, spec = choose_tiles(grads_config, weight)
    num_splits, num_rows, hidden = sums.shape
    launch(
        head_input_grad_kernel,
        (num_rows // config.block_m * ceil_div(hidden, config.block_n), num_splits),
        matrix(grad_logits), matrix(weight[strip]), sums, num_kept, strip.start, spec,
        PADDED_H=hidden, **gemm_options(config),
    )


def unpack_input_grad(
    sums: Tensor, token_of_row: Tensor, num_kept: Tensor, grad_x: Tensor, *,
    bound: Tensor | None = None, row_scales: Tensor | None = None,
) -> None:
    """Add up the K splits, and write each row to its token's place in `grad_x`."""
    num_tokens, hidden = grad_x.shape[:-1].numel(), grad_x.shape[-1]
    num_splits, num_rows, padded_hidden = sums.shape
    launch(
        unpack_rows_kernel,
        (num_rows // BLOCK_TOKENS, ceil_div(hidden, BLOCK_FEATURES)),
        sums, grad_x, token_of_row, num_kept, bound, row_scales, num_tokens, num_rows, num_splits,
        H=hidden, PADDED_H=padded_hidden, BLOCK_TOKENS=BLOCK_TOKENS, BLOCK_FEATURES=BLOCK_FEATURES,
    )
