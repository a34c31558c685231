import functools
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.trace import built_in_trace
from fusedops import paged_attention, plan_attention
from fusedops.attention.prefixes import shared_prefixes
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import LLAMA_3_8B, QWEN3_30B_A3B, ModelShape
from fusedops.runtime.registry import trusted_arguments
from tests.attention.plain import OPTIONS, paged_inputs, plain_paged
from tests.support import (
    DEVICE,
    check_against_plain,
    counted,
    every_dtype,
    ints,
    randn,
    slow_except,
)


def plan_for(inputs, causal=True, **options):
    q, k_cache, _, *indices = inputs
    _, page_size, kv_heads, head_dim = k_cache.shape
    sizes = {"num_q_heads": q.shape[1], "num_kv_heads": kv_heads, "head_dim": head_dim}
    return plan_attention(*indices, **sizes, page_size=page_size, causal=causal, **options)


def check(inputs, plan=None, workers=7, causal=True, **options):
    plan = plan or plan_for(inputs, causal, window=options.get("window"), num_workers=workers)
    indices, options["causal"] = inputs[3:], causal
    check_against_plain(
        lambda *x: paged_attention(*x, *indices, plan=plan, return_lse=True, **options),
        lambda *x: plain_paged(*x, *indices, **options),
        *inputs[:3],
    )  # fmt: skip
    return plan


def share(inputs, sequences, keys):
    table, pages = inputs[3], keys // inputs[1].shape[1]
    table[sequences[1:], :pages] = table[sequences[0], :pages].clone()
    return inputs


def mixed_batch(dtype=torch.float16, padding=2):
    lengths = [(1, 300), (70, 200), (0, 0), (2, 280), (1, 256), (3, 1), (1, 150), (1, 129)]
    return share(
        share(paged_inputs(lengths, dtype=dtype, padding=padding), [0, 3, 4], 256), [6, 7], 128
    )


@every_dtype
@pytest.mark.parametrize("workers", slow_except([1, 7, 132], 7))
def test_prefill_decode_and_shared_prefixes_in_one_batch(backend, dtype, workers):
    check(mixed_batch(dtype), workers=workers)


@pytest.mark.parametrize("option", slow_except(OPTIONS, "window", "sinks", "alibi"))
def test_options(kernels, option):
    check(mixed_batch(), **OPTIONS[option]())


@given(
    lengths=st.lists(
        st.tuples(st.sampled_from([0, 1, 1, 3, 40]), st.integers(0, 330)), min_size=1, max_size=5
    ),
    heads=st.sampled_from([(1, 1), (6, 1), (4, 2), (40, 1)]),
    page_size=st.sampled_from([1, 16, 48]),
    causal=st.booleans(),
    window=st.none() | st.tuples(st.integers(-1, 150), st.integers(-1, 9)),
    workers=st.integers(1, 40),
)
def test_any_batch(kernels, lengths, heads, page_size, causal, window, workers):
    torch.manual_seed(0)
    inputs = paged_inputs(lengths, heads, (16, 16), page_size, torch.float16)
    if long := [index for index, (_, len_k) in enumerate(lengths) if len_k >= 144]:
        share(inputs, long, 144)
    check(inputs, None, workers, causal, window=window)


@pytest.mark.parametrize("seed", range(4))
def test_every_key_of_every_token_is_dealt_once_and_merged_within_the_buffers(seed):
    """On the tables alone, which is quick enough for many odd batches."""
    rng = np.random.default_rng(seed)
    for _ in range(60):
        batch, group, heads = rng.integers(1, 12), rng.choice([1, 3, 8, 100]), rng.integers(1, 3)
        queries, lengths = rng.choice([0, 1, 1, 2, 9, 70], batch), rng.integers(0, 600, batch)
        table = np.arange(batch * 40).reshape(batch, 40)
        for row in range(batch):
            pages = rng.integers(40)
            table[row, :pages] = table[rng.integers(row + 1), :pages]
        starts, workers = np.append(0, queries.cumsum()), int(rng.integers(1, 200))
        plan = plan_attention(
            *map(torch.tensor, (table, starts, lengths)), num_q_heads=int(group * heads),
            num_kv_heads=int(heads), head_dim=16, page_size=16, causal=False, num_workers=workers,
        )  # fmt: skip
        *bounds, num_merges, _ = plan._workers.tolist()
        assert bounds == sorted(bounds)
        seen, written, partial = np.zeros((starts[-1], heads, 600), int), [], {}
        for first, count, head, _, first_key, end_key, row, _ in plan._items[: bounds[-1]].tolist():
            for place, token in enumerate(plan._entries[first : first + count, 0].tolist()):
                seen[token, head, first_key:end_key] += 1
                if row < 0:
                    written.append((token, head))
                else:
                    partial[row + place * group] = (token, head)
        assert (
            max(partial, default=-group) + group
            <= 2 * len(plan._merges) * group + workers * plan._tile_rows
        )
        for token, head, *runs in plan._merges[:num_merges].tolist():
            written.append((token, head))
            for first, stride, count in (runs[:3], runs[3:]):
                assert all(partial.pop(first + i * stride) == (token, head) for i in range(count))
        assert not partial
        assert sorted(written) == [(t, h) for t in range(starts[-1]) for h in range(heads)]
        assert (seen == (np.arange(600) < np.repeat(lengths, queries)[:, None, None])).all()


def test_update_refreshes_in_place(backend):
    first = paged_inputs([(1, 70)] * 3 + [(0, 0)] * 5, dtype=torch.float16)
    plan = check(first, plan_for(first, max_tokens=80, num_workers=5))
    addresses, second = [buffer.data_ptr() for buffer in plan._buffers], mixed_batch()
    plan.update(*(x.cpu() for x in second[3:]))
    check(second, plan)
    with pytest.raises(ValueError, match="has 88 tokens, expected max_tokens=80"):
        plan.update(second[3], ints(range(0, 99, 11)), second[5])
    check(second, plan)
    assert [buffer.data_ptr() for buffer in plan._buffers] == addresses


@pytest.mark.gpu
def test_graph_replay_with_longer_keys_than_at_capture():
    *tensors, lengths = inputs = share(
        paged_inputs([(1, 900)] * 3, dtype=torch.float16), [0, 1], 512
    )
    current = torch.full_like(lengths, 20)
    plan = plan_for((*tensors, current))
    paged_attention(*tensors, current, causal=True, plan=plan)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = paged_attention(*tensors, current, causal=True, plan=plan)
    current.copy_(lengths)
    plan.update(*(x.cpu() for x in inputs[3:]))
    graph.replay()
    torch.testing.assert_close(out, paged_attention(*inputs, causal=True), rtol=0, atol=1e-3)


@pytest.mark.parametrize("model", [LLAMA_3_8B, QWEN3_30B_A3B], ids=lambda model: model.name)
@pytest.mark.parametrize("kind", ["decoding", "mixed"])
@pytest.mark.parametrize("requests", [64, 128, 256])
def test_workers_finish_together(model, kind, requests):
    make = Inputs("meta")
    lengths = zip(*getattr(built_in_trace(), kind)(requests), strict=True)
    batch = make.paged_batch(model, *lengths, 16)
    work = plan_for((*batch[:3], *make._host_indices), num_workers=132).work
    assert max(work) <= 1.1 * sum(work) / 132


def test_prefill_workers_read_their_keys_in_step():
    """A model of L2: every worker reads 64 keys per step, and a quarter of all the keys fit."""
    tokens, heads = 8192, LLAMA_3_8B.kv_heads
    make = Inputs("meta")
    batch = make.paged_batch(LLAMA_3_8B, [tokens], [tokens], 16)
    plan = plan_for((*batch[:3], *make._host_indices), num_workers=132)
    reads = [
        [
            (head, block)
            for _, _, head, _, first_key, end_key, _, _ in plan._items[first:end].tolist()
            for block in range(first_key // 64, -(-end_key // 64))
        ]
        for first, end in itertools.pairwise(plan._workers[:133].tolist())
    ]
    cache = functools.lru_cache(heads * tokens // 64 // 4)(lambda block: None)
    for step in itertools.zip_longest(*reads):
        for block in filter(None, step):
            cache(block)
    hits, misses, *_ = cache.cache_info()
    assert misses / (hits + misses) <= 0.15
    assert max(plan.work) <= 1.01 * sum(plan.work) / 132


def test_work_is_what_the_interpreter_counts(kernels):
    inputs = [x.cpu() for x in mixed_batch(padding=0)]
    plan = plan_for(inputs, num_workers=9)
    with counted() as launches:
        paged_attention(*inputs, causal=True, plan=plan)
    attention, _merge = launches
    flops_a_step, bytes_an_item = 4 * 128 * 64 * 32, 12 * 4  # four fields are read again
    assert plan.work == [
        work.flops / flops_a_step + work.loaded["items"] / bytes_an_item
        for work in attention.programs.values()
    ]


def test_a_shared_prefix_is_read_once(kernels):
    make, model = Inputs("cpu"), ModelShape("small", 0, 0, 4, 1, 16)
    batch = make.paged_batch(model, [1] * 32, [1024 + 32] * 32, 16, shared_keys=1024)
    loaded = []
    for plan in (None, make.plan(batch)):
        with counted() as launches:
            paged_attention(*batch, causal=True, plan=plan)
        loaded.append(
            (launches[0].total.loaded["k"] + launches[0].total.loaded["v"]) // (2 * 16 * 2)
        )
    assert loaded == [32 * (1024 + 32), 1024 + 32 * 32]


def test_a_small_shared_prefix_leaves_decode_its_short_tiles():
    inputs = share(paged_inputs([(1, 1024)] * 20, (4, 1), (8, 8), 128), list(range(17)), 128)
    assert plan_for(inputs)._tile_rows == 16
    assert plan_for(share(inputs, list(range(17)), 896))._tile_rows == 128


def test_nested_prefixes_are_shared_where_they_save_most():
    def groups(document_pages):
        table = np.arange(6 * 20).reshape(6, 20)
        table[:, :2] = 0, 1  # a system prompt for all, then one of two documents
        table[1::2, :document_pages], table[::2, :document_pages] = (
            table[i, :document_pages] for i in (1, 0)
        )
        found = shared_prefixes(table, np.full(6, 20 * 128), np.full(6, True), 128)
        return sorted((sorted(group.members.tolist()), group.keys // 128) for group in found)

    assert groups(2) == [([0, 1, 2, 3, 4, 5], 2)]
    assert groups(9) == [([0, 2, 4], 9), ([1, 3, 5], 9)]


def test_a_plan_that_does_not_fit_is_refused(checked):
    q, k_cache, v_cache, table, starts, lengths = inputs = mixed_batch()
    plan, unshared = plan_for(inputs), table.clone()
    unshared[3, 0] = table[1, 0]
    for arguments, options, message in (
        ((q[:, :2], *inputs[1:]), {}, "num_q_heads 4, and this call has 2"),
        (inputs, {"causal": False}, "causal and window"),
        (inputs, {"window": (9, 0)}, "causal and window"),
        (inputs, {"batch_invariant": True}, "batch_invariant refuses it"),
        ((q, k_cache[:, :8], v_cache[:, :8], *inputs[3:]), {}, "page_size 16"),
        ((*inputs[:3], table[:2], starts[:3], lengths[:2]), {}, "a batch of 8"),
        ((*inputs[:5], lengths // 2), {}, "other seqlens_k"),
        ((*inputs[:3], unshared, starts, lengths), {}, "shares pages that this page_table doesn't"),
    ):
        with pytest.raises(ValueError, match=message):
            paged_attention(*arguments, **{"causal": True, "plan": plan} | options)


def test_an_unchecked_stale_plan_stays_inside_the_arguments(kernels):
    q, k_cache, v_cache, table, starts, lengths = inputs = [x.cpu() for x in mixed_batch()]
    plan = plan_for(inputs, num_workers=4)
    with trusted_arguments():
        smaller = q[:5].clone(), k_cache[:3].clone(), v_cache[:3].clone(), table[:, :2].clone()
        assert len(paged_attention(*smaller, starts, lengths, causal=True, plan=plan)) == 5


@pytest.mark.parametrize("batch", [0, 2])
def test_an_empty_batch(backend, batch):
    cache, table = randn(1, 4, 1, 16), torch.zeros(batch, 0, dtype=torch.int32, device=DEVICE)
    inputs = randn(3, 2, 16), cache, cache, table, ints([0] * (batch + 1)), ints([0] * batch)
    plan = plan_for(inputs, num_workers=2)
    assert plan.work == [0, 0]
    assert not paged_attention(*inputs, causal=True, plan=plan).any()
