"""AllReduce + RMSNorm in plain PyTorch, over torch.distributed."""

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from fusedops.comm.call import AllReduceCall
from fusedops.comm.link import AllReduceLink, share_of
from fusedops.comm.ranks import RankFailure
from fusedops.norm.ops import add_rms_norm, rms_norm
from fusedops.runtime.precision import widen

_GRADIENTS_TO_COMPARE = 256  # a whole backward pass of 128 layers


def all_reduce(x: Tensor, name: str) -> Tensor:
    link = AllReduceLink.named(name)
    link.begin_call()
    return _sum_in_fp32(x, link).to(x.dtype)


def check_replicated(grad: Tensor, name: str) -> None:
    """Raise on all ranks if their gradients differ, as they do where `copy_to_ranks` is missing.

    It waits for the device, and so it stops after a communicator's first steps.
    """
    link = AllReduceLink.named(name)
    if link.ranks.size == 1 or grad.is_meta or link.gradients_compared >= _GRADIENTS_TO_COMPARE:
        return
    if grad.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    link.gradients_compared += 1
    rows = grad.reshape(-1, link.hidden)
    sums = rows.sum(0, dtype=torch.float32)
    size = torch.maximum(torch.linalg.vector_norm(rows, dtype=torch.float32), sums.norm())
    summary = torch.cat([sums, size[None]]).cpu()
    link.begin_call()
    try:
        link.meet("backward", link.ranks.patience)  # a first backward may compile for minutes
        first, *others = link.ranks.gather(summary, link.timeout)
    except RankFailure as error:
        link.host_failure = str(error)
        raise
    for rank, other in enumerate(others, 1):
        # Far more than rounding explains. NaN and infinity pass, for a loss scaler to find.
        if (other - first)[:-1].norm() > 0.25 * torch.maximum(first[-1], other[-1]):
            raise RuntimeError(
                f"the gradient of all_reduce_rms_norm's y differs between ranks 0 and {rank}: pass "
                "y through copy_to_ranks before column-parallel layers, and give every rank the "
                "same loss"
            )


def all_reduce_rms_norm(call: AllReduceCall) -> tuple[Tensor, Tensor]:
    if call.link.ranks.size == 1 or call.resolved_algorithm == "collective":
        return collective_then_norm(call)
    call.link.begin_call()
    if call.is_sharded:
        return _with_sharded_residual(_sum_in_fp32, widen(call.x), call)
    summed = _sum_in_fp32(call.x, call.link) + call.residual
    new_residual = summed.to(call.residual.dtype).contiguous()
    return rms_norm(new_residual, widen(call.weight), call.eps).to(call.x.dtype), new_residual


def collective_then_norm(call: AllReduceCall) -> tuple[Tensor, Tensor]:
    """torch.distributed's all_reduce, then the norm op: the fallback on every backend."""
    call.link.begin_call()
    if call.is_sharded:
        return _with_sharded_residual(collective, call.x.to(call.residual.dtype), call)
    reduced = call.x if call.link.ranks.size == 1 else collective(call.x, call.link)
    return add_rms_norm(reduced, call.residual, call.weight, call.eps)


def _with_sharded_residual(
    sum_over_ranks: Callable[[Tensor, AllReduceLink, bool], Tensor], x: Tensor, call: AllReduceCall
) -> tuple[Tensor, Tensor]:
    """Add each token's residual on the rank that has it, and then reduce. `x` is `call.x`, cast."""
    link = call.link
    rows = x.reshape(-1, link.hidden).clone(memory_format=torch.contiguous_format)
    own = share_of(len(rows), link.ranks.rank, link.ranks.size)
    rows[own] += call.residual
    new_residual = sum_over_ranks(rows, link, True).to(call.residual.dtype)
    y = rms_norm(new_residual, widen(call.weight), call.eps)
    return y.to(call.x.dtype).view(x.shape), new_residual[own].clone()


def collective(x: Tensor, link: AllReduceLink, is_sharded: bool = False) -> Tensor:
    reduced = x.clone(memory_format=torch.contiguous_format)
    if link.ranks.size == 1:
        return reduced
    if not x.is_cpu:
        # NCCL's watchdog bounds this wait, by the group's timeout.
        dist.all_reduce(reduced, group=link.ranks.group)
    elif link.host_failure is None:
        try:
            link.meet(("collective", x.numel(), x.dtype, is_sharded))
            work = dist.all_reduce(reduced, group=link.ranks.group, async_op=True)
            work.wait(timedelta(seconds=link.ranks.patience))
        except RuntimeError as error:
            link.host_failure = str(error)
    return reduced.fill_(torch.nan) if link.host_failure else reduced


def _sum_in_fp32(x: Tensor, link: AllReduceLink, is_sharded: bool = False) -> Tensor:
    """Sum over the ranks in fp32, and on CPU in rank order, as the kernels do."""
    if not x.is_cpu or link.ranks.size == 1 or link.regions is None:
        return collective(widen(x), link, is_sharded)
    if link.host_failure is None:
        try:
            link.meet(("peers", x.numel(), x.dtype, is_sharded))
            first, *others = link.ranks.gather(x.contiguous(), link.timeout)
            return sum(others, start=widen(first))
        except RankFailure as error:
            link.host_failure = str(error)
    return torch.full(x.shape, torch.nan, device=x.device)
