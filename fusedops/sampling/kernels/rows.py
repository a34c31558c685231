"""What the sampler's kernels share. Each has a program for every slice of every row of logits."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedops.runtime.tiles import load_vector
from fusedops.sampling.configs import GREEDY_BELOW

NEG_INF = tl.constexpr(float("-inf"))
_GREEDY_BELOW = tl.constexpr(GREEDY_BELOW)


class Spec(NamedTuple):
    VOCAB: tl.constexpr
    BLOCK: tl.constexpr
    SLICE: tl.constexpr  # tokens
    NUM_SLICES: tl.constexpr
    BITS: tl.constexpr  # of a logit


class Row(NamedTuple):
    logits: tl.tensor
    row_max: tl.tensor
    temperature: tl.tensor
    min_score: tl.tensor  # log(min_p)
    # Top-k and top-p keep the logits above this ordinal, and those at it up to this token.
    cutoff: tl.tensor
    last_tie: tl.tensor


@triton.jit
def row_and_slice(spec: Spec) -> tl.tuple:
    return (tl.program_id(0) // spec.NUM_SLICES).to(tl.int64), tl.program_id(0) % spec.NUM_SLICES


@triton.jit
def load_slices(table: tl.tensor, index: tl.tensor, other: tl.constexpr, spec: Spec) -> tl.tensor:
    """One row of a [B, NUM_SLICES] table, padded with `other`."""
    slices = tl.arange(0, triton.next_power_of_2(spec.NUM_SLICES))
    return tl.load(table + index * spec.NUM_SLICES + slices, slices < spec.NUM_SLICES, other=other)


@triton.jit
def load_row(
    logits: tl.tuple, temperatures: tl.tuple, min_ps: tl.tuple, maxima: tl.tensor,
    cutoffs: tl.tensor, index: tl.tensor, spec: Spec,
) -> Row:
    pointer, row_stride = logits
    return Row(
        pointer + index * row_stride, tl.max(load_slices(maxima, index, NEG_INF, spec)),
        load_vector(temperatures, index, True), tl.log(load_vector(min_ps, index, True)),
        tl.load(cutoffs + 2 * index), tl.load(cutoffs + 2 * index + 1),
    )


@triton.jit
def is_sampled(row: Row) -> tl.tensor:
    """Otherwise the row takes its argmax."""
    return (row.temperature >= _GREEDY_BELOW) & (-tl.abs(row.row_max) > NEG_INF)


@triton.jit
def load_logits(logits: tl.tensor, tokens: tl.tensor, spec: Spec) -> tl.tensor:
    values = tl.load(logits + tokens, tokens < spec.VOCAB, other=NEG_INF).to(tl.float32)
    return tl.where(values == values, values, NEG_INF)


@triton.jit
def weight_of(values: tl.tensor, row: Row) -> tl.tensor:
    """A token's unnormalised probability after min-p, which is 1 for the most likely token."""
    scores = (values - row.row_max) / row.temperature
    return tl.exp(tl.where(scores < row.min_score, NEG_INF, scores))


@triton.jit
def ordinal_of(values: tl.tensor, row: Row, spec: Spec) -> tl.tensor:
    """A value's position among the values of the logits' dtype, where both zeros are 0."""
    BITS_TYPE: tl.constexpr = tl.int16 if spec.BITS == 16 else tl.int32
    sizes = tl.abs(values).to(row.logits.dtype.element_ty).to(BITS_TYPE, bitcast=True).to(tl.int32)
    return tl.where(values < 0, -sizes, sizes)


@triton.jit
def value_at(ordinals: tl.tensor, row: Row, spec: Spec) -> tl.tensor:
    BITS_TYPE: tl.constexpr = tl.int16 if spec.BITS == 16 else tl.int32
    sizes = tl.abs(ordinals).to(BITS_TYPE).to(row.logits.dtype.element_ty, bitcast=True)
    return tl.where(ordinals < 0, -sizes.to(tl.float32), sizes.to(tl.float32))


@triton.jit
def is_kept(ordinals: tl.tensor, tokens: tl.tensor, row: Row) -> tl.tensor:
    return (ordinals > row.cutoff) | ((ordinals == row.cutoff) & (tokens <= row.last_tie))
