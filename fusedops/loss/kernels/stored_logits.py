"""Keeps a chunk's logits in 16 bits, and turns them into their gradient in the same memory.

The gradient of row r is `row_scales[r] * grad_logits[r]`. The logits are kept in one of two forms:

- In bf16, which has fp32's range, as exp(logit). That is already the gradient up to a factor for
  each row and the target's element, so nothing reads it before the gradients' GEMMs. Only a row
  whose logits are too far from zero is rescaled.
- Otherwise, and under a softcap or label smoothing, as the offset from a running maximum. One pass
  then turns every row into its gradient.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.loss.call import LossCall, LossTerms, Scores, logits_grad_scale
from fusedops.loss.configs import logits_config
from fusedops.loss.kernels.gemm import Spec, choose_tiles, halves, store_tile
from fusedops.loss.kernels.logits import fast_exp, logit_factors
from fusedops.loss.kernels.packing import BLOCK_FEATURES, BLOCK_TOKENS, Packed, rows_in_use
from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div

# No exponential is above exp(64), which leaves the GEMMs room for their sums. A tile that lies
# below exp(-64) is raised to that, and beside a row's sum of exp(-20) or more it is still nothing.
_MAX_EXPONENT, _MIN_LSE = tl.constexpr(64.0), tl.constexpr(-20.0)
_TILES_PER_PROGRAM = 16


class StoredLogits(NamedTuple):
    values: Tensor  # [R, V]: exponentials if in bf16, and offsets otherwise
    maxima: Tensor  # [R, tiles]: the running maximum after each tile of a row
    tile_width: int


@triton.jit
def _clamp_exponent(row_max: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(row_max, -_MAX_EXPONENT), _MAX_EXPONENT)


@triton.jit
def store_logits(
    tiles: tl.tuple, values: tl.tensor, maxima: tl.tuple, m: tl.tensor, n: tl.tensor,
    offsets: tl.tensor, p: tl.tensor, row_max: tl.tensor, spec: Spec,
) -> None:
    """Keep the tile at (m, n), whose logits are `row_max + offsets`. `p` is exp(offsets)."""
    rows = m + tl.arange(0, spec.BLOCK_M)
    tl.store(maxima[0] + rows.to(tl.int64) * maxima[1] + n // spec.BLOCK_N, row_max)
    if values.dtype.element_ty == tl.bfloat16:
        left, right = halves(p * fast_exp(_clamp_exponent(row_max))[:, None])
    else:
        left, right = halves(offsets)
    store_tile(tiles, m, n, left, spec)
    store_tile(tiles, m, n + spec.BLOCK_N // 2, right, spec)


@triton.jit
def stored_to_grad_kernel(
    values: tl.tensor, grad_logits: tl.tensor, maxima: tl.tuple, x: tl.tensor,
    row_scales: tl.tensor, targets: tl.tensor, token_of_row: tl.tensor, num_kept: tl.tensor,
    logprobs: tl.tensor, lses: tl.tensor, smoothing: tl.tensor, z_loss: tl.tensor,
    cap: tl.tensor | None, GRAD_SCALE: tl.constexpr, V: tl.constexpr, PADDED_V: tl.constexpr,
    PADDED_H: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr, TILES: tl.constexpr,
) -> None:
    """`values` and `grad_logits` are the same memory. The rows of `x` take the rows' scales."""
    HAS_EXPONENTIALS: tl.constexpr = values.dtype.element_ty == tl.bfloat16
    NUM_SPLITS: tl.constexpr = (PADDED_V + TILES * BLOCK_N - 1) // (TILES * BLOCK_N)
    first_row, split = tl.program_id(0) // NUM_SPLITS * BLOCK_ROWS, tl.program_id(0) % NUM_SPLITS
    if first_row >= rows_in_use(num_kept):
        return
    rows = (first_row + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    tokens, is_kept = tl.load(token_of_row + rows), rows < tl.load(num_kept)
    target = tl.load(targets + rows)
    logprob = tl.load(logprobs + tokens, is_kept, other=0.0)
    lse = tl.load(lses + tokens, is_kept, other=0.0)

    # The gradient is p * of_p - smoothing / V, and `at_target` in the target's column.
    of_lse, p = smoothing + 2.0 * z_loss * lse, tl.exp(logprob)
    of_p = 1.0 - smoothing + of_lse
    at_target = of_lse * p - (1.0 - smoothing) * (1.0 - p) - smoothing / V
    start = split * (TILES * BLOCK_N)
    end = tl.minimum(start + TILES * BLOCK_N, PADDED_V)
    if HAS_EXPONENTIALS:
        is_ready = is_kept & (lse >= _MIN_LSE) & (lse <= _MAX_EXPONENT) & (tl.abs(of_p) > 1e-3)
        row_scale = tl.where(is_ready, of_p * tl.exp(-_clamp_exponent(lse)), 1.0)
        has_target = is_ready & (target >= start) & (target < end)
        tl.store(grad_logits + rows * PADDED_V + target, at_target / row_scale, has_target)
        end = tl.where(tl.min(is_ready.to(tl.int32)) == 1, start, end)
    else:
        is_ready = rows < 0
        # Above 1 only under a z-loss so large that the gradient would overflow fp16.
        row_scale = tl.maximum(tl.abs(of_p) / 8.0, 1.0)

    for n in range(start, end, BLOCK_N):
        columns = n + tl.arange(0, BLOCK_N)[None, :]
        offsets = rows[:, None] * PADDED_V + columns  # [BLOCK_ROWS, BLOCK_N]
        mask = ~is_ready[:, None] & (columns < PADDED_V)
        is_stored = is_kept & (n < V)
        tile = tl.load(values + offsets, mask & is_stored[:, None], other=0.0).to(tl.float32)
        row_max = tl.load(maxima[0] + rows * maxima[1] + n // BLOCK_N, is_stored, other=0.0)
        if HAS_EXPONENTIALS:
            tile_p = tile * tl.exp(-_clamp_exponent(row_max))[:, None]
            grad = tile_p * (tl.exp(row_max - lse) * of_p)[:, None]
        else:
            grad = fast_exp(tile + (row_max - lse)[:, None]) * of_p[:, None] - smoothing / V
        grad = tl.where(columns == target[:, None], at_target[:, None], grad)
        if cap is not None:
            capped = (tile + row_max[:, None]) / cap
            grad *= tl.maximum(1.0 - capped * capped, 0.0)
        grad *= (GRAD_SCALE / row_scale)[:, None]
        tl.store(grad_logits + offsets, tl.where(is_kept[:, None] & (columns < V), grad, 0.0), mask)

    if split == 0:
        tl.store(row_scales + rows, row_scale)
        for first in range(0, PADDED_H, BLOCK_FEATURES):
            features = first + tl.arange(0, BLOCK_FEATURES)[None, :]
            pointers, exists = x + rows[:, None] * PADDED_H + features, features < PADDED_H
            tl.store(pointers, tl.load(pointers, exists, other=0.0) * row_scale[:, None], exists)


def stored_in(grad_logits: Tensor, weight: Tensor, call: LossCall) -> StoredLogits:
    """The place for logits in the memory that their gradient will have."""
    values = grad_logits
    if values.dtype == torch.bfloat16 and (call.softcap is not None or call.with_mean_logit):
        values = values.view(torch.float16)  # whose offsets are eight times as precise
    tile_width = choose_tiles(logits_config, weight)[0].block_n
    shape = len(values), ceil_div(values.shape[1], tile_width)
    return StoredLogits(values, values.new_empty(shape, dtype=torch.float32), tile_width)


def stored_to_grad(
    stored: StoredLogits, packed: Packed, scores: Scores, call: LossCall, terms: LossTerms,
    vocab_size: int,
) -> Tensor:
    """Turn `stored` into the logits' gradient. Return the rows' scales, which `packed.x` takes."""
    x, (num_rows, padded_vocab) = packed.x, stored.values.shape
    row_scales = x.new_empty(num_rows, dtype=torch.float32)
    num_splits = ceil_div(padded_vocab, _TILES_PER_PROGRAM * stored.tile_width)
    launch(
        stored_to_grad_kernel,
        (num_rows // BLOCK_TOKENS * num_splits,),
        stored.values, stored.values.view(x.dtype), strided(stored.maxima), x, row_scales,
        packed.targets, packed.token_of_row, packed.num_kept, scores.logprobs, scores.lse, *terms,
        None if call.softcap is None else logit_factors(call)[1],
        GRAD_SCALE=logits_grad_scale(x.dtype), V=vocab_size, PADDED_V=padded_vocab,
        PADDED_H=x.shape[1], BLOCK_ROWS=BLOCK_TOKENS, BLOCK_N=stored.tile_width,
        BLOCK_FEATURES=BLOCK_FEATURES, TILES=_TILES_PER_PROGRAM,
    )
    return row_scales
