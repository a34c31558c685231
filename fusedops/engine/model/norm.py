"""RMSNorm with its weight."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.checkpoints.sharding import Span
from fusedops.engine.model.assignments import Assignment
from fusedops.engine.model.weights import WeightLoader
from fusedops.norm.ops import rms_norm


@dataclass(frozen=True)
class NormSpec:
    eps: float
    weight_offset: float = 0.0  # Gemma multiplies by 1 + weight

    def load(self, loader: WeightLoader, name: str, span: Span) -> "RmsNorm":
        if not self.weight_offset:
            return RmsNorm(self, loader.tensor(f"{name}.weight", span))
        # In 16 bits the sum would lose most of a small weight.
        stored = loader.tensor(f"{name}.weight", span, dtype=torch.float32)
        return RmsNorm(self, stored + self.weight_offset)


@dataclass
class RmsNorm:
    spec: NormSpec
    weight: Tensor  # with the offset added

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.spec.eps)

    def assignment(self, span: Span) -> Assignment:
        return Assignment([self.weight], [[span]], offset=self.spec.weight_offset)

    @property
    def stored_weight(self) -> Tensor:
        """The weight as a checkpoint holds it."""
        return self.weight - self.spec.weight_offset
