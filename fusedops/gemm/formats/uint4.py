"""Asymmetric int4 in groups, as GPTQ, AWQ and compressed-tensors store it: (code - zero) * scale.

``codes`` are in `pack_k_blocks`' order. ``group_scales`` are int32 [..., groups, N], so that a
tile's words are neighbours. A word is an fp32 scale whose low five bits, which a 16-bit scale
leaves empty, hold the zero point. An fp32 scale needs those bits, and then a group takes two rows:
the scales and the zero points. A weight with no groups repeats its row for each K block.
"""

import math

import torch
from torch import Tensor

from fusedops.gemm.formats.base import PackedWeight, register_format
from fusedops.gemm.formats.packing import K_BLOCK, pack_k_blocks, pad_to, unpack_k_blocks
from fusedops.gemm.formats.scaled import (
    ScaledFormat,
    Unpacked,
    check_between,
    check_codes,
    check_finite,
    check_per_group,
    unpacked,
)
from fusedops.gemm.formats.tensors import QuantizedWeight, wrap_weight
from fusedops.runtime.checks import FLOATS, INDICES, check_dtype, check_range

UINT4, UINT4_FP32_SCALES = "uint4", "uint4 with fp32 scales"
ZERO_MASK = 31


def uint4_weight(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    group_size: int | None,
    g_idx: Tensor | None = None,
) -> QuantizedWeight:
    """Pack a weight whose values are ``(code - zero) * scale``.

    Args:
        codes: uint8 [N, K] or [E, N, K], from 0 to 15.
        scales: [..., N, groups].
        zeros: integers [..., N, groups], from 0 to 16. They are 8 if left out.
        group_size: any, or None for one group in a row.
        g_idx: [K] or [E, K], each feature's group under act-order.
    """
    check_codes("codes", codes)
    if group_size is not None:
        check_range("group_size", group_size, 1)
    check_dtype("scales", scales, FLOATS)
    check_per_group("scales", scales, codes, group_size)
    check_finite("scales", scales)
    zeros = torch.full_like(scales, 8, dtype=torch.uint8) if zeros is None else zeros
    check_dtype("zeros", zeros, (torch.uint8, torch.int8, torch.int16, *INDICES))
    check_per_group("zeros", zeros, codes, group_size)
    check_between("zeros", zeros, 0, 16)

    k, rows = codes.shape[-1], scales.new_ones(codes.shape[:-1], dtype=torch.float32)
    form = _FP32_SCALES if scales.dtype == torch.float32 else _16_BIT_SCALES
    group_size = None if scales.shape[-1] == 1 else group_size
    parts = Unpacked(codes, scales.float(), zeros.to(torch.uint8), rows, k, group_size)
    features = torch.arange(k, device="cpu")
    groups = in_order = features // (group_size or k)
    if g_idx is not None:
        check_dtype("g_idx", g_idx, INDICES)
        if g_idx.shape not in ((k,), (*codes.shape[:-2], k)):
            raise ValueError(f"g_idx has shape {list(g_idx.shape)}, expected [K={k}] or [E, K]")
        check_between("g_idx", g_idx, 0, scales.shape[-1] - 1)
        groups = g_idx.cpu().long()

    usable = group_size and math.gcd(group_size, K_BLOCK)
    if (groups == in_order).all() and (usable is None or usable in form.group_sizes):
        packed = form.pack(parts.refined(usable) if usable else parts)
    elif groups.ndim == 1:
        packed = form.pack(form.regroup(parts, features, groups))
    else:
        experts = (
            Unpacked(codes[e], scales[e].float(), zeros[e].byte(), rows[e], k, group_size)
            for e in range(len(codes))
        )
        pairs = zip(experts, groups, strict=True)
        packed = form.stack([form.pack(form.regroup(each, features, own)) for each, own in pairs])
    return wrap_weight(QuantizedWeight, packed)


class Uint4Format(ScaledFormat):
    def decode(self, codes: Tensor) -> Tensor:
        return codes.float()

    def pack(self, parts: Unpacked) -> PackedWeight:
        codes, size = pack_k_blocks(parts.codes), parts.group_size or K_BLOCK
        groups = parts if parts.group_size else parts.refined(K_BLOCK)
        assert groups.zeros is not None
        count = 8 * codes.shape[-1] // size
        scales = pad_to(groups.group_scales, count).view(torch.int32)
        zeros = pad_to(groups.zeros, count).int()
        words = scales | zeros if self.name == UINT4 else torch.stack([scales, zeros], -1)
        return self.packed(parts, codes, words.flatten(scales.ndim - 1).mT)

    def unpack(self, w: PackedWeight) -> Unpacked:
        words = w.group_scales.mT
        if self.name == UINT4:
            scales, zeros = words & ~ZERO_MASK, words & ZERO_MASK
        else:
            scales, zeros = words[..., ::2], words[..., 1::2]
        if w.group_size is None:
            scales, zeros = scales[..., :1], zeros[..., :1]
        return unpacked(w, unpack_k_blocks(w.codes), scales.view(torch.float32), zeros.byte())


_16_BIT_SCALES, _FP32_SCALES = (
    register_format(Uint4Format(name=name, family=UINT4, group_sizes=(128, 64, 32)))
    for name in (UINT4, UINT4_FP32_SCALES)
)
