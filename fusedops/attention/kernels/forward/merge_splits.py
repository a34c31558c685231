"""Split-KV's second step: merges each row's partial results, in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import AttentionCall
from fusedops.attention.kernels.common.scores import NEG_INF
from fusedops.runtime.launch import launch

_BLOCK_SPLITS = tl.constexpr(16)


@triton.jit
def merge_row(
    out: tl.tensor, lse: tl.tensor, row: tl.tensor, partial_out: tl.tensor, partial_lse: tl.tensor,
    run: tl.tuple, other_run: tl.tuple, HEAD_DIM_V: tl.constexpr,
) -> None:
    """Merge two runs of partial rows, each (first, stride, count), into one row of the output."""
    first, stride, count = run
    other_first, other_stride, other_count = other_run
    offs_d = tl.arange(0, triton.next_power_of_2(HEAD_DIM_V))
    # Each lane keeps a softmax of its own, so that the loop holds no reduction.
    acc = tl.zeros((_BLOCK_SPLITS, offs_d.shape[0]), tl.float32)
    lane_sum = tl.zeros((_BLOCK_SPLITS, 1), tl.float32)
    lane_max = tl.full((_BLOCK_SPLITS, 1), NEG_INF, tl.float32)
    for start in range(0, count + other_count, _BLOCK_SPLITS):
        parts = (start + tl.arange(0, _BLOCK_SPLITS)[:, None]).to(tl.int64)
        rows = tl.where(
            parts < count, first + parts * stride, other_first + (parts - count) * other_stride
        )
        is_part = parts < count + other_count
        lses = tl.load(partial_lse + rows, is_part, other=NEG_INF)
        mask = is_part & (offs_d < HEAD_DIM_V)[None, :]
        # [_BLOCK_SPLITS, Dv]
        outs = tl.load(partial_out + rows * HEAD_DIM_V + offs_d[None, :], mask, other=0.0)
        new_max = tl.maximum(lane_max, lses)
        safe_max = tl.where(new_max == NEG_INF, 0.0, new_max)
        alpha, p = tl.exp(lane_max - safe_max), tl.exp(lses - safe_max)
        acc, lane_sum, lane_max = acc * alpha + outs * p, lane_sum * alpha + p, new_max

    row_max = tl.max(lane_max)
    row_max = tl.where(row_max == NEG_INF, 0.0, row_max)
    lane_scale = tl.exp(lane_max - row_max)
    row_sum = tl.sum(lane_sum * lane_scale)
    result = tl.sum(acc * lane_scale, axis=0) * tl.where(row_sum == 0.0, 0.0, 1.0 / row_sum)
    tl.store(out + row * HEAD_DIM_V + offs_d, result, offs_d < HEAD_DIM_V)
    tl.store(lse + row, row_max + tl.log(row_sum))


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    out: tl.tensor, lse: tl.tensor, partial_out: tl.tensor, partial_lse: tl.tensor,
    splits: tl.tensor, HEAD_DIM_V: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    run, nothing = (row * splits, 1, splits), (0, 0, 0)
    merge_row(out, lse, row, partial_out, partial_lse, run, nothing, HEAD_DIM_V)


def allocate_splits(call: AttentionCall, splits: int) -> tuple[Tensor, Tensor]:
    """The output and the lse. With several splits they are partial, in fp32, for `merge_splits`."""
    q = call.q
    shape = q.shape[:2] if splits == 1 else (*q.shape[:2], splits)
    out = q.new_empty(*shape, call.v.shape[-1], dtype=q.dtype if splits == 1 else torch.float32)
    return out, q.new_empty(shape, dtype=torch.float32)


def merge_splits(
    partial_out: Tensor, partial_lse: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    num_tokens, heads, splits, head_dim_v = partial_out.shape
    out = partial_out.new_empty(num_tokens, heads, head_dim_v, dtype=dtype)
    lse = partial_lse.new_empty(num_tokens, heads)
    launch(
        merge_splits_kernel,
        (num_tokens * heads,),
        out, lse, partial_out, partial_lse, splits,
        HEAD_DIM_V=head_dim_v,
    )
    return out, lse
