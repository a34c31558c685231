"""Which addresses belong to a tensor argument."""

import numpy as np
from torch import Tensor


class OutOfBoundsError(IndexError):
    """A kernel touched memory outside the tensor that its pointer came from."""


class Extent:
    """The elements of one argument. The gaps in a strided view are not among them."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name = name
        self.shape = list(tensor.shape)
        self.start = tensor.data_ptr()
        self.itemsize = tensor.element_size()
        dims = sorted(
            (stride * self.itemsize, size)
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            if size > 1 and stride > 0
        )
        # Dimensions that follow one another without a gap merge into one run of bytes. So do
        # those that overlap, whose gaps can't be told by division.
        self.run_bytes = span = self.itemsize if tensor.numel() else 0
        self.outer_dims: list[tuple[int, int]] = []
        for stride, size in dims if span else ():
            inner_span, span = span, span + stride * (size - 1)
            if stride < inner_span or (stride == inner_span and not self.outer_dims):
                self.run_bytes, self.outer_dims = span, []
            else:
                self.outer_dims.insert(0, (stride, size))

    def holds(self, addresses: np.ndarray, width: int) -> np.ndarray:
        """For each address, whether the `width` bytes there are the tensor's."""
        offsets = self.byte_offsets(addresses)
        inside = offsets >= 0
        for stride, size in self.outer_dims:
            index, offsets = np.divmod(offsets, stride)
            inside &= index < size
        return inside & (offsets + width <= self.run_bytes)

    def byte_offsets(self, addresses: np.ndarray) -> np.ndarray:
        return addresses.view(np.int64) - self.start
