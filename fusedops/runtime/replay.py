"""Saves an eager call its checks and lookups, once the same shapes have come a few times.

A launcher sees only metadata, so for one signature it always makes the same allocations, views and
launches. They are traced on meta tensors, and written out as a function with no logic left in it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedops.runtime.devices import facts_of
from fusedops.runtime.launch import bound_launch, tracing

_SIGHTINGS = 4  # tracing costs about as much as twenty calls save
_MOST_SIGNATURES = 512
_ALL: list["Replays"] = []


class Replays:
    """One launcher's."""

    def __init__(self, are_tensors: list[bool], has_products: bool) -> None:
        self._are_tensors = are_tensors
        self.ready: dict[Any, Callable[..., Any]] = {}
        self._sightings: dict[Any, int] = {}
        self._has_products = has_products
        _ALL.append(self)

    def signature(self, args: Sequence[Any]) -> Any:
        """All that a check or a launcher may depend on."""
        key = [
            (arg.shape, arg.stride(), arg.dtype, arg.get_device())
            if is_tensor and arg is not None
            else arg
            for arg, is_tensor in zip(args, self._are_tensors)  # noqa: B905 (a keyword is slow)
        ]
        if self._has_products and args[0].dtype is torch.float32:
            key.append(torch.backends.cuda.matmul.fp32_precision)
        return tuple(key)

    def note(self, key: Any, launcher: Callable[..., Any], args: Sequence[Any]) -> None:
        """After a call that passed its checks and ran."""
        if len(self._sightings) >= _MOST_SIGNATURES:
            self.clear()
        self._sightings[key] = count = self._sightings.get(key, 0) + 1
        if count == _SIGHTINGS and (replay := _Trace(args[0].device).of(launcher, args)):
            self.ready[key] = replay

    def clear(self) -> None:
        self.ready.clear()
        self._sightings.clear()


def forget_replays() -> None:
    """They hold the configs that were chosen when they were traced."""
    for replays in _ALL:
        replays.clear()


class _Trace(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.facts = device, facts_of(device)
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"new_tuple": tuple.__new__}
        self.tensors: dict[int, tuple[str, Tensor]] = {}  # held, so that no id comes twice
        self.is_sound = True

    def of(self, launcher: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any] | None:
        stand_ins = [
            torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device="meta")
            if isinstance(arg, Tensor)
            else arg
            for arg in args
        ]
        names = [
            self._name(x) if isinstance(x, Tensor) else f"_{i}" for i, x in enumerate(stand_ins)
        ]
        self._plainly = f"{self._source(launcher)}({', '.join(names)})"
        with tracing(self), self:
            result = launcher(*stand_ins)
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return {self._source(result)}"))
        exec(f"def replay({', '.join(names)}):\n{body}", self.constants)
        return self.constants["replay"] if self.is_sound else None

    def compile(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        self.lines.append(self._call(bound_launch(kernel, grid, options, self.device), args, {}))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is Tensor.data_ptr:
            # It asks whether TMA can read the tensor, which the signature doesn't tell.
            self.lines.append(f"if {self._source(args[0])}.data_ptr() % 16: return {self._plainly}")
        elif isinstance(result, Tensor):
            call = self._call(function, args, kwargs or {})
            self.lines.append(f"{self._name(result)} = {call}")
        elif result is None:
            self.is_sound = False  # an assignment to a part of a tensor
        return result

    def _name(self, tensor: Tensor) -> str:
        return self.tensors.setdefault(id(tensor), (f"t{len(self.tensors)}", tensor))[0]

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        named = (f"{name}={self._source(value)}" for name, value in kwargs.items())
        return f"{self._source(function)}({', '.join([*map(self._source, args), *named])})"

    def _source(self, value: Any) -> str:
        if isinstance(value, Tensor):
            self.is_sound &= id(value) in self.tensors
            return self._name(value)
        if isinstance(value, tuple | list) and _holds_tensors(value):
            items = f"({', '.join(map(self._source, value))},)"
            is_named = hasattr(value, "_fields")
            return f"new_tuple({self._source(type(value))}, {items})" if is_named else items
        name = f"c{len(self.constants)}"
        self.constants[name] = self.device if isinstance(value, torch.device) else value
        return name


def _holds_tensors(value: Any) -> bool:
    is_nested = isinstance(value, tuple | list) and any(map(_holds_tensors, value))
    return is_nested or isinstance(value, Tensor)
