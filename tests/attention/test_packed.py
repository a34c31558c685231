import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedops
from fusedops import merge_attention, packed_attention
from fusedops.runtime.registry import trusted_arguments
from tests.attention.plain import OPTIONS, packed_inputs, plain_packed
from tests.support import (
    DEVICE,
    as_tuple,
    check_against_plain,
    every_dtype,
    ints,
    randn,
    slow_except,
)


def check(inputs, causal=True, sinks=None, batch_invariant=False, **options):
    """Outputs and gradients, through `lse` too."""
    q, k, v, *starts = inputs

    def run(function, **extra):
        def attend(q, k, v, sinks=None):
            return function(q, k, v, *starts, causal=causal, sinks=sinks, **options, **extra)

        return attend

    floats = (q, k, v) if sinks is None else (q, k, v, sinks)
    ours = run(packed_attention, return_lse=True, batch_invariant=batch_invariant)
    return check_against_plain(ours, run(plain_packed), *floats, gradients=True)


@every_dtype
@pytest.mark.parametrize("causal", [True, False])
def test_ragged_batch(backend, dtype, causal):
    long = 40 if dtype == torch.float32 else 300
    check(
        packed_inputs([(1, 30), (long, long), (0, 0), (20, 50), (0, 3), (4, 0)], dtype=dtype),
        causal,
    )


@pytest.mark.parametrize(
    "dtype", slow_except([torch.bfloat16, torch.float32], torch.bfloat16), ids=str
)
@pytest.mark.parametrize("option", OPTIONS)
def test_options(backend, dtype, option):
    lengths = [(20, 100) if dtype == torch.float32 else (100, 290), (5, 2)]
    check(packed_inputs(lengths, dtype=dtype, padding=2), **OPTIONS[option]())


@pytest.mark.gpu  # the interpreter's BLAS rounds dP and its transpose differently
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_fp32_dq_and_dk_are_accurate_where_one_key_has_most_of_the_weight(kernels, has_sinks, seed):
    torch.manual_seed(seed)
    q, k, v, *starts = packed_inputs([(32, 2)], (2, 1), (16, 64))
    q[..., 0], k[..., 0] = 5.0, ints([[4], [0]])  # the first key gets about 99%
    sinks = randn(2) if has_sinks else None

    def run(function):
        def attend(q, k):
            return as_tuple(function(q, k, v.to(q.dtype), *starts, causal=False, sinks=sinks))[0]

        return attend

    check_against_plain(run(packed_attention), run(plain_packed), q, k, gradients=True)


def test_a_window_wide_enough_to_leave_unmasked_tiles(backend):
    check(packed_inputs([(450, 450)], (1, 1), (16, 16), torch.float16), window=(300, 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("causal", "window"), [(True, None), (False, None), (True, (70, 0)), (False, (-1, 90))]
)
def test_the_reference_on_long_prompts(dtype, causal, window):
    inputs = packed_inputs([(1100, 1130), (130, 130), (140, 20)], (2, 1), (16, 16), dtype)
    with fusedops.backend("reference"):
        check([tensor.cpu() for tensor in inputs], causal, window=window)


def test_gradients_may_come_with_a_stride_of_one(backend):
    *qkv, cu_seqlens, _ = packed_inputs([(4, 4)], (1, 1), (16, 16), torch.float32)
    w = randn(1, 16, 8)

    def projected(attention):
        def run(q, k, v):
            out = as_tuple(attention(q, k, v, cu_seqlens, cu_seqlens, causal=True))[0]
            return torch.einsum("thd,hde->te", out, w.to(out.dtype))

        return run

    check_against_plain(projected(packed_attention), projected(plain_packed), *qkv, gradients=True)


def test_every_option_at_once(backend):
    options = {
        "window": (20, 5),
        "softcap": 4.0,
        "sinks": randn(4),
        "alibi_slopes": randn(2, 4) / 8,
    }
    check(packed_inputs([(30, 45), (9, 9)], dtype=torch.float16, padding=1), False, **options)


@pytest.mark.parametrize(
    ("heads", "dims"),
    [
        *(((6, 1), (80, 80)), ((2, 2), (96, 96)), ((4, 1), (192, 128)), ((3, 1), (136, 152))),
        *(((3, 1), (256, 256)), ((1, 1), (512, 512))),
    ],
    ids=str,
)
def test_head_sizes(backend, heads, dims):
    check(packed_inputs([(50, 70), (3, 3)], heads, dims, torch.bfloat16))


@settings(max_examples=15)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 170)), max_size=2),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    causal=st.booleans(),
    window=st.none() | st.tuples(st.integers(-1, 80), st.integers(-1, 80)),
    padding=st.integers(0, 5),
    is_strided=st.booleans(),
)
def test_any_ragged_batch(backend, lengths, heads, causal, window, padding, is_strided):
    torch.manual_seed(0)
    *floats, q_starts, k_starts = packed_inputs(
        [*lengths, (3, 4)], heads, (16, 16), torch.float16, padding
    )
    if is_strided:
        floats = [x.permute(2, 0, 1).contiguous().permute(1, 2, 0) for x in floats]
    check((*floats, q_starts, k_starts.long()), causal, window=window)


def test_padding_rows_have_zero_output_and_gradients(backend):
    q, k, v = (randn(5, 2, 16).requires_grad_() for _ in range(3))
    out = packed_attention(q, k, v, ints([0, 3]), causal=True)
    out.sum().backward()
    for tensor in (out, q.grad, k.grad, v.grad):
        assert tensor[:3].any()
        assert not tensor[3:].any()


def test_nan_in_padding_reaches_nothing(backend):
    *floats, q_starts, k_starts = packed_inputs([(3, 5)], padding=2)
    for tensor in floats:
        tensor[-2:] = torch.nan
    check((*floats, q_starts, k_starts), sinks=randn(4))


def test_the_mean_of_lse_as_the_loss(backend):
    q, k, v, *starts = packed_inputs([(9, 14)])
    check_against_plain(
        lambda *x: packed_attention(*x, *starts, causal=True, return_lse=True)[1].mean(),
        lambda *x: plain_packed(*x, *starts, causal=True)[1].mean(),
        q, k, v, gradients=True,
    )  # fmt: skip


@pytest.mark.parametrize("lengths", [[(0, 0)], [(0, 3)], [(3, 0)]], ids=str)
def test_empty_sides_have_zero_gradients(backend, lengths):
    *floats, q_starts, k_starts = packed_inputs(lengths)
    q, k, v, sinks = (x.requires_grad_() for x in (*floats, randn(4)))
    packed_attention(q, k, v, q_starts, k_starts, causal=True, sinks=sinks).sum().backward()
    assert not any(x.grad.any() for x in (q, k, v, sinks))


def test_backward_saves_only_its_inputs_and_outputs():
    *floats, starts, _ = packed_inputs([(600, 600)])
    q, k, v = (x.requires_grad_() for x in floats)
    out, lse = packed_attention(q, k, v, starts, causal=True, return_lse=True)
    saved = {x.data_ptr() for x in out.grad_fn.saved_tensors if x is not None}
    assert saved == {x.data_ptr() for x in (q, k, v, starts, out, lse)}


def test_unchecked_garbage_stays_inside_the_arguments(kernels):
    leaves = [x.cpu().requires_grad_() for x in packed_inputs([(9, 20)], dtype=torch.float16)[:3]]
    garbage = torch.tensor([-(2**31), -1, 0, 3, 9, 77, 2**31 - 1], dtype=torch.int32)
    for _ in range(10):
        with trusted_arguments():
            out = packed_attention(*leaves, *garbage[torch.randint(7, (2, 4))], causal=True)
            assert torch.autograd.grad(out.sum(), leaves)[1].shape == leaves[1].shape


def test_bad_input(checked):
    q, k, v, q_starts, _ = packed_inputs([(5, 3)])
    with pytest.raises(ValueError, match="cu_seqlens_k holds 5, expected 0 to 3"):
        packed_attention(q, k, v, q_starts, causal=True)
    with pytest.raises(TypeError, match="v has dtype"):
        packed_attention(q, k, v.half(), q_starts, causal=True)
    with pytest.raises(NotImplementedError, match="no gradient for alibi_slopes"):
        packed_attention(q, q, q, q_starts, causal=True, alibi_slopes=randn(4).requires_grad_())


def plain_merge(out_a, lse_a, out_b, lse_b):
    shares = torch.stack([lse_a, lse_b]).softmax(0)[..., None].to(out_a.dtype)
    return shares[0] * out_a + shares[1] * out_b, torch.logaddexp(lse_a, lse_b)


@every_dtype
def test_merge(backend, dtype):
    out_a, out_b = randn(3, 30, 80, dtype=dtype).transpose(0, 1), randn(30, 3, 80, dtype=dtype)
    parts = out_a, randn(3, 30, std=4).T, out_b, randn(30, 3, std=4)
    check_against_plain(merge_attention, plain_merge, *parts, gradients=True)


def test_merging_two_halves_of_the_keys_gives_the_whole(backend):
    q, k, v, q_starts, k_starts = packed_inputs([(6, 20)])

    def halves(q, k, v):
        prefix = packed_attention(
            q, k[:9], v[:9], q_starts, ints([0, 9]), causal=False, return_lse=True
        )
        rest = packed_attention(
            q, k[9:], v[9:], q_starts, ints([0, 11]), causal=True, return_lse=True
        )
        return merge_attention(*prefix, *rest)

    def whole(*x):
        return plain_packed(*x, q_starts, k_starts, causal=True)

    check_against_plain(halves, whole, q, k, v, gradients=True)


def test_merging_empty_parts(backend):
    out_a, out_b = torch.zeros(2, 1, 8, device=DEVICE), randn(2, 1, 8)
    out_a[1], out_b[0] = torch.nan, 0
    lse_a, lse_b = out_a.new_full((2, 1), -torch.inf), out_a.new_tensor([[-torch.inf], [2]])
    leaves = [x.requires_grad_() for x in (out_a, lse_a, out_b, lse_b)]
    out, lse = merge_attention(*leaves)
    assert torch.equal(out, out_b)
    assert torch.equal(lse, lse_b)
    grads = torch.autograd.grad((out, lse), leaves, (torch.ones_like(out), torch.ones_like(lse)))
    assert all(grad.isfinite().all() for grad in grads)
