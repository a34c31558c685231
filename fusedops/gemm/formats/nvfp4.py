"""NVFP4: e2m1 codes, with an e4m3 scale for each 16 and an fp32 one for the row.

Weights and activations lie alike, as the block-scaled tensor cores take them: the codes are int32
[..., padded K / 8], and the scales' bytes int32 [..., padded K / 64]. Inside a word, nibbles j and
j + 4 hold features 2 j and 2 j + 1. That is the pair that one mask decodes to 16 bits, and a tensor
core doesn't mind an order that both operands share.
"""

import torch
from torch import Tensor

from fusedops.gemm.formats.base import FP4_MMA, PackedInput, PackedWeight, register_format
from fusedops.gemm.formats.minifloats import E2M1, E4M3
from fusedops.gemm.formats.packing import (
    as_bytes,
    as_words,
    pack_nibbles,
    pad_to,
    padded,
    swap_axes,
    unpack_nibbles,
)
from fusedops.gemm.formats.scaled import (
    ScaledFormat,
    Unpacked,
    check_between,
    check_codes,
    check_per_group,
    checked_input_scale,
    input_row_scales,
    per_row,
    unpacked,
)
from fusedops.gemm.formats.tensors import QuantizedWeight, unwrap_weight, with_act_bits, wrap_weight
from fusedops.runtime.checks import check_choice, check_dtype
from fusedops.runtime.sizes import ceil_div

NVFP4 = "nvfp4"
GROUP_SIZE = 16
LARGEST = E2M1.largest * E4M3.largest  # of a code times its group's scale


def nvfp4_weight(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    *,
    input_scale: Tensor | None = None,
    act_bits: int = 4,
) -> QuantizedWeight:
    """Pack a weight whose values are ``code * (scale * global_scale)``.

    Args:
        codes: uint8 [N, K] or [E, N, K], e2m1 codes.
        scales: float8_e4m3fn [..., N, ceil(K / 16)].
        global_scale: broadcasts to [..., N].
        input_scale: the activations' calibrated global scale. Without one, each token has its own.
        act_bits: 4 or 16, the activations that the weight was made for.
    """
    check_codes("codes", codes)
    check_dtype("scales", scales, (torch.float8_e4m3fn,))
    check_per_group("scales", scales, codes, GROUP_SIZE)
    # The tensor cores' scales have no sign, and code 127 is NaN.
    check_between("the e4m3 codes of scales", scales.view(torch.uint8), 0, 126)
    parts = Unpacked(
        codes, E4M3.decode(scales.view(torch.uint8)), None,
        per_row("global_scale", global_scale, codes), codes.shape[-1], GROUP_SIZE,
        input_scale=checked_input_scale(input_scale, codes),
    )  # fmt: skip
    return with_act_bits(wrap_weight(QuantizedWeight, _FORMAT.pack(parts)), act_bits)


def nvfp4_parts(weight: QuantizedWeight) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`nvfp4_weight`'s codes, scales, global scale [..., N] and input scale."""
    check_choice("weight's format", weight.format, (NVFP4,))
    w = unwrap_weight(weight)
    scales = as_bytes(w.group_scales)[..., : ceil_div(w.in_features, GROUP_SIZE)].contiguous()
    codes = _unpack_codes(w.codes)[..., : w.in_features].contiguous()
    return codes, scales.view(torch.float8_e4m3fn), w.row_scales, w.input_scale


class Nvfp4Format(ScaledFormat):
    def decode(self, codes: Tensor) -> Tensor:
        return E2M1.decode(codes)

    def pack(self, parts: Unpacked) -> PackedWeight:
        codes = _pack_codes(parts.codes)
        scales = pad_to(E4M3.encode(parts.group_scales), 8 * codes.shape[-1] // GROUP_SIZE)
        return self.packed(parts, codes, as_words(scales))

    def unpack(self, w: PackedWeight) -> Unpacked:
        return unpacked(w, _unpack_codes(w.codes), E4M3.decode(as_bytes(w.group_scales)))

    def empty_input(self, x: Tensor, group_size: int | None) -> PackedInput:
        rows, width = x.shape[:-1], padded(x.shape[-1])
        return PackedInput(
            x.new_empty(*rows, width // 8, dtype=torch.int32),
            x.new_empty(rows, dtype=torch.float32),
            x.new_empty(*rows, width // GROUP_SIZE // 4, dtype=torch.int32),
        )

    def round_input(
        self, x: Tensor, group_size: int | None, input_scale: Tensor | None
    ) -> PackedInput:
        groups = pad_to(x.float(), padded(x.shape[-1])).unflatten(-1, (-1, GROUP_SIZE))
        absmax = groups.abs().amax(-1)
        row_scales = input_row_scales(absmax.amax(-1), LARGEST, input_scale)
        units = row_scales[..., None]
        scales = E4M3.encode(absmax * (units * E2M1.largest).reciprocal())
        steps = E4M3.decode(scales) * units
        codes = E2M1.encode(groups * steps.reciprocal().where(steps > 0, 0)[..., None])
        return PackedInput(_pack_codes(codes.flatten(-2)), row_scales, as_words(scales))

    def dequantize_input(
        self, x: PackedInput, smoothing: Tensor | None, in_features: int, rotation: int
    ) -> Tensor:
        groups = E2M1.decode(_unpack_codes(x.values)).unflatten(-1, (-1, GROUP_SIZE))
        values = (groups * E4M3.decode(as_bytes(x.group_scales))[..., None]).flatten(-2)
        return values[..., :in_features] * x.row_scales[..., None]


def _pack_codes(codes: Tensor) -> Tensor:
    return as_words(pack_nibbles(swap_axes(pad_to(codes, padded(codes.shape[-1])), 4, 2)))


def _unpack_codes(words: Tensor) -> Tensor:
    return swap_axes(unpack_nibbles(as_bytes(words)), 2, 4)


_FORMAT = register_format(
    Nvfp4Format(
        name=NVFP4,
        family=NVFP4,
        group_sizes=(GROUP_SIZE,),
        act_bits=(4, 16),
        mainloop=FP4_MMA,
        scales_row_dim=-2,
        decodes_scaled=True,
    )
)
