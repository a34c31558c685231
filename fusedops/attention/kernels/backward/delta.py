"""Attention backward's first kernel: what the other kernels need to know about each query row.

With P = exp(S - lse) and delta = rowsum(O * dO) - d_lse, the scores' gradient is
dS = P * (dP - delta), where dP = dO @ V^T.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.configs import padded_head_dim
from fusedops.attention.kernels.common.head_tiles import dot_transposed
from fusedops.attention.kernels.common.heads import token_heads
from fusedops.attention.kernels.common.operands import Rows, load_heads
from fusedops.attention.kernels.common.scores import NEG_INF, lse_for_backward
from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.launch import launch
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_vector


class RowInputs(NamedTuple):
    """What backward reads for each query row, beside q."""

    grad_out: tl.tuple
    lse: tl.tensor  # [Tq, Hq], from `lse_for_backward`, and +inf in a row that sees no key
    delta: tl.tensor  # [Tq, Hq]
    end: None = None  # see `runtime.launch.launch`


@triton.jit
def row_dot(do: tl.tuple, o: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """rowsum(dO * O) in fp32."""
    if o[0].dtype == tl.float32:
        # By the same GEMM as dP, so that their rounding cancels where one key has all the weight.
        all_pairs = dot_transposed(do, o, PRECISION)  # [BLOCK_M, BLOCK_M]
        offs_m = tl.arange(0, all_pairs.shape[0])
        total = tl.sum(tl.where(offs_m[:, None] == offs_m[None, :], all_pairs, 0.0), axis=1)
    else:
        total = 0.0
        for i in tl.static_range(len(o)):
            total += tl.sum(o[i].to(tl.float32) * do[i].to(tl.float32), axis=1)
    return total


@triton.jit
def row_terms(
    sink_terms: tl.tensor, out: tl.tuple, lse: tl.tensor, grad_out: tl.tuple, grad_lse: tl.tensor,
    sinks: tl.tuple | None, rows: Rows, offs_m: tl.tensor, HEAD_DIM_V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The lse for backward and delta, of the rows at `offs_m`. It stores their sinks' terms."""
    do, o = load_heads(grad_out, rows, HEAD_DIM_V), load_heads(out, rows, HEAD_DIM_V)
    row_lse = tl.load(lse + offs_m, rows.mask, other=NEG_INF)  # [BLOCK_M]
    is_empty = row_lse == NEG_INF
    delta = row_dot(do, o, PRECISION) - tl.load(grad_lse + offs_m, rows.mask, other=0)
    delta = tl.where(is_empty, 0.0, delta)
    if sinks is not None:
        p_sink = tl.exp(load_vector(sinks, rows.heads, rows.mask) - row_lse)
        tl.store(sink_terms + offs_m, tl.where(is_empty, 0.0, -p_sink * delta), rows.mask)
    # An lse of +inf makes P zero in a row that sees no key.
    return tl.where(is_empty, float("inf"), lse_for_backward(row_lse, o[0].dtype)), delta


@triton.jit(do_not_specialize=["num_rows"])
def delta_kernel(
    inputs: RowInputs, sink_terms: tl.tensor, out: tl.tuple, lse: tl.tensor, grad_lse: tl.tensor,
    sinks: tl.tuple | None, num_rows: tl.tensor,
    Q_HEADS: tl.constexpr, HEAD_DIM_V: tl.constexpr, BLOCK_M: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = Rows(offs_m // Q_HEADS, offs_m % Q_HEADS, positions=0, seq_idx=0, mask=offs_m < num_rows)
    row_lse, delta = row_terms(
        sink_terms, out, lse, inputs.grad_out, grad_lse, sinks, rows, offs_m, HEAD_DIM_V, PRECISION
    )
    tl.store(inputs.lse + offs_m, row_lse, rows.mask)
    tl.store(inputs.delta + offs_m, delta, rows.mask)


def compute_delta(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, sinks: Tensor | None
) -> tuple[RowInputs, Tensor]:
    """Each row's inputs to backward, and its term [Tq, Hq] in its sink's gradient."""
    _, q_heads, head_dim_v = out.shape
    saved_lse, delta, sink_terms = (lse.new_empty(lse.shape) for _ in range(3))
    inputs = RowInputs(token_heads(grad_out), saved_lse, delta)
    block_m = 16 if out.itemsize == 4 else max(16, 4096 // padded_head_dim(head_dim_v))
    launch(
        delta_kernel,
        (ceil_div(lse.numel(), block_m),),
        inputs, sink_terms, token_heads(out), lse.contiguous(), grad_lse.contiguous(),
        strided_or_none(sinks), lse.numel(),
        Q_HEADS=q_heads, HEAD_DIM_V=head_dim_v, BLOCK_M=block_m, PRECISION=dot_precision(out.dtype),
        num_warps=8, maxnreg=255,
    )
    return inputs, sink_terms
