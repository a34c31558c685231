import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusedops import paged_attention
from fusedops.runtime.registry import trusted_arguments
from tests.attention.plain import OPTIONS, paged_inputs, plain_paged
from tests.support import (
    DEVICE,
    check_against_plain,
    counted,
    every_dtype,
    every_fp8,
    ints,
    randn,
    slow_except,
)

MIXED = [(1, 70), (150, 150), (0, 0), (20, 200), (1, 1)]


def check(inputs, causal=True, gradients=False, **options):
    q, k_cache, v_cache, *indices = inputs
    return check_against_plain(
        lambda *x: paged_attention(*x, *indices, causal=causal, return_lse=True, **options),
        lambda *x: plain_paged(*x, *indices, causal=causal, **options),
        q, k_cache, v_cache, gradients=gradients,
    )  # fmt: skip


@every_dtype
@pytest.mark.parametrize("causal", [True, False])
def test_prefill_chunks_and_decode_in_one_batch(backend, dtype, causal):
    check(paged_inputs(MIXED, dtype=dtype), causal, gradients=dtype != torch.float32)


@pytest.mark.parametrize(
    ("heads", "dims", "page_size"),
    [
        ((6, 1), (80, 80), 1),
        ((2, 2), (96, 96), 544),
        ((9, 3), (64, 64), 128),
        ((2, 1), (192, 128), 5),
        ((2, 1), (256, 256), 64),
        ((2, 1), (192, 192), 128),
        ((2, 1), (512, 512), 16),
        ((40, 1), (8, 8), 16),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "lengths", [[(1, 600), (1, 3)], [(70, 133), (4, 4)]], ids=["decode", "prefill"]
)
def test_head_and_page_sizes(backend, heads, dims, page_size, lengths):
    check(
        paged_inputs(lengths, heads, dims, page_size, torch.bfloat16), gradients=lengths[0][0] > 1
    )


@pytest.mark.parametrize(
    "dtype", slow_except([torch.bfloat16, torch.float32], torch.bfloat16), ids=str
)
@pytest.mark.parametrize("option", OPTIONS)
def test_options(backend, dtype, option):
    check(paged_inputs([(40, 260), (5, 2), (1, 530)], dtype=dtype, padding=2), **OPTIONS[option]())


@given(
    lengths=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 140)), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    page_size=st.sampled_from([1, 7, 16, 64]),
    causal=st.booleans(),
    window=st.none() | st.tuples(st.integers(-1, 80), st.integers(-1, 80)),
    padding=st.integers(0, 20),
)
def test_any_ragged_batch(backend, lengths, heads, page_size, causal, window, padding):
    torch.manual_seed(0)
    inputs = paged_inputs(lengths, heads, (16, 16), page_size, torch.float16, padding)
    check(inputs, causal, window=window)


@every_dtype
def test_one_key_among_nans_gives_exactly_its_value(backend, dtype):
    q, k_cache, v_cache, table, *lengths = paged_inputs([(1, 1)], (2, 2), dtype=dtype)
    out = paged_attention(q, k_cache, v_cache, table, *lengths, causal=True)
    assert torch.equal(out[0], v_cache[table[0, 0], 0])


def test_offsets_past_32_bits(backend):
    caches = torch.empty(2**17 + 1, 2**14, dtype=torch.bfloat16, device=DEVICE)
    k_cache, v_cache = caches[:, :1024].unflatten(1, (2, 16, 1, 32)).unbind(1)
    caches[0] = caches[-1] = randn(2**14)
    q = randn(1, 2, 32, dtype=torch.bfloat16)
    near, far = (
        paged_attention(q, k_cache, v_cache, ints([[page]]), ints([0, 1]), ints([16]), causal=True)
        for page in (0, 2**17)
    )
    assert torch.equal(near, far)


def test_rows_past_the_last_sequence_are_padding(backend):
    out, lse = check(paged_inputs([(3, 3)], padding=2), sinks=randn(4))
    assert not out[3:].any()
    assert lse[3:].isneginf().all()


def test_empty_sequences_between_others(backend):
    check(paged_inputs([(0, 0), (1, 3), (0, 0), (1, 5)], heads=(9, 3)))


def test_a_query_before_the_first_key(backend):
    inputs = paged_inputs([(2, 1)], heads=(1, 1))
    out, lse = check(inputs)
    assert not out[0].any()
    assert lse[0].isneginf()
    assert torch.equal(out[1], inputs[2][inputs[3][0, 0], 0])


@pytest.mark.parametrize(("tokens", "pages", "batch"), [(0, 2, 1), (3, 0, 1), (3, 2, 0)])
def test_nothing_to_do(backend, tokens, pages, batch):
    cache, table = randn(pages, 4, 1, 16), ints([[0]])[:batch]
    starts = ints([0, tokens])[: batch + 1]
    out = paged_attention(
        randn(tokens, 2, 16), cache, cache, table, starts, ints([0])[:batch], causal=True
    )
    assert torch.equal(out, out.new_zeros(tokens, 2, 16))


def test_more_sequences_than_one_search_step(backend):
    check(paged_inputs([(0, 0)] * 515 + [(2, 9), (1, 4)], heads=(1, 1)))


def test_strided_and_64_bit_arguments(backend):
    q, k_cache, v_cache, table, starts, lengths = paged_inputs(MIXED)
    q = q.transpose(0, 1).contiguous().transpose(0, 1)
    k_cache = k_cache.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    starts, lengths = (x.long().repeat_interleave(2)[::2] for x in (starts, lengths))
    check((q, k_cache, v_cache, table.long().T.contiguous().T, starts, lengths))


def test_pages_behind_the_window_are_never_followed(backend, checked):
    q, k_cache, v_cache, table, *lengths = paged_inputs([(2, 100)], page_size=4)

    def attend():
        leaves = [x.clone().requires_grad_() for x in (q, k_cache, v_cache)]
        out = paged_attention(*leaves, table, *lengths, causal=True, window=(18, 0))
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    expected = attend()
    k_cache[table[0, :20]] = v_cache[table[0, :20]] = torch.nan
    table[0, :20] = -5
    torch.testing.assert_close(attend(), expected, rtol=0, atol=0)


@every_fp8
def test_fp8_cache(backend, fp8):
    q, k_cache, v_cache, *indices = paged_inputs(MIXED, dtype=torch.bfloat16)
    k_cache, v_cache = k_cache.to(fp8), v_cache.to(fp8)
    k_scale, v_scale = q.new_tensor([0.5, 2]).float(), q.new_tensor(4).float()
    check_against_plain(
        lambda q: paged_attention(
            q, k_cache, v_cache, *indices, causal=True, k_scale=k_scale, v_scale=v_scale
        ),
        lambda q: plain_paged(
            q, k_cache.to(q.dtype) * k_scale[:, None].to(q.dtype), v_cache.to(q.dtype) * 4,
            *indices, causal=True,
        )[0],
        q, gradients=True,
    )  # fmt: skip


@every_fp8
@pytest.mark.parametrize(
    ("dtype", "dims"), [(torch.bfloat16, (128, 64)), (torch.float16, (64, 64))], ids=str
)
def test_decode_from_an_fp8_cache_with_queries_of_any_size(kernels, fp8, dtype, dims):
    q, k_cache, v_cache, *indices = paged_inputs(
        [(1, 300), (2, 70), (1, 9)], dims=dims, dtype=dtype
    )
    k_cache, v_cache = k_cache.to(fp8), v_cache.to(fp8)
    # In bf16, far above and far below what fp16 holds. The scale makes up for it.
    for size in (1.0, 2.0**40, 2.0**-40) if dtype == torch.bfloat16 else (1.0,):
        options = {"causal": True, "scale": 0.1 / size}
        check_against_plain(
            lambda q: paged_attention(q, k_cache, v_cache, *indices, **options),  # noqa: B023
            lambda q: plain_paged(
                q, k_cache.to(q.dtype), v_cache.to(q.dtype), *indices, **options  # noqa: B023
            )[0],
            q * size,
        )  # fmt: skip


def test_batch_invariant_bits(backend):
    q, k_cache, v_cache, table, starts, lengths = paged_inputs(
        [(1, 700), (90, 90)], dtype=torch.float16
    )
    options = {"causal": True, "batch_invariant": True}
    together = paged_attention(q, k_cache, v_cache, table, starts, lengths, **options)
    alone = paged_attention(q[:1], k_cache, v_cache, table[:1], starts[:2], lengths[:1], **options)
    assert torch.equal(together[:1], alone)


def test_long_keys_are_split_evenly_and_read_once(kernels):
    inputs = [x.cpu() for x in paged_inputs([(1, 4096)], (8, 2), dtype=torch.bfloat16)]
    with counted() as launches:
        paged_attention(*inputs, causal=True)
    attention, _merge = launches
    reads = [work.loaded["k"] for work in attention.programs.values() if work.loaded["k"]]
    assert reads == [256 * 32 * 2] * 32


def test_a_window_loads_only_its_keys(kernels):
    inputs = [x.cpu() for x in paged_inputs([(1, 4096)], dtype=torch.bfloat16)]
    with counted() as launches:
        paged_attention(*inputs, causal=True, window=(127, 0))
    assert launches[0].total.loaded["k"] == 128 * 2 * 32 * 2


@pytest.mark.parametrize("spare_pages", [0, 40], ids=["tight-cache", "large-cache"])
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_shared_page_gets_the_sum_of_its_gradients(
    backend, request, spare_pages, is_deterministic
):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    k_cache, v_cache = randn(2, 6 + spare_pages, 8, 2, 32)
    table = ints([[4, 1, 0], [4, 1, 5], [4, 2, -1]]) + spare_pages // 2
    indices = table, ints([0, 5, 8, 20]), ints([21, 19, 12])
    check((randn(20, 4, 32), k_cache, v_cache, *indices), gradients=True)


def test_an_fp8_cache_has_no_gradient():
    q, k_cache, v_cache, *indices = paged_inputs([(1, 4)])
    k_cache, v_cache = (x.requires_grad_().to(torch.float8_e5m2) for x in (k_cache, v_cache))
    with pytest.raises(NotImplementedError, match="no gradient for an fp8 k_cache"):
        paged_attention(q, k_cache, v_cache, *indices, causal=True)


@pytest.mark.slow
def test_causal_prefill_skips_the_tiles_above_the_diagonal(kernels):
    inputs = [x.cpu() for x in paged_inputs([(512, 512)], (4, 1), dtype=torch.bfloat16)]
    with counted() as launches:
        paged_attention(*inputs, causal=True)
    assert launches[0].total.flops <= 0.57 * 4 * 512 * 512 * 4 * 32


@pytest.mark.parametrize("page_size", slow_except([4, 64], 4))
def test_unchecked_garbage_stays_inside_the_arguments(kernels, page_size):
    q, k_cache, v_cache, *_ = (x.cpu() for x in paged_inputs([(9, 20)], page_size=page_size))
    garbage = torch.tensor([-(2**31), -1, 0, 3, 9, 77, 2**31 - 1], dtype=torch.int32)
    for _ in range(12):
        table, starts, lengths = (
            garbage[torch.randint(7, shape)] for shape in ((3, 2), (4,), (3,))
        )
        leaves = [x.requires_grad_() for x in (q, k_cache, v_cache)]
        with trusted_arguments():
            out = paged_attention(*leaves, table, starts, lengths, causal=True)
            assert torch.autograd.grad(out.sum(), leaves)[1].shape == k_cache.shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": lambda q: q[:, :3]}, ValueError, "q has 3 heads, expected a multiple of the 2"),
        (
            {"q": lambda q: q[..., :8]},
            ValueError,
            r"q has shape \[5, 4, 8\], expected \[Tq, Hq, D=32\]",
        ),
        (
            {"q": lambda q: q.half()},
            TypeError,
            "k_cache has dtype torch.float32, expected torch.float16",
        ),
        ({"page_table": lambda t: t.float()}, TypeError, "page_table has dtype"),
        ({"page_table": lambda t: t + 100}, ValueError, "page_table holds 10"),
        ({"seqlens_k": lambda n: n + 1000}, ValueError, "seqlens_k holds 1020, expected 0 to 48"),
        ({"cu_seqlens_q": lambda _: ints([0, 4, 3])}, ValueError, "falls from 4 to 3"),
        ({"cu_seqlens_q": lambda _: ints([1, 2, 3])}, ValueError, "starts at 1"),
        ({"cu_seqlens_q": lambda _: ints([0, 2, 6])}, ValueError, "cu_seqlens_q holds 6"),
        ({"window": lambda _: (-2, 0)}, ValueError, "window is"),
        ({"window": lambda _: 128}, ValueError, r"window is 128, expected \(left, right\)"),
        ({"softcap": lambda _: -1.0}, ValueError, "softcap is -1.0"),
        ({"sinks": lambda _: randn(2)}, ValueError, r"sinks has shape \[2\], expected \[Hq=4\]"),
        ({"k_scale": lambda _: randn()}, ValueError, "k_scale is for an fp8 cache"),
    ],
)
def test_bad_input(checked, change, error, message):
    names = ("q", "k_cache", "v_cache", "page_table", "cu_seqlens_q", "seqlens_k")
    arguments = dict(zip(names, paged_inputs([(2, 20), (3, 3)]), strict=True))
    arguments |= {name: edit(arguments.get(name)) for name, edit in change.items()}
    with pytest.raises(error, match=message):
        paged_attention(**arguments, causal=True)
