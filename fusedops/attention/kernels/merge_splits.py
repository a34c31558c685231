"""Combines the results for a query's spans of keys, in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.kernels.scores import NEG_INF
from fusedops.runtime.launch import launch

_PARTS_AT_ONCE = tl.constexpr(16)


@triton.jit
def merge_row(
    out: tl.tensor, lse: tl.tensor, row: tl.tensor, partial_out: tl.tensor, partial_lse: tl.tensor,
    run: tl.tuple, other_run: tl.tuple, VALUE_DIM: tl.constexpr,
) -> None:
    """Merge two runs of partial rows, each (first, stride, count), into one row of the output."""
    first, stride, count = run
    other_first, other_stride, other_count = other_run
    features = tl.arange(0, triton.next_power_of_2(VALUE_DIM))
    # Each lane keeps a softmax of its own, so that the loop holds no reduction.
    sums = tl.zeros((_PARTS_AT_ONCE, features.shape[0]), tl.float32)
    totals = tl.zeros((_PARTS_AT_ONCE, 1), tl.float32)
    peaks = tl.full((_PARTS_AT_ONCE, 1), NEG_INF, tl.float32)
    for start in range(0, count + other_count, _PARTS_AT_ONCE):
        parts = (start + tl.arange(0, _PARTS_AT_ONCE)[:, None]).to(tl.int64)
        rows = tl.where(
            parts < count, first + parts * stride, other_first + (parts - count) * other_stride
        )
        is_part = parts < count + other_count
        lses = tl.load(partial_lse + rows, is_part, other=NEG_INF)
        mask = is_part & (features < VALUE_DIM)[None, :]
        outs = tl.load(partial_out + rows * VALUE_DIM + features[None, :], mask, other=0.0)
        new_peaks = tl.maximum(peaks, lses)
        shift = tl.where(new_peaks == NEG_INF, 0.0, new_peaks)
        decay, weights = tl.exp(peaks - shift), tl.exp(lses - shift)
        sums, totals, peaks = sums * decay + outs * weights, totals * decay + weights, new_peaks

    peak = tl.max(peaks)
    peak = tl.where(peak == NEG_INF, 0.0, peak)
    shares = tl.exp(peaks - peak)
    total = tl.sum(totals * shares)
    result = tl.sum(sums * shares, axis=0) * tl.where(total == 0.0, 0.0, 1.0 / total)
    tl.store(out + row * VALUE_DIM + features, result, features < VALUE_DIM)
    tl.store(lse + row, peak + tl.log(total))


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    out: tl.tensor, lse: tl.tensor, partial_out: tl.tensor, partial_lse: tl.tensor,
    splits: tl.tensor, VALUE_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    run, nothing = (row * splits, 1, splits), (0, 0, 0)
    merge_row(out, lse, row, partial_out, partial_lse, run, nothing, VALUE_DIM)


def merge_splits(
    partial_out: Tensor, partial_lse: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    num_tokens, heads, splits, value_dim = partial_out.shape
    out = partial_out.new_empty(num_tokens, heads, value_dim, dtype=dtype)
    lse = partial_lse.new_empty(num_tokens, heads)
    launch(
        merge_splits_kernel,
        (num_tokens * heads,),
        out, lse, partial_out, partial_lse, splits,
        VALUE_DIM=value_dim,
    )
    return out, lse
