"""The depthwise causal convolution, over packed sequences and as a decode step."""

from typing import Any

from torch import Tensor

from fusedops.attention.checks import check_heads
from fusedops.recurrent import reference
from fusedops.recurrent.call import ConvCall, ConvGrads, Sequences, StatePool
from fusedops.recurrent.checks import (
    check_cu_seqlens,
    check_pool,
    check_sequences,
    check_state_indices,
)
from fusedops.runtime.checks import FLOATS, check_choice, check_range
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register

# A thread keeps a window of inputs, and every weight of its channels, in registers.
MAX_WIDTH = 8


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """A depthwise causal convolution over packed sequences, which never see one another.

    Every float input gets a gradient, through the final state too.

    Args:
        x: [T, C].
        weight: [C, W] in any float dtype, with W up to 8. Its last column meets the current token.
        cu_seqlens: [B + 1], the sequences' boundaries. Tokens after the last give zeros.
        bias: [C], in any float dtype.
        activation: ``None`` or ``"silu"``.
        initial_state: [B, C, W - 1] in any float dtype: the inputs before each sequence, oldest
            first. Zeros if not given. It isn't changed.
        return_state: Also return each sequence's last W - 1 inputs. An empty one passes its
            state on.

    Returns:
        [T, C], and with ``return_state`` also [B, C, W - 1], both in ``x``'s dtype.
    """
    call = ConvCall(x, weight, bias, activation)
    y, state = _conv(call, Sequences(cu_seqlens, initial_state, return_state))
    return (y, state) if return_state else y


def causal_conv1d_decode(
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    state_indices: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Advance T sequences by one token of `causal_conv1d` each, updating their states in place.

    This is for inference, and raises if it would cut a gradient. It is safe in a CUDA graph.

    Args:
        x, weight, bias, activation: As for `causal_conv1d`.
        states: [N, C, W - 1] in any float dtype, a pool of states. It is read fastest when the
            channels are contiguous, as in ``torch.zeros(N, W - 1, C).transpose(1, 2)``.
        state_indices: [T], each token's state, with no duplicates. A negative index marks padding,
            which changes no state and gives zeros.

    Returns:
        [T, C], in ``x``'s dtype.
    """
    return _decode(ConvCall(x, weight, bias, activation), StatePool(states, state_indices))


def _check_call(call: ConvCall) -> dict[str, int]:
    """Returns the dimensions of one state."""
    check_heads("x", call.x, T=None, C=None)
    channels = call.x.shape[1]
    check_heads("weight", call.weight, C=channels, W=None)
    check_range("the width W", call.weight.shape[1], 1, MAX_WIDTH)
    if call.bias is not None:
        check_heads("bias", call.bias, C=channels)
    check_choice("activation", call.activation, (None, "silu"))
    return {"C": channels, "W - 1": call.weight.shape[1] - 1}


def _check(call: ConvCall, sequences: Sequences) -> None:
    check_sequences(sequences, FLOATS, **_check_call(call))


def _check_decode(call: ConvCall, pool: StatePool) -> None:
    state_dims = _check_call(call)
    check_pool(pool, call.x.shape[0], FLOATS, **state_dims)


def _fake(call: ConvCall, sequences: Sequences) -> tuple[Tensor, Tensor]:
    x = call.x
    return x.new_empty(x.shape), x.new_empty(sequences.num_final_states, *call.state_shape)


def _fake_backward(
    call: ConvCall, sequences: Sequences, grad_y: Tensor, grad_state: Tensor | None
) -> ConvGrads:
    x, weight, bias, _ = call
    return ConvGrads(
        x.new_empty(x.shape),
        weight.new_empty(weight.shape),
        x.new_empty(0) if bias is None else bias.new_empty(bias.shape),
        sequences.new_state_grad(x),
    )


def _backward(
    call: ConvCall, sequences: Sequences, grad_y: Tensor, grad_state: Tensor, needed: set[str]
) -> Grads:
    given = grad_state if sequences.return_state else None
    return _conv_backward(call, sequences, grad_y, given)._asdict()


_conv = register(
    Op(
        "_causal_conv1d",
        reference.causal_conv1d,
        [Implementation("fusedops.recurrent.kernels.conv.forward:causal_conv1d")],
        fake=_fake,
        check=_check,
        check_values=check_cu_seqlens,
        gradient=Gradient(lambda result, call, sequences: (call, sequences), _backward),
    )
)

_conv_backward = register(
    Op(
        "_causal_conv1d_backward",
        reference.causal_conv1d_backward,
        [Implementation("fusedops.recurrent.kernels.conv.backward:causal_conv1d_backward")],
        fake=_fake_backward,
        is_backward=True,
    )
)

_decode = register(
    Op(
        "_causal_conv1d_decode",
        reference.causal_conv1d_decode,
        [Implementation("fusedops.recurrent.kernels.conv.decode:causal_conv1d_decode")],
        fake=lambda call, pool: call.x.new_empty(call.x.shape),
        check=_check_decode,
        check_values=check_state_indices,
    )
)
