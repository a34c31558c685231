import pytest
import torch

from fusedops import append_kv
from fusedops.attention.ops import norm_rope_append
from fusedops.runtime.registry import trusted_arguments
from tests.attention.plain import plain_rope
from tests.norm.test_norm import plain_norm
from tests.support import DEVICE, check_against_plain, every_dtype, every_fp8, ints, randn


@every_dtype
@pytest.mark.parametrize("page_size", [1, 5])
def test_writes_its_slots_and_nothing_else(backend, dtype, page_size):
    k, v = randn(4, 3, 80, dtype=dtype), randn(4, 3, 24, dtype=dtype)
    # The caches are views: heads-first, and every other page.
    k_cache = randn(12, 3, page_size, 80, dtype=dtype).transpose(1, 2)
    v_cache = randn(24, page_size, 3, 24, dtype=dtype)[::2]
    expected = [cache.flatten(0, 1).clone() for cache in (k_cache, v_cache)]
    expected[0][[11, 0, 6]], expected[1][[11, 0, 6]] = k[[0, 2, 3]], v[[0, 2, 3]]
    append_kv(k, v, k_cache, v_cache, ints([11, -1, 0, 6]))
    assert torch.equal(k_cache.flatten(0, 1), expected[0])
    assert torch.equal(v_cache.flatten(0, 1), expected[1])


@every_fp8
def test_fp8_holds_the_scaled_value_saturated(backend, fp8):
    k = randn(2, 2, 16, dtype=torch.bfloat16)
    k[0, 0, :2] = k.new_tensor([1e9, -torch.inf])
    k_cache, v_cache = torch.zeros(2, 1, 2, 2, 16, dtype=fp8, device=DEVICE)
    scale, largest = torch.tensor([0.03, 7.0], device=DEVICE), torch.finfo(fp8).max
    append_kv(k, k, k_cache, v_cache, ints([0, 1]), k_scale=scale)
    for cache, values in ((k_cache, k / scale[:, None]), (v_cache, k.float())):
        assert torch.equal(cache[0].float(), values.clamp(-largest, largest).to(fp8).float())


def test_offsets_past_32_bits(backend):
    caches = torch.empty(2**17 + 1, 2**14, dtype=torch.bfloat16, device=DEVICE)
    k_cache, v_cache = caches[:, :1024].unflatten(1, (2, 16, 1, 32)).unbind(1)
    k, v = randn(2, 1, 1, 32, dtype=torch.bfloat16)
    append_kv(k, v, k_cache, v_cache, ints([2**17 * 16 + 3]))
    assert torch.equal(k_cache[-1, 3], k[0])
    assert torch.equal(v_cache[-1, 3], v[0])


def test_autograd_notices_the_write(backend):
    k_cache, v_cache, weight = randn(1, 4, 1, 8), randn(1, 4, 1, 8), randn(8).requires_grad_()
    loss = (k_cache * weight).sum()
    append_kv(randn(1, 1, 8), randn(1, 1, 8), k_cache, v_cache, ints([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_unchecked_slot_writes_nothing(kernels):
    k, cache = torch.ones(3, 1, 8), torch.zeros(2, 4, 1, 8)
    with trusted_arguments():
        append_kv(k, k, cache, cache, torch.tensor([8, -7, 2**40]))
    assert not cache.any()


@pytest.mark.parametrize(
    ("slots", "message"),
    [([0, 8], "holds 8, expected -1 to 7"), ([-2, 0], "holds -2"), ([3, 3], "3 more than once")],
)
def test_bad_slots_lose_nothing(checked, slots, message):
    k, cache = randn(2, 1, 8), torch.zeros(2, 4, 1, 8, device=DEVICE)
    with pytest.raises(ValueError, match=message):
        append_kv(k, k, cache, cache.clone(), ints(slots))
    assert not cache.any()


@every_dtype
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize(("q_heads", "kv_heads", "head_dim"), [(9, 3, 80), (20, 20, 128)])
def test_the_fused_write_equals_its_three_steps(
    backend, dtype, has_norm, q_heads, kv_heads, head_dim
):
    positions, slots, angles = ints([5, 0, 9]), ints([6, -1, 1]), randn(10, head_dim // 2)
    tables = (positions, angles.cos(), angles.sin())
    counts = [q_heads, kv_heads, kv_heads]

    def fused(qkv, q_weight=None, k_weight=None):
        caches = qkv.new_zeros(2, 2, 4, kv_heads, head_dim)
        q = norm_rope_append(
            *qkv.split(counts, 1), *caches, slots, *tables, q_weight=q_weight, k_weight=k_weight
        )
        return q, *caches.flatten(1, 2)

    def stepwise(qkv, *weights):
        q, k, v = qkv.split(counts, 1)
        if weights:
            q, k = map(plain_norm, (q, k), weights)
        caches = qkv.new_zeros(2, 8, kv_heads, head_dim)
        caches[:, [6, 1]] = torch.stack([plain_rope(k, *tables), v])[:, [0, 2]]
        return plain_rope(q, *tables), *caches

    weights = randn(2, head_dim, dtype=dtype) if has_norm else ()
    check_against_plain(fused, stepwise, randn(3, sum(counts), head_dim, dtype=dtype), *weights)
