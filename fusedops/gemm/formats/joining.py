"""Joining quantized weights, and picking their rows, with no change to any value."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.formats.tensors import (
    QuantizedWeight,
    basis_of,
    format_of,
    unwrap_weight,
    wrap_weight,
)


def can_concatenate(parts: Sequence[QuantizedWeight]) -> bool:
    """Whether `concatenate_weights` takes these, and the result is no larger than they are."""
    if any(_traits(part) != _traits(parts[0]) for part in parts):
        return False
    return format_of(parts[0]).share_columns([unwrap_weight(part) for part in parts])


def concatenate_weights(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Join weights that share an input along N, as for q, k and v.

    Each row keeps its global scale, and the input scale is the largest. Parts with different
    act-orders each keep their own columns, which multiplies the size by their number.
    """
    packed = _checked("parts", parts, shared_dims=-2)
    return _like(parts[0], format_of(parts[0]).concatenate(packed))


def stack_weights(experts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Stack weights [N, K] into [E, N, K]. Each keeps its act-order and its global scale."""
    packed = _checked("experts", experts, shared_dims=-1)
    if len(experts[0].shape) != 2:
        raise ValueError(f"experts[0] has shape {list(experts[0].shape)}, expected [N, K]")
    return _like(experts[0], format_of(experts[0]).stack(packed))


def select_rows(weight: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    """The weight's `rows`, which are indices along N."""
    return _like(weight, format_of(weight).select_rows(unwrap_weight(weight), rows))


def _traits(weight: QuantizedWeight) -> dict[str, object]:
    """What weights must agree on to become one."""
    return basis_of(weight) | {"act_bits": weight.act_bits}


def _like(weight: QuantizedWeight, packed: PackedWeight) -> QuantizedWeight:
    return wrap_weight(type(weight), packed, like=weight)


def _checked(name: str, weights: Sequence[QuantizedWeight], shared_dims: int) -> list[PackedWeight]:
    if not weights:
        raise ValueError(f"{name} is empty, expected at least one weight")
    packed = [unwrap_weight(weight) for weight in weights]
    # Weights with an act-order are brought to a common group size.
    ignored = {"group_size": None} if any(w.order is not None for w in packed) else {}
    traits = [
        _traits(weight) | ignored | {"leading shape": tuple(weight.shape[:shared_dims])}
        for weight in weights
    ]
    for key in traits[0]:
        values = [each[key] for each in traits]
        ((usual, _),) = Counter(values).most_common(1)
        for index, value in enumerate(values):
            if value != usual:
                raise ValueError(
                    f"{name}[{index}] has {key} {value!r}, "
                    f"expected {name}[{values.index(usual)}]'s {usual!r}"
                )
    return packed
