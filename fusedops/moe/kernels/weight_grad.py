"""Each expert's weight gradient, left.T @ right, where K is its rows. An empty one gets zeros."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.configs import GroupedConfig, weight_grad_config
from fusedops.runtime.arguments import as_matrix, strided
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import add_product, load_clamped, swizzle_tile
from fusedops.runtime.tuning import Tunable

_GROUP_M = tl.constexpr(8)


@triton.jit
def rows_of_expert(offsets: tl.tuple, expert: tl.tensor, num_rows: tl.tensor) -> tl.tuple:
    start = load_clamped(offsets, expert - 1, expert > 0, 0, num_rows)
    return start, load_clamped(offsets, expert, expert >= 0, start, num_rows)


@triton.jit
def load_k_block(
    matrix: tl.tuple, first: tl.tensor, tokens: tl.tensor, row_mask: tl.tensor, columns: tl.tensor,
    SIZE: tl.constexpr, IS_GATHERED: tl.constexpr,
) -> tl.tensor:
    pointer, row_stride = matrix
    if IS_GATHERED:
        offsets = tokens.to(tl.int64) * row_stride
    else:
        pointer += first.to(tl.int64) * row_stride
        offsets = tl.arange(0, tokens.shape[0]).to(tl.int64) * row_stride
    mask = row_mask
    if SIZE // columns.shape[0] * columns.shape[0] != SIZE:
        mask &= (columns < SIZE)[None, :]
    return tl.load(pointer + offsets[:, None] + columns[None, :], mask, other=0.0)


@triton.jit(do_not_specialize=["num_rows"])
def weight_grad_kernel(
    left: tl.tuple, right: tl.tuple, offsets: tl.tuple, assignment_of_row: tl.tensor,
    grad: tl.tensor, num_rows: tl.tensor, M: tl.constexpr, N: tl.constexpr,
    GATHER: tl.constexpr, TOP_K: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    NUM_PID_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pid_m, pid_n = swizzle_tile(
        tl.program_id(0), tl.num_programs(0) // NUM_PID_N, NUM_PID_N, _GROUP_M
    )
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    start, end = rows_of_expert(offsets, expert, num_rows)

    offs_k = tl.arange(0, BLOCK_K)
    assignments = offs_k
    # Assignments are fetched one step ahead. Fetched in step, they would cost a pipeline stage.
    if GATHER is not None:
        assignments = tl.load(assignment_of_row + start + offs_k, start + offs_k < end, other=0)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    whole_end = end - (end - start) % BLOCK_K
    for first in range(start, whole_end, BLOCK_K):
        tokens = assignments.to(tl.uint32) // TOP_K
        # [BLOCK_K, BLOCK_M] and [BLOCK_K, BLOCK_N]
        a = load_k_block(left, first, tokens, True, offs_m, M, GATHER == "left")
        b = load_k_block(right, first, tokens, True, offs_n, N, GATHER == "right")
        if GATHER is not None:
            later = first + BLOCK_K
            assignments = tl.load(assignment_of_row + later + offs_k, offs_k < end - later, other=0)
        acc = add_product(acc, tl.trans(a), b, PRECISION)
    if whole_end < end:
        tokens, row_mask = assignments.to(tl.uint32) // TOP_K, (offs_k < end - whole_end)[:, None]
        a = load_k_block(left, whole_end, tokens, row_mask, offs_m, M, GATHER == "left")
        b = load_k_block(right, whole_end, tokens, row_mask, offs_n, N, GATHER == "right")
        acc = add_product(acc, tl.trans(a), b, PRECISION)

    targets = grad + (expert.to(tl.int64) * M + offs_m[:, None]) * N + offs_n[None, :]
    tl.store(targets, acc, (offs_m < M)[:, None] & (offs_n < N)[None, :])


def with_fixed_stride(matrix: Tensor) -> tuple[Tensor, Any]:
    """`as_matrix`, with a dense matrix's stride as a constant that the loads can use as an offset.

    A view's stride may change with the batch, so it stays an argument.
    """
    pointer, row_stride = as_matrix(matrix)
    return pointer, tl.constexpr(row_stride) if row_stride == matrix.shape[1] else row_stride


def weight_grad(
    left: Tensor,
    right: Tensor,
    offsets: Tensor,
    gather: str | None = None,
    assignment_of_row: Tensor | None = None,
    top_k: int = 1,
    tunable: Tunable[GroupedConfig] = weight_grad_config,
) -> Tensor:
    """Return [E, M, N]. `gather` names the operand, if any, that has a row for each token."""
    m, n = left.shape[1], right.shape[1]
    grad = left.new_empty(len(offsets), m, n)
    config = tunable(m, n, left.element_size(), device_facts(left))
    tiles = ceil_div(m, config.block_m) * ceil_div(n, config.block_n)
    launch(
        weight_grad_kernel,
        (tiles, len(offsets)),
        with_fixed_stride(left), with_fixed_stride(right), strided(offsets), assignment_of_row,
        grad, len(right if gather == "left" else left),
        M=m, N=n, GATHER=gather, TOP_K=top_k, PRECISION=dot_precision(left.dtype),
        BLOCK_M=config.block_m, BLOCK_N=config.block_n,
        BLOCK_K=config.block_k, **gemm_options(config),
    )
    return grad
