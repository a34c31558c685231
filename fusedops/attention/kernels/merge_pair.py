"""`merge_attention`, and its backward."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.kernels.heads import token_heads
from fusedops.attention.kernels.operands import Rows, load_heads, store_rows
from fusedops.attention.kernels.scores import NEG_INF
from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2


@triton.jit
def load_per_row(tensor: tl.tuple, rows: Rows) -> tl.tensor:
    pointer, token_stride, head_stride = tensor
    offsets = rows.tokens * token_stride + rows.heads * head_stride
    return tl.load(pointer + offsets, rows.is_real, other=0.0)


@triton.jit
def load_parts(
    parts: tl.tuple, num_rows: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> tl.tuple:
    """This program's rows, both parts and their shares, and the merged lse."""
    out_a, lse_a, out_b, lse_b = parts
    places = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rows = Rows(places // HEADS, places % HEADS, places, places, places < num_rows)
    a = load_heads(out_a, rows, SIZE, triton.next_power_of_2(SIZE)).to(tl.float32)
    b = load_heads(out_b, rows, SIZE, triton.next_power_of_2(SIZE)).to(tl.float32)
    log_a, log_b = load_per_row(lse_a, rows), load_per_row(lse_b, rows)
    peak = tl.maximum(log_a, log_b)
    peak = tl.where(peak == NEG_INF, 0.0, peak)
    weight_a, weight_b = tl.exp(log_a - peak), tl.exp(log_b - peak)
    total = weight_a + weight_b
    inverse = tl.where(total == 0.0, 0.0, 1.0 / total)
    # An empty part adds nothing, whatever its output holds.
    a = tl.where((log_a == NEG_INF)[:, None], 0.0, a)
    b = tl.where((log_b == NEG_INF)[:, None], 0.0, b)
    return places, rows, a, weight_a * inverse, b, weight_b * inverse, peak + tl.log(total)


@triton.jit(do_not_specialize=["num_rows"])
def merge_pair_kernel(
    outputs: tl.tuple, parts: tl.tuple, num_rows: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:
    out, lse = outputs
    places, rows, a, share_a, b, share_b, merged = load_parts(
        parts, num_rows, HEADS, SIZE, BLOCK_ROWS
    )
    store_rows(out, places, rows.is_real, a * share_a[:, None] + b * share_b[:, None], SIZE)
    tl.store(lse + places, merged, rows.is_real)


@triton.jit(do_not_specialize=["num_rows"])
def merge_pair_backward_kernel(
    outputs: tl.tuple, parts: tl.tuple, grad_out: tl.tuple, grad_lse: tl.tuple, num_rows: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:
    grad_a, grad_lse_a, grad_b, grad_lse_b = outputs
    places, rows, a, share_a, b, share_b, _ = load_parts(parts, num_rows, HEADS, SIZE, BLOCK_ROWS)
    grads = load_heads(grad_out, rows, SIZE, a.shape[1]).to(tl.float32)
    grad_merged = load_per_row(grad_lse, rows)
    pull = share_a * share_b * tl.sum(grads * (a - b), axis=1)
    store_rows(grad_a, places, rows.is_real, grads * share_a[:, None], SIZE)
    store_rows(grad_b, places, rows.is_real, grads * share_b[:, None], SIZE)
    tl.store(grad_lse_a + places, share_a * grad_merged + pull, rows.is_real)
    tl.store(grad_lse_b + places, share_b * grad_merged - pull, rows.is_real)


def merge_attention(*parts: Tensor) -> tuple[Tensor, ...]:
    return _launch(merge_pair_kernel, parts[:2], parts)


def merge_attention_backward(*args: Tensor) -> tuple[Tensor, ...]:
    parts, (grad_out, grad_lse) = args[:4], args[4:]
    grads = token_heads(grad_out), strided(grad_lse)
    return _launch(merge_pair_backward_kernel, parts, parts, *grads)


def _launch(
    kernel: Any, like: tuple[Tensor, ...], parts: tuple[Tensor, ...], *grads: Any
) -> tuple[Tensor, ...]:
    outputs = tuple(tensor.new_empty(tensor.shape) for tensor in like)
    out_a, lse_a, out_b, lse_b = parts
    _, heads, size = out_a.shape
    block_rows = clamp(2048 // next_power_of_2(size), 1, 128)
    launch(
        kernel,
        (ceil_div(lse_a.numel(), block_rows),),
        outputs, (token_heads(out_a), strided(lse_a), token_heads(out_b), strided(lse_b)), *grads,
        lse_a.numel(), HEADS=heads, SIZE=size, BLOCK_ROWS=block_rows,
    )
    return outputs
