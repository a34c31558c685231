"""The rotation that spreads an int4 weight's outliers, and its activations'."""

import torch
from torch import Tensor


def hadamard(x: Tensor, block: int) -> Tensor:
    """Sylvester's transform of each block of features. Divided by sqrt(block), it is orthogonal
    and its own inverse.
    """
    for stage in range(block.bit_length() - 1):
        first, second = x.unflatten(-1, (x.shape[-1] // (2 << stage), 2, 1 << stage)).unbind(-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return x
