from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fusedops
from fusedops import fused_moe, grouped_gemm, quantize_weight, w4a4_linear
from fusedops.runtime.launch import device_facts
from fusedops.runtime.registry import trusted_arguments
from tests.support import (
    DEVICE,
    DTYPES,
    check_against_plain,
    counted,
    every_dtype,
    ints,
    randn,
    slow_except,
)


def check_grouped(x, w, sizes):
    offsets = ints(list(accumulate(sizes)))

    def plain(x, w):
        *groups, tail = x.split([*sizes, len(x) - sum(sizes)])
        results = [rows @ matrix.T for rows, matrix in zip(groups, w, strict=True)]
        return torch.cat([*results, x.new_zeros(len(tail), w.shape[1])])

    return check_against_plain(
        lambda x, w: grouped_gemm(x, w, offsets), plain, x, w, gradients=True
    )


def clamped_gate(gate, up):
    # Not clamp, whose gradient exactly at the limit is 1 until torch 2.13 and then 0.
    gate, up = gate.where(gate <= 7, 7), up.where(up.abs() <= 7, 7 * up.sign())
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


GATES = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "gpt_oss": clamped_gate,
}


def plain_moe(
    x,
    w_gate_up,
    w_down,
    weights,
    ids,
    activation="silu",
    interleaved=False,
    linear=F.linear,
    **biases,
):
    def layer(rows, w, name, expert):
        return linear(rows, w[expert], biases[name][expert] if name in biases else None)

    y = torch.zeros_like(x)
    for expert in range(len(w_down)):
        tokens, choices = torch.where(ids == expert)
        both = layer(x[tokens], w_gate_up, "gate_up_bias", expert)
        gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, dim=-1)
        out = layer(GATES[activation](gate, up), w_down, "down_bias", expert)
        y = y.index_add(0, tokens, (out * weights[tokens, choices, None]).to(x.dtype))
    return y


def moe_inputs(ids, experts, hidden=48, width=40, dtype=torch.float32):
    return (
        randn(len(ids), hidden, dtype=dtype),
        randn(experts, 2 * width, hidden, dtype=dtype, std=hidden**-0.5),
        randn(experts, hidden, width, dtype=dtype, std=width**-0.5),
        randn(*ids.shape).softmax(-1),
    )


def check_moe(inputs, ids, **options):
    """Outputs and every gradient. Two more inputs are the biases."""

    def run(function):
        def layer(*tensors):
            biases = dict(zip(("gate_up_bias", "down_bias"), tensors[4:], strict=False))
            return function(*tensors[:4], ids, **biases, **options)

        return layer

    return check_against_plain(run(fused_moe), run(plain_moe), *inputs, gradients=True)


def random_ids(tokens, experts, top_k):
    return randn(tokens, experts).topk(top_k).indices.int()


@every_dtype
@pytest.mark.parametrize(
    "sizes", [[2, 0, 1], [0, 40, 3, 0], [33, 30, 1], [300, 129], [0, 0]], ids=str
)
def test_grouped_gemm(backend, dtype, sizes):
    x, w = randn(sum(sizes) + 3, 136, dtype=dtype), randn(len(sizes), 270, 136, dtype=dtype)
    check_grouped(x, w, sizes)


def test_grouped_gemm_takes_weights_by_stride(backend):
    x, w = randn(20, 90)[:, 5:69], randn(3, 64, 80).mT[:, ::2]
    check_grouped(x, w, [5, 9, 6])


@pytest.mark.parametrize("dtype", slow_except(DTYPES, torch.bfloat16), ids=str)
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 8, 2), (20, 8, 2), (30, 5, 2), (40, 3, 2), (150, 2, 2)]
)
def test_fused_moe_in_every_tile_class(backend, dtype, tokens, experts, top_k):
    ids = random_ids(tokens, experts, top_k)
    check_moe(moe_inputs(ids, experts, hidden=144, width=136, dtype=dtype), ids)


def test_all_tokens_on_one_expert(backend):
    ids = torch.full((400, 3), -1, device=DEVICE)
    ids[:, 1] = 2
    check_moe(moe_inputs(ids, 4, 16, 16, torch.bfloat16), ids)


@given(st.lists(st.lists(st.integers(-2, 5), min_size=3, max_size=3), min_size=1, max_size=30))
def test_any_ids_even_repeated_or_out_of_range(backend, rows):
    torch.manual_seed(0)
    # The accuracy rule compares largest errors, which takes more than a handful of values.
    ids = torch.cat([ints(rows), random_ids(8, 4, 3)])
    check_moe(moe_inputs(ids, 4, dtype=torch.float16), ids)


@pytest.mark.parametrize(
    "rows", [[[1, -1], [2, -1]], [[3, 0], [2**32 + 1, 1]], [[-1, -1], [-1, -1]]]
)
def test_a_skipped_assignment_adds_nothing_whatever_its_weight(backend, rows):
    ids = ints(rows, torch.int64)
    inputs = moe_inputs(ids, 3)
    inputs[3][(ids < 0) | (ids >= 3)] = torch.nan
    check_moe(inputs, ids)


def test_strided_arguments(backend):
    ids = random_ids(9, 4, 3)[:, :2]
    x, w_gate_up, w_down, weights = moe_inputs(ids, 4)
    check_moe([t.mT.contiguous().mT for t in (x, w_gate_up, w_down, weights)], ids)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("activation", GATES)
def test_activations_and_biases(backend, dtype, interleaved, activation):
    ids = ints([[0, 2], [2, -1], [0, 2], [3, 0], [2, 0]])
    x, *rest = moe_inputs(ids, 3, dtype=dtype)
    biases = randn(3, 80, dtype=dtype), randn(48, 3, dtype=dtype).T
    # Large enough to reach the clamps.
    check_moe((4 * x, *rest, *biases), ids, activation=activation, interleaved=interleaved)


@pytest.mark.parametrize("trained", range(4))
def test_one_gradient_at_a_time(backend, trained):
    ids = random_ids(6, 3, 2)
    inputs = moe_inputs(ids, 3)
    inputs[trained].requires_grad_()
    grads = (
        torch.autograd.grad(f(*inputs, ids).sum(), inputs[trained]) for f in (fused_moe, plain_moe)
    )
    torch.testing.assert_close(*grads)


def test_a_transposed_weights_gradient_lies_as_it_does(backend):
    ids = random_ids(6, 3, 2)
    x, *matrices, weights = moe_inputs(ids, 3)
    views = [w.mT.contiguous().requires_grad_().mT for w in matrices]
    layer, grouped = fused_moe(x, *views, weights, ids), grouped_gemm(x, views[0], ints([1, 2, 6]))
    grads = *torch.autograd.grad(layer.sum(), views), *torch.autograd.grad(grouped.sum(), views[0])
    assert all(grad.mT.is_contiguous() for grad in grads)


def test_an_empty_experts_gradient_is_exactly_zero(backend):
    w = randn(3, 16, 16).requires_grad_()
    grouped_gemm(randn(3, 16), w, ints([2, 2, 3])).sum().backward()
    assert [bool(grad.any()) for grad in w.grad] == [True, False, True]


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(0, 4, 2), (3, 0, 2), (3, 4, 0)])
def test_nothing_to_do_gives_zeros_and_zero_gradients(backend, tokens, experts, top_k):
    ids = torch.zeros(tokens, top_k, dtype=torch.int32, device=DEVICE)
    leaves = [x.requires_grad_() for x in moe_inputs(ids, experts)]
    y = fused_moe(*leaves, ids)
    y.sum().backward()
    assert y.shape == (tokens, 48)
    assert not any(x.any() for x in (y, *(leaf.grad for leaf in leaves)))
    assert grouped_gemm(randn(0, 8), randn(2, 4, 8), ints([0, 0])).shape == (0, 4)


def test_ranks_outputs_and_gradients_sum_to_the_whole_layers(backend):
    ids = random_ids(7, 4, 2)  # of six experts, so the third rank gets no token
    x, w_gate_up, w_down, weights = moe_inputs(ids, 6)

    def over_ranks(x, w_gate_up, w_down, weights):
        shards = ((w_gate_up[e : e + 2], w_down[e : e + 2], weights, ids - e) for e in (0, 2, 4))
        return sum(fused_moe(x, *shard) for shard in shards)

    check_against_plain(
        over_ranks, lambda *t: plain_moe(*t, ids), x, w_gate_up, w_down, weights, gradients=True
    )


def test_backward_keeps_only_x_the_pre_activation_and_routing_data():
    ids = random_ids(50, 4, 2)
    x, w_gate_up, w_down, weights = (t.requires_grad_() for t in moe_inputs(ids, 4))
    y = fused_moe(x, w_gate_up, w_down, weights, ids)
    saved = y.grad_fn.saved_tensors
    sizes = [t.numel() for t in saved if t is not None and t is not w_gate_up and t is not w_down]
    assert sum(sizes) == 50 * 2 * 2 * 40 + 50 * 48 + 4 * ids.numel() + 4


def test_a_layer_exported_for_inference_still_trains():
    class Module(torch.nn.Module):
        forward = staticmethod(fused_moe)

    ids = random_ids(6, 3, 2)
    x, *rest = moe_inputs(ids, 3)
    exported = torch.export.export(Module(), (x, *rest, ids)).module()
    x.requires_grad_()
    grads = (torch.autograd.grad(f(x, *rest, ids).sum(), x) for f in (exported, fused_moe))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("tokens", "group_size", "interleaved"),
    [(5, 32, False), (70, 64, True), (20, None, False), (9, "float", False)],
)
def test_int4_experts_equal_a_w4a4_linear_each(backend, bits, tokens, group_size, interleaved):
    ids = random_ids(tokens, 4, 2)
    x, *matrices, weights = moe_inputs(ids, 3, hidden=288, width=96)
    options = {
        "interleaved": interleaved,
        "gate_up_bias": randn(3, 192),
        "down_bias": randn(3, 288),
    }

    form = {"scales": "float"} if group_size == "float" else {"group_size": group_size}

    def linear(rows, w, bias):
        with fusedops.backend("reference"):
            return w4a4_linear(rows, quantize_weight(w, **form), bias, act_bits=bits)

    experts = (quantize_weight(w, **form) for w in matrices)
    result = fused_moe(x, *experts, weights, ids, act_bits=bits, **options)
    errors = (
        (result - plain_moe(x, *matrices, weights, ids, linear=linear, **options)).abs().amax(1)
    )
    # The last bit of an activation can tip one of its codes, which moves that token's row.
    assert (errors > 1e-5).sum() <= 1
    assert errors.max() < 0.1


@pytest.mark.parametrize(("tokens", "launches"), [(3, 2), (16, 2), (17, 4), (64, 4)])
def test_decode_reads_each_active_expert_once_in_tiles_of_16_rows(kernels, tokens, launches):
    ids = torch.arange(2 * tokens).view(tokens, 2) % 10
    x, w_gate_up, w_down, weights = (t.cpu() for t in moe_inputs(ids, 32, 128, 128, torch.bfloat16))
    with counted() as counts:
        fused_moe(x, w_gate_up, w_down, weights, ids)
    active, totals = len(ids.unique()), [each.total for each in counts]
    assert len(counts) == launches
    reads = [total.loaded["w"] for total in totals if total.flops]
    assert reads == [active * w_gate_up[0].nbytes, active * w_down[0].nbytes]
    assert sum(total.flops for total in totals) == active * 16 * 2 * 3 * 128 * 128


@pytest.fixture
def three_sms(monkeypatch):
    """So few that a persistent program takes several tiles, on a GPU too."""
    monkeypatch.setattr(
        "fusedops.moe.kernels.operands.device_facts",
        lambda tensor: device_facts(tensor)._replace(num_sms=3),
    )


@pytest.mark.parametrize("layout", ["halves", "gpt_oss"])
def test_persistent_programs_take_several_ragged_tiles(kernels, three_sms, layout):
    # Experts of two full tiles, of no rows, of a tile and a row, and of one row. The rest skip.
    ids = ints([0] * 256 + [2] * 129 + [3] + [-1] * 14)[torch.randperm(400)].view(200, 2)
    x, *matrices, weights = moe_inputs(ids, 4, hidden=264, width=136, dtype=torch.bfloat16)
    if layout == "halves":
        check_moe((x, *matrices, weights), ids)
    else:
        biases = randn(4, 272, dtype=x.dtype), randn(4, 264, dtype=x.dtype)
        inputs = x, *(w.mT.contiguous().mT for w in matrices), weights, *biases
        check_moe(inputs, ids, activation="gpt_oss", interleaved=True)


@pytest.mark.parametrize(("hidden", "width"), [(44, 40), (48, 36), (40, 8)])
def test_large_batches_of_rows_that_are_short_or_dont_suit_tma(kernels, three_sms, hidden, width):
    ids = random_ids(140, 2, 2)
    check_moe(moe_inputs(ids, 2, hidden, width, torch.float16), ids)


def test_unchecked_offsets_stay_inside_the_arguments(kernels):
    for offsets in ([9, 2, 99], [-5, 3, 1], [2**40, 0, 2]):
        with trusted_arguments():
            y = grouped_gemm(torch.ones(6, 16), torch.ones(3, 16, 16), torch.tensor(offsets))
        assert y.shape == (6, 16)


def test_bad_input(checked):
    x, w = randn(4, 8), randn(2, 6, 8)
    with pytest.raises(ValueError, match="offsets falls from 3 to 1"):
        grouped_gemm(x, w, ints([3, 1]))
    with pytest.raises(ValueError, match="offsets holds 5, expected 0 to 4"):
        grouped_gemm(x, w, ints([3, 5]))
    with pytest.raises(TypeError, match=r"w has dtype torch\.float16"):
        grouped_gemm(x, w.half(), ints([3, 4]))
    with pytest.raises(TypeError, match="expected both or neither"):
        fused_moe(x, quantize_weight(w), randn(2, 8, 3), randn(4, 1), ints([[0]] * 4))
    with pytest.raises(ValueError, match="activation is 'relu'"):
        fused_moe(x, w, randn(2, 8, 3), randn(4, 1), ints([[0]] * 4), activation="relu")
    with pytest.raises(ValueError, match=r"w_gate_up has shape \[2, 6, 8\], expected \[E=2, "):
        fused_moe(x, w, randn(2, 8, 4), randn(4, 1), ints([[0]] * 4))
