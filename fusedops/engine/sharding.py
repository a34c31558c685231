"""Which part of each weight a tensor-parallel rank holds."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from fusedops.engine.config import ModelConfig
from fusedops.runtime.sizes import ceil_div


class Span(NamedTuple):
    """[start, start + length) of a dimension that has `size` in the checkpoint."""

    size: int
    start: int
    length: int

    @property
    def slice(self) -> slice:
        return slice(self.start, self.start + self.length)


def whole(size: int) -> Span:
    return Span(size, 0, size)


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1

    def part(self, count: int, unit: int = 1) -> Span:
        """Of `count` units. With fewer units than ranks, as KV heads can be, neighbours share."""
        length = max(count // self.world_size, 1)
        return Span(count * unit, self.rank * count // self.world_size * unit, length * unit)

    def vocabulary(self, size: int) -> Span:
        """It may run past the end, where the rank holds zeros."""
        length = ceil_div(size, self.world_size)
        return Span(size, self.rank * length, length)

    def local(self, config: ModelConfig) -> ModelConfig:
        """The smaller model that this rank runs."""
        experts = config.experts and dataclasses.replace(
            config.experts, intermediate_size=self.part(config.experts.intermediate_size).length
        )
        return dataclasses.replace(
            config,
            num_heads=self.part(config.num_heads).length,
            num_kv_heads=self.part(config.num_kv_heads).length,
            intermediate_size=self.part(config.intermediate_size).length,
            experts=experts,
        )


def mlp_widths(config: ModelConfig) -> list[int]:
    experts = config.experts
    has_dense = experts is None or len(experts.layers) < config.num_layers
    return [config.intermediate_size] * has_dense + ([experts.intermediate_size] if experts else [])


def check_divides(
    config: ModelConfig, world_size: int, grouped: Collection[tuple[int, int]] = ()
) -> None:
    """`grouped` has the features of each quantized input that is cut, and their group."""

    def obstacle(size: int) -> str | None:
        if config.num_heads % size:
            return f"{config.num_heads} attention heads"
        if config.num_kv_heads % size and size % config.num_kv_heads:
            return f"{config.num_kv_heads} KV heads"
        for width in mlp_widths(config):
            if width % size:
                return f"an MLP of width {width}"
        for features, group in sorted(grouped):
            if size > 1 and features % (size * group):
                return f"{features} quantized features into whole groups of {group}"
        return None

    if reason := obstacle(world_size):
        sizes = (str(size) for size in range(1, config.num_heads + 1) if not obstacle(size))
        raise ValueError(
            f"tensor_parallel_size is {world_size}, which doesn't divide {reason}: "
            f"use {', '.join(sizes)}"
        )
