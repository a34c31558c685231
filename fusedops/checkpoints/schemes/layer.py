"""One quantized layer's stored tensors, by the last parts of their names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.sharding import Span, take_spans, whole

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass
class StoredLayer:
    """The tensors whose names are `prefix` and then a key, such as "qweight"."""

    checkpoint: Checkpoint
    prefix: str

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.checkpoint

    def fail(self, key: str, fault: str) -> NoReturn:
        self.checkpoint.fail(self.prefix + key, fault)

    def unchecked(self, key: str) -> Tensor:
        return self.checkpoint.read_unchecked(self.prefix + key)

    def matrix_shape(self, key: str) -> tuple[int, int]:
        shape = self.unchecked(key).shape
        if len(shape) != 2 or 0 in shape:
            self.fail(key, f"has shape {list(shape)}, expected a matrix")
        return shape[0], shape[1]

    def read(self, key: str, shape: Sequence[int], *dtypes: torch.dtype) -> Tensor:
        """Return a tensor that must have this shape and one of these dtypes."""
        return self.checkpoint.read(self.prefix + key, *shape, dtypes=dtypes)

    def scales(self, key: str, shape: Sequence[int], *dtypes: torch.dtype) -> Tensor:
        """As `read`, for finite floats."""
        tensor = self.read(key, shape, *dtypes or SCALE_DTYPES)
        if not tensor.float().isfinite().all():
            self.fail(key, "holds an infinity or a NaN")
        return tensor

    def global_scale(self, key: str, inverted: bool = False) -> Tensor:
        """Return one scale for a whole tensor as fp32 [1], or with `inverted` its reciprocal."""
        shape = () if self.unchecked(key).ndim == 0 else (1,)
        stored = self.scales(key, shape).float().reshape(1)
        scale = stored.reciprocal() if inverted else stored
        if not 0 <= scale.item() < torch.inf:
            self.fail(key, f"is {stored.item()}, expected a positive scale")
        return scale


def take_rows(tensor: Tensor, n: Sequence[Span], dim: int = -2) -> Tensor:
    """Copy out this rank's rows."""
    return torch.cat(take_spans(tensor, n, dim), dim)


def whole_groups(k: Span, group_size: int) -> Span:
    """Return `k` if it cuts between groups, or else all of K, to be sharded once it is packed."""
    return whole(k.size) if k.start % group_size or k.length % group_size else k
