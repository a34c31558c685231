"""Holds a quantized weight of any format inside a torch module.

The state dict is version 2 of a layer's stored form:

- ``codes``: int32 [words]: the weight's tensors as they lie in memory, the codes and their scales,
  each padded to a multiple of 256 bytes.
- ``layout``: uint8 [1024]: a JSON object, padded with spaces, that names those tensors in order,
  and holds the weight's settings and ``act_bits``.

Both keys are attribute paths, which `functional_call`, FSDP2 and distributed checkpoints need. A
change to a format's memory layout must raise `_VERSION`, and convert older state dicts here.
"""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.gemm.formats.int4 import Int4Weight
from fusedops.gemm.formats.tensors import QuantizedWeight, supported_act_bits
from fusedops.runtime.checks import check_choice

_VERSION = 2
_LAYOUT_BYTES = 1024
_ALIGNMENT = 64  # in words
_DTYPES = {"int32": torch.int32, "float32": torch.float32}


class _FrozenParameter(torch.nn.Parameter):
    """An integer parameter that lets `Module.requires_grad_()` pass it by."""

    def requires_grad_(self, mode: bool = True) -> Self:
        return self


class _Layout(NamedTuple):
    """How to see one vector of words as a weight."""

    weight_class: type[QuantizedWeight]
    settings: dict[str, Any]  # the fields that aren't tensors
    tensors: list[tuple[str, str, list[int]]]  # each one's field, dtype and shape

    @property
    def words(self) -> int:
        return sum(_padded(math.prod(shape)) for _, _, shape in self.tensors)

    def view(self, words: Tensor, act_bits: int) -> QuantizedWeight:
        if words.shape != (self.words,):
            raise ValueError(f"codes has shape {list(words.shape)}, expected [{self.words}]")
        fields, start = dict(self.settings), 0
        fields["_act_bits"] = act_bits
        for field, dtype, shape in self.tensors:
            size = math.prod(shape)
            fields[field] = words[start : start + size].view(_DTYPES[dtype]).view(shape)
            start += _padded(size)
        return self.weight_class(**fields)


class FrozenWeight(torch.nn.Module):
    """A quantized weight as one integer parameter, which no cast rounds and FSDP2 can shard."""

    layout: Tensor

    def __init__(self, weight: QuantizedWeight, act_bits: int) -> None:
        super().__init__()
        self.hold(weight, act_bits)

    def hold(self, weight: QuantizedWeight, act_bits: int) -> None:
        """Keep a copy of `weight` in place of the present one."""
        check_choice("act_bits", act_bits, supported_act_bits(weight))
        fields = {field.name: getattr(weight, field.name) for field in dataclasses.fields(weight)}
        tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
        self.shape, self.act_bits = weight.shape, act_bits
        self._layout = _Layout(
            type(weight),
            {name: value for name, value in fields.items() if name not in tensors},
            [
                (name, str(t.dtype).removeprefix("torch."), [*t.shape])
                for name, t in tensors.items()
            ],
        )
        pieces = (tensor.flatten().view(torch.int32) for tensor in tensors.values())
        words = torch.cat([F.pad(piece, (0, -len(piece) % _ALIGNMENT)) for piece in pieces])
        self.codes = _FrozenParameter(words, requires_grad=False)
        self.register_buffer("layout", self._encoded_layout().to(words.device))

    def view(self) -> QuantizedWeight:
        """The weight, with this module's `act_bits`. It shares the module's memory."""
        return self._layout.view(self.codes, self.act_bits)

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, act_bits={self.act_bits}"

    def _encoded_layout(self) -> Tensor:
        entries = self._layout._asdict() | {"weight_class": self._layout.weight_class.__name__}
        text = json.dumps({"version": _VERSION, "act_bits": self.act_bits} | entries)
        padded = bytearray(text.encode().ljust(_LAYOUT_BYTES))
        return torch.frombuffer(padded, dtype=torch.uint8).clone()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def spare_bits(tensor: Tensor) -> Tensor:
            # Module.type converts integer tensors too.
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        super()._apply(spare_bits, recurse)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Written afresh, since `to_empty` spoils the buffer and users may set `act_bits`.
        destination[f"{prefix}layout"] = self._encoded_layout().to(self.layout.device)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        codes, layout = state.get(f"{prefix}codes"), state.get(f"{prefix}layout")
        if (codes is None) != (layout is None):
            errors.append(f"{prefix}codes and {prefix}layout must be loaded together")
            return
        if codes is not None and layout is not None and not layout.is_meta:
            try:
                self._adopt(codes, layout)
            except ValueError as error:
                errors.append(f"{prefix}{error}")
                return
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        if type(self.codes) is torch.nn.Parameter:  # a loader has assigned it
            self.codes = _FrozenParameter(self.codes.data, requires_grad=False)

    def _adopt(self, codes: Tensor, encoded: Tensor) -> None:
        """Take on a state dict's layout, and make room for its codes."""
        if codes.dtype != torch.int32:
            raise ValueError(f"codes has dtype {codes.dtype}, expected torch.int32")
        layout, act_bits = _decode(encoded)
        weight = layout.view(torch.empty(codes.shape, dtype=torch.int32, device="meta"), act_bits)
        if weight.shape != self.shape:
            raise ValueError(
                f"codes: the weight has shape {list(weight.shape)}, expected {list(self.shape)}"
            )
        check_choice("layout's act_bits", act_bits, supported_act_bits(weight))
        if self.codes.is_meta or layout.words != self._layout.words:
            device = codes.device if self.codes.is_meta else self.codes.device
            self.codes = _FrozenParameter(torch.empty_like(codes, device=device), False)
            self.layout = torch.empty_like(self.layout, device=device)
        self._layout, self.act_bits = layout, act_bits


def _decode(encoded: Tensor) -> tuple[_Layout, int]:
    classes = {"QuantizedWeight": QuantizedWeight, "Int4Weight": Int4Weight}
    try:
        stored = json.loads(bytes(encoded[:_LAYOUT_BYTES].tolist()))
        if (version := stored["version"]) == _VERSION:
            layout = _Layout(classes[stored["weight_class"]], stored["settings"], stored["tensors"])
            words = torch.empty(layout.words, dtype=torch.int32, device="meta")
            supported_act_bits(layout.view(words, stored["act_bits"]))
            return layout, stored["act_bits"]
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"layout doesn't describe a quantized weight: {error!r}") from None
    raise ValueError(f"layout has format version {version}, expected {_VERSION}")


def _padded(words: int) -> int:
    return words + -words % _ALIGNMENT
