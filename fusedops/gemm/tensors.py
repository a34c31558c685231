"""The quantized weight and activation that users hold. Their fields are private."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fusedops.gemm import format, reference, stored
from fusedops.gemm.format import Rounding
from fusedops.runtime.checks import check_range
from fusedops.runtime.pytrees import register_pytree


@dataclass(frozen=True, eq=False, repr=False)
class _Quantized:
    _row_scales: Tensor
    _group_scales: Tensor
    _smoothing: Tensor | None
    _features: int
    _group_size: int | None
    _rotation: int
    _float_scales: bool
    # Of the smoothing's bytes, so that comparing two needs no read from the device.
    _smoothing_digest: str | None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._row_scales.shape, self._features))


@dataclass(frozen=True, eq=False, repr=False)
class Int4Weight(_Quantized):
    """A weight [N, K], or experts' [E, N, K], at two codes a byte. See `quantize_weight`."""

    _codes: Tensor

    @property
    def group_size(self) -> int | None:
        return self._group_size

    @property
    def device(self) -> torch.device:
        return self._codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in pytree.tree_leaves(self))

    def to(self, device: torch.device | str | int) -> Self:
        target = torch.device(device)
        return pytree.tree_map(lambda tensor: tensor.to(target), self)

    def dequantize(self) -> Tensor:
        """The weight that the codes stand for: fp32, in the original basis."""
        values = reference.weight_values(self._codes, self._group_scales, self._group_size)
        matrix = reference.unrotate(values, self._row_scales, self._features, self._rotation)
        return matrix if self._smoothing is None else matrix * self._smoothing

    def shard(self, dim: int, rank: int, world_size: int) -> Self:
        """One of `world_size` equal slices. Along K, a slice must be whole groups and blocks."""
        check_range("dim", dim, -len(self.shape), len(self.shape) - 1)
        check_range("rank", rank, 0, world_size - 1)
        dim %= len(self.shape)
        cuts_features = dim == len(self.shape) - 1 and world_size > 1
        unit = max(self._group_size or 1, self._rotation) if cuts_features else 1
        if self.shape[dim] % (world_size * unit):
            raise ValueError(
                f"world_size is {world_size}, which doesn't cut {self.shape[dim]} "
                f"into multiples of {unit}"
            )

        def cut(tensor: Tensor, along: int = dim) -> Tensor:
            size = tensor.shape[along] // world_size
            return tensor.narrow(along, rank * size, size).clone()

        codes, group_scales, row_scales, smoothing, *_ = self._parts()
        if cuts_features:
            group_scales = cut(group_scales) if self._group_size else group_scales
            smoothing = None if smoothing is None else cut(smoothing, 0)
        elif world_size > 1:
            group_scales, row_scales = cut(group_scales), cut(row_scales)
        return self._from_parts(
            stored.Parts(
                cut(codes), group_scales, row_scales, smoothing, self._group_size, self._rotation
            )
        )

    def state_dict(self) -> dict[str, Tensor]:
        """Plain tensors in a versioned format, which every later release will read."""
        return stored.to_state(self._parts())

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> Self:
        return cls._from_parts(stored.from_state(state))

    def _parts(self) -> stored.Parts:
        features, group_size = self._features, self._group_size
        scales = format.unpack_group_scales(self._group_scales, group_size, features)
        return stored.Parts(
            format.unpack_codes(self._codes)[..., :features],
            scales[..., : stored.count_groups(features, group_size)],
            self._row_scales,
            self._smoothing,
            group_size,
            self._rotation,
        )

    @classmethod
    def _from_parts(cls, parts: stored.Parts) -> Self:
        """The weight owns its tensors: none is shared with `parts`."""
        features, smoothing, digest = parts.codes.shape[-1], parts.smoothing, None
        if smoothing is not None:
            smoothing = smoothing.detach().clone(memory_format=torch.contiguous_format)
            digest = hashlib.sha256(smoothing.cpu().numpy().tobytes()).hexdigest()[:12]
        return cls(
            parts.row_scales.detach().clone(memory_format=torch.contiguous_format),
            format.pack_group_scales(parts.group_scales.detach(), parts.group_size, features),
            smoothing,
            features,
            parts.group_size,
            parts.rotation,
            parts.group_scales.is_floating_point(),
            digest,
            format.pack_codes(parts.codes),
        )

    def _rounding(self, bits: int) -> Rounding:
        return Rounding(self._smoothing, self._group_size, self._rotation, self._float_scales, bits)

    def __repr__(self) -> str:
        scales = "float" if self._float_scales else "integer"
        return (
            f"Int4Weight(shape={list(self.shape)}, group_size={self.group_size}, "
            f"scales={scales!r}, device={self.device})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedActivation(_Quantized):
    """Activations [..., K], ready for one or more weights. See `quantize_activation`."""

    # A byte each, since Hopper multiplies nothing narrower.
    _values: Tensor
    _dtype_name: str
    # The activations themselves, only if they need a gradient. Backward never saves them.
    _source: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        """What the activations were, and what their products will be."""
        return getattr(torch, self._dtype_name)

    def dequantize(self) -> Tensor:
        """What the codes stand for, in fp32 and the original basis. Gradients go through."""
        values = reference.times_groups(self._values.float(), self._group_scales)
        x = reference.unrotate(values, self._row_scales, self._features, self._rotation)
        x = x if self._smoothing is None else x / self._smoothing
        return x if self._source is None else x + (self._source - self._source.detach())

    def __repr__(self) -> str:
        return f"QuantizedActivation(shape={list(self.shape)}, dtype={self.dtype})"


def basis_of(quantized: _Quantized) -> dict[str, object]:
    """What a weight and an activation must agree on."""
    return {
        "K": quantized._features,
        "group_size": quantized._group_size,
        "rotation": quantized._rotation,
        "float_scales": quantized._float_scales,
        "smoothing": quantized._smoothing_digest,
    }


_BASIS = ("_features", "_group_size", "_rotation", "_float_scales", "_smoothing_digest")
register_pytree(Int4Weight, constants=_BASIS)
register_pytree(QuantizedActivation, constants=(*_BASIS, "_dtype_name"))
