"""Combines the results for a query's spans of keys, in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.configs import MAX_SPLITS
from fusedops.attention.kernels.softmax import NEG_INF
from fusedops.runtime.launch import launch

_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_SPLITS_AT_ONCE = tl.constexpr(16)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    partial_out: tl.tensor, partial_lse: tl.tensor, out: tl.tensor, lse: tl.tensor,
    splits: tl.tensor, VALUE_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    partial_lse += row * splits
    partial_out += row * splits * VALUE_DIM
    every_split = tl.arange(0, _MAX_SPLITS)
    every_lse = tl.load(partial_lse + every_split, every_split < splits, other=NEG_INF)
    peak = tl.max(every_lse)
    peak = tl.where(peak == NEG_INF, 0.0, peak)
    total = tl.sum(tl.exp(every_lse - peak))

    features = tl.arange(0, triton.next_power_of_2(VALUE_DIM))
    sums = tl.zeros((_SPLITS_AT_ONCE, features.shape[0]), tl.float32)
    for first in range(0, splits, _SPLITS_AT_ONCE):
        split = first + tl.arange(0, _SPLITS_AT_ONCE)[:, None]
        weights = tl.exp(tl.load(partial_lse + split, split < splits, other=NEG_INF) - peak)
        mask = (split < splits) & (features < VALUE_DIM)[None, :]
        sums += weights * tl.load(partial_out + split * VALUE_DIM + features[None, :], mask, 0.0)
    result = tl.sum(sums, axis=0) * tl.where(total == 0.0, 0.0, 1.0 / total)
    tl.store(out + row * VALUE_DIM + features, result, features < VALUE_DIM)
    tl.store(lse + row, peak + tl.log(total))


def merge_splits(
    partial_out: Tensor, partial_lse: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    num_tokens, heads, splits, value_dim = partial_out.shape
    out = partial_out.new_empty(num_tokens, heads, value_dim, dtype=dtype)
    lse = partial_lse.new_empty(num_tokens, heads)
    launch(
        merge_splits_kernel,
        (num_tokens * heads,),
        partial_out, partial_lse, out, lse, splits,
        VALUE_DIM=value_dim,
    )
    return out, lse
