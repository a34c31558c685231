"""The gated delta rule's values and gradients, against the recurrence in float64."""

from functools import partial

import pytest
import torch

import fusedops as fo
from fusedops.runtime.registry import trusted_arguments
from fusedops.runtime.tuning import forced, lookups_of
from tests.recurrent import plain
from tests.recurrent.plain import boundaries, delta_inputs
from tests.support import check_against_plain, ints, randn, slow_after, slow_except

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
both_decays = pytest.mark.parametrize("by_channel", [False, True])
slow_by_channel = pytest.mark.parametrize("by_channel", slow_except([False, True], False))


def delta_rule(q, k, v, g, beta, states, lengths, **options):
    options = {"normalize_qk": True, "initial_state": states, "return_state": True} | options
    return fo.gated_delta_rule(q, k, v, g, beta, boundaries(lengths), **options)


def check(inputs, lengths, **options):
    ours, theirs = (partial(f, lengths=lengths, **options) for f in (delta_rule, plain.delta_rule))
    return check_against_plain(ours, theirs, *inputs, gradients=True)


def with_gradients(function, inputs):
    """The results, and then the gradients of their squares."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    return *results, *torch.autograd.grad(results, leaves, [x.detach() for x in results])


@pytest.mark.parametrize(
    ("dtype", "by_channel"),
    slow_after(4, (BF16, False), (BF16, True), (FP32, True), (FP16, False), (FP16, True)),
)
def test_ragged_sequences_with_states_and_padding(backend, dtype, by_channel):
    lengths = [1, 0, 35 if dtype == FP32 else 70]
    check(delta_inputs(lengths, dtype, by_channel, heads=(1, 1), padding=3), lengths)


@pytest.mark.parametrize(
    ("heads", "dims", "by_channel", "dtype"),
    slow_after(
        4,
        ((2, 4), (64, 64), False, BF16),
        ((1, 1), (96, 192), False, BF16),
        ((1, 1), (256, 256), False, BF16),
        ((1, 2), (70, 5), True, BF16),
        ((1, 1), (256, 256), True, BF16),
        ((2, 4), (128, 128), False, BF16),
        ((1, 3), (3, 1), False, FP16),
        ((1, 1), (256, 256), False, FP32),
        ((1, 2), (128, 128), True, FP16),
    ),
)
def test_head_sizes(kernels, heads, dims, by_channel, dtype):
    check(delta_inputs([67], dtype, by_channel, heads, dims), [67])


@pytest.mark.slow
def test_enough_chunks_to_reuse_each_of_the_pipelines_buffers(kernels):
    check(delta_inputs([270], BF16, False, (1, 2), (128, 128)), [270])


@slow_by_channel
def test_no_states_no_norm_and_a_scale(backend, by_channel):
    q, k, v, g, beta, states = delta_inputs([64], BF16, by_channel, heads=(1, 1))

    def ours(*inputs):
        return fo.gated_delta_rule(*inputs, boundaries([64]).long(), scale=0.7)

    def theirs(q, k, v, g, beta):
        zeros = torch.zeros_like(states, dtype=torch.promote_types(g.dtype, FP32))
        return plain.delta_rule(q, k, v, g, beta, zeros, [64], 0.7, normalize_qk=False)[0]

    check_against_plain(ours, theirs, q, k / 6, v, g.to(BF16), beta.float(), gradients=True)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("kind", ["strong", "mixed"])
@both_decays
def test_strong_decay_neither_overflows_nor_hides_weak_decay(kernels, by_channel, kind, dtype):
    length = 35 if dtype == FP32 else 70  # just over a chunk
    q, k, v, g, beta, states = delta_inputs([length], dtype, by_channel, heads=(1, 1))
    if kind == "strong":
        g -= 12
    else:
        g[3:20], g[5], g[30] = -90, -torch.inf, -1e30
    check((q, k, v, g, beta, states), [length])


@pytest.mark.parametrize("largest_beta", [1, 2])
def test_keys_that_are_alike_and_never_decay(kernels, largest_beta):
    q, k, v, g, beta, states = delta_inputs([130], BF16, False, heads=(1, 1), decay=0)
    check((q, k / 2 + k[:1], v, g, largest_beta * beta, states), [130])


@pytest.mark.parametrize(
    ("noise", "dtype", "by_channel"),
    slow_after(2, (0, BF16, False), (0.02, BF16, True), (0.02, BF16, False), (0, FP16, False)),
)
def test_a_run_of_one_token_that_hardly_decays(kernels, noise, dtype, by_channel):
    """The updates shrink to nothing, and g's gradient is nearly all from the given states."""
    *tokens, states = delta_inputs([130], dtype, by_channel, (1, 1), (64, 64), decay=1e-3)
    check((*(x[:1] + noise * x for x in tokens), states), [130])


def test_queries_that_read_a_chunk_of_updates_which_undo_each_other(kernels):
    q, k, v, g, beta, states = delta_inputs([130], BF16, False, (1, 1), (64, 64), decay=1e-3)
    check((q / 50 + k[:1], k / 50 + k[:1], v, g, 2 * beta, states), [130])


@slow_by_channel
def test_a_sequence_cut_in_two_carries_its_state_over(kernels, by_channel):
    def in_two(*inputs):
        *tokens, state = inputs
        first, state = delta_rule(*(x[:23] for x in tokens), state, [23])
        second, state = delta_rule(*(x[23:] for x in tokens), state, [67])
        return torch.cat([first, second]), state

    inputs = delta_inputs([90], BF16, by_channel, heads=(1, 1))
    check_against_plain(in_two, partial(plain.delta_rule, lengths=[90]), *inputs, gradients=True)


@both_decays
def test_a_sequence_is_the_same_to_the_bit_beside_any_others(backend, by_channel):
    *tokens, states = delta_inputs([5, 66, 2], BF16, by_channel, heads=(1, 1), padding=2)
    for x in tokens:
        x[:5] = x[71:] = torch.nan
    together = with_gradients(partial(delta_rule, lengths=[5, 66, 2]), (*tokens, states))
    own = (*(x[5:71].clone() for x in tokens), states[1:2])
    alone = with_gradients(partial(delta_rule, lengths=[66]), own)
    for whole, part in zip(together, alone, strict=True):
        assert torch.equal(whole[1:2] if whole.ndim == 4 else whole[5:71], part)
        assert whole.ndim == 4 or not whole[73:].any()


@slow_by_channel
def test_any_strides(kernels, by_channel):
    inputs = delta_inputs([9], BF16, by_channel)
    *heads, g, beta, states = inputs
    views = [torch.cat([x, x], -1)[..., x.shape[-1] :] for x in heads]
    views += [x.mT.contiguous().mT for x in (g, beta, states)]
    run = partial(with_gradients, partial(delta_rule, lengths=[9]))
    torch.testing.assert_close(run(views), run(inputs), rtol=0.02, atol=0.02)


@pytest.mark.slow
@both_decays
def test_every_tuner_candidate_is_accurate(kernels, by_channel):
    inputs = delta_inputs([70], BF16, by_channel, heads=(1, 1), dims=(128, 64))
    run = partial(with_gradients, partial(delta_rule, lengths=[70]), inputs)
    for lookup in lookups_of(run):
        for config in lookup.candidates()[1:]:
            with forced(lookup, config):
                check(inputs, [70])


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_tokens(backend, lengths):
    inputs = delta_inputs(lengths, BF16, False)
    out, state, *grads = with_gradients(partial(delta_rule, lengths=lengths), inputs)
    assert out.shape == (0, 2, 16)
    assert torch.equal(state, inputs[-1])
    assert torch.equal(grads[-1], state)


@pytest.mark.parametrize("cu_seqlens", [[5, -3, 2**31 - 1], [0, 70, 1], [-9, 900, 900]])
def test_unchecked_boundaries_touch_nothing_outside_the_arguments(kernels, cu_seqlens):
    """The interpreter and the simulator raise at a stray access."""

    def run(*inputs):
        options = {"initial_state": inputs[5], "return_state": True}
        return fo.gated_delta_rule(*inputs[:5], ints(cu_seqlens), **options)

    with trusted_arguments():
        out, *_ = with_gradients(run, delta_inputs([35, 35], BF16, False, heads=(1, 1)))
    assert out.shape == (70, 1, 16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": (4, 1, 8)}, ValueError, r"k has shape \[4, 1, 8\], expected \[T=4, Hk=2, Dk=8\]"),
        ({"v": (4, 3, 8)}, ValueError, "v has 3 heads, expected a multiple of the 2 key heads"),
        ({"v": (4, 2, 257)}, ValueError, "Dv is 257, expected 1 to 256"),
        ({"g": (4, 2, 1)}, ValueError, r"g has shape \[4, 2, 1\], expected \[T=4, Hv=2, Dk=8\]"),
        ({"beta": (4,)}, ValueError, r"beta has shape \[4\]"),
        ({"initial_state": (2, 2, 8, 8)}, ValueError, r"expected \[B=1, Hv=2, Dk=8, Dv=8\]"),
        ({"initial_state": BF16}, TypeError, "initial_state has dtype torch.bfloat16"),
        ({"v": BF16}, TypeError, "v has dtype torch.bfloat16, expected torch.float32"),
        ({"cu_seqlens": [0, 5]}, ValueError, "cu_seqlens holds 5, expected 0 to 4"),
        ({"cu_seqlens": []}, ValueError, "cu_seqlens's length is 0"),
    ],
)
def test_bad_input_is_named(checked, change, error, message):
    names = "q", "k", "v", "g", "beta", "initial_state"
    arguments = dict(zip(names, delta_inputs([4], FP32, False, (2, 2), (8, 8)), strict=True))
    arguments["cu_seqlens"] = ints([0, 4])
    for name, new in change.items():
        if isinstance(new, torch.dtype):
            arguments[name] = arguments[name].to(new)
        else:
            arguments[name] = ints(new) if isinstance(new, list) else randn(*new)
    with pytest.raises(error, match=message):
        fo.gated_delta_rule(**arguments)
