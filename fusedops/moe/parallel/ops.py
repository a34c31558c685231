"""The MoE layer with its experts spread over ranks."""

from typing import Any

from torch import Tensor

from fusedops.gemm.tensors import QuantizedWeight
from fusedops.moe.call import MoeCall
from fusedops.moe.configs import MAX_EXPERTS
from fusedops.moe.layer_ops import act_bits_for, check_layer_shapes, projection_flops
from fusedops.moe.parallel import reference
from fusedops.moe.parallel.call import Exchange
from fusedops.moe.parallel.communicator import ExpertCommunicator
from fusedops.moe.parallel.configs import ALGORITHMS
from fusedops.moe.parallel.link import ExpertLink
from fusedops.runtime import compat
from fusedops.runtime.checks import check_choice, check_dtype, check_range, check_shape, check_types
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import OPS, register

__all__ = ["ExpertCommunicator", "expert_parallel_moe"]


def expert_parallel_moe(
    x: Tensor,
    w_gate_up: Tensor | QuantizedWeight,
    w_down: Tensor | QuantizedWeight,
    weights: Tensor,
    ids: Tensor,
    comm: ExpertCommunicator,
    *,
    activation: str = "silu",
    algorithm: str = "auto",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    act_bits: int | None = None,
) -> Tensor:
    """`fused_moe` over the experts of all ranks, for this rank's own tokens.

    Rank r of W holds experts r E / W to (r + 1) E / W - 1. Every rank must make the call, even
    with no tokens, and likewise its backward. No token is dropped. If a peer doesn't arrive the
    result is NaN, and ``comm.check()`` raises.

    Args:
        x: [T, H], in ``comm``'s dtype. T may differ between ranks, from 0 to ``max_tokens``.
        w_gate_up: [E / W, 2I, H], this rank's experts. E is at most 1,024.
        w_down: [E / W, H, I].
        weights: [T, k].
        ids: [T, k], among all E experts. An id outside [0, E) skips its slot.
        algorithm: ``"fused"`` is one kernel after the sort, with no host sync, for inference with
            unquantized experts on one node. ``"all_to_all"`` is torch.distributed around
            `fused_moe`, and has gradients. ``"auto"`` is the first wherever it can run.
        activation, gate_up_bias, down_bias, interleaved: as in `fused_moe`, for this rank's
            experts.
        act_bits: as in `fused_moe`. None is what quantized experts were made for.

    Returns:
        [T, H], in ``x``'s dtype.
    """
    if not isinstance(comm, ExpertCommunicator):
        raise TypeError(f"comm is of type {type(comm).__name__}, expected an ExpertCommunicator")
    check_choice("algorithm", algorithm, ALGORITHMS)
    check_choice("act_bits", act_bits, (4, 8, 16, None))
    x, call = autocast(x), MoeCall(weights, gate_up_bias, down_bias, ids, activation, interleaved)
    if isinstance(w_gate_up, QuantizedWeight) or isinstance(w_down, QuantizedWeight):
        if algorithm == "fused":
            raise ValueError("algorithm is 'fused', which takes no quantized experts")
    else:
        w_gate_up, w_down = autocast(w_gate_up), autocast(w_down)
        is_training = reference.needs_grad(x, w_gate_up, w_down, weights, gate_up_bias, down_bias)
        # The op refuses gradients, and names the argument that needs one.
        if algorithm == "fused" or not is_training:
            exchange = Exchange(comm._order, comm._name, algorithm)
            return _expert_parallel_moe(x, w_gate_up, w_down, call, exchange)
    return _eager_all_to_all(x, w_gate_up, w_down, call, comm._name, act_bits)


@compat.never_traced
def _eager_all_to_all(
    x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, name: str, act_bits: int | None
) -> Tensor:
    """The rows that autograd keeps vary in number with the routing, so this is no single op.

    Whatever `fused_moe` would refuse must be refused here, before anything is sent.
    """
    link = ExpertLink.named(name)
    arguments = {"x": x, "w_gate_up": w_gate_up, "w_down": w_down, **call._asdict()}
    types = OPS["_expert_parallel_moe"].signature.types
    if isinstance(w_gate_up, QuantizedWeight) != isinstance(w_down, QuantizedWeight):
        raise TypeError("one of w_gate_up and w_down is quantized, expected both or neither")
    for argument, value in arguments.items():
        if isinstance(value, QuantizedWeight):
            act_bits_for(value, act_bits)
        else:
            check_types({argument: types[argument]}, [value])
        if getattr(value, "device", link.device) != link.device:
            raise ValueError(f"{argument} is on {value.device}, expected comm's {link.device}")
    _check_layer(x, w_gate_up, w_down, call, link)
    return reference.all_to_all_moe(x, w_gate_up, w_down, call, link, act_bits)


def _check_layer(x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, link: ExpertLink) -> None:
    check_layer_shapes(x, w_gate_up, w_down, call)
    check_shape("x", x, T=None, H=link.hidden)
    check_dtype("x", x, (link.dtype,))
    if isinstance(w_down, Tensor):
        check_dtype("w_gate_up", w_gate_up, (x.dtype,))
        check_dtype("w_down", w_down, (x.dtype,))
    check_shape("ids", call.ids, T=None, top_k=link.top_k)
    if (tokens := x.shape[0]) > link.max_tokens:
        raise ValueError(f"x has {tokens} tokens, expected max_tokens={link.max_tokens} at most")
    check_range("each rank's number of experts", w_down.shape[0], 1, MAX_EXPERTS // link.ranks.size)


def _check(x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, exchange: Exchange) -> None:
    link = exchange.link
    _check_layer(x, w_gate_up, w_down, call, link)
    if exchange.algorithm == "fused" and link.regions is None:
        raise ValueError(f"algorithm is 'fused', which can't run: {link.obstacle}")


_expert_parallel_moe = register(
    Op(
        "_expert_parallel_moe",
        reference.expert_parallel_moe,
        [
            Implementation(
                "fusedops.moe.parallel.kernels.layer:expert_parallel_moe",
                lambda facts, x, w_gate_up, w_down, call, exchange: exchange.is_fused,
            ),
            Implementation("fusedops.moe.parallel.reference:expert_parallel_moe"),
        ],
        fake=lambda x, w_gate_up, w_down, call, exchange: x.new_empty(x.shape),
        check=_check,
        # Of this rank's slots, wherever they run.
        flops=lambda x, w_gate_up, w_down, call, exchange: 3 * projection_flops(w_down, call),
        is_stateless=False,
    )
)
