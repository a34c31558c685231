"""Describes which slice of each weight a tensor-parallel rank holds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from fusedops.runtime.sizes import ceil_div


class Span(NamedTuple):
    """The range [start, start + length) of a dimension that has `size` in the checkpoint."""

    size: int
    start: int
    length: int

    def as_slice(self, unit: int = 1) -> slice:
        """The range, in a tensor that has one entry for every `unit` elements."""
        return slice(self.start // unit, ceil_div(self.start + self.length, unit))


# Checkpoint modules that share an input. Each has a span of N for every projection that it holds,
# such as {"q_proj": [q], "k_proj": [k], "v_proj": [v]} or {"qkv_proj": [q, k, v]}.
Modules = Mapping[str, Sequence[Span]]


def whole(size: int) -> Span:
    """The span of a dimension that is not sharded."""
    return Span(size, 0, size)


def total_size(spans: Sequence[Span]) -> int:
    return sum(span.size for span in spans)


def take_spans(tensor: Tensor, spans: Sequence[Span], dim: int) -> list[Tensor]:
    """Return a view of each span, from a tensor that concatenates their dimensions along `dim`."""
    parts = tensor.split([span.size for span in spans], dim)
    return [part.narrow(dim, s.start, s.length) for part, s in zip(parts, spans, strict=True)]


class Shard(NamedTuple):
    """A rank's place in the TP group."""

    rank: int = 0
    world_size: int = 1

    def part(self, count: int, unit: int = 1) -> Span:
        """This rank's span of `count` units. Fewer units than ranks, as in GQA, are replicated."""
        length = max(count // self.world_size, 1)
        return Span(count * unit, self.rank * count // self.world_size * unit, length * unit)

    def vocabulary(self, size: int) -> Span:
        """This rank's span of the vocabulary. What runs past the end is padded with zeros."""
        length = ceil_div(size, self.world_size)
        return Span(size, self.rank * length, length)
