"""Random weights, for timing a model from its config.json alone."""

import zlib

import torch
from torch import Tensor

from fusedops.engine.loading.checkpoint import Checkpoint


class RandomCheckpoint(Checkpoint):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device

    def __contains__(self, name: str) -> bool:
        """Asked only to choose between layouts, and whether a tied head is stored."""
        return name == "model.embed_tokens.weight"

    def read(self, name: str, *shape: int, types: tuple[str, ...] = ()) -> Tensor:
        """Scaled to keep activations near 1. Seeded by the name, so that ranks agree."""
        tensor = torch.ones(shape, dtype=self.dtype, device=self.device)
        if name.endswith("norm.weight"):
            return tensor
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(std=shape[-1] ** -0.5, generator=generator)
