"""FP8: e4m3 values, with a scale for each block, each row or the whole tensor.

``codes`` are int32 [..., N, padded K / 4]. Each span of 64 features, or of 32 if the groups are,
has its two halves interleaved, so that one mask decodes two neighbours to 16 bits. Quantized
activations share that order. ``group_scales`` are fp32 [..., groups, N]: a block's scale is
repeated for each of its rows, so that a weight can be cut and joined anywhere along N. A weight
with no groups has none.
"""

import math

import torch
from torch import Tensor

from fusedops.gemm.formats.base import FP8_MMA, PackedInput, PackedWeight, register_format
from fusedops.gemm.formats.minifloats import E4M3
from fusedops.gemm.formats.packing import (
    K_BLOCK,
    as_bytes,
    as_words,
    owned,
    pad_to,
    padded,
    span_of,
    swap_axes,
)
from fusedops.gemm.formats.scaled import (
    ScaledFormat,
    Unpacked,
    check_between,
    check_codes,
    check_finite,
    checked_input_scale,
    input_row_scales,
    per_row,
    unpacked,
)
from fusedops.gemm.formats.tensors import QuantizedWeight, with_act_bits, wrap_weight
from fusedops.runtime.checks import FLOATS, check_dtype, check_range
from fusedops.runtime.sizes import ceil_div

FP8 = "fp8"


def fp8_weight(
    values: Tensor,
    scales: Tensor,
    *,
    block: tuple[int, int] | None = None,
    input_scale: Tensor | None = None,
    act_bits: int = 8,
) -> QuantizedWeight:
    """Pack a weight whose values are ``values * scale``.

    Args:
        values: float8_e4m3fn [N, K] or [E, N, K].
        scales: one for each block. With no `block`, they broadcast to [..., N].
        block: the rows and columns that share a scale. The columns are a multiple of 32.
        input_scale: the activations' calibrated scale. Without one, each token has its own, and
            with blocks one for each group.
        act_bits: 8 or 16, the activations that the weight was made for.
    """
    check_codes("values", values, torch.float8_e4m3fn)
    check_dtype("scales", scales, FLOATS)
    codes, (*experts, n, k) = values.view(torch.uint8), values.shape
    check_between("the e4m3 magnitudes of values", codes & 127, 0, 126)  # 127 is NaN
    ones = codes.new_ones(*experts, n, dtype=torch.float32)
    if block is None:
        parts = Unpacked(codes, ones[..., None], None, per_row("scales", scales, codes), k, None)
    else:
        check_range("the smaller side of block", min(block), 1)
        rows, columns = block
        if columns % 32:
            raise ValueError(f"block is {list(block)}, expected columns in a multiple of 32")
        expected = [*experts, ceil_div(n, rows), ceil_div(k, columns)]
        if list(scales.shape) != expected:
            raise ValueError(f"scales has shape {list(scales.shape)}, expected {expected}")
        check_finite("scales", scales)
        by_row = scales.float()[..., torch.arange(n, device=scales.device) // rows, :]
        parts = Unpacked(codes, by_row, None, ones, k, columns).refined(math.gcd(columns, K_BLOCK))
    packed = _FORMAT.pack(parts._replace(input_scale=checked_input_scale(input_scale, codes)))
    return with_act_bits(wrap_weight(QuantizedWeight, packed), act_bits)


class Fp8Format(ScaledFormat):
    def decode(self, codes: Tensor) -> Tensor:
        return E4M3.decode(codes)

    def pack(self, parts: Unpacked) -> PackedWeight:
        codes, size = _pack_codes(parts.codes, parts.group_size), parts.group_size
        scales = pad_to(parts.group_scales, 4 * codes.shape[-1] // size if size else 0)
        return self.packed(parts, codes, scales.mT)

    def unpack(self, w: PackedWeight) -> Unpacked:
        scales = w.group_scales.mT if w.group_size else torch.ones_like(w.row_scales[..., None])
        return unpacked(w, _unpack_codes(w.codes, w.group_size), scales)

    def empty_input(self, x: Tensor, group_size: int | None) -> PackedInput:
        rows, width = x.shape[:-1], padded(x.shape[-1])
        return PackedInput(
            x.new_empty(*rows, width // 4, dtype=torch.int32),
            x.new_empty(rows, dtype=torch.float32),
            x.new_empty(*rows, width // group_size if group_size else 0, dtype=torch.float32),
        )

    def round_input(
        self, x: Tensor, group_size: int | None, input_scale: Tensor | None
    ) -> PackedInput:
        width, size = padded(x.shape[-1]), group_size
        groups = pad_to(x.float(), width).unflatten(-1, (-1, size or width))
        absmax = groups.abs().amax(-1)
        scales = input_row_scales(absmax, E4M3.largest, input_scale)
        values = _pack_codes(E4M3.encode(groups * scales.reciprocal()[..., None]).flatten(-2), size)
        if size is None:
            return PackedInput(values, scales[..., 0].contiguous(), owned(scales[..., :0]))
        return PackedInput(values, scales.new_ones(x.shape[:-1]), scales)

    def dequantize_input(
        self, x: PackedInput, smoothing: Tensor | None, in_features: int, rotation: int
    ) -> Tensor:
        count = x.group_scales.shape[-1]
        size = 4 * x.values.shape[-1] // count if count else None
        values = E4M3.decode(_unpack_codes(x.values, size))
        if count:
            values = (values.unflatten(-1, (count, size)) * x.group_scales[..., None]).flatten(-2)
        return values[..., :in_features] * x.row_scales[..., None]


def _pack_codes(codes: Tensor, group_size: int | None) -> Tensor:
    return as_words(swap_axes(pad_to(codes, padded(codes.shape[-1])), 2, span_of(group_size) // 2))


def _unpack_codes(words: Tensor, group_size: int | None) -> Tensor:
    return swap_axes(as_bytes(words), span_of(group_size) // 2, 2)


_FORMAT = register_format(
    Fp8Format(
        name=FP8, family=FP8, group_sizes=(128, 64, 32), bits=8, act_bits=(8, 16), mainloop=FP8_MMA
    )
)
