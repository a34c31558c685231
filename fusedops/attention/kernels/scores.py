"""Device code that turns products into scores, for forward and backward alike."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.operands import Operands, Rows, Sizes, Spec, times_scale
from fusedops.attention.kernels.sequences import visible_keys

LOG2_E = tl.constexpr(1.4426950408889634)
NEG_INF = tl.constexpr(float("-inf"))


class Scoring(NamedTuple):
    """How a tile's rows score keys. Each row sees the keys in [first_key, end_key)."""

    positions: tl.tensor
    first_key: tl.tensor
    end_key: tl.tensor
    scale: tl.tensor
    slopes: tl.tensor


@triton.jit
def scoring_of(
    operands: Operands, sizes: Sizes, rows: Rows, kv_head: tl.tensor, end: tl.tensor, spec: Spec
) -> Scoring:
    slopes = 0.0
    if operands.alibi_slopes is not None:
        pointer, sequence_stride, head_stride = operands.alibi_slopes
        pointers = pointer + rows.sequences * sequence_stride + rows.heads * head_stride
        is_real = rows.is_real & (rows.sequences < sizes.batch)
        slopes = tl.load(pointers, is_real, other=0.0).to(tl.float32)
    first_key, end_key = visible_keys(rows.positions, end, sizes, spec)
    scale = times_scale(operands.scale, operands.k_scale, kv_head)
    return Scoring(rows.positions, first_key, end_key, scale, slopes)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the form with exp cancels, and the Taylor series takes over."""
    square = x * x
    series = -17.0 / 315.0 + square * (62.0 / 2835.0 - square * (1382.0 / 155925.0))
    series = x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0 + square * series))
    return tl.where(square < 0.16, series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0))


@triton.jit
def score_to_log2(scoring: Scoring, spec: Spec) -> tl.tensor:
    """What multiplies a score inside exp2. Raw scores leave their scale to this one product."""
    if spec.RAW_SCORES:
        factor = scoring.scale * LOG2_E
    else:
        factor = LOG2_E
    return factor


@triton.jit
def scores_of(
    scores: tl.tensor, operands: Operands, scoring: Scoring, tile: tl.tensor, spec: Spec,
    KEY_AXIS: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tuple:
    """From products, the scores and the soft cap's derivative."""
    index = tl.expand_dims(tile * spec.BLOCK_KEYS + tl.arange(0, spec.BLOCK_KEYS), 1 - KEY_AXIS)
    derivative = 1.0
    if operands.softcap is not None:
        bent = tanh(scores * (scoring.scale / operands.softcap))
        scores, derivative = operands.softcap * bent, 1.0 - bent * bent
    elif not spec.RAW_SCORES:
        scores *= scoring.scale
    if operands.alibi_slopes is not None:
        distance = tl.abs(tl.expand_dims(scoring.positions, KEY_AXIS) - index)
        scores -= tl.expand_dims(scoring.slopes, KEY_AXIS) * distance
    if MASKED:
        is_visible = index < tl.expand_dims(scoring.end_key, KEY_AXIS)
        if spec.HAS_LEFT:
            is_visible &= index >= tl.expand_dims(scoring.first_key, KEY_AXIS)
        scores = tl.where(is_visible, scores, NEG_INF)
    return scores, derivative


@triton.jit
def shift_of(lse: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A row's log-sum-exp, in the units that `recomputed_weights` subtracts it in."""
    return lse if dtype == tl.float32 else lse * LOG2_E


@triton.jit
def recomputed_weights(
    scores: tl.tensor, shift: tl.tensor, scoring: Scoring, spec: Spec, dtype: tl.constexpr
) -> tl.tensor:
    """The softmax's weights, for backward."""
    if dtype == tl.float32:
        # Subtracting first keeps the rounding of two large products out of their difference.
        scaled = scores * scoring.scale if spec.RAW_SCORES else scores
        exponents = (scaled - shift) * LOG2_E
    else:
        exponents = scores * score_to_log2(scoring, spec) - shift
    return tl.exp2(exponents)
