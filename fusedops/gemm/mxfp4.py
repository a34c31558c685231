"""MXFP4: e2m1 codes, with a power of two for each 32.

``codes`` are in `pack_runs`' order. A row's largest scale is its ``row_scales``, so that a decoded
tile fits fp16. ``group_scales`` are int32 [..., runs, N], and byte j says how many times that
scale is halved for the run's group j.
"""

import torch
from torch import Tensor

from fusedops.gemm.formats import FORMATS, PackedWeight
from fusedops.gemm.minifloats import E2M1, decode_e8m0, encode_e8m0
from fusedops.gemm.packing import as_bytes, as_words, pack_runs, pad_to, unpack_runs
from fusedops.gemm.scaled import (
    ScaledFormat,
    Unpacked,
    check_between,
    check_codes,
    check_per_group,
    unpacked,
)
from fusedops.gemm.tensors import QuantizedWeight, wrap_weight
from fusedops.runtime.checks import check_dtype

MXFP4 = "mxfp4"
GROUP_SIZE = 32


def mxfp4_weight(codes: Tensor, scales: Tensor) -> QuantizedWeight:
    """Pack a weight whose values are ``code * 2 ** (scale - 127)``.

    Args:
        codes: uint8 [N, K] or [E, N, K], e2m1 codes.
        scales: uint8 [..., N, ceil(K / 32)].
    """
    check_codes("codes", codes)
    check_dtype("scales", scales, (torch.uint8,))
    check_per_group("scales", scales, codes, GROUP_SIZE)
    check_between("scales", scales, 0, 254)  # 255 is NaN
    rows = codes.new_ones(codes.shape[:-1], dtype=torch.float32)
    parts = Unpacked(codes, decode_e8m0(scales), None, rows, codes.shape[-1], GROUP_SIZE)
    return wrap_weight(QuantizedWeight, _FORMAT.pack(parts))


class Mxfp4Format(ScaledFormat):
    name = family = MXFP4
    act_bits = (16,)
    group_sizes = (GROUP_SIZE,)

    def decode(self, codes: Tensor) -> Tensor:
        return E2M1.decode(codes)

    def pack(self, parts: Unpacked) -> PackedWeight:
        codes = pack_runs(parts.codes)
        exponents = pad_to(encode_e8m0(parts.group_scales), 8 * codes.shape[-1] // GROUP_SIZE)
        # A group of zeros may have any scale, and must not set the row's.
        is_used = (pad_to(parts.codes, 8 * codes.shape[-1]) & 7).unflatten(-1, (-1, GROUP_SIZE))
        exponents = exponents * is_used.bool().any(-1)
        largest = exponents.amax(-1, keepdim=True)
        parts = parts._replace(row_scales=decode_e8m0(largest[..., 0]))
        return self.packed(parts, codes, as_words(largest - exponents).mT)

    def unpack(self, w: PackedWeight) -> Unpacked:
        exponents = encode_e8m0(w.row_scales)[..., None] - as_bytes(w.group_scales.mT)
        parts = unpacked(w, unpack_runs(w.codes), decode_e8m0(exponents))
        return parts._replace(row_scales=torch.ones_like(w.row_scales))


FORMATS[MXFP4] = _FORMAT = Mxfp4Format()
