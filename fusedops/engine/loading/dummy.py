"""Random weights, for timing a model from its config.json alone."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops.checkpoints.checkpoint import Checkpoint


class RandomCheckpoint(Checkpoint):
    """A checkpoint that lists no tensor, so each block takes its first layout, and has them all."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__({})
        self.dtype, self.device = dtype, device

    def read(self, name: str, *shape: int, dtypes: Sequence[torch.dtype] = ()) -> Tensor:
        """Make a tensor that keeps activations near 1, seeded by its name so that ranks agree."""
        tensor = torch.ones(shape, dtype=self.dtype, device=self.device)
        if name.endswith("norm.weight"):
            return tensor
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(std=shape[-1] ** -0.5, generator=generator)
