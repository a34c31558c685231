"""The arguments and results of the composition, by name."""

from typing import NamedTuple

import torch
from torch import Tensor


class ComposeCall(NamedTuple):
    """`dora_compose`'s arguments."""

    base: Tensor
    lora: Tensor
    magnitude: Tensor
    norm: Tensor
    bias: Tensor | None
    dropped_base: Tensor | None

    @property
    def rescaled(self) -> Tensor:
        """The base layer's output that the scale applies to."""
        return self.base if self.dropped_base is None else self.dropped_base


class ComposeGrads(NamedTuple):
    """Backward's results. That of an argument which wasn't given is empty."""

    lora: Tensor  # without `dropped_base`, it is `base`'s gradient too
    dropped_base: Tensor
    magnitude: Tensor  # fp32
    bias: Tensor  # fp32


def empty_grads(call: ComposeCall) -> ComposeGrads:
    shape, width = call.base.shape, call.base.shape[-1]
    return ComposeGrads(
        call.lora.new_empty(shape),
        call.base.new_empty(0 if call.dropped_base is None else shape),
        call.base.new_empty(width, dtype=torch.float32),
        call.base.new_empty(0 if call.bias is None else width, dtype=torch.float32),
    )
