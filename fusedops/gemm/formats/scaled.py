"""What the checkpoints' formats share: a value is (code - zero) * group scale * row scale."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.gemm.formats.base import PackedWeight, WeightFormat
from fusedops.gemm.formats.packing import K_BLOCK, MAX_FEATURES, MIN_ABSMAX, owned, pad_to
from fusedops.runtime.checks import check_dtype, check_range
from fusedops.runtime.sizes import count_groups

_MAX_COLUMNS = 2 * MAX_FEATURES  # once small or uneven groups are padded


class Unpacked(NamedTuple):
    """A weight with a byte for each code, which is the easiest form to cut and join."""

    codes: Tensor  # uint8 [..., N, columns]
    group_scales: Tensor  # fp32 [..., N, groups]
    zeros: Tensor | None  # uint8 [..., N, groups]
    row_scales: Tensor  # fp32 [..., N]
    in_features: int
    group_size: int | None
    order: Tensor | None = None  # as in `PackedWeight`; without one, the columns are the features
    input_scale: Tensor | None = None

    def with_groups(self, groups: Tensor, group_size: int | None) -> "Unpacked":
        """Take the scales and zeros of `groups`, which are indices."""
        groups = groups.to(self.codes.device)
        zeros = None if self.zeros is None else self.zeros[..., groups]
        scales = self.group_scales[..., groups]
        return self._replace(group_scales=scales, zeros=zeros, group_size=group_size)

    def refined(self, group_size: int) -> "Unpacked":
        """The same weight in smaller groups. `group_size` must divide the present one."""
        starts = torch.arange(0, self.codes.shape[-1], group_size, device=self.codes.device)
        return self.with_groups(starts // (self.group_size or 2**62), group_size)


class ScaledFormat(WeightFormat):
    """A format with no smoothing and no rotation."""

    @abstractmethod
    def pack(self, parts: Unpacked) -> PackedWeight:
        """Lay out the codes and group scales, padded to whole K blocks, for `packed`."""

    @abstractmethod
    def unpack(self, w: PackedWeight) -> Unpacked:
        """The inverse of `pack`, except that columns and groups are padded to whole K blocks."""

    @abstractmethod
    def decode(self, codes: Tensor) -> Tensor:
        """The codes' fp32 values."""

    def dequantize(self, w: PackedWeight) -> Tensor:
        parts = self.unpack(w)
        values = self.decode(parts.codes).unflatten(-1, (parts.group_scales.shape[-1], -1))
        if parts.zeros is not None:
            values -= parts.zeros[..., None]
        values *= (parts.group_scales * parts.row_scales[..., None])[..., None]
        columns = values.flatten(-2)
        if w.order is None:
            return columns[..., : w.in_features].contiguous()
        # Padding goes to a spare feature, which is dropped.
        targets = (w.order.long() + 1).unsqueeze(-2).expand(columns.shape)
        matrix = columns.new_zeros(*w.shape[:-1], w.in_features + 1)
        return matrix.scatter_add_(-1, targets, columns)[..., 1:].contiguous()

    def slice_features(self, w: PackedWeight, start: int, size: int) -> PackedWeight:
        if len(w.shape) == 3 and w.order is not None:
            experts = (self.slice_features(w.expert(e), start, size) for e in range(w.shape[0]))
            return self.stack(list(experts))
        parts, group_size = self.unpack(w), w.group_size and math.gcd(w.group_size, size)
        if w.order is None and (group_size is None or group_size in self.group_sizes):
            if group_size is not None:
                starts = torch.arange(start, start + size, group_size, device=w.codes.device)
                parts = parts.with_groups(starts // (w.group_size or 1), group_size)
            codes = parts.codes[..., start : start + size]
            return self.pack(parts._replace(codes=codes, in_features=size))
        if self.act_bits != (16,):  # quantized activations can't be gathered
            raise ValueError(
                f"a slice of {size} features would cut {self.family}'s groups, "
                f"expected a multiple of {self.group_sizes[-1]}"
            )
        features = _order_of(w.expert(0) if len(w.shape) == 3 else w).cpu() - start
        features[(features < 0) | (features >= size)] = -1
        groups = torch.arange(len(features), device="cpu") // (w.group_size or len(features))
        return self.pack(self.regroup(parts._replace(in_features=size), features, groups))

    def regroup(self, parts: Unpacked, features: Tensor, groups: Tensor) -> Unpacked:
        """Sort the columns by group, and pad each group to a multiple of a size that kernels take.

        Column c holds feature ``features[c]``, or none if that is -1, and is in ``groups[c]``.
        Both are on the CPU.
        """
        columns = (features >= 0).nonzero()[:, 0]
        columns = columns[groups[columns].argsort(stable=True)]
        groups = groups[columns]
        counts = groups.bincount()
        size = min(self.group_sizes, key=lambda size: int((-counts % size).sum()))
        padding = -counts % size
        places = torch.arange(len(columns), device="cpu") + (padding.cumsum(0) - padding)[groups]
        width = int((counts + padding).sum())
        if width > _MAX_COLUMNS:
            raise ValueError(
                f"padding {len(counts)} groups to multiples of {size} features takes {width} "
                f"columns, expected at most {_MAX_COLUMNS}"
            )
        sources = columns.new_zeros(width).scatter_(0, places, columns)
        order = columns.new_full((width,), -1).scatter_(0, places, features[columns].long())
        parts = parts.with_groups(torch.repeat_interleave((counts + padding) // size), size)
        device, k = parts.codes.device, parts.in_features
        if len(columns) == k and torch.equal(order[:k], torch.arange(k, device="cpu")):
            return parts._replace(codes=parts.codes[..., sources[:k].to(device)], order=None)
        order = order.to(device, torch.int32).expand(*parts.codes.shape[:-2], -1)
        return parts._replace(codes=parts.codes[..., sources.to(device)], order=order)

    def stack(self, experts: Sequence[PackedWeight]) -> PackedWeight:
        if any(w.order is not None for w in experts):
            width = max(w.columns for w in experts)
            experts = [self._placed(w, 0, width, _smallest_group(experts)) for w in experts]
        return super().stack(experts)

    def concatenate(self, parts: Sequence[PackedWeight]) -> PackedWeight:
        if self.share_columns(parts) or all(w.order is None for w in parts):
            return super().concatenate(parts)
        # Each part keeps its own columns, and is zero in the others'.
        order = torch.cat([_order_of(w) for w in parts], dim=-1)
        placed, start = [], 0
        for w in parts:
            wide = self._placed(w, start, order.shape[-1], _smallest_group(parts))
            placed.append(wide._replace(order=order))
            start += w.columns
        return super().concatenate(placed)

    def _placed(self, w: PackedWeight, start: int, width: int, group_size: int) -> PackedWeight:
        """The weight with `width` columns, of which its own begin at `start`."""
        parts = self.unpack(w).refined(group_size)
        columns = start, width - start - parts.codes.shape[-1]
        groups = [count // group_size for count in columns]
        return self.pack(
            parts._replace(
                codes=F.pad(parts.codes, columns),
                group_scales=F.pad(parts.group_scales, groups),
                zeros=None if parts.zeros is None else F.pad(parts.zeros, groups),
                order=F.pad(_order_of(w), columns, value=-1),
            )
        )

    def packed(self, parts: Unpacked, codes: Tensor, group_scales: Tensor) -> PackedWeight:
        """Finish `pack`, given the two tensors whose layout is the format's own."""
        order, scale = parts.order, parts.input_scale
        columns = 32 * codes.shape[-1] // self.bits
        return PackedWeight(
            self.name, codes, owned(parts.row_scales), owned(group_scales), None,
            parts.in_features, parts.group_size, 1,
            None if order is None else owned(pad_to(order, columns, -1)),
            None if scale is None else owned(scale),
        )  # fmt: skip


def unpacked(
    w: PackedWeight, codes: Tensor, group_scales: Tensor, zeros: Tensor | None = None
) -> Unpacked:
    """Finish `unpack`, given the tensors whose layout is the format's own."""
    return Unpacked(
        codes, group_scales, zeros, w.row_scales, w.in_features, w.group_size, w.order,
        w.input_scale,
    )  # fmt: skip


def input_row_scales(absmax: Tensor, largest: float, input_scale: Tensor | None) -> Tensor:
    """The calibrated scale, or the one that maps `absmax` to `largest`. NaN if that is infinite."""
    scales = absmax.clamp(min=MIN_ABSMAX) * (1 / largest) if input_scale is None else input_scale[0]
    return torch.where(absmax.isfinite(), scales, torch.nan)


def check_codes(name: str, codes: Tensor, dtype: torch.dtype = torch.uint8) -> None:
    if codes.ndim not in (2, 3):
        raise ValueError(f"{name} has shape {list(codes.shape)}, expected [N, K] or [E, N, K]")
    check_dtype(name, codes, (dtype,))
    check_range(f"the last dimension of {name}", codes.shape[-1], 1, MAX_FEATURES)
    if dtype == torch.uint8:
        check_between(name, codes, 0, 15)


def check_per_group(name: str, tensor: Tensor, codes: Tensor, group_size: int | None) -> None:
    expected = [*codes.shape[:-1], count_groups(codes.shape[-1], group_size)]
    if list(tensor.shape) != expected:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {expected}")


def check_between(name: str, tensor: Tensor, low: int, high: int) -> None:
    if not tensor.is_meta and tensor.numel():
        for value in tensor.aminmax():
            if not low <= int(value) <= high:
                raise ValueError(f"{name} holds {int(value)}, expected {low} to {high}")


def check_finite(name: str, tensor: Tensor) -> None:
    if not tensor.is_meta and not tensor.isfinite().all():
        raise ValueError(f"{name} holds an infinity or a NaN, expected finite values")


def per_row(name: str, scales: Tensor, codes: Tensor) -> Tensor:
    """Check `scales`, and broadcast them to fp32 [..., N]."""
    check_finite(name, scales)
    try:
        return scales.to(codes.device, torch.float32).broadcast_to(codes.shape[:-1])
    except RuntimeError:
        rows = list(codes.shape[:-1])
        raise ValueError(
            f"{name} has shape {list(scales.shape)}, expected one that broadcasts to {rows}"
        ) from None


def checked_input_scale(scale: Tensor | None, codes: Tensor) -> Tensor | None:
    if scale is None:
        return None
    if scale.numel() != 1:
        raise ValueError(f"input_scale has shape {list(scale.shape)}, expected one element")
    if not scale.is_meta and not 0 < float(scale) < math.inf:
        raise ValueError(f"input_scale is {float(scale)}, expected a finite number above 0")
    return scale.to(codes.device, torch.float32).reshape(1)


def _order_of(w: PackedWeight) -> Tensor:
    """The weight's order, spelt out if it has none."""
    if w.order is not None:
        return w.order
    features = torch.arange(w.in_features, dtype=torch.int32, device=w.codes.device)
    return pad_to(features, w.columns, -1).expand(*w.shape[:-2], -1)


def _smallest_group(weights: Sequence[PackedWeight]) -> int:
    return min(w.group_size or K_BLOCK for w in weights)
