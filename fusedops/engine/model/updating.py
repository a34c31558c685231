"""Overwrites a running model's weights in place, after checking all that is to be written."""

import difflib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checkpoints.deferred import Deferred, Source, whole
from fusedops.checkpoints.peft_state import plain_state
from fusedops.engine.model.assignments import Assignment, Assignments
from fusedops.engine.model.decoder import Decoder
from fusedops.engine.model.linear import Linear, QuantizedLinear

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]


class _Write(NamedTuple):
    name: str
    assignment: Assignment
    source: Source

    @property
    def is_transposed(self) -> bool:
        return (
            isinstance(self.source, Deferred)
            and self.source.is_packed
            and self.assignment.is_transposed
        )

    def values(self) -> Tensor:
        return whole(self.source).mT if self.is_transposed else whole(self.source)


class WeightUpdate:
    """New values for some of a model's weights. Making one changes nothing, and may raise.

    A gathered or merged tensor is made once to be checked and once to be written, and never kept.
    """

    @torch.inference_mode()
    def __init__(self, model: Decoder, named_tensors: list[tuple[str, Source]]) -> None:
        self._writes = _matched_writes(model.weight_assignments, named_tensors)
        self.names = {id(write.assignment): write.name for write in self._writes}
        _check_quantized_layers_are_whole(self._writes)

        def scratch(holder: Tensor | Linear) -> Tensor | None:
            if not isinstance(holder, QuantizedLinear):
                return None
            return torch.zeros(holder.weight_shape, dtype=model.dtype, device=model.device)

        self._quantized: list[tuple[QuantizedLinear, QuantizedLinear]] = []
        for name, layer, floats in _fill(self._writes, _checked_values, scratch):
            try:
                self._quantized.append((layer, layer.requantized(floats)))
            except ValueError as error:
                raise ValueError(f"{name} can't be quantized: {error}") from None

    @torch.inference_mode()
    def apply(self) -> None:
        def floats_of(holder: Tensor | Linear) -> Tensor | None:
            return holder if isinstance(holder, Tensor) else holder.float_weight()

        for _, holder, held in _fill(self._writes, _Write.values, floats_of):
            if isinstance(holder, Linear):
                holder.repack(held)
        for layer, new in self._quantized:
            layer.copy_weight_from(new)


def as_pairs(named_tensors: NamedTensors) -> list[tuple[str, Source]]:
    """Take every pair, so that the last is checked before the first is written."""
    pairs = list(named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors)
    for pair in pairs:
        match pair:
            case (str(), Tensor()):
                pass
            case _:
                raise TypeError(f"named_tensors holds {pair!r:.60}, expected (name, tensor) pairs")
    return plain_state(pairs)


def _fill(
    writes: list[_Write],
    values_of: Callable[[_Write], Tensor],
    floats_of: Callable[[Tensor | Linear], Tensor | None],
) -> Iterator[tuple[str, Any, Tensor]]:
    """Write into each holder's floats, if it has any, and yield it once its last write is done.

    It takes every write's values in the order given, whatever this rank holds of them, since all
    ranks must gather together.
    """
    remaining = Counter(id(holder) for write in writes for holder in write.assignment.holders)
    floats: dict[int, Tensor | None] = {}
    for write in writes:
        given = values_of(write)
        for holder in write.assignment.holders:
            if (key := id(holder)) not in floats:
                floats[key] = floats_of(holder)
            remaining[key] -= 1
            if (held := floats[key] if remaining[key] else floats.pop(key)) is not None:
                write.assignment.write(held, given)
                if not remaining[key]:
                    yield write.name, holder, held


def _matched_writes(
    assignments: Assignments, named_tensors: list[tuple[str, Source]]
) -> list[_Write]:
    """Check the names and shapes, and give a weight that has several names one write."""
    writes: dict[int, _Write] = {}
    for name, source in named_tensors:
        if (assignment := assignments.get(name)) is None:
            nearest = difflib.get_close_matches(name, assignments, n=1)
            hint = f"; the nearest is {nearest[0]}" if nearest else ""
            raise ValueError(f"the model has no weight {name}{hint}")
        write, shape = _Write(name, assignment, source), list(source.shape)
        if (shape[:-2] + shape[:-3:-1] if write.is_transposed else shape) != assignment.shape:
            raise ValueError(f"{name} has shape {shape}, expected {assignment.shape}")
        other = writes.setdefault(id(assignment), write)
        if other is not write and not _are_equal(_checked_values(write), _checked_values(other)):
            raise ValueError(f"{other.name} and {name} are one weight, and their values differ")
    return list(writes.values())


def _checked_values(write: _Write) -> Tensor:
    name, tensor = write.name, write.values()
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected 16 or more bits of float")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{name} is a meta or sparse tensor, expected one with all its values")
    if write.assignment.must_be_finite and not tensor.isfinite().all():
        raise ValueError(f"{name} holds an infinity or a NaN")
    return tensor


def _are_equal(first: Tensor, second: Tensor) -> bool:
    is_same_view = (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride())
    return is_same_view or torch.equal(first, second.to(first))


def _check_quantized_layers_are_whole(writes: list[_Write]) -> None:
    given = Counter[int]()
    for write in writes:
        given.update({id(holder): write.assignment.num_held for holder in write.assignment.holders})
    for name, assignment, _ in writes:
        for holder in assignment.holders:
            if isinstance(holder, QuantizedLinear) and given[id(holder)] != math.prod(
                holder.weight_shape
            ):
                raise ValueError(
                    f"{name} is quantized together with the projections or experts beside it: "
                    "give them all in one call"
                )
