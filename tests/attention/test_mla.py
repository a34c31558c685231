"""Multi-head latent attention, against plain attention over the concatenated features."""

import pytest
import torch

from fusedops import append_kv, mla_attention, plan_attention
from fusedops.runtime.registry import trusted_arguments
from tests.attention.plain import paged_inputs, plain_paged
from tests.support import check_against_plain, counted, every_dtype, every_fp8, ints, randn

SLOW = pytest.mark.slow
# Decode, a speculative chunk, no keys, no queries, and queries before the first key.
LENGTHS = [(1, 70), (3, 33), (1, 0), (0, 5), (3, 2)]


def mla_inputs(lengths, heads=4, dims=(32, 16), page_size=16, dtype=torch.float16, padding=0):
    """Q and the cache, each with its two parts side by side, and the batch's indices."""
    q, cache, _, *indices = paged_inputs(
        lengths, (heads, 1), (sum(dims), 1), page_size, dtype, padding
    )
    return q, cache[:, :, 0], indices


def attend(q, cache, indices, latent_dim, **options):
    sizes = [latent_dim, q.shape[2] - latent_dim]
    return mla_attention(*q.split(sizes, 2), *cache.split(sizes, 2), *indices, **options)


def plain(q, cache, indices, latent_dim, **options):
    keys = cache[:, :, None]
    return plain_paged(q, keys, keys[..., :latent_dim], *indices, **options)


def check(q, cache, indices, latent_dim=32, causal=True, plan=None):
    options = {"scale": q.shape[2] ** -0.5 * 1.3, "causal": causal}
    check_against_plain(
        lambda *x: attend(*x, indices, latent_dim, plan=plan, return_lse=True, **options),
        lambda *x: plain(*x, indices, latent_dim, **options),
        q, cache,
    )  # fmt: skip


def plan_for(q, cache, indices, **options):
    sizes = {"num_q_heads": q.shape[1], "num_kv_heads": 1, "head_dim": q.shape[2]}
    options = {"page_size": cache.shape[1], "causal": True, "num_workers": 3} | options
    return plan_attention(*indices, **sizes | options)


@every_dtype
def test_decode_and_short_chunks(backend, dtype):
    check(*mla_inputs(LENGTHS, dtype=dtype, padding=2))


@pytest.mark.parametrize(
    ("heads", "dims", "page_size", "causal"),
    [
        (16, (512, 64), 64, True),
        (5, (72, 10), 7, False),
        pytest.param(32, (512, 64), 1, True, marks=SLOW),
        pytest.param(128, (512, 64), 16, True, marks=SLOW),
        pytest.param(20, (384, 128), 16, True, marks=SLOW),
    ],
)
def test_sizes(backend, heads, dims, page_size, causal):
    inputs = mla_inputs([(1, 70), (2, 9)], heads, dims, page_size, torch.bfloat16)
    check(*inputs, dims[0], causal)


def test_long_keys_are_split(kernels):
    inputs = mla_inputs([(1, 600)])
    check(*inputs)
    q, cache, indices = inputs
    with counted() as launches:
        attend(q.cpu(), cache.cpu(), [x.cpu() for x in indices], 32, scale=1.0, causal=True)
    assert [launch.kernel for launch in launches] == ["attention_kernel", "merge_splits_kernel"]


@pytest.mark.parametrize("head_dim", [48, pytest.param(32, marks=SLOW)])
def test_a_plan_with_a_shared_prefix(backend, head_dim):
    q, cache, indices = mla_inputs([(1, 200), (2, 140), (1, 130), (3, 20)], heads=16, padding=1)
    indices[0][1:3, :8] = indices[0][0, :8]
    check(q, cache, indices, plan=plan_for(q, cache, indices, head_dim=head_dim))


@every_fp8
@pytest.mark.parametrize("dims", [(128, 64), pytest.param((40, 8), marks=SLOW)], ids=str)
def test_an_fp8_cache_that_append_kv_wrote(backend, fp8, dims):
    entries, scale = randn(40, 1, sum(dims), dtype=torch.bfloat16), randn(1).abs() / 8 + 0.02
    cache = torch.full((3, 16, 1, sum(dims)), torch.nan, device=scale.device).to(fp8)
    append_kv(
        *entries.split(dims, 2),
        *cache.split(dims, 3),
        ints(range(40)),
        k_scale=scale,
        v_scale=scale,
    )
    cache, indices = cache[:, :, 0], [ints([[0, 1, 2]]), ints([0, 2]), ints([40])]
    options = {"scale": 0.1, "causal": True}

    def exact(q):
        return plain(q, (cache.double() * scale).to(q.dtype), indices, dims[0], **options)[0]

    check_against_plain(
        lambda q: attend(q, cache, indices, dims[0], cache_scale=scale, **options),
        exact,
        randn(2, 8, sum(dims), dtype=torch.bfloat16),
    )


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize("heads", [16, 32])
def test_each_cached_byte_is_read_once(kernels, heads, is_planned):
    q, cache, indices = mla_inputs([(1, 100), (1, 37)], heads)
    q, cache, indices = q.cpu(), cache.cpu(), [x.cpu() for x in indices]
    plan = plan_for(q, cache, indices) if is_planned else None
    with counted() as launches:
        attend(q, cache, indices, 32, scale=1.0, causal=True, plan=plan)
    loaded = launches[0].total.loaded
    assert loaded["k"] + loaded["v"] + loaded["k_rope"] == 137 * 48 * 2


def test_unchecked_garbage_stays_inside_the_arguments(kernels):
    q, cache, _ = mla_inputs([(3, 40)])
    garbage = ints([-(2**31), -1, 0, 2, 30, 2**31 - 1])
    for _ in range(4):
        indices = [garbage[torch.randint(6, shape)] for shape in ((2, 3), (3,), (2,))]
        with trusted_arguments():
            assert attend(q, cache, indices, 32, scale=1.0, causal=True).shape == (3, 4, 32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q_rope": lambda x: x[:, :2]}, ValueError, "q_rope"),
        ({"q_latent": lambda x: x[..., :8]}, ValueError, "q_latent"),
        ({"rope_cache": lambda x: x[:1]}, ValueError, "rope_cache"),
        ({"latent_cache": lambda x: x[:, :, None]}, ValueError, "latent_cache"),
        ({"latent_cache": lambda x: x.repeat(1, 1, 17)}, ValueError, "C is 544"),
        ({"latent_cache": torch.Tensor.float}, TypeError, "latent_cache"),
        ({"rope_cache": torch.Tensor.float}, TypeError, "rope_cache"),
        ({"cache_scale": lambda _: randn(1)}, ValueError, "cache_scale is for fp8"),
        ({"page_table": lambda x: x + 99}, ValueError, "page_table"),
        ({"q_latent": lambda x: x.clone().requires_grad_()}, NotImplementedError, "q_latent"),
    ],
)
@pytest.mark.parametrize("is_planned", [False, True])
def test_bad_input(checked, is_planned, changes, error, message):
    q, cache, indices = mla_inputs([(1, 20)])
    tensors = *q.split([32, 16], 2), *cache.split([32, 16], 2), *indices
    names = "q_latent q_rope latent_cache rope_cache page_table cu_seqlens_q seqlens_k"
    arguments = dict(zip(names.split(), tensors, strict=True))
    arguments |= {name: change(arguments.get(name)) for name, change in changes.items()}
    plan = plan_for(q, cache, indices) if is_planned else None
    with pytest.raises(error, match=message):
        mla_attention(**arguments, scale=1.0, causal=True, plan=plan)


def test_a_plan_for_other_heads_is_refused():
    q, cache, indices = mla_inputs([(1, 20)])
    plan = plan_for(q, cache, indices, num_kv_heads=2)
    with pytest.raises(ValueError, match="num_kv_heads 2, and this call has 1"):
        attend(q, cache, indices, 32, scale=1.0, causal=True, plan=plan)
