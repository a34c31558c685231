"""The int4 weight format, with integer or float group scales."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fusedops.gemm import int4_layout, int4_ops, int4_stored, reference
from fusedops.gemm.formats import FORMATS, GroupedOperands, PackedInput, PackedWeight, WeightFormat
from fusedops.gemm.int4_layout import FLOAT_SCALES, INTEGER_SCALES, quant_params
from fusedops.gemm.int4_stored import Parts
from fusedops.gemm.tensors import BASIS_FIELDS, QuantizedWeight, unwrap_weight, wrap_weight
from fusedops.runtime.pytrees import register_pytree


@dataclass(frozen=True, eq=False, repr=False)
class Int4Weight(QuantizedWeight):
    """A weight [N, K], or experts' [E, N, K], at two codes per byte. See `quantize_weight`."""

    def state_dict(self) -> dict[str, Tensor]:
        """Plain tensors in a versioned format, which every later release will read."""
        return int4_stored.to_state(_unpack(unwrap_weight(self)))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> Self:
        """The weight that `state_dict` saved. A faulty tensor raises a ValueError that names it."""
        return wrap_weight(cls, _pack(int4_stored.from_state(state)))

    def __repr__(self) -> str:
        scales = "float" if self._format == FLOAT_SCALES else "integer"
        return (
            f"Int4Weight(shape={list(self.shape)}, group_size={self.group_size}, "
            f"scales={scales!r}, device={self.device})"
        )


register_pytree(Int4Weight, constants=BASIS_FIELDS)


def pack_int4(parts: Parts) -> Int4Weight:
    """Pack codes and scales into a weight that shares no tensor with them."""
    return wrap_weight(Int4Weight, _pack(parts))


@dataclass(frozen=True)
class Int4Format(WeightFormat):
    """int4 codes that are multiplied on int8 tensor cores. int4_layout.py has the layout."""

    name: str
    act_bits: tuple[int, ...] = (4, 8)

    def dequantize(self, w: PackedWeight) -> Tensor:
        return reference.dequantize(w)

    def shard(self, w: PackedWeight, dim: int, rank: int, world_size: int) -> PackedWeight:
        cuts_k = dim == len(w.shape) - 1 and world_size > 1
        unit = max(w.group_size or 1, w.rotation) if cuts_k else 1
        if w.shape[dim] % (world_size * unit):
            raise ValueError(
                f"world_size is {world_size}, which doesn't cut {w.shape[dim]} "
                f"into multiples of {unit}"
            )

        def cut(tensor: Tensor, along: int = dim) -> Tensor:
            size = tensor.shape[along] // world_size
            return tensor.narrow(along, rank * size, size)

        parts = _unpack(w)
        group_scales, row_scales, smoothing = parts.group_scales, parts.row_scales, parts.smoothing
        if cuts_k:
            group_scales = cut(group_scales) if w.group_size else group_scales
            smoothing = None if smoothing is None else cut(smoothing, 0)
        elif world_size > 1:
            group_scales, row_scales = cut(group_scales), cut(row_scales)
        return _pack(
            Parts(cut(parts.codes), group_scales, row_scales, smoothing, w.group_size, w.rotation)
        )

    def quantize_input(self, x: Tensor, w: PackedWeight, act_bits: int) -> PackedInput:
        return int4_ops.quantize_activation(x, quant_params(w, act_bits))

    def dequantize_input(
        self, x: PackedInput, smoothing: Tensor | None, in_features: int, rotation: int
    ) -> Tensor:
        values = reference.times_groups(x.values.float(), x.group_scales)
        unrotated = reference.unrotate(values, x.row_scales, in_features, rotation)
        return unrotated if smoothing is None else unrotated / smoothing

    def linear(
        self,
        x: PackedInput,
        w: PackedWeight,
        bias: Tensor | None,
        dtype: torch.dtype,
        source: Tensor | None,
    ) -> Tensor:
        return int4_ops.int4_gemm(x, w, bias, dtype, source)

    def quantize_linear(
        self, x: Tensor, w: PackedWeight, bias: Tensor | None, act_bits: int
    ) -> Tensor:
        return int4_ops.int4_linear(x, w, bias, act_bits)

    def grouped(self, x: Tensor, w: PackedWeight, act_bits: int, max_rows: int) -> GroupedOperands:
        from fusedops.gemm.kernels.gemm import grouped_operands  # needs Triton

        return grouped_operands(x, w, act_bits, max_rows)

    def norm_quantize(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor,
        eps: float,
        w: PackedWeight,
        act_bits: int,
    ) -> tuple[PackedInput, Tensor]:
        params = quant_params(w, act_bits)
        *packed, new_residual = int4_ops.norm_quantize(x, residual, norm_weight, eps, params)
        return PackedInput(*packed), x if residual is None else new_residual

    def swiglu_quantize(self, gate_up: Tensor, w: PackedWeight, act_bits: int) -> PackedInput:
        return int4_ops.swiglu_quantize(gate_up, quant_params(w, act_bits))


FORMATS.update({name: Int4Format(name) for name in (INTEGER_SCALES, FLOAT_SCALES)})


def _pack(parts: Parts) -> PackedWeight:
    def owned(tensor: Tensor) -> Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    in_features, group_scales = parts.codes.shape[-1], parts.group_scales.detach()
    return PackedWeight(
        format=FLOAT_SCALES if group_scales.is_floating_point() else INTEGER_SCALES,
        codes=int4_layout.pack_codes(parts.codes),
        row_scales=owned(parts.row_scales),
        group_scales=int4_layout.pack_group_scales(group_scales, parts.group_size, in_features),
        smoothing=None if parts.smoothing is None else owned(parts.smoothing),
        in_features=in_features,
        group_size=parts.group_size,
        rotation=parts.rotation,
    )


def _unpack(w: PackedWeight) -> Parts:
    scales = int4_layout.unpack_group_scales(w.group_scales, w.group_size, w.in_features)
    return Parts(
        codes=int4_layout.unpack_codes(w.codes)[..., : w.in_features],
        group_scales=scales[..., : int4_stored.count_groups(w.in_features, w.group_size)],
        row_scales=w.row_scales,
        smoothing=w.smoothing,
        group_size=w.group_size,
        rotation=w.rotation,
    )
