"""The MoE layer with its experts spread over ranks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedops.gemm.formats.tensors import QuantizedWeight, unwrap_weight
from fusedops.moe.call import MoeCall
from fusedops.moe.configs import MAX_EXPERTS
from fusedops.moe.layer_checks import check_layer_shapes, projection_flops
from fusedops.moe.layer_ops import act_bits_for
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
    result is NaN, and the next call and ``comm.check()`` raise.

    Args:
        x: [T, H], in ``comm``'s dtype. T may differ between ranks, from 0 to ``max_tokens``.
        w_gate_up: [E / W, 2I, H], this rank's experts. E is at most 1,024.
        w_down: [E / W, H, I].
        weights: [T, k].
        ids: [T, k], among all E experts. An id outside [0, E) skips its assignment.
        algorithm: ``"fused"`` is one kernel after the sort, with no host sync, for inference on
            one node. Quantized experts need 16-bit activations there, and a format other than
            int4. ``"all_to_all"`` is torch.distributed around `fused_moe`, and has gradients.
            ``"auto"`` is the first wherever it can run between ranks.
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
    exchange = Exchange(comm._order, comm._name, algorithm)
    is_training = reference.needs_grad(x, w_gate_up, w_down, weights, gate_up_bias, down_bias)
    # The ops refuse gradients, and name the argument that needs one.
    is_op = algorithm == "fused" or not is_training
    if isinstance(w_gate_up, QuantizedWeight) and isinstance(w_down, QuantizedWeight):
        if _is_weight_only(w_gate_up, act_bits) and _is_weight_only(w_down, act_bits):
            if is_op:
                packed = unwrap_weight(w_gate_up), unwrap_weight(w_down)
                return _expert_parallel_moe_weight_only(x, *packed, call, exchange)
        elif algorithm == "fused":
            raise ValueError(
                "algorithm is 'fused', which takes quantized experts only with act_bits=16, and "
                "none in the int4 format"
            )
    elif isinstance(w_gate_up, QuantizedWeight) or isinstance(w_down, QuantizedWeight):
        raise TypeError("one of w_gate_up and w_down is quantized, expected both or neither")
    else:
        w_gate_up, w_down = autocast(w_gate_up), autocast(w_down)
        if is_op:
            return _expert_parallel_moe(x, w_gate_up, w_down, call, exchange)
    return _eager_all_to_all(x, w_gate_up, w_down, call, comm._name, act_bits)


def _is_weight_only(weight: QuantizedWeight, act_bits: int | None) -> bool:
    """Whether the GEMM reads its input as it is. int4 rotates it first, even in 16 bits."""
    return act_bits_for(weight, act_bits) == 16 and weight.format != "int4"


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
    for argument, value in arguments.items():
        if not isinstance(value, QuantizedWeight):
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


def _check(x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, exchange: Exchange) -> None:
    link = exchange.link
    _check_layer(x, w_gate_up, w_down, call, link)
    if exchange.algorithm == "fused" and link.regions is None:
        raise ValueError(f"algorithm is 'fused', which can't run: {link.obstacle}")


def _fake(x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, exchange: Exchange) -> Tensor:
    return x.new_empty(x.shape)


def _flops(x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, exchange: Exchange) -> int:
    """Of this rank's assignments, wherever they run."""
    return 3 * projection_flops(w_down, call)


def _register(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An op that runs the fused kernel, or else its reference around other kernels."""
    return register(
        Op(
            name,
            function,
            [
                Implementation(
                    "fusedops.moe.parallel.kernels.layer:expert_parallel_moe",
                    lambda facts, x, w_gate_up, w_down, call, exchange: exchange.is_fused,
                ),
                Implementation(f"{function.__module__}:{function.__name__}"),
            ],
            fake=_fake,
            check=_check,
            flops=_flops,
        )
    )


_expert_parallel_moe = _register("_expert_parallel_moe", reference.expert_parallel_moe)
_expert_parallel_moe_weight_only = _register(
    "_expert_parallel_moe_weight_only", reference.expert_parallel_moe_weight_only
)
