"""Expert parallelism as torch.distributed's all_to_all around `fused_moe`, with gradients.

It is the fused kernel's reference, and the path for training and between nodes.
"""

from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusedops.comm.ranks import RankFailure
from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.formats.tensors import QuantizedWeight, wrap_weight
from fusedops.moe import reference
from fusedops.moe.call import MoeCall, SortedAssignments
from fusedops.moe.configs import MAX_EXPERTS
from fusedops.moe.layer_ops import fused_moe
from fusedops.moe.parallel.call import Exchange, layer_signature
from fusedops.moe.parallel.link import ExpertLink
from fusedops.runtime.backends import runs_kernels
from fusedops.runtime.precision import widen


class _Routes(NamedTuple):
    """Where one call's rows go. They leave sorted by expert, and arrive by rank and then expert."""

    link: ExpertLink
    assignment_of_row: Tensor  # of the rows that are sent
    row_of_assignment: Tensor  # [T, k], -1 for a skipped assignment
    sent: list[int]  # how many rows go to each rank
    received: list[int]
    expert_of_row: Tensor  # of the rows that are received, among this rank's experts
    # Whether any rank needs that gradient. Then all must take part in its exchange.
    x_needs_grad: bool
    experts_need_grad: bool


def expert_parallel_moe(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, exchange: Exchange
) -> Tensor:
    with torch.no_grad():
        return all_to_all_moe(x, w_gate_up, w_down, call, exchange.link, None)


def expert_parallel_moe_weight_only(
    x: Tensor, w_gate_up: PackedWeight, w_down: PackedWeight, call: MoeCall, exchange: Exchange
) -> Tensor:
    gate_up, down = (wrap_weight(QuantizedWeight, w) for w in (w_gate_up, w_down))
    with torch.no_grad():
        return all_to_all_moe(x, gate_up, down, call, exchange.link, 16)


def all_to_all_moe(
    x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, link: ExpertLink, act_bits: int | None
) -> Tensor:
    """The layer, with autograd. The experts may be quantized."""

    def experts(rows: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return fused_moe(
            rows, w_gate_up, w_down, weights, ids, activation=call.activation,
            gate_up_bias=call.gate_up_bias, down_bias=call.down_bias, interleaved=call.interleaved,
            act_bits=act_bits,
        )  # fmt: skip

    link.begin_call()
    if link.ranks.size == 1:
        return experts(x, call.weights, call.ids)
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "expert_parallel_moe's all_to_all reads its row counts on the host, and so can't be "
            "captured in a CUDA graph"
        )
    parameters = w_gate_up, w_down, call.gate_up_bias, call.down_bias
    routes = _find_routes(w_down, call, link, needs_grad(x), needs_grad(*parameters))
    rows = _Dispatch.apply(_with_grad(x, routes.x_needs_grad), routes)
    ids = routes.expert_of_row[:, None]
    results = experts(rows, torch.ones_like(ids, dtype=torch.float32), ids)
    return _Combine.apply(_with_grad(results, routes.experts_need_grad), call.weights, routes)


def needs_grad(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors)


def _with_grad(tensor: Tensor, is_needed: bool) -> Tensor:
    lacks_grad = is_needed and torch.is_grad_enabled() and not tensor.requires_grad
    return tensor.detach().requires_grad_() if lacks_grad else tensor


def _find_routes(
    w_down: Any, call: MoeCall, link: ExpertLink, x_needs_grad: bool, experts_need_grad: bool
) -> _Routes:
    """Sort the assignments, and tell the ranks their counts. After a failure no row is sent."""
    rank, size, num_own = link.ranks.rank, link.ranks.size, w_down.shape[0]
    assignments = _sort_assignments(call.ids, size * num_own)
    header = [
        layer_signature(w_down, call),
        x_needs_grad,
        experts_need_grad,
        torch.is_grad_enabled(),
    ]
    # Of one length whatever E is, so that ranks which disagree on E still learn of it.
    offsets = F.pad(assignments.offsets, (1, MAX_EXPERTS - size * num_own))
    headers, offsets = _gather(torch.cat([offsets.new_tensor(header), offsets]), link).tensor_split(
        [len(header)], dim=1
    )
    needs, records_grad = headers[:, 1:3].any(0).tolist(), headers[:, 3].tolist()
    if any(needs) and not all(records_grad):
        raise ValueError(
            f"rank {records_grad.index(0)} needs no gradient and another rank does: every rank "
            "takes part in backward, and so must pass a tensor that requires one"
        )
    counts = offsets[:, : size * num_own + 1].diff().view(size, size, num_own)  # [from, to, E / W]
    sent, arriving = counts[rank].sum(-1).tolist(), counts[:, rank]
    expert_of_row = torch.arange(num_own, dtype=torch.int32, device="cpu").repeat(size)
    row_of_assignment = assignments.row_of_assignment.view(call.ids.shape)
    return _Routes(
        link,
        assignments.assignment_of_row[: sum(sent)],
        torch.full_like(row_of_assignment, -1) if link.host_failure else row_of_assignment,
        sent,
        arriving.sum(-1).tolist(),
        expert_of_row.repeat_interleave(arriving.flatten()).to(link.device),
        *needs,
    )


def _gather(message: Tensor, link: ExpertLink) -> Tensor:
    """Every rank's message on the host, or zeros after a failure. Each begins with a signature."""
    link.host_failure = link.fault()
    if link.host_failure is None:
        try:
            if message.is_cpu:
                messages = torch.stack(link.ranks.gather(message, link.timeout))
            else:
                # NCCL's watchdog bounds this wait, by the group's timeout.
                joined = message.new_empty(link.ranks.size * len(message))
                dist.all_gather(list(joined.chunk(link.ranks.size)), message, link.ranks.group)
                messages = joined.view(link.ranks.size, -1).cpu()
            signatures = messages[:, 0].tolist()
            for rank, signature in enumerate(signatures):
                if signature != signatures[link.ranks.rank]:
                    raise RankFailure(link.out_of_step(rank))
            return messages
        except RankFailure as error:
            link.host_failure = str(error)
    return message.new_zeros(link.ranks.size, len(message), device="cpu")


def _all_to_all(
    rows: Tensor, sent: list[int], received: list[int], link: ExpertLink, step: str
) -> Tensor:
    """Exchange rows with every rank. After a failure, those that arrive are NaN."""
    arrived = rows.new_empty(sum(received), rows.shape[1])
    arguments = arrived, rows.contiguous(), received, sent, link.ranks.group
    if link.host_failure is None and not rows.is_cpu:
        dist.all_to_all_single(*arguments)
    elif link.host_failure is None:
        try:
            link.meet(step)
            work = dist.all_to_all_single(*arguments, async_op=True)
            work.wait(timedelta(seconds=link.ranks.patience))
        except RuntimeError as error:
            link.host_failure = str(error)
    return torch.full_like(arrived, torch.nan) if link.host_failure else arrived


class _Dispatch(torch.autograd.Function):
    """From a rank's tokens to the rows that its experts get from all ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: _Routes) -> Tensor:
        ctx.routes = routes
        rows = x.index_select(0, routes.assignment_of_row // routes.link.top_k)
        return _all_to_all(rows, routes.sent, routes.received, routes.link, "dispatch")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_rows: Tensor) -> tuple[Tensor, None]:
        routes = ctx.routes
        routes.link.begin_call()
        grads = _all_to_all(grad_rows, routes.received, routes.sent, routes.link, "x's gradient")
        return _sum_by_token(grads, routes, None), None


class _Combine(torch.autograd.Function):
    """From the results of a rank's experts to the weighted sums for its own tokens."""

    @staticmethod
    def forward(ctx: Any, results: Tensor, weights: Tensor, routes: _Routes) -> Tensor:
        returned = _all_to_all(results, routes.received, routes.sent, routes.link, "combine")
        ctx.routes = routes
        ctx.save_for_backward(weights, returned if ctx.needs_input_grad[1] else None)
        return _sum_by_token(returned, routes, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (weights, returned), routes = ctx.saved_tensors, ctx.routes
        routes.link.begin_call()
        assignments, grad_results, grad_weights = routes.assignment_of_row, None, None
        grad_rows = widen(grad_y.index_select(0, assignments // routes.link.top_k))
        if ctx.needs_input_grad[0]:
            weighted = (grad_rows * weights.flatten()[assignments, None]).to(grad_y.dtype)
            grad_results = _all_to_all(
                weighted, routes.sent, routes.received, routes.link, "y's gradient"
            )
        if ctx.needs_input_grad[1]:
            grad_weights = weights.new_zeros(weights.shape)
            grad_weights.view(-1)[assignments] = (grad_rows * returned).sum(-1).to(weights.dtype)
        return grad_results, grad_weights, None


def _sort_assignments(ids: Tensor, num_experts: int) -> SortedAssignments:
    if not runs_kernels(ids.device):
        return reference.sort_assignments(ids, num_experts)
    from fusedops.moe.kernels.sort import sort_assignments

    return sort_assignments(ids, num_experts)


def _sum_by_token(rows: Tensor, routes: _Routes, weights: Tensor | None) -> Tensor:
    """Add each token's rows, in fp32 and in a fixed order."""
    shape = len(routes.row_of_assignment), rows.shape[1]
    if routes.link.host_failure:
        return rows.new_full(shape, torch.nan)
    if runs_kernels(rows.device):
        from fusedops.moe.kernels.combine import combine

        return combine(rows, routes.row_of_assignment, weights)
    y = widen(rows.new_zeros(shape))
    for choice, row_of_token in enumerate(routes.row_of_assignment.T):
        (tokens,) = torch.where(row_of_token >= 0)
        terms = widen(rows[row_of_token[tokens]])
        y[tokens] += terms if weights is None else terms * weights[tokens, choice, None]
    return y.to(rows.dtype)
