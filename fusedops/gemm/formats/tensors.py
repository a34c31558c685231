"""The quantized weight and activation that users hold, in any format. Their fields are private."""

import hashlib
from dataclasses import dataclass, replace
from typing import NoReturn, Self, TypeVar

import torch
from torch import Tensor

from fusedops.gemm.formats.base import FORMATS, PackedInput, PackedWeight, WeightFormat
from fusedops.runtime.checks import check_choice, check_range
from fusedops.runtime.compat import pytree
from fusedops.runtime.pytrees import register_pytree

BASIS_FIELDS = ("_format", "_in_features", "_group_size", "_rotation", "_smoothing_digest")
WEIGHT_CONSTANTS = (*BASIS_FIELDS, "_act_bits")
_DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


@dataclass(frozen=True, eq=False, repr=False)
class _Quantized:
    _row_scales: Tensor
    _group_scales: Tensor
    _smoothing: Tensor | None
    _format: str
    _in_features: int
    _group_size: int | None
    _rotation: int
    # Of the smoothing's bytes, so that comparing two needs no read from the device.
    _smoothing_digest: str | None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._row_scales.shape, self._in_features))


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight(_Quantized):
    """A quantized weight [N, K], or experts' [E, N, K], in any format. It stays packed."""

    _codes: Tensor
    _order: Tensor | None
    _input_scale: Tensor | None
    _act_bits: int

    @property
    def format(self) -> str:
        """Its format as `quantize_weight` names it, such as ``"int4"`` or ``"nvfp4"``."""
        return format_of(self).family

    @property
    def act_bits(self) -> int:
        """The width of the activations that the weight was made for, and by default runs with."""
        return self._act_bits

    @property
    def group_size(self) -> int | None:
        return self._group_size

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `dequantize` returns, which is fp32."""
        return torch.float32

    @property
    def device(self) -> torch.device:
        return self._codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in pytree.tree_leaves(self))

    @property
    def data(self) -> NoReturn:
        """Raises an AttributeError that says what to do, since PEFT reads this to merge."""
        raise AttributeError(
            "a quantized weight has no floats to read or change: to merge an adapter, "
            "call the model's dequantize() first"
        )

    def to(self, device: torch.device | str | int) -> Self:
        """The same weight on another device."""
        target = torch.device(device)
        return pytree.tree_map(lambda tensor: tensor.to(target), self)

    def dequantize(self) -> Tensor:
        """The weight that the codes stand for: fp32, in the original basis."""
        return unwrap_weight(self).dequantize()

    def shard(self, dim: int, rank: int, world_size: int) -> Self:
        """One of `world_size` equal slices. Along K, a slice must be whole groups and blocks."""
        check_range("dim", dim, -len(self.shape), len(self.shape) - 1)
        check_range("rank", rank, 0, world_size - 1)
        part = format_of(self).shard(unwrap_weight(self), dim % len(self.shape), rank, world_size)
        return replace(wrap_weight(type(self), part), _act_bits=self._act_bits)

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight(shape={list(self.shape)}, format={self.format!r}, "
            f"group_size={self.group_size}, act_bits={self.act_bits}, device={self.device})"
        )


register_pytree(QuantizedWeight, constants=WEIGHT_CONSTANTS)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedActivation(_Quantized):
    """Activations [..., K], ready for one or more weights. See `quantize_activation`."""

    _values: Tensor
    _bits: int
    _dtype_name: str
    # The activations themselves, only if they need a gradient. Backward never saves them.
    _source: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        """The activations' dtype before quantization, which a GEMM's result will have."""
        return getattr(torch, self._dtype_name)

    def dequantize(self) -> Tensor:
        """What the codes stand for, in fp32 and the original basis. Gradients go through."""
        packed, source = unwrap_input(self)
        x = format_of(self).dequantize_input(
            packed, self._smoothing, self._in_features, self._rotation
        )
        return x if source is None else x + (source - source.detach())

    def __repr__(self) -> str:
        return f"QuantizedActivation(shape={list(self.shape)}, dtype={self.dtype})"


register_pytree(QuantizedActivation, constants=(*BASIS_FIELDS, "_bits", "_dtype_name"))

Weight = TypeVar("Weight", bound=QuantizedWeight)


def format_of(quantized: _Quantized) -> WeightFormat:
    return FORMATS[quantized._format]


def supported_act_bits(weight: QuantizedWeight) -> tuple[int, ...]:
    return format_of(weight).act_bits


def with_act_bits(weight: Weight, act_bits: int) -> Weight:
    """The same tensors, marked as made for other activations."""
    check_choice("act_bits", act_bits, supported_act_bits(weight))
    return replace(weight, _act_bits=act_bits)


def basis_of(quantized: _Quantized) -> dict[str, object]:
    """What a weight and an activation must agree on."""
    return {
        "format": quantized._format,
        "K": quantized._in_features,
        "group_size": quantized._group_size,
        "rotation": quantized._rotation,
        "smoothing": quantized._smoothing_digest,
    }


def unwrap_weight(w: QuantizedWeight) -> PackedWeight:
    return PackedWeight(
        w._format, w._codes, w._row_scales, w._group_scales, w._smoothing, w._in_features,
        w._group_size, w._rotation, w._order, w._input_scale,
    )  # fmt: skip


def wrap_weight(cls: type[Weight], w: PackedWeight, like: QuantizedWeight | None = None) -> Weight:
    """Wrap for users. This reads the smoothing on the host, unless `like` has the same one."""
    digest = None if like is None else like._smoothing_digest
    if like is None and w.smoothing is not None:
        digest = hashlib.sha256(w.smoothing.cpu().numpy().tobytes()).hexdigest()[:12]
    act_bits = FORMATS[w.format].act_bits[0] if like is None else like._act_bits
    return cls(
        w.row_scales, w.group_scales, w.smoothing, w.format, w.in_features, w.group_size,
        w.rotation, digest, w.codes, w.order, w.input_scale, act_bits,
    )  # fmt: skip


def unwrap_input(x: QuantizedActivation) -> tuple[PackedInput, Tensor | None]:
    """The quantized values, and the tensor that gets their gradient."""
    return PackedInput(x._values, x._row_scales, x._group_scales), x._source


def wrap_input(
    x: PackedInput, w: QuantizedWeight, bits: int, dtype: torch.dtype, source: Tensor | None = None
) -> QuantizedActivation:
    return QuantizedActivation(
        x.row_scales, x.group_scales, w._smoothing, w._format, w._in_features, w._group_size,
        w._rotation, w._smoothing_digest, x.values, bits, _DTYPE_NAMES[dtype], source,
    )  # fmt: skip
