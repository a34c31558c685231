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
from fusedops.gemm.packing import owned
from fusedops.gemm.tensors import WEIGHT_CONSTANTS, QuantizedWeight, unwrap_weight, wrap_weight
from fusedops.runtime.devices import DeviceFacts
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


register_pytree(Int4Weight, constants=WEIGHT_CONSTANTS)


def pack_int4(parts: Parts) -> Int4Weight:
    """Pack codes and scales into a weight that shares no tensor with them."""
    return wrap_weight(Int4Weight, _pack(parts))


@dataclass(frozen=True)
class Int4Format(WeightFormat):
    """int4 codes that are multiplied on int8 tensor cores. int4_layout.py has the layout."""

    name: str
    family: str = INTEGER_SCALES
    act_bits: tuple[int, ...] = (4, 8, 16)

    def has_tensor_cores(self, facts: DeviceFacts) -> bool:
        return True

    def dequantize(self, w: PackedWeight) -> Tensor:
        return reference.dequantize(w)

    def slice_features(self, w: PackedWeight, start: int, size: int) -> PackedWeight:
        if size % (unit := max(w.group_size or 1, w.rotation)):
            raise ValueError(
                f"world_size is {w.in_features // size}, which doesn't cut {w.in_features} "
                f"into multiples of {unit}"
            )
        parts, features = _unpack(w), slice(start, start + size)
        if w.group_size:
            groups = slice(start // w.group_size, (start + size) // w.group_size)
            parts = parts._replace(group_scales=parts.group_scales[..., groups])
        smoothing = None if w.smoothing is None else w.smoothing[features]
        return _pack(parts._replace(codes=parts.codes[..., features], smoothing=smoothing))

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
        act_bits: int,
        dtype: torch.dtype,
        source: Tensor | None,
    ) -> Tensor:
        return int4_ops.int4_gemm(x, w, bias, act_bits, dtype, source)

    def quantize_linear(
        self, x: Tensor, w: PackedWeight, bias: Tensor | None, act_bits: int
    ) -> Tensor:
        return int4_ops.int4_linear(x, w, bias, act_bits)

    def grouped(
        self, x: Tensor, w: PackedWeight, act_bits: int, max_rows: int, fuses_quantizer: bool
    ) -> GroupedOperands:
        from fusedops.gemm.kernels import float_gemm, gemm  # they need Triton

        kernels = float_gemm if act_bits == 16 else gemm
        return kernels.grouped_operands(x, w, act_bits, max_rows, fuses_quantizer)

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
