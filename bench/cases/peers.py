"""What several families' peers share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.case import Implementation, Unavailable
from fusedops.devtools.workloads import with_backward


def need_gpu(tensor: Tensor) -> None:
    if not tensor.is_cuda:
        raise Unavailable("needs a GPU")


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Specialised on its shapes, as a peer is at its best. Without a GPU it skips inductor."""
    backend = "inductor" if torch.cuda.is_available() else "eager"
    return torch.compile(function, dynamic=False, fullgraph=True, backend=backend)


def on_tensors(function: Callable[..., Any], train: bool = False) -> Implementation:
    """For inputs that are the function's arguments. To train, it differentiates the float ones."""

    def prepare(tensors: Sequence[Tensor]) -> Callable[[], Any]:
        if not train:
            return functools.partial(function, *tensors)
        floats = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
        indices = tensors[len(floats) :]
        return with_backward(lambda *leaves: function(*leaves, *indices), *floats)

    return prepare
