"""AllReduce + RMSNorm in plain PyTorch, over torch.distributed."""

import zlib
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from fusedops.comm.link import Link, link_named, share_of
from fusedops.comm.ranks import RankFailure, out_of_step
from fusedops.norm.ops import add_rms_norm, rms_norm
from fusedops.runtime.precision import widen


def all_reduce(x: Tensor, name: str) -> Tensor:
    return _sum_in_fp32(x, link_named(name)).to(x.dtype)


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    order: Tensor,
    name: str,
    eps: float,
    algorithm: str,
    is_sharded: bool,
) -> tuple[Tensor, Tensor]:
    link = link_named(name)
    if link.ranks.size == 1 or link.resolve(algorithm, 0) == "collective":
        return collective_then_norm(x, residual, weight, link, eps, is_sharded)
    if is_sharded:
        return _with_sharded_residual(_sum_in_fp32, widen(x), x.dtype, residual, weight, link, eps)
    total = (_sum_in_fp32(x, link) + residual).to(residual.dtype).contiguous()
    return rms_norm(total, widen(weight), eps).to(x.dtype), total


def collective_then_norm(
    x: Tensor, residual: Tensor, weight: Tensor, link: Link, eps: float, is_sharded: bool
) -> tuple[Tensor, Tensor]:
    """The fallback on every backend."""
    if not is_sharded:
        return add_rms_norm(
            x if link.ranks.size == 1 else collective(x, link), residual, weight, eps
        )
    wide = x.to(residual.dtype)
    return _with_sharded_residual(collective, wide, x.dtype, residual, weight, link, eps)


def _with_sharded_residual(
    sum_over_ranks: Callable[[Tensor, Link, bool], Tensor],
    x: Tensor,
    dtype: torch.dtype,
    residual: Tensor,
    weight: Tensor,
    link: Link,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Each token's residual joins the sum on the rank that has it."""
    rows = x.reshape(-1, link.hidden).clone(memory_format=torch.contiguous_format)
    own = share_of(len(rows), link.ranks.rank, link.ranks.size)
    rows[own] += residual
    total = sum_over_ranks(rows, link, True).to(residual.dtype)
    return rms_norm(total, widen(weight), eps).to(dtype).view(x.shape), total[own].clone()


def collective(x: Tensor, link: Link, is_sharded: bool = False) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    if link.ranks.size == 1:
        return total
    if not x.is_cpu:
        # NCCL's watchdog bounds this wait, by the group's timeout.
        dist.all_reduce(total, group=link.ranks.group)
    elif link.host_failure is None:
        try:
            _meet(x, link, ("collective", is_sharded))
            work = dist.all_reduce(total, group=link.ranks.group, async_op=True)
            work.wait(timedelta(seconds=link.ranks.patience))
        except RuntimeError as error:
            link.host_failure = str(error)
    return total.fill_(torch.nan) if link.host_failure else total


def _sum_in_fp32(x: Tensor, link: Link, is_sharded: bool = False) -> Tensor:
    """On CPU, in the order of the ranks."""
    if not x.is_cpu or link.ranks.size == 1 or link.regions is None:
        return collective(widen(x), link, is_sharded)
    if link.host_failure is None:
        try:
            _meet(x, link, ("peers", is_sharded))
            first, *others = link.ranks.gather(x.contiguous(), link.timeout)
            return sum(others, start=widen(first))
        except RankFailure as error:
            link.host_failure = str(error)
    return torch.full(x.shape, torch.nan, device=x.device)


def _meet(x: Tensor, link: Link, options: tuple[str, bool]) -> None:
    """gloo would abort the process over a message of another size, and name no missing rank."""
    call = torch.tensor([x.numel(), zlib.crc32(repr((x.dtype, options)).encode())], device="cpu")
    for rank, other in enumerate(link.ranks.gather(call, link.timeout)):
        if not torch.equal(other, call):
            raise RankFailure(out_of_step(rank))
