"""Overwrites a running model's weights in place, after checking all that is to be written."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fusedops.engine.model.assignments import Assignment, Assignments
from fusedops.engine.model.decoder import Decoder
from fusedops.engine.model.linear import Linear, QuantizedLinear

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
_Write = tuple[str, Assignment, Tensor]


class WeightUpdate:
    """New values for some of a model's weights. Making one changes nothing, and may raise."""

    @torch.inference_mode()
    def __init__(self, model: Decoder, named_tensors: list[tuple[str, Tensor]]) -> None:
        writes = _checked_writes(model.weight_assignments, named_tensors)
        self.names = {id(assignment): name for name, assignment, _ in writes}
        holders = {
            id(holder): holder for _, assignment, _ in writes for holder in assignment.holders
        }
        by_holder = defaultdict(list)
        for write in writes:
            for holder in write[1].holders:
                by_holder[id(holder)].append(write)
        self._floats: list[tuple[Tensor | Linear, list[_Write]]] = []
        self._quantized: list[tuple[QuantizedLinear, QuantizedLinear]] = []
        for key, holder in holders.items():
            if isinstance(holder, QuantizedLinear):
                self._quantized.append((holder, _requantized(holder, by_holder[key], model)))
            else:
                self._floats.append((holder, by_holder[key]))

    @torch.inference_mode()
    def apply(self) -> None:
        for holder, writes in self._floats:
            held = holder if isinstance(holder, Tensor) else holder.float_weight()
            assert held is not None
            for _, assignment, given in writes:
                assignment.write(held, given)
            if isinstance(holder, Linear):
                holder.repack(held)
        for layer, new in self._quantized:
            layer.copy_weight_from(new)


def as_pairs(named_tensors: NamedTensors) -> list[tuple[str, Tensor]]:
    """Take every pair, so that the last is checked before the first is written."""
    pairs = list(named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors)
    for pair in pairs:
        match pair:
            case (str(), Tensor()):
                pass
            case _:
                raise TypeError(f"named_tensors holds {pair!r:.60}, expected (name, tensor) pairs")
    return pairs


def _checked_writes(
    assignments: Assignments, named_tensors: list[tuple[str, Tensor]]
) -> list[_Write]:
    writes: dict[int, _Write] = {}
    for name, tensor in named_tensors:
        if (assignment := assignments.get(name)) is None:
            nearest = difflib.get_close_matches(name, assignments, n=1)
            hint = f"; the nearest is {nearest[0]}" if nearest else ""
            raise ValueError(f"the model has no weight {name}{hint}")
        if type(tensor).__name__ == "DTensor":
            raise TypeError(f"{name} is a DTensor, expected a whole tensor: call full_tensor()")
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise TypeError(f"{name} has dtype {tensor.dtype}, expected 16 or more bits of float")
        if list(tensor.shape) != assignment.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {assignment.shape}")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"{name} is a meta or sparse tensor, expected one with all its values")
        if assignment.must_be_finite and not tensor.isfinite().all():
            raise ValueError(f"{name} holds an infinity or a NaN")
        other_name, _, other = writes.setdefault(id(assignment), (name, assignment, tensor))
        if not _are_equal(tensor, other):
            raise ValueError(f"{other_name} and {name} are one weight, and their values differ")
    return list(writes.values())


def _are_equal(first: Tensor, second: Tensor) -> bool:
    is_same_view = (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride())
    return is_same_view or torch.equal(first, second.to(first))


def _requantized(layer: QuantizedLinear, writes: list[_Write], model: Decoder) -> QuantizedLinear:
    name = writes[0][0]
    floats = torch.zeros(layer.weight_shape, dtype=model.dtype, device=model.device)
    if sum(assignment.num_held for _, assignment, _ in writes) != floats.numel():
        raise ValueError(
            f"{name} is quantized together with the projections or experts beside it: "
            "give them all in one call"
        )
    for _, assignment, given in writes:
        assignment.write(floats, given)
    try:
        return layer.requantized(floats)
    except ValueError as error:
        raise ValueError(f"{name} can't be quantized: {error}") from None
