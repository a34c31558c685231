"""The int4 format's arithmetic, and how a weight lies in memory.

A value is ``row scale * group scale * code``, with a code from -8 to 7. An *integer* group scale
is from 1 to 16: times a code it fits int8, so a whole GEMM accumulates in int32. A *float* one
must be applied inside the GEMM's main loop.

The memory layout serves the GEMM, and may change with it. What users store is in int4_stored.py.

- ``codes`` is int32 [..., N, padded K / 8]. Each run of 128 features takes 64 bytes. Byte j
  holds feature j in its low nibble and feature 64 + j in its high one, both as code + 8.
- Integer ``group_scales`` are int32 [..., ceil(K / 256), N], so that a tile's words are
  neighbours. Byte i holds the scale of the word's i-th 64 features; with groups of 32, its two
  nibbles each hold a scale - 1.
- Float ``group_scales`` are fp32 [..., padded K / group size, N].
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fusedops.gemm.formats import PackedInput, PackedWeight
from fusedops.gemm.packing import RUN, as_bytes, as_words, padded

GROUP_SIZES = (32, 64, 128)
MAX_GROUP_SCALE = 16
MIN_FLOAT_SCALE = 2.0**-10
# A group's largest value over its step. 7 would never clip; clipping at 0.9 loses less overall.
STEPS_IN_ABSMAX = {4: 7 / 0.9, 8: 127.0, 16: 1.0}
_BYTE_SPAN = 64

# The two formats' names.
INTEGER_SCALES, FLOAT_SCALES = "int4", "int4 with float scales"


class QuantParams(NamedTuple):
    """How activations are brought into a weight's basis and quantized."""

    smoothing: Tensor | None  # [K], multiplies activations and divides the weight
    group_size: int | None  # None: one scale for the whole row
    rotation: int  # the size of a Hadamard block; 1 is no rotation
    float_scales: bool
    bits: int

    @property
    def is_grouped(self) -> bool:
        return self.bits == 4 and self.group_size is not None

    @property
    def max_group_scale(self) -> int:
        return MAX_GROUP_SCALE if self.is_grouped else 1

    @property
    def absmax_to_row_scale(self) -> float:
        return self.rotation**-0.5 / STEPS_IN_ABSMAX[self.bits] / self.max_group_scale

    def float_groups(self, features: int) -> int:
        """How many group scales a row of activations keeps apart from its values."""
        has_any = self.float_scales and self.is_grouped
        return padded(features) // (self.group_size or RUN) if has_any else 0


def quant_params(w: PackedWeight, bits: int) -> QuantParams:
    return QuantParams(w.smoothing, w.group_size, w.rotation, w.format == FLOAT_SCALES, bits)


def empty_input(x: Tensor, features: int, params: QuantParams) -> PackedInput:
    """Allocate values, row scales and float group scales for the rows of `x`."""
    rows = x.shape[:-1]
    return PackedInput(
        x.new_empty(*rows, padded(features), dtype=x.dtype if params.bits == 16 else torch.int8),
        x.new_empty(rows, dtype=torch.float32),
        x.new_empty(*rows, params.float_groups(features), dtype=torch.float32),
    )


def pack_codes(codes: Tensor) -> Tensor:
    """Pack int8 codes [..., N, K] into words."""
    biased = (F.pad(codes, (0, -codes.shape[-1] % RUN)) + 8).to(torch.uint8)
    low, high = rearrange(biased, "... (r h j) -> h ... (r j)", h=2, j=RUN // 2)
    return as_words(low | (high << 4))


def unpack_codes(words: Tensor) -> Tensor:
    """Unpack words into int8 codes [..., N, padded K]."""
    pairs = as_bytes(words).unflatten(-1, (-1, 1, RUN // 2))
    return torch.cat([pairs & 15, pairs >> 4], dim=-2).view(torch.int8).flatten(-3) - 8


def pack_group_scales(scales: Tensor, group_size: int | None, features: int) -> Tensor:
    """Pack uint8 or fp32 scales [..., N, groups]."""
    span = group_size or RUN
    scales = F.pad(scales, (0, padded(features) // span - scales.shape[-1]), value=1)
    if not scales.is_floating_point():
        if span < _BYTE_SPAN:
            scales = (scales[..., ::2] - 1) | ((scales[..., 1::2] - 1) << 4)
        else:
            scales = scales.repeat_interleave(span // _BYTE_SPAN, -1)
        scales = as_words(F.pad(scales, (0, -scales.shape[-1] % 4)))
    return scales.mT.clone(memory_format=torch.contiguous_format)


def unpack_group_scales(packed: Tensor, group_size: int | None, features: int) -> Tensor:
    """Unpack into uint8 or fp32 [..., N, padded K / group size], or one per run without groups."""
    if packed.is_floating_point():
        return packed.mT
    scales, span = as_bytes(packed.mT)[..., : padded(features) // _BYTE_SPAN], group_size or RUN
    if span < _BYTE_SPAN:
        return torch.stack([scales & 15, scales >> 4], dim=-1).flatten(-2) + 1
    return scales[..., :: span // _BYTE_SPAN]
