"""Says where each tensor of a state dict goes in a rank's weights, for `LLM.load_weights`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from torch import Tensor

from fusedops.checkpoints.sharding import Modules, Span, total_size
from fusedops.engine.model.linear import Linear


@dataclass(frozen=True)
class Assignment:
    """The place of one named tensor."""

    # Tensors, or layers that stand for their weight. A tied embedding has two, and a bias that
    # another rank adds has none.
    holders: Sequence[Tensor | Linear]
    dims: Sequence[Sequence[Span]]  # this rank's spans of each of its dimensions
    first_row: int = 0  # in the holder, where projections are fused
    expert: int | None = None  # the holder's first index, for a tensor of one expert
    is_transposed: bool = False  # it comes with its last two dimensions swapped
    offset: float = 0.0  # is added to it
    must_be_finite: bool = False

    @property
    def shape(self) -> list[int]:
        sizes = [total_size(spans) for spans in self.dims]
        return [*sizes[:-2], sizes[-1], sizes[-2]] if self.is_transposed else sizes

    @property
    def num_held(self) -> int:
        """How many of its holder's values it fills."""
        return math.prod(sum(span.length for span in spans) for spans in self.dims)

    def write(self, held: Tensor, given: Tensor) -> None:
        """Copy this rank's part of `given` into `held`, which is a holder's floats."""
        held = (held if self.expert is None else held[self.expert])[self.first_row :]
        given = given.mT if self.is_transposed else given
        for piece in product(*map(_ranges, self.dims)):
            source = given[tuple(taken for taken, _ in piece)]
            # The last rank's rows of the vocabulary may be fewer than its span.
            ends = zip(piece, source.shape, strict=True)
            target = held[tuple(slice(start, start + size) for (_, start), size in ends)]
            target.copy_(source)
            if self.offset:
                target += self.offset


Assignments = dict[str, Assignment]


def _ranges(spans: Sequence[Span]) -> Iterator[tuple[slice, int]]:
    """Each span's slice of the given tensor, and where that starts in the holder."""
    given = held = 0
    for span in spans:
        yield slice(given + span.start, given + span.start + span.length), held
        given, held = given + span.size, held + span.length


def bias_holders(linear: Linear) -> list[Tensor]:
    return [] if linear.bias is None else [linear.bias]


def linear_assignments(
    linear: Linear, prefix: str, layouts: Sequence[Modules], k: Span, has_bias: bool
) -> Assignments:
    """The assignments of a layer from `WeightLoader.linear`, under the names of all its layouts."""
    where = {}
    for layout in layouts:
        first_row = 0
        for module, n in layout.items():
            where[f"{prefix}.{module}.weight"] = Assignment([linear], [n, [k]], first_row)
            if has_bias:
                where[f"{prefix}.{module}.bias"] = Assignment(bias_holders(linear), [n], first_row)
            first_row += sum(span.length for span in n)
    return where
