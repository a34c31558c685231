"""The 4-bit format, and how a weight lies in memory.

A value is ``row scale * multiplier * code``: a float a row, an integer from 1 to 16 a group, and
a code from -8 to 7. Multiplier times code fits int8, so a whole product accumulates in int32.

The memory layout serves the GEMM, and may change with it:

- ``codes`` is int32 [..., N, padded K / 8]. Each run of 128 features takes 64 bytes. Byte j
  holds feature j in its low nibble and feature 64 + j in its high one, both as code + 8.
- ``multipliers`` is int32 [..., ceil(K / 256), N], so that a tile's words are neighbours. Nibble
  i holds multiplier - 1 for the word's i-th 32 features, repeated across a larger group.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fusedops.runtime.sizes import ceil_div

GROUP_SIZES = (32, 64, 128)
MAX_MULTIPLIER = 16
# A group's largest value over its step. 7 would never clip; clipping at 0.9 loses less overall.
STEPS_IN_PEAK = {4: 7 / 0.9, 8: 127.0}
SMALLEST_PEAK = 2.0**-100  # keeps the reciprocal of a step finite
RUN = 128
MULTIPLIER_SPAN = 32
# A row must fit in a program's registers, and its int32 sums must not overflow.
MAX_FEATURES = 65536


class Basis(NamedTuple):
    """What a weight and an activation must agree on."""

    features: int
    group_size: int | None  # None: one scale for the whole row
    rotation: int  # the size of a Hadamard block; 1 is no rotation


def padded(features: int) -> int:
    return ceil_div(features, RUN) * RUN


def pack_codes(codes: Tensor) -> Tensor:
    """From int8 [..., N, padded K]."""
    low, high = rearrange(
        (codes + 8).to(torch.uint8), "... (r h j) -> h ... (r j)", h=2, j=RUN // 2
    )
    return (low | (high << 4)).contiguous().view(torch.int32)


def pack_multipliers(multipliers: Tensor, group_size: int) -> Tensor:
    """From [..., N, padded K / group_size]."""
    nibbles = (multipliers.to(torch.uint8) - 1).repeat_interleave(group_size // MULTIPLIER_SPAN, -1)
    nibbles = F.pad(nibbles, (0, -nibbles.shape[-1] % 8))
    words = (nibbles[..., ::2] | (nibbles[..., 1::2] << 4)).contiguous().view(torch.int32)
    return words.mT.contiguous()


def unpack(codes: Tensor, multipliers: Tensor) -> Tensor:
    """Multiplier times code: int8 [..., N, padded K]."""
    pairs = _bytes(codes).unflatten(-1, (-1, 1, RUN // 2))
    values = torch.cat([pairs & 15, pairs >> 4], dim=-2).view(torch.int8) - 8
    values = values.flatten(-3).unflatten(-1, (-1, MULTIPLIER_SPAN))
    pairs = _bytes(multipliers.mT)
    factors = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2).view(torch.int8) + 1
    return (values * factors[..., : values.shape[-2], None]).flatten(-2)


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])
