"""Random weights like a call's, for the first-use trials of the quantized GEMMs."""

import torch
from torch import Tensor

from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.formats.fp8 import FP8
from fusedops.gemm.formats.int4 import INTEGER_SCALES
from fusedops.gemm.formats.mxfp4 import MXFP4
from fusedops.gemm.formats.uint4 import UINT4, UINT4_FP32_SCALES

_ONE = 0x3F800000  # in fp32
_BF16_MANTISSA = 0x007F0000
# The bits of a word of group scales that may be random, and what is then added to it.
_SCALE_WORDS = {
    INTEGER_SCALES: (0x0F0F0F0F, 0x01010101),
    MXFP4: (0x03030303, 0),
    UINT4: (_BF16_MANTISSA | 15, _ONE),  # with the zero point
}
# Without this bit of its exponent, an e4m3 value is below 2, and no NaN.
_SMALL_E4M3 = 0xBFBFBFBF - 2**32


def normal_like(
    generator: torch.Generator, like: Tensor, *shape: int, dtype: torch.dtype | None = None
) -> Tensor:
    return like.new_empty(shape, dtype=dtype).normal_(generator=generator)


def noise_weight(generator: torch.Generator, w: PackedWeight, *rows: int) -> PackedWeight:
    """A weight [*rows, K] with `w`'s settings, whose results are of about its inputs' size."""

    def words(*shape: int) -> Tensor:
        return w.codes.new_empty(shape).random_(-(2**31), 2**31, generator=generator)

    *experts, n = rows
    codes = words(*rows, w.codes.shape[-1])
    mask, base = _SCALE_WORDS.get(w.format, (_BF16_MANTISSA, _ONE))
    scales = words(*experts, w.group_scales.shape[-2], n).bitwise_and_(mask).add_(base)
    if w.format == UINT4_FP32_SCALES:
        scales[..., 1::2, :].random_(0, 17, generator=generator)
    if w.format == FP8:
        codes.bitwise_and_(_SMALL_E4M3)
        # A weight in whole blocks shares its verdict with one in rows, whose path is the longer.
        # So that one is timed, and a single block checks the other.
        scales[..., 128:256] = scales[..., :1].clone()
    largest = {FP8: 2, INTEGER_SCALES: 64}.get(w.format, 8)
    order = None
    if w.order is not None:
        order = words(*experts, w.columns).argsort(-1).int()
        order.masked_fill_(order >= w.in_features, -1)
    return w._replace(
        codes=codes,
        row_scales=normal_like(generator, w.row_scales, *rows) * (w.in_features**-0.5 / largest),
        group_scales=scales.view(w.group_scales.dtype),
        smoothing=None if w.smoothing is None else torch.ones_like(w.smoothing),
        order=order,
        input_scale=None,
    )
