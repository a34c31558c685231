"""`merge_attention`, and its backward."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import MergeParts
from fusedops.attention.kernels.common.heads import token_heads
from fusedops.attention.kernels.common.operands import Rows, head_starts
from fusedops.attention.kernels.common.scores import NEG_INF
from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2


@triton.jit
def load_per_row(tensor: tl.tuple, rows: Rows) -> tl.tensor:
    pointer, token_stride, head_stride = tensor
    offsets = rows.tokens * token_stride + rows.heads * head_stride
    return tl.load(pointer + offsets, rows.mask, other=0.0)


@triton.jit
def load_whole_heads(tensor: tl.tuple, rows: Rows, DIM: tl.constexpr) -> tl.tensor:
    """One fp32 tile [BLOCK_ROWS, DIM], since padding costs nothing without a GEMM."""
    offs_d = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    mask = rows.mask[:, None] & (offs_d < DIM)
    return tl.load(head_starts(tensor, rows)[:, None] + offs_d, mask, other=0.0).to(tl.float32)


@triton.jit
def store_whole_heads(
    target: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, tile: tl.tensor, DIM: tl.constexpr
) -> None:
    offs_d = tl.arange(0, tile.shape[1])[None, :]
    tl.store(target + rows[:, None] * DIM + offs_d, tile, row_mask[:, None] & (offs_d < DIM))


@triton.jit
def load_parts(
    parts: tl.tuple, num_rows: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> tl.tuple:
    """This program's rows, each part [BLOCK_ROWS, DIM] with its softmax weight, and the lse."""
    out_a, lse_a, out_b, lse_b = parts
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rows = Rows(offs_m // HEADS, offs_m % HEADS, offs_m, offs_m, offs_m < num_rows)
    a, b = load_whole_heads(out_a, rows, DIM), load_whole_heads(out_b, rows, DIM)
    log_a, log_b = load_per_row(lse_a, rows), load_per_row(lse_b, rows)
    row_max = tl.maximum(log_a, log_b)
    row_max = tl.where(row_max == NEG_INF, 0.0, row_max)
    weight_a, weight_b = tl.exp(log_a - row_max), tl.exp(log_b - row_max)
    row_sum = weight_a + weight_b
    inverse = tl.where(row_sum == 0.0, 0.0, 1.0 / row_sum)
    # An empty part adds nothing, whatever its output holds.
    a = tl.where((log_a == NEG_INF)[:, None], 0.0, a)
    b = tl.where((log_b == NEG_INF)[:, None], 0.0, b)
    return offs_m, rows, a, weight_a * inverse, b, weight_b * inverse, row_max + tl.log(row_sum)


@triton.jit(do_not_specialize=["num_rows"])
def merge_pair_kernel(
    outputs: tl.tuple, parts: tl.tuple, num_rows: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:
    out, lse = outputs
    offs_m, rows, a, p_a, b, p_b, merged = load_parts(
        parts, num_rows, HEADS, DIM, BLOCK_ROWS
    )
    store_whole_heads(out, offs_m, rows.mask, a * p_a[:, None] + b * p_b[:, None], DIM)
    tl.store(lse + offs_m, merged, rows.mask)


@triton.jit(do_not_specialize=["num_rows"])
def merge_pair_backward_kernel(
    outputs: tl.tuple, parts: tl.tuple, grad_out: tl.tuple, grad_lse: tl.tuple, num_rows: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:
    grad_a, grad_lse_a, grad_b, grad_lse_b = outputs
    offs_m, rows, a, p_a, b, p_b, _ = load_parts(parts, num_rows, HEADS, DIM, BLOCK_ROWS)
    grads = load_whole_heads(grad_out, rows, DIM)
    grad_merged = load_per_row(grad_lse, rows)
    cross = p_a * p_b * tl.sum(grads * (a - b), axis=1)
    store_whole_heads(grad_a, offs_m, rows.mask, grads * p_a[:, None], DIM)
    store_whole_heads(grad_b, offs_m, rows.mask, grads * p_b[:, None], DIM)
    tl.store(grad_lse_a + offs_m, p_a * grad_merged + cross, rows.mask)
    tl.store(grad_lse_b + offs_m, p_b * grad_merged - cross, rows.mask)


def merge_attention(parts: MergeParts) -> tuple[Tensor, Tensor]:
    out, lse = parts.out_a.new_empty(parts.out_a.shape), parts.lse_a.new_empty(parts.lse_a.shape)
    _launch(merge_pair_kernel, (out, lse), parts, ())
    return out, lse


def merge_attention_backward(parts: MergeParts, grad_out: Tensor, grad_lse: Tensor) -> MergeParts:
    grads = MergeParts(*(part.new_empty(part.shape) for part in parts))
    _launch(merge_pair_backward_kernel, grads, parts, (token_heads(grad_out), strided(grad_lse)))
    return grads


def _launch(
    kernel: Any, outputs: tuple[Tensor, ...], parts: MergeParts, grad_outputs: tuple[Any, ...]
) -> None:
    out_a, lse_a, out_b, lse_b = parts
    _, heads, head_dim_v = out_a.shape
    block_rows = clamp(2048 // next_power_of_2(head_dim_v), 1, 128)
    launch(
        kernel,
        (ceil_div(lse_a.numel(), block_rows),),
        outputs, (token_heads(out_a), strided(lse_a), token_heads(out_b), strided(lse_b)),
        *grad_outputs, lse_a.numel(), HEADS=heads, DIM=head_dim_v, BLOCK_ROWS=block_rows,
    )
