"""The noise on which attention's kernels hold their trials."""

import pytest
import torch

from fusedops.attention.call import AttentionCall, MlaCall, PlanTables
from fusedops.attention.call_checks import check_call, check_call_values
from fusedops.attention.kernels.backward import sm90
from fusedops.attention.noise import mla_noise_like, noise_like
from fusedops.attention.plan import check_plan_values
from fusedops.attention.tiling import (
    head_splits_for,
    page_size_of,
    suits_hopper_backward,
    suits_hopper_mla,
)
from fusedops.runtime.devices import KNOWN_DEVICES

MAX_BYTES = 2**23
PLAN = PlanTables(*[None] * 5, 128)


def shaped(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def call_of(tokens, batch, heads=(4, 2), page_size=None, max_pages=1, window=(-1, 0)):
    """Its tensors have shapes, and one value each."""
    is_paged = page_size is not None
    k = shaped(*((9, page_size) if is_paged else (tokens,)), heads[1], 64)
    return AttentionCall(
        shaped(tokens, heads[0], 64), k, k, shaped(heads[0]), None, None, None,
        shaped(batch + 1, dtype=torch.int64), shaped(batch + (not is_paged), dtype=torch.int64),
        shaped(batch, max_pages, dtype=torch.int32) if is_paged else None,
        0.3, None, *window, False,
    )  # fmt: skip


def noise_for(call):
    plan = None if call.page_table is None else PLAN
    noise, noise_plan = noise_like(torch.Generator().manual_seed(0), call, plan, MAX_BYTES)
    check_call(noise)
    check_call_values(noise)
    if plan:
        check_plan_values(noise, noise_plan)
        assert noise_plan.tile_rows == 128
    assert 8 * noise.q.nbytes <= MAX_BYTES
    assert 3 * noise.k.nbytes <= MAX_BYTES
    return noise


@pytest.mark.parametrize(
    ("tokens", "batch", "heads", "page_size", "max_pages"),
    [
        (1, 0, (128, 1), None, 0),
        (10**7, 10**5, (2, 2), None, 0),
        (300, 0, (7, 1), 16, 0),
        (10**6, 10**4, (2, 2), 16, 4096),
        (40, 1, (4, 2), 48, 2),  # its noise fits in one page
        (4000, 2, (2, 2), 2064, 1),  # its noise's longest sequence wouldn't
        (10**6, 10**4, (2, 2), 10**6 + 16, 1),
    ],
)
def test_it_is_a_valid_call_of_the_same_kernel(tokens, batch, heads, page_size, max_pages):
    call = call_of(tokens, batch, heads, page_size, max_pages, window=(99, 5))
    assert page_size_of(noise_for(call)) == page_size_of(call)


@pytest.mark.parametrize(("page_size", "smaller"), [(2**20, 128), (2**20 + 32, 32)])
def test_pages_too_large_for_the_limit_become_smaller(page_size, smaller):
    assert page_size_of(noise_for(call_of(500, 2, page_size=page_size, max_pages=2))) == smaller


def test_a_batch_too_large_for_the_limit_keeps_its_mean_length():
    noise = noise_for(call_of(512 * 1000, 1000))
    assert noise.q.shape[0] == 512 * noise.batch


@pytest.mark.parametrize("heads", [(32, 4), (64, 1), (2, 2)])
def test_backwards_fills_the_gpu_as_the_call_does_with_the_calls_head_splits(monkeypatch, heads):
    facts, call = KNOWN_DEVICES["sm_90"]._replace(num_sms=8), call_of(2**15, 1, heads)
    monkeypatch.setattr(sm90, "MAX_BYTES", 4 * MAX_BYTES)
    monkeypatch.setattr(sm90, "device_facts", lambda tensor: facts)
    monkeypatch.setattr(sm90.portable, "attention", lambda noise: ())
    splits = head_splits_for(call, 128, facts)
    noise, noise_splits = sm90.TRIAL.noise(torch.Generator().manual_seed(0), call, splits)
    check_call_values(noise)
    assert noise_splits == splits == head_splits_for(noise, 128, facts)
    assert 3 * noise.k.nbytes <= MAX_BYTES


@pytest.mark.parametrize(
    ("keys", "batch", "suits"), [(4096, 1, True), (77, 1, False), (77, 32, True)]
)
def test_a_verdict_on_square_noise_is_not_used_where_few_keys_leave_sms_idle(keys, batch, suits):
    q, k = (torch.empty(batch * n, 10, 64, dtype=torch.half, device="meta") for n in (4096, keys))
    call = call_of(len(q), batch)._replace(q=q, k=k, v=k)
    assert suits_hopper_backward(KNOWN_DEVICES["sm_90"], call, True) == suits


@pytest.mark.parametrize(
    ("tokens", "batch", "heads", "page_size", "max_pages", "tile_rows"),
    [
        (3, 0, 64, 16, 0, 128),
        (8, 8, 64, 64, 3, 64),
        (8, 8, 64, 64, 3, 128),
        (10**5, 10**4, 128, 16, 4096, 128),
        (2, 1, 128, 48, 2, 128),
        (40, 40, 128, 10**6 + 16, 1, 128),
    ],
)
def test_mlas_is_a_valid_call_of_the_same_kernel(
    tokens, batch, heads, page_size, max_pages, tile_rows
):
    indices = (shaped(*s, dtype=torch.int32) for s in ((batch, max_pages), (batch + 1,), (batch,)))
    mla = MlaCall(
        shaped(tokens, heads, 512), shaped(tokens, heads, 64), shaped(9, page_size, 512),
        shaped(9, page_size, 64), None, *indices, 0.3, True,
    )  # fmt: skip
    generator, plan = torch.Generator().manual_seed(0), PLAN._replace(tile_rows=tile_rows)
    noise, noise_plan = mla_noise_like(generator, mla, plan, MAX_BYTES)
    call = noise.without_rope()
    check_call(call)
    check_call_values(call)
    check_plan_values(call, noise_plan)
    assert noise_plan.tile_rows == tile_rows
    assert page_size_of(call) == page_size_of(mla.without_rope())
    assert suits_hopper_mla(KNOWN_DEVICES["sm_90"], noise)
    assert sum(tensor.nbytes for tensor in noise[:4]) <= MAX_BYTES
