"""The decode steps, which update a pool of states in place."""

from functools import partial

import pytest
import torch

import fusedops as fo
from fusedops.runtime.registry import trusted_arguments
from tests.recurrent import plain
from tests.support import check_against_plain, ints, randn

INDICES = [3, -1, 0, -7]
LIVE, USED, UNUSED = [0, 2], [3, 0], [1, 2]


def stepped(step, pool):
    """The live tokens' outputs and states, after checking that nothing else was touched."""
    before = pool.clone()
    out = step(pool, ints(INDICES))
    assert not out[1::2].any()
    assert torch.equal(pool[UNUSED], before[UNUSED])
    return out[LIVE], pool[USED]


@pytest.mark.parametrize(
    ("dtype", "by_channel", "heads", "dims", "normalize_qk"),
    [
        (torch.bfloat16, False, (2, 4), (128, 32), True),
        (torch.float16, True, (1, 1), (96, 40), True),
        (torch.float32, False, (1, 1), (256, 256), False),
    ],
)
def test_the_delta_rule(backend, dtype, by_channel, heads, dims, normalize_qk):
    *tokens, states = plain.delta_inputs([1] * 4, dtype, by_channel, heads, dims)
    tokens[2][1] = torch.nan

    def ours(*inputs):
        step = partial(fo.gated_delta_rule_decode, *inputs[:5], normalize_qk=normalize_qk)
        # One layer of a pool that holds several.
        return stepped(step, torch.stack([inputs[5]] * 2, dim=1)[:, 1])

    def theirs(*inputs):
        live = (x[LIVE] for x in inputs[:5])
        return plain.delta_rule(*live, inputs[5][USED], [1, 1], normalize_qk=normalize_qk)

    check_against_plain(ours, theirs, *tokens, states)


@pytest.mark.parametrize(
    ("dtype", "width", "channels_last"),
    [(torch.bfloat16, 4, True), (torch.float32, 3, False), (torch.float16, 1, False)],
)
def test_the_convolution(backend, dtype, width, channels_last):
    def ours(x, weight, bias, states):
        step = partial(fo.causal_conv1d_decode, x, weight, bias=bias, activation="silu")
        return stepped(step, states.mT.contiguous().mT if channels_last else states.clone())

    def theirs(x, weight, bias, states):
        return plain.conv(x[LIVE], weight, bias, states[USED], [1, 1], "silu")

    shapes = (4, 528), (528, width), (528,), (4, 528, width - 1)
    check_against_plain(ours, theirs, *(randn(*shape, dtype=dtype) for shape in shapes))


def test_a_convolutions_pool_may_be_an_fp32_slice_of_a_wider_cache(backend):
    x, cache = randn(1, 16, dtype=torch.bfloat16), randn(1, 16, 4)
    expected = torch.cat([cache[..., :1], cache[..., 2:], x[..., None]], dim=-1)
    fo.causal_conv1d_decode(x, randn(16, 4), cache[..., 1:], ints([0]))
    assert torch.equal(cache, expected)


def step_and_pool(op):
    if op == "conv":
        return partial(fo.causal_conv1d_decode, randn(2, 16), randn(16, 4)), randn(2, 16, 3)
    *tokens, states = plain.delta_inputs([1, 1], torch.float32, False)
    return partial(fo.gated_delta_rule_decode, *tokens), states


@pytest.mark.parametrize("op", ["conv", "delta"])
def test_an_unchecked_index_past_the_pool_changes_nothing(kernels, op):
    step, pool = step_and_pool(op)
    before = pool.clone()
    with trusted_arguments():
        assert not step(pool, ints([2, 2**32], torch.int64)).any()
    assert torch.equal(pool, before)


@pytest.mark.parametrize("op", ["conv", "delta"])
def test_bad_indices_and_pools_are_named(checked, op):
    step, pool = step_and_pool(op)
    with pytest.raises(ValueError, match="state_indices holds 2, expected 0 to 1"):
        step(pool, ints([0, 2]))
    with pytest.raises(ValueError, match="state_indices holds 1 more than once"):
        step(pool, ints([1, 1]))
    with pytest.raises(ValueError, match="states is an expanded view"):
        step(pool[:1].expand_as(pool), ints([0, 1]))
