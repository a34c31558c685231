"""A trainer's tensor that is gathered or computed only when it is needed, and then dropped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Deferred:
    """Computing one may gather from other ranks, so all of them must do so in the same order."""

    shape: torch.Size
    compute: Callable[[], Tensor]
    is_packed: bool = False  # then it is [..., N, K], however its family's floats lie


Source = Tensor | Deferred


def deferred_if_sharded(tensor: Tensor) -> Source:
    if type(tensor).__name__ != "DTensor":
        return tensor
    return Deferred(tensor.shape, lambda: whole(tensor))


def whole(source: Source) -> Tensor:
    """Return all of the values as a plain tensor."""
    # DTensor's collectives don't work on inference tensors.
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(source, Deferred):
            return source.compute()
        if type(source).__name__ == "DTensor":
            shard: Any = source.detach()
            if shard.device.type != shard.device_mesh.device_type:
                # FSDP2 has offloaded it to the CPU, which NCCL can't read.
                shard = shard.to(shard.device_mesh.device_type)
            return shard.full_tensor()
        return source
