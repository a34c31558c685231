"""The quantized weight and activation that users hold. Their fields are private."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fusedops.gemm import reference
from fusedops.gemm.format import Basis, unpack
from fusedops.runtime.pytrees import register_pytree


@dataclass(frozen=True, eq=False, repr=False)
class _Quantized:
    _row_scales: Tensor
    _features: int
    _group_size: int | None
    _rotation: int

    @property
    def _basis(self) -> Basis:
        return Basis(self._features, self._group_size, self._rotation)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._row_scales.shape, self._features))


@dataclass(frozen=True, eq=False, repr=False)
class Int4Weight(_Quantized):
    """A weight [N, K], or experts' [E, N, K], at two codes a byte. See `quantize_weight`."""

    _codes: Tensor
    _multipliers: Tensor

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
        values = unpack(self._codes, self._multipliers)
        return reference.dequantize(values, self._row_scales, self._basis)

    def __repr__(self) -> str:
        return (
            f"Int4Weight(shape={list(self.shape)}, group_size={self.group_size}, "
            f"device={self.device})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedActivation(_Quantized):
    """Activations [..., K], ready for one or more weights. See `quantize_activation`."""

    # Multiplier times code, a byte each: Hopper multiplies nothing narrower.
    _values: Tensor
    _dtype_name: str

    @property
    def dtype(self) -> torch.dtype:
        """What the activations were, and what their products will be."""
        return getattr(torch, self._dtype_name)

    def dequantize(self) -> Tensor:
        """The activations that the codes stand for: fp32, in the original basis."""
        return reference.dequantize(self._values, self._row_scales, self._basis)

    def __repr__(self) -> str:
        return f"QuantizedActivation(shape={list(self.shape)}, dtype={self.dtype})"


_BASIS = ("_features", "_group_size", "_rotation")
register_pytree(Int4Weight, constants=_BASIS)
register_pytree(QuantizedActivation, constants=(*_BASIS, "_dtype_name"))
