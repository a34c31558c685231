"""Attention over a batch that is split between ranks equals `packed_attention`, and is balanced."""

from itertools import accumulate

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedops as fo
from fusedops.comm.context_parallel.exchange import device_for
from fusedops.comm.context_parallel.plan import plan_for
from fusedops.comm.context_parallel.schedule import Batch, schedule
from gpusim import simulated_card
from tests.ranks import run_ranks
from tests.support import as_tuple, assert_accurate, needs_triton, randn

# Of 48 tokens: a long sequence among short ones, empty ones, padding over whole ranks, no cut.
LENGTHS = [[3, 37, 0, 1, 7], [48], [0, 9, 2], [4] * 12, []]
OPTIONS = [
    {"causal": True},
    {"causal": False},
    {"causal": True, "window": (5, 0), "softcap": 2.0, "scale": 0.4, "sinks": (3,)},
    {"causal": True, "alibi_slopes": (3,), "return_lse": True},
    {"causal": False, "window": (4, 6), "sinks": (3,), "return_lse": True},
    {"causal": False, "window": (-1, 1), "alibi_slopes": (3,)},
    {"causal": False, "alibi_slopes": ("B", 3), "softcap": 2.0, "return_lse": True},
]


def offsets(lengths):
    return (0, *accumulate(lengths))


def results_and_gradients(function, tensors, seeds, cu_seqlens, options):
    leaves = [each.clone().requires_grad_() for each in tensors]
    if "sinks" in options:
        options = options | {"sinks": options["sinks"].clone().requires_grad_()}
    results = as_tuple(function(*leaves, cu_seqlens, **options))
    leaves += [options["sinks"]] if "sinks" in options else []
    seeds = [seed.to(each.dtype) for seed, each in zip(seeds, results, strict=False)]
    return [*results, *torch.autograd.grad(results, leaves, seeds)]


def both(rank, size, lengths, options, dtype=torch.float32, split=fo.context_parallel_attention):
    """This rank's results and gradients, and its slice of `packed_attention`'s in two dtypes."""
    shapes = (48, 3, 16), (48, 1, 16), (48, 1, 8), (48, 3, 8), (48, 3)
    *tensors, grad_out, grad_lse = (torch.randn(shape).to(dtype) for shape in shapes)
    options = dict(options)
    for name in options.keys() & {"sinks", "alibi_slopes"}:
        options[name] = torch.rand([len(lengths) if n == "B" else n for n in options[name]])
    cu_seqlens, seeds = torch.tensor(offsets(lengths)), [grad_out, grad_lse]

    def own(values):
        return [each.chunk(size)[rank] if each.ndim > 1 else each for each in values]

    ours = results_and_gradients(split, own(tensors), own(seeds), cu_seqlens, options)
    if "sinks" in options:
        dist.all_reduce(ours[-1])
    wholes = (
        results_and_gradients(fo.packed_attention, inputs, seeds, cu_seqlens, options)
        for inputs in (tensors, [each.float() for each in tensors])[: 1 + (dtype != torch.float32)]
    )
    return ours, *map(own, wholes)


def check_every_option(rank, size):
    for lengths in LENGTHS:
        for options in OPTIONS:
            torch.testing.assert_close(
                *both(rank, size, lengths, options),
                rtol=2e-5,
                atol=2e-5,
                msg=lambda text, case=(lengths, options): f"{case}: {text}",
            )
    for options in OPTIONS[:2] + OPTIONS[4:5]:
        ours, whole = both(rank, size, LENGTHS[0], options | {"batch_invariant": True})
        count = len(ours) - ("sinks" in options)
        torch.testing.assert_close(ours[:count], whole[:count], rtol=0, atol=0)


def check_in_bf16(rank, size):
    for options in (OPTIONS[0], OPTIONS[-1] | {"return_lse": False}):
        for trio in zip(*both(rank, size, LENGTHS[0], options, torch.bfloat16), strict=True):
            assert_accurate(*trio, 3)


def check_wrappers(rank, size):
    def recomputed(*args, **options):
        keeping = {"use_reentrant": False, "context_fn": fo.keep_attention}
        return checkpoint(fo.context_parallel_attention, *args, **keeping, **options)

    with torch.inference_mode():  # which leaves its plan in the cache
        x = torch.randn(48 // size, 1, 16)
        fo.context_parallel_attention(x, x, x, torch.tensor([0, 30, 48]), causal=True)
    compiled = torch.compile(fo.context_parallel_attention, backend="eager")
    for split, lengths in ((recomputed, [29, 19]), (compiled, [30, 18])):
        torch.testing.assert_close(*both(rank, size, lengths, OPTIONS[0], split=split))


def check_subgroup(rank, size):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]

    def split(*args, **options):
        return fo.context_parallel_attention(*args, groups[rank % 2], **options)

    torch.testing.assert_close(*both(rank // 2, 2, LENGTHS[rank % 2], OPTIONS[0], split=split))


def check_bad_input(rank, size):
    def call(tokens, cu_seqlens, requires_grad=False):
        x = torch.randn(tokens, 1, 16, requires_grad=requires_grad)
        fo.context_parallel_attention(x, x, x, torch.tensor(cu_seqlens), causal=True)

    with pytest.raises(ValueError, match="ranks 0 and 1 differ in cu_seqlens"):
        call(4, [0, 1 + rank, 4])
    with pytest.raises(ValueError, match="differ in the shape, dtype or requires_grad of q"):
        call(4 + rank, [0, 4])
    with pytest.raises(ValueError, match="differ in the shape, dtype or requires_grad of q"):
        call(4, [0, 4], requires_grad=rank == 1)
    with pytest.raises(ValueError, match="cu_seqlens holds 99, expected 0 to 8"):
        call(4, [0, 99])


def run_checks(rank, size, checks):
    for check in checks:
        check(rank, size)


@pytest.mark.parametrize(
    ("size", "others"),
    [(2, [check_wrappers, check_bad_input]), (3, [check_in_bf16]), (4, [check_subgroup])],
    ids=["2", "3", "4"],
)
def test_each_rank_gets_its_slice_of_packed_attention(size, others):
    run_ranks(run_checks, size, [check_every_option, *others], backend="reference")


def check_kernels(rank, size):
    check_in_bf16(rank, size)
    for lengths in LENGTHS[2::2]:  # a rank with no task, and no sequence at all
        torch.testing.assert_close(*both(rank, size, lengths, OPTIONS[4]), rtol=2e-5, atol=2e-5)


@needs_triton
def test_through_the_kernels():
    run_ranks(check_kernels, 2, backend="triton")


def check_on_gpu(rank, size):
    with torch.device("cuda"):
        check_kernels(rank, size)


@pytest.mark.gpu
@pytest.mark.skipif(bool(simulated_card()), reason="gloo can't read a simulated card's memory")
def test_two_ranks_that_share_a_gpu():
    run_ranks(check_on_gpu, 2)


def test_an_offloaded_models_ranks_are_compared_where_their_group_can_read(monkeypatch):
    cpu, cuda = torch.device("cpu"), torch.device("cuda", 1)
    for config, expected in (("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")):
        monkeypatch.setattr(dist, "get_backend_config", lambda group, config=config: config)
        assert (device_for(None, cpu).type, device_for(None, cuda)) == (expected, cuda)


def test_with_no_process_group_it_is_packed_attention():
    q, k, v = randn(3, 9, 2, 16)
    cu_seqlens, options = torch.tensor([0, 5, 8]), {"causal": False, "window": (1, 2)}
    expected = fo.packed_attention(q, k, v, cu_seqlens.to(q.device), **options)
    assert torch.equal(fo.context_parallel_attention(q, k, v, cu_seqlens, **options), expected)


def visible_pairs(batch, tasks):
    total = 0
    for start, stop, sequence in tasks:
        first, end = batch.cu_seqlens[sequence : sequence + 2]
        queries = np.arange(start, stop)
        left, right = (end if reach < 0 else reach for reach in batch[3:5])
        total += (np.minimum(queries + right + 1, end) - np.maximum(queries - left, first)).sum()
    return total


def busiest_over_mean(work):
    return max(work) / np.mean(work)


def long_among_short(size, place):
    short = np.random.default_rng(place).integers(16, 1024, 64).tolist()
    cu_seqlens = offsets([*short[:place], 32768, *short[place:]])
    return Batch(cu_seqlens, -(-cu_seqlens[-1] // size), size, -1, 0)


@pytest.mark.parametrize("place", [0, 20, 64])
@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_one_long_sequence_among_short_ones_is_shared_evenly(size, place):
    batch = long_among_short(size, place)
    assert busiest_over_mean([visible_pairs(batch, tasks) for tasks in schedule(batch)]) < 1.04
    plans = [plan_for(batch, False, rank, torch.device("cpu")) for rank in range(size)]
    # As torch counts attention: every pair in each task's rectangle, masked or not.
    lengths = [(p.cu_seqlens_q.diff().long(), p.earlier_keys.cu_seqlens.diff()) for p in plans]
    assert busiest_over_mean([int((queries * keys).sum()) for queries, keys in lengths]) < 1.15


def counted_flops(rank, size):
    cu_seqlens, x = torch.tensor(offsets([384, *[8] * 48])), torch.randn(768 // size, 1, 16)
    with FlopCounterMode(display=False) as counter:
        fo.context_parallel_attention(x, x, x, cu_seqlens, causal=True)
    return counter.get_total_flops()


def test_the_ranks_really_run_their_shares():
    assert busiest_over_mean(run_ranks(counted_flops, 3, backend="reference")) < 1.15


@settings(max_examples=100)
@given(
    st.lists(st.integers(0, 40) | st.integers(500, 3000), min_size=1, max_size=12),
    st.integers(1, 7),
    st.sampled_from([(-1, 0), (-1, -1), (100, 0), (30, 50), (-1, 9), (9, -1)]),
)
def test_any_lengths_are_covered_once_and_balanced(lengths, size, window):
    batch = Batch(offsets(lengths), sum(lengths) // size + 1, size, *window)
    tasks = schedule(batch)
    queries = [query for own in tasks for start, stop, _ in own for query in range(start, stop)]
    assert sorted(queries) == list(range(sum(lengths)))
    work = [visible_pairs(batch, own) for own in tasks]
    assert max(work) <= 1.03 * np.mean(work) + 2 * max(lengths)  # two queries are the smallest part


def test_a_balanced_batch_moves_nothing_and_a_window_moves_only_its_keys():
    plan = plan_for(Batch(offsets([64] * 8), 128, 4, -1, 0), False, 1, torch.device("cpu"))
    assert (plan.queries.is_local, plan.keys.is_local) == (True, True)
    plan = plan_for(Batch((0, 4096), 1024, 4, 16, 0), False, 1, torch.device("cpu"))
    assert (plan.queries.is_local, plan.keys.received) == (True, [16, 1024, 0, 0])
