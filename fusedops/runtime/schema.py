"""Derives an op's schema from a typed Python function.

A parameter may be a NamedTuple, such as `AttentionCall`. torch's dispatcher sees its fields as
separate arguments, and everything on our side of the dispatcher sees the NamedTuple.
"""

import types
import typing
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

MutableTensor = Annotated[Tensor, "written in place"]
SymInt = Annotated[int, "may be symbolic under torch.compile"]

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    MutableTensor: "Tensor",
    int: "int",
    SymInt: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    Sequence[bool]: "bool[]",
}


class Signature:
    """A function's parameters and results, in the flat form that the dispatcher takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = typing.get_type_hints(function, include_extras=True)
        self._returns = hints.pop("return")
        self._groups = [hint if _is_named_tuple(hint) else None for hint in hints.values()]
        self.has_groups = any(self._groups)
        # The NamedTuple that the function returns, if it returns one.
        self.result_type: Any = self._returns if _is_named_tuple(self._returns) else None

        leaves = [
            (parameter, field, hint)
            for parameter, group in hints.items()
            for field, hint in _fields_of(parameter, group).items()
        ]
        uses = Counter(field for _, field, _ in leaves)
        # Two groups that share a field's name, as two weights do, put their own names before it.
        flat = {
            field if uses[field] == 1 or field == parameter else f"{parameter}_{field}": hint
            for parameter, field, hint in leaves
        }
        self.types = {name: _schema_type(hint) for name, hint in flat.items()}
        self.mutated = [name for name, hint in flat.items() if hint == MutableTensor]

    def schema(self, op_name: str) -> str:
        aliases = dict(zip(self.mutated, "abcdefgh", strict=False))
        parameters = (
            f"Tensor({aliases[name]}!) {name}" if name in aliases else f"{kind} {name}"
            for name, kind in self.types.items()
        )
        results = ", ".join(["Tensor"] * self.num_results)
        results = results if self.num_results == 1 else f"({results})"
        return f"{op_name}({', '.join(parameters)}) -> {results}"

    @property
    def num_results(self) -> int:
        if self._returns is Tensor:
            return 1
        return len(getattr(self._returns, "_fields", None) or typing.get_args(self._returns))

    def flatten(self, args: Sequence[Any]) -> Sequence[Any]:
        return flatten(args, self._groups) if self.has_groups else args

    def unflatten(self, flat: Sequence[Any]) -> Sequence[Any]:
        return unflatten(flat, self._groups) if self.has_groups else flat


def groups_of(values: Sequence[Any]) -> list[Any]:
    """Each value's NamedTuple class, or None for a plain value."""
    return [type(value) if hasattr(type(value), "_fields") else None for value in values]


def flatten(values: Sequence[Any], groups: Sequence[Any]) -> list[Any]:
    flat: list[Any] = []
    for value, group in zip(values, groups, strict=True):
        flat += [value] if group is None else value
    return flat


def unflatten(flat: Sequence[Any], groups: Sequence[Any]) -> list[Any]:
    values, start = [], 0
    for group in groups:
        if group is None:
            values.append(flat[start])
            start += 1
        else:
            values.append(group._make(flat[start : start + len(group._fields)]))
            start += len(group._fields)
    return values


def _is_named_tuple(hint: Any) -> bool:
    return isinstance(hint, type) and hasattr(hint, "_fields")


def _fields_of(parameter: str, hint: Any) -> dict[str, Any]:
    if _is_named_tuple(hint):
        return typing.get_type_hints(hint, include_extras=True)
    return {parameter: hint}


def _schema_type(hint: Any) -> str:
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        (required,) = set(typing.get_args(hint)) - {types.NoneType}
        return f"{_SCHEMA_TYPES[required]}?"
    return _SCHEMA_TYPES[hint]
