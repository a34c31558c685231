from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fusedops import fused_moe, grouped_gemm
from fusedops.runtime.registry import trusted_arguments
from tests.support import DEVICE, check_against_plain, counted, every_dtype, ints, randn


def check_grouped(x, w, sizes):
    offsets = ints(list(accumulate(sizes)))

    def plain(x, w):
        *groups, tail = x.split([*sizes, len(x) - sum(sizes)])
        products = [rows @ matrix.T for rows, matrix in zip(groups, w, strict=True)]
        return torch.cat([*products, x.new_zeros(len(tail), w.shape[1])])

    return check_against_plain(lambda x, w: grouped_gemm(x, w, offsets), plain, x, w)


def plain_moe(x, w_gate_up, w_down, weights, ids):
    y = torch.zeros_like(x)
    for expert in range(len(w_down)):
        tokens, choices = torch.where(ids == expert)
        gate, up = (x[tokens] @ w_gate_up[expert].T).chunk(2, dim=-1)
        out = (F.silu(gate) * up) @ w_down[expert].T
        y = y.index_add(0, tokens, (out * weights[tokens, choices, None]).to(x.dtype))
    return y


def moe_inputs(ids, experts, hidden=48, width=40, dtype=torch.float32):
    return (
        randn(len(ids), hidden, dtype=dtype),
        randn(experts, 2 * width, hidden, dtype=dtype, std=hidden**-0.5),
        randn(experts, hidden, width, dtype=dtype, std=width**-0.5),
        randn(*ids.shape).softmax(-1),
    )


def check_moe(inputs, ids):
    return check_against_plain(
        lambda *x: fused_moe(*x, ids), lambda *x: plain_moe(*x, ids), *inputs
    )


def random_ids(tokens, experts, top_k):
    return randn(tokens, experts).topk(top_k).indices.int()


@every_dtype
@pytest.mark.parametrize(
    "sizes", [[2, 0, 1], [0, 40, 3, 0], [33, 30, 1], [300, 129], [0, 0]], ids=str
)
def test_grouped_gemm(backend, dtype, sizes):
    x, w = randn(sum(sizes) + 3, 200, dtype=dtype), randn(len(sizes), 270, 200, dtype=dtype)
    check_grouped(x, w, sizes)


def test_grouped_gemm_takes_weights_by_stride(backend):
    x, w = randn(20, 90)[:, 5:69], randn(3, 64, 80).mT[:, ::2]
    check_grouped(x, w, [5, 9, 6])


@every_dtype
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 8, 2), (30, 5, 2), (40, 3, 2), (150, 2, 2)]
)
def test_fused_moe_in_every_tile_class(backend, dtype, tokens, experts, top_k):
    ids = random_ids(tokens, experts, top_k)
    check_moe(moe_inputs(ids, experts, hidden=144, width=136, dtype=dtype), ids)


def test_all_tokens_on_one_expert(backend):
    ids = torch.full((1400, 3), -1, device=DEVICE)
    ids[:, 1] = 2
    check_moe(moe_inputs(ids, 4, 16, 16, torch.bfloat16), ids)


@given(st.lists(st.lists(st.integers(-2, 5), min_size=3, max_size=3), min_size=1, max_size=30))
def test_any_ids_even_repeated_or_out_of_range(backend, rows):
    torch.manual_seed(0)
    check_moe(moe_inputs(ints(rows), 4, dtype=torch.float16), ints(rows))


@pytest.mark.parametrize(
    "rows", [[[1, -1], [2, -1]], [[3, 0], [2**32 + 1, 1]], [[-1, -1], [-1, -1]]]
)
def test_a_skipped_slot_adds_nothing_whatever_its_weight(backend, rows):
    ids = ints(rows, torch.int64)
    inputs = moe_inputs(ids, 3)
    inputs[3][(ids < 0) | (ids >= 3)] = torch.nan
    check_moe(inputs, ids)


def test_strided_arguments(backend):
    ids = random_ids(9, 4, 3)[:, :2]
    x, w_gate_up, w_down, weights = moe_inputs(ids, 4)
    check_moe([t.mT.contiguous().mT for t in (x, w_gate_up, w_down, weights)], ids)


def test_no_tokens(backend):
    ids = ints([]).view(0, 2)
    assert fused_moe(*moe_inputs(ids, 4), ids).shape == (0, 48)
    assert grouped_gemm(randn(0, 8), randn(2, 4, 8), ints([0, 0])).shape == (0, 4)


def test_decode_reads_each_active_expert_once_in_four_launches(kernels):
    ids = torch.tensor([[0, 5], [5, 2], [2, 0]])
    x, w_gate_up, w_down, weights = (t.cpu() for t in moe_inputs(ids, 8, 256, 128, torch.bfloat16))
    with counted() as launches:
        fused_moe(x, w_gate_up, w_down, weights, ids)
    reads = [launch.total.loaded["w"] for launch in launches]
    assert reads == [0, 3 * w_gate_up[0].nbytes, 3 * w_down[0].nbytes, 0]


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
    with pytest.raises(ValueError, match=r"w_gate_up has shape \[2, 6, 8\], expected \[E=2, "):
        fused_moe(x, w, randn(2, 8, 4), randn(4, 1), ints([[0]] * 4))
