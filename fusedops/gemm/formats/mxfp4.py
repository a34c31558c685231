"""MXFP4: e2m1 codes, with a power of two for each 32.

``codes`` are in `pack_k_blocks`' order. A row's largest scale is its ``row_scales``, so that a
decoded tile fits fp16. ``group_scales`` are int32 [..., K blocks, N], and byte j says how many
times that scale is halved for the block's group j.
"""

import torch
from torch import Tensor

from fusedops.gemm.formats.base import PackedWeight, register_format
from fusedops.gemm.formats.minifloats import E2M1, decode_e8m0, encode_e8m0
from fusedops.gemm.formats.packing import as_bytes, as_words, pack_k_blocks, pad_to, unpack_k_blocks
from fusedops.gemm.formats.scaled import (
    ScaledFormat,
    Unpacked,
    check_between,
    check_codes,
    check_per_group,
    unpacked,
)
from fusedops.gemm.formats.tensors import QuantizedWeight, wrap_weight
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
    def decode(self, codes: Tensor) -> Tensor:
        return E2M1.decode(codes)

    def pack(self, parts: Unpacked) -> PackedWeight:
        codes = pack_k_blocks(parts.codes)
        exponents = pad_to(encode_e8m0(parts.group_scales), 8 * codes.shape[-1] // GROUP_SIZE)
        # A group of zeros may have any scale, and must not set the row's.
        is_used = (pad_to(parts.codes, 8 * codes.shape[-1]) & 7).unflatten(-1, (-1, GROUP_SIZE))
        exponents = exponents * is_used.bool().any(-1)
        largest = exponents.amax(-1, keepdim=True)
        parts = parts._replace(row_scales=decode_e8m0(largest[..., 0]))
        return self.packed(parts, codes, as_words(largest - exponents).mT)

    def unpack(self, w: PackedWeight) -> Unpacked:
        exponents = encode_e8m0(w.row_scales)[..., None] - as_bytes(w.group_scales.mT)
        parts = unpacked(w, unpack_k_blocks(w.codes), decode_e8m0(exponents))
        return parts._replace(row_scales=torch.ones_like(w.row_scales))


_FORMAT = register_format(
    Mxfp4Format(name=MXFP4, family=MXFP4, group_sizes=(GROUP_SIZE,), decodes_scaled=True)
)
