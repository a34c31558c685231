"""Device code that turns QK^T into scores: the scale, softcap, ALiBi and the mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.attention.kernels.common.operands import Operands, Rows, Sizes, Spec, apply_kv_scale
from fusedops.attention.kernels.common.varlen import visible_keys
from fusedops.runtime.tiles import tanh

LOG2_E = tl.constexpr(1.4426950408889634)
NEG_INF = tl.constexpr(float("-inf"))


class ScoreParams(NamedTuple):
    """What each row needs to score a key. It sees the keys in [first_key, end_key)."""

    positions: tl.tensor  # [BLOCK_M], as are the next two
    first_key: tl.tensor
    end_key: tl.tensor
    scale: tl.tensor  # the softmax scale, times an fp8 cache's k_scale
    alibi_slopes: tl.tensor


@triton.jit
def load_score_params(
    operands: Operands, sizes: Sizes, rows: Rows, kv_head: tl.tensor, end: tl.tensor, spec: Spec
) -> ScoreParams:
    slopes = 0.0
    if operands.alibi_slopes is not None:
        pointer, sequence_stride, head_stride = operands.alibi_slopes
        pointers = pointer + rows.seq_idx * sequence_stride + rows.heads * head_stride
        mask = rows.mask & (rows.seq_idx < sizes.batch)
        slopes = tl.load(pointers, mask, other=0.0).to(tl.float32)
    first_key, end_key = visible_keys(rows.positions, end, sizes, spec)
    scale = apply_kv_scale(operands.scale, operands.k_scale, kv_head)
    return ScoreParams(rows.positions, first_key, end_key, scale, slopes)


@triton.jit
def scale_log2(params: ScoreParams, spec: Spec) -> tl.tensor:
    """The factor that multiplies a score inside exp2."""
    if spec.FOLD_SCALE:
        factor = params.scale * LOG2_E
    else:
        factor = LOG2_E
    return factor


@triton.jit
def compute_scores(
    qk: tl.tensor, operands: Operands, params: ScoreParams, keys: tl.tensor, spec: Spec,
    KEY_AXIS: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tuple:
    """The scores of a tile of QK^T, and the softcap's derivative for backward.

    The positions `keys` run along `KEY_AXIS` of `qk`. Under FOLD_SCALE the scores stay unscaled.
    """
    offs_n = tl.expand_dims(keys, 1 - KEY_AXIS)
    scores, d_softcap = qk, 1.0
    if operands.softcap is not None:
        capped = tanh(qk * (params.scale / operands.softcap))
        scores, d_softcap = operands.softcap * capped, 1.0 - capped * capped
    elif not spec.FOLD_SCALE:
        scores *= params.scale
    if operands.alibi_slopes is not None:
        distance = tl.abs(tl.expand_dims(params.positions, KEY_AXIS) - offs_n)
        scores -= tl.expand_dims(params.alibi_slopes, KEY_AXIS) * distance
    if MASKED:
        is_visible = offs_n < tl.expand_dims(params.end_key, KEY_AXIS)
        if spec.SLIDING_WINDOW:
            is_visible &= offs_n >= tl.expand_dims(params.first_key, KEY_AXIS)
        scores = tl.where(is_visible, scores, NEG_INF)
    return scores, d_softcap


@triton.jit
def lse_for_backward(lse: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The log-sum-exp in the units that `recompute_p` subtracts it in: base 2 for 16-bit inputs."""
    return lse if dtype == tl.float32 else lse * LOG2_E


@triton.jit
def recompute_p(
    scores: tl.tensor, lse: tl.tensor, params: ScoreParams, spec: Spec, dtype: tl.constexpr
) -> tl.tensor:
    """P = exp(score - lse), for backward."""
    if dtype == tl.float32:
        # Subtracting first keeps the rounding of two large terms out of their difference.
        scaled = scores * params.scale if spec.FOLD_SCALE else scores
        exponents = (scaled - lse) * LOG2_E
    else:
        exponents = scores * scale_log2(params, spec) - lse
    return tl.exp2(exponents)
