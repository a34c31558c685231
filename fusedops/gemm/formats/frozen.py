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
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.gemm.formats.int4 import Int4Weight
from fusedops.gemm.formats.tensors import QuantizedWeight, supported_act_bits
from fusedops.runtime import compat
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

    @property
    def meaning(self) -> str:
        """Equal for two layouts that read the same words as the same values."""
        settings = {name: value for name, value in self.settings.items() if name != "_act_bits"}
        return json.dumps([settings, self.tensors], sort_keys=True)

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


# The `meaning` of every module's codes, to notice those that come to another without their layout.
_MEANINGS: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
_PLAIN_TENSORS = (_FrozenParameter, torch.nn.Parameter, Tensor)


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
        self.shape = weight.shape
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
        self.register_buffer("layout", words.new_empty(0))
        self.act_bits = act_bits

    def view(self) -> QuantizedWeight:
        """The weight, with this module's `act_bits`. It shares the module's memory."""
        # `functional_call` swaps the two tensors, and tells the module nothing.
        codes, layout = self.codes, self.layout
        if torch.compiler.is_compiling():
            if layout is not self._own_layout:
                is_same = (layout == self._own_layout.to(layout.device)).all()
                compat.assert_async(is_same, "compiled code can't take another layout")
        elif layout is not self._own_layout and not layout.is_meta:
            weight = weight_from_state(codes, layout)
            self._check_shape(weight)
            return weight
        elif type(codes) in _PLAIN_TENSORS:
            meaning = _MEANINGS.get(codes.untyped_storage(), self._meaning)
            if meaning != self._meaning:
                raise ValueError(
                    "codes belongs to a weight with other settings: give its layout too, "
                    "as in its module's state_dict()"
                )
        return self._layout.view(codes, self.act_bits)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "act_bits":
            self._describe_codes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._describe_codes()

    def _describe_codes(self) -> None:
        """Write the settings into the buffer, which `to_empty` spoils, and beside the codes."""
        with torch.inference_mode(False):
            self.layout = self._own_layout = self._encoded_layout().to(self.layout.device)
        self._meaning = self._layout.meaning
        if type(self.codes) in _PLAIN_TENSORS:
            _MEANINGS[self.codes.untyped_storage()] = self._meaning

    def _check_shape(self, weight: QuantizedWeight) -> None:
        if weight.shape != self.shape:
            raise ValueError(
                f"codes: the weight has shape {list(weight.shape)}, expected {list(self.shape)}"
            )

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
        self._describe_codes()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A copy, since a distributed checkpoint loads into the state dict's own tensors.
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
        self._describe_codes()

    def _adopt(self, codes: Tensor, encoded: Tensor) -> None:
        """Take on a state dict's layout, and make room for its codes."""
        self._check_shape(
            weight_from_state(torch.empty(codes.shape, dtype=codes.dtype, device="meta"), encoded)
        )
        layout, act_bits = _decode(encoded)
        if self.codes.is_meta or layout.words != self._layout.words:
            device = codes.device if self.codes.is_meta else self.codes.device
            self.codes = _FrozenParameter(torch.empty_like(codes, device=device), False)
            self.layout = torch.empty_like(self.layout, device=device)
        self._layout, self.act_bits = layout, act_bits


def weight_from_state(codes: Tensor, layout: Tensor) -> QuantizedWeight:
    """The weight that a `FrozenWeight`'s two tensors stand for. It reads `layout` on the host."""
    if codes.dtype != torch.int32:
        raise ValueError(f"codes has dtype {codes.dtype}, expected torch.int32")
    decoded, act_bits = _decode(layout)
    weight = decoded.view(codes, act_bits)
    check_choice("layout's act_bits", act_bits, supported_act_bits(weight))
    return weight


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
