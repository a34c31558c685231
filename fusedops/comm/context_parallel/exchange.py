"""Moves rows of tensors within a rank and between ranks, with gradients."""

import hashlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable


class Selection(NamedTuple):
    indices: Tensor | None  # None selects every row, in order
    has_repeats: bool

    def of(self, rows: Tensor) -> Tensor:
        return rows if self.indices is None else _Select.apply(rows, self)


class Route(NamedTuple):
    """How many rows go to each rank, and come from each."""

    sent: list[int]
    received: list[int]
    is_local: bool  # on every rank, so that all skip the collective together

    def reverse(self) -> "Route":
        return Route(self.received, self.sent, self.is_local)


def exchange(group: Any, routes: list[Route], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Send each tensor's rows along its route."""
    if all(route.is_local for route in routes):
        return tensors
    # One node of the graph, so that every rank's backward makes the same calls in the same order.
    return _Exchange.apply(group, routes, *tensors)


def check_ranks_agree(group: Any, device: torch.device, facts: dict[str, object]) -> None:
    """Raise on every rank unless all have the same `facts`, where an exchange would hang."""
    device = device_for(group, device)
    digests = (hashlib.blake2b(repr(fact).encode(), digest_size=7) for fact in facts.values())
    own = torch.tensor([int.from_bytes(each.digest()) for each in digests], device=device)
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group)
    everyone = torch.stack(parts).tolist()
    for rank, theirs in enumerate(everyone):
        for name, first, other in zip(facts, everyone[0], theirs, strict=True):
            if first != other:
                raise ValueError(f"ranks 0 and {rank} differ in {name}, expected the same on all")


def device_for(group: Any, device: torch.device) -> torch.device:
    """FSDP may have offloaded a model to the CPU, which NCCL can't read."""
    is_unreadable = device.type == "cpu" and "cpu:" not in dist.get_backend_config(group)
    return torch.device("cuda") if is_unreadable else device


class _Select(torch.autograd.Function):
    """`index_select`, whose backward adds up a row's gradients in fp32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, selection: Selection) -> Tensor:
        assert selection.indices is not None
        ctx.selection, ctx.shape = selection, rows.shape
        return rows.index_select(0, selection.indices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        indices, has_repeats = ctx.selection
        if not has_repeats:
            return grad.new_zeros(ctx.shape).index_copy_(0, indices, grad), None
        sums = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, indices, grad.float())
        return sums.to(grad.dtype), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, routes: list[Route], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.routes = group, routes
        return _all_to_all(group, routes, tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_all_to_all(ctx.group, [each.reverse() for each in ctx.routes], grads)


def _all_to_all(group: Any, routes: list[Route], tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    results = []
    for route, tensor in zip(routes, tensors, strict=True):
        result = tensor
        if not route.is_local:
            result = tensor.new_empty(sum(route.received), *tensor.shape[1:])
            dist.all_to_all_single(result, tensor.contiguous(), route.received, route.sent, group)
        results.append(result)
    return tuple(results)
