"""Launch plans, which save an eager call its checks, config lookups and Triton's own dispatch.

A launcher sees only metadata, so the same shapes, strides and alignments always lead to the same
allocations, views and launches. The first call records those on meta tensors. Every call, the first
included, then runs the record on its own tensors.

A plan never keeps a tensor, or an object that could hide one. If the launcher uses any value that
the recorder can't rebuild, there is no plan, and the launcher itself runs each time.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedops.runtime.devices import facts_of
from fusedops.runtime.launch import Grid, bind_launch, launch_sink, send_meta_launches_to

_MAX_PLANS_PER_OP = 512
_ALIGNMENT = 16  # bytes; all that Triton and TMA ask of a pointer
_IMMUTABLE = (NoneType, EllipsisType, int, float, str, slice, torch.dtype, torch.memory_format)
_CACHES: list["PlanCache"] = []


class Step(NamedTuple):
    """`values[target] = function(*gather(values))`."""

    function: Callable[..., Any]
    gather: Callable[[list[Any]], Sequence[Any]]
    target: int


class LaunchPlan(NamedTuple):
    """A launcher's work as straight-line steps over a list of values."""

    constants: list[Any]  # the values after the arguments, with None where a step will write
    steps: list[Step]
    result: int

    def run(self, *args: Any) -> Any:
        values = [*args, *self.constants]
        for function, gather, target in self.steps:
            values[target] = function(*gather(values))
        return values[self.result]


class PlanCache:
    """Cache of one op's launch plans, keyed by argument metadata."""

    def __init__(self, launcher: Callable[..., Any], schema_types: Sequence[str]) -> None:
        self.launcher = launcher
        self._is_tensor = [kind.startswith("Tensor") for kind in schema_types]
        self.functions: dict[Hashable, Callable[..., Any]] = {}
        self.get = self.functions.get
        _CACHES.append(self)

    def key_of(self, args: Sequence[Any]) -> Hashable:
        """All that a check, a launcher or Triton's specialisation may depend on."""
        key = [
            (arg.shape, arg.stride(), arg.dtype, arg.device, arg.data_ptr() % _ALIGNMENT)
            if is_tensor and arg is not None
            else arg
            for arg, is_tensor in zip(args, self._is_tensor)  # noqa: B905 (a keyword is slow)
        ]
        if args[0].dtype is torch.float32:
            key.append(torch.backends.cuda.matmul.fp32_precision)
        return tuple(key)

    def add(self, key: Hashable, args: Sequence[Any]) -> Callable[..., Any]:
        """Plan a call that has passed its checks, and return the function that runs it."""
        if len(self.functions) >= _MAX_PLANS_PER_OP:
            self.functions.clear()
        try:
            function = _Recorder(args[0].device).record(self.launcher, args).run
        except _Unplannable:
            function = self.launcher
        self.functions[key] = function
        return function


def forget_launch_plans() -> None:
    """Drop every plan, and with it the config that was chosen when it was recorded."""
    for cache in _CACHES:
        cache.functions.clear()


def refuse_launch_plan() -> None:
    """For a launcher that needs its tensors' values this time. It then runs on the real ones."""
    if isinstance(launch_sink.get(), _Recorder):
        raise _Unplannable


class _Unplannable(Exception):
    pass


class _Recorder(TorchFunctionMode):
    """Runs a launcher on meta tensors, and turns its torch calls and launches into steps."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.facts = device, facts_of(device)
        self.values: list[Any] = []
        self.steps: list[Step] = []
        # By id, each meta tensor's index in `values`. It is held, so that no id comes twice.
        self.tensors: dict[int, tuple[int, Tensor]] = {}
        self.is_listening = False

    def record(self, launcher: Callable[..., Any], args: Sequence[Any]) -> LaunchPlan:
        stand_ins = [_stand_in(arg) if isinstance(arg, Tensor) else arg for arg in args]
        for stand_in in stand_ins:
            self._remember(stand_in, self._new_value())
        with send_meta_launches_to(self), self:
            result = self._index_of(launcher(*stand_ins))
        if not self.is_listening:  # a caller has switched torch function modes off
            raise _Unplannable
        return LaunchPlan(self.values[len(args) :], self.steps, result)

    def take(self, kernel: Any, grid: Grid, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._add_step(bind_launch(kernel, grid, self._constants(options), self.device), args)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.is_listening = True
        result = function(*args, **(kwargs or {}))
        # None comes from an assignment. Anything else is metadata, since meta tensors have no more.
        if result is None or isinstance(result, Tensor):
            step = partial(function, **self._constants(kwargs)) if kwargs else function
            self._remember(result, self._add_step(step, args))
        return result

    def _index_of(self, value: Any) -> int:
        """Where `value` will be in `values`, after adding the steps that rebuild it."""
        if isinstance(value, Tensor):
            if id(value) not in self.tensors:
                raise _Unplannable
            return self.tensors[id(value)][0]
        if _is_constant(value):
            return self._new_value(value)
        if isinstance(value, tuple | list):
            is_named = hasattr(value, "_fields")
            return self._add_step(type(value) if is_named else _packer(type(value)), value)
        if dataclasses.is_dataclass(value):  # such as Triton's TensorDescriptor
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return self._add_step(type(value), fields)
        raise _Unplannable

    def _constants(self, keywords: dict[str, Any]) -> dict[str, Any]:
        if not all(map(_is_constant, keywords.values())):
            raise _Unplannable
        return keywords

    def _add_step(self, function: Callable[..., Any], args: Sequence[Any]) -> int:
        indices = [self._index_of(arg) for arg in args]
        self.steps.append(Step(function, _gatherer(indices), self._new_value()))
        return self.steps[-1].target

    def _new_value(self, constant: Any = None) -> int:
        self.values.append(constant)
        return len(self.values) - 1

    def _remember(self, value: Any, index: int) -> None:
        if isinstance(value, Tensor):
            self.tensors[id(value)] = index, value


def _stand_in(tensor: Tensor) -> Tensor:
    """A meta tensor with the same shape, strides and alignment."""
    stand_in = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    offset = tensor.data_ptr() % _ALIGNMENT // tensor.itemsize
    return stand_in.as_strided(tensor.shape, tensor.stride(), offset) if offset else stand_in


def _is_constant(value: Any) -> bool:
    import triton.language as tl

    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, (*_IMMUTABLE, tl.constexpr, tl.dtype))


def _gatherer(indices: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return itemgetter(*indices)
    return lambda values: [values[index] for index in indices]


def _packer(container: type) -> Callable[..., Any]:
    return lambda *items: container(items)
