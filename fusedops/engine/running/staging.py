"""A step's one host-to-device copy and one device-to-host copy, both asynchronous."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 4  # int32s. Triton compiles anew for a pointer that isn't 16-byte aligned.

Shapes = tuple[tuple[int, ...], ...]


class StagingBuffer(NamedTuple):
    """All of a step's input arrays, packed into one host tensor."""

    words: Tensor  # int32, pinned if it goes to a GPU
    shapes: Shapes

    def send(self, device: torch.device, into: Tensor | None = None) -> Tensor:
        into = torch.empty_like(self.words, device=device) if into is None else into
        return into.copy_(self.words, non_blocking=True)

    def unpack(self, words: Tensor) -> Iterator[Tensor]:
        for start, shape in zip(_starts(self.shapes), self.shapes, strict=False):
            yield words[start : start + math.prod(shape)].view(shape)


def pack(
    contents: Iterable[tuple[np.ndarray, tuple[int, ...]]], device: torch.device
) -> StagingBuffer:
    """Pack arrays, each at the start of a region of the shape that it is paired with."""
    arrays, shapes = zip(*contents, strict=True)
    *starts, size = _starts(shapes)
    # A fresh one each step: torch hands pinned memory out again only once its copy is over.
    words = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    flat = words.numpy()
    for array, start in zip(arrays, starts, strict=True):
        flat[start : start + array.size] = array.ravel()
    return StagingBuffer(words, shapes)


def _starts(shapes: Shapes) -> Iterator[int]:
    yield (start := 0)
    for shape in shapes:
        size = math.prod(shape)
        yield (start := start + size + -size % _ALIGNMENT)


class HostCopy:
    """Tensors of 32-bit values on their way to the host."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._forms = [(tensor.shape, tensor.dtype) for tensor in tensors]
        words = torch.cat([tensor.flatten().view(torch.int32) for tensor in tensors])
        self._words = words.to("cpu", non_blocking=words.is_cuda)
        self._arrival = torch.cuda.current_stream().record_event() if words.is_cuda else None

    def wait(self) -> list[list]:
        if self._arrival is not None:
            self._arrival.synchronize()
        parts = self._words.split([shape.numel() for shape, _ in self._forms])
        pairs = zip(parts, self._forms, strict=True)
        return [part.view(dtype).view(shape).tolist() for part, (shape, dtype) in pairs]
