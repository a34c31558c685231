"""Sizes and holds the states of a hybrid model's linear attention layers."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fusedops.engine.model.decoder import Decoder
from fusedops.engine.model.linear_attention import LinearAttention
from fusedops.engine.scheduling.states import StateCopy
from fusedops.runtime.sizes import clamp

_ALIGNMENT = 32  # values, so that every state starts a line of the GPU's cache


class StateCache:
    """A row of fp32 for each slot. It has all layers' states, so one launch copies a sequence's."""

    def __init__(self, model: Decoder, num_slots: int) -> None:
        sizes = _state_sizes(model)
        self.slots = torch.empty(num_slots, sum(sizes), dtype=torch.float32, device=model.device)
        parts = iter(self.slots.split(sizes, 1))
        # For each linear attention layer, a view [slots, ...] for each of its `state_shapes`.
        self.pools: list[tuple[Tensor, ...]] = [
            tuple(next(parts)[:, : math.prod(shape)].unflatten(1, shape) for shape in shapes)
            for shapes in _state_shapes(model)
        ]

    def copy(self, copies: Iterable[StateCopy]) -> None:
        for source, target in copies:
            if source is None:
                self.slots[target].zero_()
            else:
                self.slots[target].copy_(self.slots[source])


def slot_bytes(model: Decoder) -> int:
    """The size of one sequence's states, which is 0 unless the model is a hybrid."""
    return sum(_state_sizes(model)) * torch.float32.itemsize


def slots_within(budget: int, model: Decoder, max_sequences: int) -> int:
    """Return how many slots to make: one for scratch, and up to two for each running sequence."""
    size = slot_bytes(model)
    return clamp(budget // size, 2, 1 + 2 * max_sequences) if size else 0


def _state_shapes(model: Decoder) -> list[list[tuple[int, ...]]]:
    blocks = (layer.self_attn for layer in model.layers)
    return [block.state_shapes for block in blocks if isinstance(block, LinearAttention)]


def _state_sizes(model: Decoder) -> list[int]:
    sizes = (math.prod(shape) for shapes in _state_shapes(model) for shape in shapes)
    return [size + -size % _ALIGNMENT for size in sizes]
