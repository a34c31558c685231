"""int4: rotated codes with integer or float group scales, for the int8 tensor cores.

A value is ``row scale * group scale * code``, with a code from -8 to 7. An *integer* group scale
is from 1 to 16: times a code it fits int8, so a whole GEMM accumulates in int32. A *float* one
must be applied inside the GEMM's main loop.

The memory layout serves the GEMM, and may change with it. What users store is in int4_stored.py.

- ``codes`` is int32 [..., N, padded K / 8]. Each K block takes 64 bytes. Byte j
  holds feature j in its low nibble and feature 64 + j in its high one, both as code + 8.
- Integer ``group_scales`` are int32 [..., ceil(K / 256), N], so that a tile's words are
  neighbours. Byte i holds the scale of the word's i-th 64 features; with groups of 32, its two
  nibbles each hold a scale - 1.
- Float ``group_scales`` are fp32 [..., padded K / group size, N].
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fusedops.gemm.formats import int4_stored
from fusedops.gemm.formats.base import (
    INT8_MMA,
    PackedInput,
    PackedWeight,
    WeightFormat,
    register_format,
)
from fusedops.gemm.formats.hadamard import hadamard
from fusedops.gemm.formats.int4_stored import Parts
from fusedops.gemm.formats.packing import K_BLOCK, as_bytes, as_words, owned, padded
from fusedops.gemm.formats.tensors import (
    WEIGHT_CONSTANTS,
    QuantizedWeight,
    unwrap_weight,
    with_act_bits,
    wrap_weight,
)
from fusedops.runtime.pytrees import register_pytree
from fusedops.runtime.sizes import count_groups

MAX_GROUP_SCALE = 16
MIN_FLOAT_SCALE = 2.0**-10
# A group's largest value over its step. 7 would never clip; clipping at 0.9 loses less overall.
STEPS_IN_ABSMAX = {4: 7 / 0.9, 8: 127.0, 16: 1.0}
_BYTE_SPAN = 64

# The two formats' names.
INTEGER_SCALES, FLOAT_SCALES = "int4", "int4 with float scales"


@dataclass(frozen=True, eq=False, repr=False)
class Int4Weight(QuantizedWeight):
    """A weight [N, K], or experts' [E, N, K], at two codes per byte. See `quantize_weight`."""

    def state_dict(self) -> dict[str, Tensor]:
        """Plain tensors in a versioned format, which every later release will read."""
        return int4_stored.to_state(_unpack(unwrap_weight(self))._replace(act_bits=self.act_bits))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> Self:
        """The weight that `state_dict` saved. A faulty tensor raises a ValueError that names it."""
        parts = int4_stored.from_state(state)
        return with_act_bits(wrap_weight(cls, _pack(parts)), parts.act_bits)

    def __repr__(self) -> str:
        scales = "float" if self._format == FLOAT_SCALES else "integer"
        return (
            f"Int4Weight(shape={list(self.shape)}, group_size={self.group_size}, "
            f"scales={scales!r}, act_bits={self.act_bits}, device={self.device})"
        )


register_pytree(Int4Weight, constants=WEIGHT_CONSTANTS)


def pack_int4(parts: Parts) -> Int4Weight:
    """Pack codes and scales into a weight that shares no tensor with them."""
    return with_act_bits(wrap_weight(Int4Weight, _pack(parts)), parts.act_bits)


class Int4Format(WeightFormat):
    def dequantize(self, w: PackedWeight) -> Tensor:
        matrix = _unrotate(scaled_codes(w), w.row_scales, w.in_features, w.rotation)
        return matrix if w.smoothing is None else matrix * w.smoothing

    def slice_features(self, w: PackedWeight, start: int, size: int) -> PackedWeight:
        if size % (unit := max(w.group_size or 1, w.rotation)):
            raise ValueError(
                f"world_size is {w.in_features // size}, which doesn't cut {w.in_features} "
                f"into multiples of {unit}"
            )
        parts, features = _unpack(w), slice(start, start + size)
        if w.group_size:
            groups = slice(start // w.group_size, (start + size) // w.group_size)
            parts = parts._replace(group_scales=parts.group_scales[..., groups])
        smoothing = None if w.smoothing is None else w.smoothing[features]
        return _pack(parts._replace(codes=parts.codes[..., features], smoothing=smoothing))

    def dequantize_input(
        self, x: PackedInput, smoothing: Tensor | None, in_features: int, rotation: int
    ) -> Tensor:
        values = times_groups(x.values.float(), x.group_scales)
        unrotated = _unrotate(values, x.row_scales, in_features, rotation)
        return unrotated if smoothing is None else unrotated / smoothing


for _name in (INTEGER_SCALES, FLOAT_SCALES):
    register_format(
        Int4Format(
            name=_name,
            family="int4",
            group_sizes=(128, 64, 32),
            act_bits=(4, 8, 16),
            mainloop=INT8_MMA,
        )
    )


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
        return padded(features) // (self.group_size or K_BLOCK) if has_any else 0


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


def times_groups(values: Tensor, group_scales: Tensor) -> Tensor:
    """[..., padded K] times [..., groups]; unchanged if there are none."""
    if group_scales.shape[-1] == 0:
        return values
    groups = values.unflatten(-1, (group_scales.shape[-1], -1))
    return (groups * group_scales[..., None]).flatten(-2)


def scaled_codes(w: PackedWeight) -> Tensor:
    """Group scale times code: fp32 [..., N, padded K]."""
    scales = _unpack_group_scales(w.group_scales, w.group_size, w.columns)
    scales = scales if scales.is_floating_point() else scales.view(torch.int8)
    return times_groups(_unpack_codes(w.codes), scales).float()


def _unrotate(values: Tensor, row_scales: Tensor, features: int, rotation: int) -> Tensor:
    return hadamard(values[..., :features], rotation) * (row_scales * rotation**-0.5)[..., None]


def _pack(parts: Parts) -> PackedWeight:
    in_features, group_scales = parts.codes.shape[-1], parts.group_scales.detach()
    return PackedWeight(
        format=FLOAT_SCALES if group_scales.is_floating_point() else INTEGER_SCALES,
        codes=_pack_codes(parts.codes),
        row_scales=owned(parts.row_scales),
        group_scales=_pack_group_scales(group_scales, parts.group_size, in_features),
        smoothing=None if parts.smoothing is None else owned(parts.smoothing),
        in_features=in_features,
        group_size=parts.group_size,
        rotation=parts.rotation,
    )


def _unpack(w: PackedWeight) -> Parts:
    scales = _unpack_group_scales(w.group_scales, w.group_size, w.in_features)
    return Parts(
        codes=_unpack_codes(w.codes)[..., : w.in_features],
        group_scales=scales[..., : count_groups(w.in_features, w.group_size)],
        row_scales=w.row_scales,
        smoothing=w.smoothing,
        group_size=w.group_size,
        rotation=w.rotation,
    )


def _pack_codes(codes: Tensor) -> Tensor:
    """Pack int8 codes [..., N, K] into words."""
    biased = (F.pad(codes, (0, -codes.shape[-1] % K_BLOCK)) + 8).to(torch.uint8)
    low, high = rearrange(biased, "... (r h j) -> h ... (r j)", h=2, j=K_BLOCK // 2)
    return as_words(low | (high << 4))


def _unpack_codes(words: Tensor) -> Tensor:
    """Unpack words into int8 codes [..., N, padded K]."""
    pairs = as_bytes(words).unflatten(-1, (-1, 1, K_BLOCK // 2))
    return torch.cat([pairs & 15, pairs >> 4], dim=-2).view(torch.int8).flatten(-3) - 8


def _pack_group_scales(scales: Tensor, group_size: int | None, features: int) -> Tensor:
    """Pack uint8 or fp32 scales [..., N, groups]."""
    span = group_size or K_BLOCK
    scales = F.pad(scales, (0, padded(features) // span - scales.shape[-1]), value=1)
    if not scales.is_floating_point():
        if span < _BYTE_SPAN:
            scales = (scales[..., ::2] - 1) | ((scales[..., 1::2] - 1) << 4)
        else:
            scales = scales.repeat_interleave(span // _BYTE_SPAN, -1)
        scales = as_words(F.pad(scales, (0, -scales.shape[-1] % 4)))
    return scales.mT.clone(memory_format=torch.contiguous_format)


def _unpack_group_scales(packed: Tensor, group_size: int | None, features: int) -> Tensor:
    """Unpack into uint8 or fp32 [..., N, groups]. Without groups, there is one per K block."""
    if packed.is_floating_point():
        return packed.mT
    scales, span = as_bytes(packed.mT)[..., : padded(features) // _BYTE_SPAN], group_size or K_BLOCK
    if span < _BYTE_SPAN:
        return torch.stack([scales & 15, scales >> 4], dim=-1).flatten(-2) + 1
    return scales[..., :: span // _BYTE_SPAN]
