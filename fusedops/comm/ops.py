"""AllReduce + RMSNorm, and its partner at the other end of a tensor-parallel block."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.comm import reference
from fusedops.comm.call import AllReduceCall
from fusedops.comm.communicator import Communicator, link_of
from fusedops.comm.configs import ALGORITHMS
from fusedops.comm.link import share_of
from fusedops.norm.ops import check_norm, rms_norm_backward
from fusedops.runtime.checks import FLOATS, check_choice, check_dtype, check_shape, check_types
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register

__all__ = ["Communicator", "all_reduce_rms_norm", "copy_to_ranks", "link_of"]


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    comm: Communicator,
    eps: float = 1e-6,
    *,
    algorithm: str = "auto",
    sharded_residual: bool = False,
) -> tuple[Tensor, Tensor]:
    """``new_residual = residual + the sum of x over the ranks`` and its RMSNorm, in one kernel.

    Both results are bit-equal on all ranks. If a peer doesn't arrive they are NaN, and the next
    call and ``comm.check()`` raise.

    Backward takes every rank to hold the same loss, as after Megatron's row-parallel layers.
    **To train, pass** ``y`` **through** `copy_to_ranks` **once before the column-parallel layers.**
    Without it the ranks' gradients of ``y`` differ, and the first backward raises.

    Args:
        x: [..., H], this rank's partial sums, in ``comm``'s dtype: up to ``max_tokens`` rows.
        residual: [..., H], the same on all ranks, in ``x``'s dtype or fp32.
        weight: [H], the same on all ranks, in ``x``'s dtype or fp32.
        algorithm: ``"one_shot"``, ``"two_shot"``, ``"multimem"``, ``"collective"``
            (`torch.distributed.all_reduce`, then `add_rms_norm`), or ``"auto"``.
        sharded_residual: each rank normalises only the rows ``comm.own_tokens(T)``, and
            ``new_residual`` has only those. ``residual`` may be those rows, or whole. Backward
            then communicates. One-shot can't do this.

    Returns:
        ``y`` in ``x``'s dtype, and ``new_residual`` in ``residual``'s.
    """
    _check_communicator(comm)
    types = {"x": "Tensor", "residual": "Tensor", "weight": "Tensor", "eps": "float"}
    check_types(types, (x, residual, weight, eps))
    needs_grad = x.requires_grad or residual.requires_grad or weight.requires_grad
    # A compiler takes no tensor twice into a Function, and a symbolic float only from outside it.
    residual, eps, whole = x.view_as(x) if residual is x else residual, float(eps), None
    if sharded_residual and x.ndim > 0 and residual.shape == x.shape:
        whole, residual = residual, _own_rows(residual.detach(), comm)
    if needs_grad and torch.is_grad_enabled():
        return _AllReduceRmsNorm.apply(
            x, residual, weight, whole, comm, eps, algorithm, sharded_residual
        )
    return _all_reduce_rms_norm(
        AllReduceCall(
            x, residual, weight, comm._order, comm._name, eps, algorithm, sharded_residual
        )
    )


def copy_to_ranks(x: Tensor, comm: Communicator) -> Tensor:
    """The identity, whose backward sums the gradient over the ranks.

    It goes between a tensor that all ranks hold and the layers that each holds a part of.
    """
    _check_communicator(comm)
    check_types({"x": "Tensor"}, (x,))
    check_dtype("x", x, FLOATS)
    return _CopyToRanks.apply(x, comm) if torch.is_grad_enabled() and x.requires_grad else x


def _own_rows(tensor: Tensor, comm: Communicator) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows[comm.own_tokens(rows.shape[0])]


class _AllReduceRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        whole_residual: Tensor | None,  # which then gets the gradient in the place of its part
        comm: Communicator,
        eps: float,
        algorithm: str,
        is_sharded: bool,
    ) -> tuple[Tensor, Tensor]:
        y, new_residual = _all_reduce_rms_norm(
            AllReduceCall(x, residual, weight, comm._order, comm._name, eps, algorithm, is_sharded)
        )
        ctx.comm, ctx.eps, ctx.is_sharded = comm, eps, is_sharded
        ctx.is_whole = whole_residual is not None
        ctx.save_for_backward(new_residual, weight)
        return y, new_residual

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_residual: Tensor) -> tuple[Tensor | None, ...]:
        new_residual, weight = ctx.saved_tensors
        comm, options = ctx.comm, (None,) * 4
        _check_replicated(grad_y, comm._name)
        if not ctx.is_sharded:
            grad, grad_weight = rms_norm_backward(
                grad_y, grad_residual, new_residual, weight, ctx.eps
            )
            return grad.to(grad_y.dtype), grad, grad_weight, None, *options
        own_grad, grad_weight = rms_norm_backward(
            _own_rows(grad_y, comm), grad_residual, new_residual, weight.float(), ctx.eps
        )
        tokens = grad_y.numel() // comm.hidden
        own = comm.own_tokens(tokens)
        grad = _all_reduce(F.pad(own_grad, (0, 0, own.start, tokens - own.stop)), comm._name)
        grad, grad_weight = grad.view(grad_y.shape), _all_reduce(grad_weight, comm._name)
        of_part, of_whole = (None, grad) if ctx.is_whole else (own_grad, None)
        return grad.to(grad_y.dtype), of_part, grad_weight.to(weight.dtype), of_whole, *options


class _CopyToRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Communicator) -> Tensor:
        ctx.comm = comm
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(grad, ctx.comm._name), None


def _check_communicator(comm: Any) -> None:
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm is of type {type(comm).__name__}, expected a Communicator")


def _check(call: AllReduceCall) -> None:
    x, link, algorithm = call.x, call.link, call.algorithm
    check_norm(x, None if call.is_sharded else call.residual, call.weight, call.eps)
    check_dtype("x", x, (link.dtype,))
    if x.shape[-1] != link.hidden:
        raise ValueError(f"x has shape {list(x.shape)}, expected comm's [..., {link.hidden}]")
    tokens = x.numel() // link.hidden
    if tokens > link.max_tokens:
        raise ValueError(f"x has {tokens} tokens, expected max_tokens={link.max_tokens} at most")
    check_choice("algorithm", algorithm, ALGORITHMS)
    if call.is_sharded:
        own = share_of(tokens, link.ranks.rank, link.ranks.size)
        check_shape("residual", call.residual, own_tokens=own.stop - own.start, H=link.hidden)
        check_dtype("residual", call.residual, (x.dtype, torch.float32))
        if algorithm == "one_shot":
            raise ValueError("algorithm is 'one_shot', which needs the whole residual on each rank")
    if algorithm == "multimem" and not link.has_multimem:
        raise ValueError("algorithm is 'multimem', which needs Communicator(..., multimem=True)")
    if algorithm in ("one_shot", "two_shot") and link.regions is None:
        raise ValueError(f"algorithm is {algorithm!r}, which can't run: {link.obstacle}")


def _resolves_to(*algorithms: str) -> Callable[[DeviceFacts, AllReduceCall], bool]:
    return lambda facts, call: call.resolved_algorithm in algorithms


_PEER_KERNELS = "fusedops.comm.kernels.exchange:all_reduce_rms_norm"

_all_reduce_rms_norm = register(
    Op(
        "_all_reduce_rms_norm",
        reference.all_reduce_rms_norm,
        [
            Implementation(_PEER_KERNELS, _resolves_to("one_shot", "two_shot")),
            Implementation(_PEER_KERNELS, _resolves_to("multimem"), is_interpretable=False),
            Implementation(
                "fusedops.comm.reference:collective_then_norm", _resolves_to("collective")
            ),
        ],
        fake=lambda call: (
            call.x.new_empty(call.x.shape),
            call.residual.new_empty(call.residual.shape),
        ),
        check=_check,
    )
)

# Were this to write `comm` too, a compiled backward would save that tensor, and refuse it once a
# later call had changed its version.
_all_reduce = register(
    Op(
        "_all_reduce_grad",
        reference.all_reduce,
        [Implementation("fusedops.comm.kernels.exchange:all_reduce")],
        fake=lambda x, name: x.new_empty(x.shape),
        is_backward=True,
        is_ordered=True,
    )
)

_check_replicated = register(
    Op(
        "_check_replicated_grad",
        reference.check_replicated,
        [Implementation("fusedops.comm.reference:check_replicated")],
        fake=lambda grad, name: None,
        is_backward=True,
        is_ordered=True,
    )
)
