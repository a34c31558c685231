# mypy: disable-error-code="valid-type"
"""What GPTQ, AWQ and compressed-tensors share: 4-bit integers with scales and zero points."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.checkpoints.schemes.layer import StoredLayer, take_rows, whole_groups
from fusedops.checkpoints.sharding import Span, whole
from fusedops.gemm.ops import (
    Parts,
    QuantizedWeight,
    pack_int4,
    uint4_weight,
    unpack_nibbles,
    with_act_bits,
)
from fusedops.runtime.sizes import count_groups

_INT4_GROUP_SIZES = (32, 64, 128)  # a multiple of the last repeats its scale
_INT4_MAX_FEATURES = 65536


class Groups(NamedTuple):
    """A whole layer's scales and zero points."""

    size: int | None  # None is one group for each row
    scales: Tensor  # [N, G]
    zeros: Tensor | None  # [N, G]; None is 8 throughout
    g_idx: Tensor | None = None  # [K], each feature's group under act-order

    def columns_to_read(self, k: Span) -> Span:
        """The features to unpack for `k`. They are whole groups, and whole words of 8 codes."""
        if self.g_idx is not None:
            return whole(k.size)
        return whole_groups(whole_groups(k, self.size or 1), 8)


def unpack_words(words: Tensor) -> Tensor:
    """Unpack int32 [..., W] into uint8 [..., 8 W], lowest nibble first."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return unpack_nibbles(pairs).view(*words.shape[:-1], -1)


def read_g_idx(
    layer: StoredLayer, key: str, features: int, group_size: int | None
) -> Tensor | None:
    """Return each feature's group, or None if the groups are in their natural order."""
    g_idx = layer.read(key, [features], torch.int32, torch.int64)
    if g_idx.min() < 0 or g_idx.max() >= (count := count_groups(features, group_size)):
        layer.fail(key, f"has a value outside 0 to {count - 1}")
    natural = torch.arange(features, device=g_idx.device) // (group_size or features)
    return None if (g_idx == natural).all() else g_idx


def integer_weight(
    codes: Tensor, groups: Groups, n: Sequence[Span], k: Span, act_bits: int = 16
) -> QuantizedWeight:
    """Pack uint8 `codes`, which are the rows in `n` and the `columns_to_read` for `k`.

    A symmetric weight becomes an `Int4Weight` where it can, since that takes 4-bit and 8-bit
    activations too.
    """
    size, read = groups.size, groups.columns_to_read(k)
    columns = read.as_slice(size) if size else slice(None)
    scales = take_rows(groups.scales, n)[:, columns]
    zeros = None if groups.zeros is None else take_rows(groups.zeros, n)[:, columns]
    fits = size in (None, *_INT4_GROUP_SIZES) or (size or 0) % _INT4_GROUP_SIZES[-1] == 0
    is_plain = zeros is None and groups.g_idx is None and read == k
    if not (is_plain and fits and k.length <= _INT4_MAX_FEATURES):
        return uint4_weight(codes, scales, zeros, group_size=size, g_idx=groups.g_idx)
    scales, signed = scales.float(), codes.view(torch.int8) - 8
    if size is None:
        parts = Parts(
            signed, torch.ones_like(scales, dtype=torch.uint8), scales[:, 0], None, None, 1
        )
    else:
        small = min(size, _INT4_GROUP_SIZES[-1])
        repeated = scales[:, torch.arange(0, k.length, small, device=scales.device) // size]
        parts = Parts(signed, repeated, scales.new_ones(len(scales)), None, small, 1)
    return with_act_bits(pack_int4(parts), act_bits)
