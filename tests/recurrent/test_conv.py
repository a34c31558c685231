"""The causal convolution's values and gradients."""

from functools import partial

import pytest
import torch

import fusedops as fo
from fusedops.runtime.registry import trusted_arguments
from tests.recurrent import plain
from tests.recurrent.plain import boundaries
from tests.support import check_against_plain, ints, randn


def conv(x, weight, bias, states, lengths, activation="silu"):
    options = {"activation": activation, "initial_state": states, "return_state": True}
    return fo.causal_conv1d(x, weight, boundaries(lengths), bias=bias, **options)


def conv_inputs(lengths, dtype=torch.bfloat16, channels=20, width=4, padding=0):
    shapes = (sum(lengths) + padding, channels), (channels, width), (channels,)
    return [randn(*shape, dtype=dtype) for shape in (*shapes, (len(lengths), channels, width - 1))]


@pytest.mark.parametrize(
    ("dtype", "channels", "width", "activation", "lengths"),
    [
        (torch.bfloat16, 20, 4, "silu", [0, 1, 2, 130]),
        (torch.float16, 272, 3, None, [9]),
        (torch.float32, 7, 8, "silu", [3, 17]),
        (torch.float32, 16, 1, "silu", [5]),
    ],
)
def test_ragged_sequences_with_states_and_padding(
    backend, dtype, channels, width, activation, lengths
):
    ours, theirs = (partial(f, lengths=lengths, activation=activation) for f in (conv, plain.conv))
    inputs = conv_inputs(lengths, dtype, channels, width, padding=2)
    check_against_plain(ours, theirs, *inputs, gradients=True)


def test_it_is_torchs_conv1d_on_views_with_fp32_weights(backend):
    def ours(x, weight):
        return fo.causal_conv1d(x[:, 16:], weight.T, ints([0, 40], torch.int64))

    def theirs(x, weight):
        filters = weight.T[:, None].to(x.dtype).cpu()
        y = torch.conv1d(x[:, 16:].T.cpu(), filters, padding=3, groups=16)
        return y[:, :40].T.to(x.device)

    x = randn(40, 32, dtype=torch.bfloat16)
    check_against_plain(ours, theirs, x, randn(4, 16), gradients=True)


def test_a_sequence_cut_in_two_is_the_same_to_the_bit_beside_any_others(backend):
    x, weight, bias, states = conv_inputs([4, 12])
    x[:4] = torch.nan
    y, final = conv(x, weight, bias, states, [4, 12])
    first, state = conv(x[4:6], weight, bias, states[1:], [2])
    second, state = conv(x[6:], weight, bias, state, [10])
    assert torch.equal(torch.cat([first, second]), y[4:])
    assert torch.equal(state, final[1:])


def test_no_tokens(backend):
    x, weight, bias, states = (each.requires_grad_() for each in conv_inputs([0]))
    y, final = conv(x, weight, bias, states, [0])
    final.backward(states.detach())
    assert y.shape == (0, 20)
    assert torch.equal(final, states)
    assert torch.equal(states.grad, states)
    assert not weight.grad.any()


@pytest.mark.parametrize("cu_seqlens", [[5, -3, 2**31 - 1], [0, 9, 1]])
def test_unchecked_boundaries_touch_nothing_outside_the_arguments(kernels, cu_seqlens):
    """The interpreter and the simulator raise at a stray access."""
    x, weight, _, states = (each.requires_grad_() for each in conv_inputs([4, 5]))
    with trusted_arguments():
        results = fo.causal_conv1d(
            x, weight, ints(cu_seqlens), initial_state=states, return_state=True
        )
        torch.autograd.backward(results, [each.detach() for each in results])
    assert x.grad.shape == x.shape


@pytest.mark.parametrize(
    ("weight", "state", "activation", "message"),
    [
        ((4, 1, 3), (1, 4, 2), None, r"weight has shape \[4, 1, 3\], expected \[C=4, W\]"),
        ((4, 9), (1, 4, 8), None, "the width W is 9, expected 1 to 8"),
        ((4, 3), (1, 4, 3), None, r"expected \[B=1, C=4, W - 1=2\]"),
        ((4, 3), (1, 4, 2), "gelu", "activation is 'gelu', expected None or 'silu'"),
    ],
)
def test_bad_input_is_named(weight, state, activation, message):
    with pytest.raises(ValueError, match=message):
        conv(randn(2, 4), randn(*weight), None, randn(*state), [2], activation)
