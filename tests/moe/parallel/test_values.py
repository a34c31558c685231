"""Values, gradients and traffic, between real processes."""

import time
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedops as fo
from fusedops.runtime.backends import runs_kernels
from tests.moe.parallel.support import (
    MAX_TOKENS,
    Layer,
    call_and_check,
    communicator,
)
from tests.moe.test_experts import plain_moe
from tests.ranks import run_ranks
from tests.support import assert_accurate, counted, needs_triton

slow = partial(pytest.param, marks=pytest.mark.slow)


def hard_batches(rank, size):
    with communicator(torch.bfloat16) as comm:
        for counts, routing in (
            ([MAX_TOKENS, 0, 7, 1], "some skipped"),
            ([0, MAX_TOKENS, 3, 17], "one expert"),
        ):
            layer = Layer.draw(comm, counts[:size], routing)
            time.sleep(0.1 * (rank == 1))
            y = layer.run(comm)
            layer.check(y, rank)
            # The same products, summed in the same order.
            assert torch.equal(y, layer.tokens_of(fo.fused_moe(*layer.floats, layer.ids), rank))
        comm.check()


@needs_triton
@pytest.mark.parametrize("size", [2, slow(3), slow(4)])
def test_uneven_counts_an_empty_rank_one_expert_and_a_late_rank(size):
    run_ranks(hard_batches, size, backend="triton")


def many_rounds(rank, size, algorithms):
    comm = communicator()
    for call in range(50):
        counts = [(7 * call + 11 * each) % (MAX_TOKENS + 1) for each in range(size)]
        time.sleep(0.02 * (rank == call % 5))
        routing = ("even", "one expert", "even", "some skipped", "all skipped")[call % 7 % 5]
        algorithm = algorithms[call // 3 % len(algorithms)]
        call_and_check(comm, counts, routing, algorithm, per_rank=2 + call % 2)
    comm.check()


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "algorithms"),
    [(2, ["fused"]), (3, ["fused"]), (4, ["fused"]), (2, ["fused", "all_to_all", "auto"])],
)
def test_50_rounds_in_a_row(size, algorithms):
    run_ranks(many_rounds, size, algorithms, backend="triton")


@pytest.mark.parametrize("size", [2, slow(3), slow(4)])
def test_50_rounds_of_all_to_all(size):
    run_ranks(many_rounds, size, ["all_to_all"])


def options_and_strides(rank, size, dtype):
    comm = communicator(dtype, hidden=40, top_k=3)
    layer = Layer.draw(comm, [5, 20], width=24, has_biases=True)
    layer.ids = layer.ids.long()
    options = {"activation": "gpt_oss", "interleaved": True}
    strided = [tensor.mT.contiguous().mT for tensor in layer.arguments(rank)]
    biases = {name: layer.experts_of(bias, rank) for name, bias in layer.biases.items()}
    for algorithm in ("fused", "all_to_all"):
        y = fo.expert_parallel_moe(*strided, comm, algorithm=algorithm, **options, **biases)
        layer.check(y, rank, **options)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("reference", torch.float16), slow("triton", torch.float16), slow("triton", torch.float32)],
    ids=str,
)
def test_biases_activations_and_strides(backend, dtype):
    run_ranks(options_and_strides, 2, dtype, backend=backend)


def large_tiles(rank, size):
    comm = communicator(torch.bfloat16, max_tokens=150, hidden=1032)
    # The ranks choose tiles of 128, 16 and 32 rows.
    call_and_check(comm, [150, 2, 15], width=136)


@needs_triton
@pytest.mark.slow
def test_ranks_with_different_tiles_and_rows_of_several_pulls():
    run_ranks(large_tiles, 3, backend="triton")


@needs_triton
@pytest.mark.slow
def test_eight_ranks_and_1024_experts():
    run_ranks(most_experts, 8, backend="triton")


def most_experts(rank, size):
    call_and_check(communicator(hidden=16), [1] * size, per_rank=128, width=16)


def gradients(rank, size, counts, dtype):
    comm = communicator(dtype)
    layer = Layer.draw(comm, counts, "some skipped", has_biases=True)
    grad_y = torch.randn_like(layer.x)
    parts = [layer.tokens_of, *[layer.experts_of] * 2, layer.tokens_of, *[layer.experts_of] * 2]
    whole = [*layer.floats, *layer.biases.values()]

    def differentiate(function, tensors, ids, grad_y):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        y = function(*leaves[:4], ids, **dict(zip(layer.biases, leaves[4:], strict=True)))
        return y, *torch.autograd.grad(y, leaves, grad_y.to(y.dtype))

    def ours(*tensors, **biases):
        return fo.expert_parallel_moe(*tensors, comm, **biases)

    own = [part(tensor, rank) for part, tensor in zip(parts, whole, strict=True)]
    own_rest = layer.tokens_of(layer.ids, rank), layer.tokens_of(grad_y, rank)
    results = differentiate(ours, own, *own_rest)
    plain = differentiate(plain_moe, whole, layer.ids, grad_y)
    exact = differentiate(plain_moe, [t.double() for t in whole], layer.ids, grad_y)
    for index, part in enumerate([layer.tokens_of, *parts]):
        expected = part(plain[index], rank), part(exact[index], rank)
        assert_accurate(results[index], *expected, 3 if index else 2, f"result {index}")
    again = differentiate(partial(checkpoint, ours, use_reentrant=False), own, *own_rest)
    torch.testing.assert_close(again, results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("backend", "counts", "dtype"),
    [
        ("reference", [9, 0, 20], torch.float32),
        slow("reference", [9, 24, 1, 5], torch.bfloat16),
        pytest.param("triton", [20, 0], torch.bfloat16, marks=[needs_triton, pytest.mark.slow]),
    ],
)
def test_auto_trains_and_repeats_under_checkpointing(backend, counts, dtype):
    run_ranks(gradients, len(counts), counts, dtype, backend=backend)


def uneven_needs(rank, size):
    comm = communicator()
    layer = Layer.draw(comm, [6, 4])
    whole = [tensor.clone().requires_grad_() for tensor in layer.floats]
    fo.fused_moe(*whole, layer.ids).sum().backward()
    # Rank 0 trains x, and rank 1 only its routing weights.
    arguments, index = layer.arguments(rank), 3 * rank
    arguments[index].requires_grad_()
    fo.expert_parallel_moe(*arguments, comm).sum().backward()
    torch.testing.assert_close(arguments[index].grad, layer.tokens_of(whole[index].grad, rank))
    comm.check()


def test_a_rank_serves_gradients_that_only_its_peers_need():
    run_ranks(uneven_needs, 2)


def quantized(rank, size, formats):
    comm = communicator(torch.bfloat16, hidden=160)
    layer = Layer.draw(comm, [6, 20], width=48)
    x, _, _, weights, ids = layer.arguments(rank)
    for name, act_bits in formats:
        whole = [fo.quantize_weight(w, format=name) for w in (layer.w_gate_up, layer.w_down)]
        own = [w.shard(0, rank, size) for w in whole]
        rounds = comm._link.rounds[0].item()
        y = fo.expert_parallel_moe(x, *own, weights, ids, comm, act_bits=act_bits)
        assert torch.equal(y, fo.fused_moe(x, *whole, weights, ids, act_bits=act_bits))
        can_fuse = act_bits == 16 and name != "int4" and runs_kernels(x.device)
        assert comm._link.rounds[0] == rounds + can_fuse


@pytest.mark.parametrize("backend", ["reference", slow("triton")])
def test_quantized_experts_take_the_kernel_where_their_input_stays_as_it_is(backend):
    formats = [("nvfp4", 16), ("fp8", 16), ("mxfp4", 16), ("fp8", 8), ("int4", 16), ("int4", 4)]
    run_ranks(quantized, 2, formats, backend=backend)


def compiled_and_autocast(rank, size):
    comm = communicator(torch.bfloat16)
    x, *experts, weights, ids = Layer.draw(comm, [6, 3]).arguments(rank)

    def step(x):
        return 2 * fo.expert_parallel_moe(x, *experts, weights, ids, comm)

    expected = step(x)
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(x), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(step(x.float()), expected)
    x.requires_grad_()
    eager, compiled = (
        torch.autograd.grad(function(x).sum(), x)
        for function in (step, torch.compile(step, backend="aot_eager"))
    )
    torch.testing.assert_close(compiled, eager, rtol=0, atol=0)


@pytest.mark.slow
def test_torch_compile_and_autocast():
    run_ranks(compiled_and_autocast, 2)


def test_one_rank_has_had_no_trial_and_so_auto_is_fused_moe(kernels):
    comm = communicator()
    layer = Layer.draw(comm, [3])
    with counted() as launches:
        layer.check(layer.run(comm, "auto"), 0)
    assert [each.kernel for each in launches] == ["gate_up_decode_kernel", "down_decode_kernel"]


def traffic(rank, size):
    comm = communicator(torch.bfloat16, hidden=256)
    layer = Layer.draw(comm, [6, 16, 11])
    with counted() as launches:
        layer.run(comm)
    assert [each.kernel for each in launches] == [
        "sort_assignments_kernel",
        "expert_parallel_kernel",
    ]
    total = launches[1].total
    peers = tuple(f"[{peer}]" for peer in range(size) if peer != rank)
    moved = sum(n for name, n in (total.loaded + total.stored).items() if name.endswith(peers))
    sources = torch.arange(size).repeat_interleave(torch.tensor(layer.counts))
    is_visitor = (layer.ids // 2 == rank) & (sources != rank)[:, None]
    # Each expert's rows from all ranks fit in one tile.
    assert total.loaded["w_gate_up"] == layer.w_gate_up.nbytes // size
    assert total.loaded["w_down"] == layer.w_down.nbytes // size
    return moved, is_visitor.sum().item()


@needs_triton
def test_a_remote_assignment_moves_one_row_each_way_and_weights_are_read_once():
    moved, remote_assignments = map(sum, zip(*run_ranks(traffic, 3, backend="triton"), strict=True))
    # Between each two ranks go three offsets and two flags, whose atomics count both ways.
    assert moved == remote_assignments * (2 * 512 + 4) + 3 * 2 * (3 * 4 + 2 * 2 * 8)


def test_peer_memory_is_k_plus_one_rows_per_token_whatever_the_experts():
    comm = communicator(torch.bfloat16, max_tokens=128, hidden=7168, top_k=8, device="meta")
    nbytes = comm._link.regions.tokens[0].untyped_storage().nbytes()
    assert 1 <= nbytes / (128 * 7168 * 9 * 2) <= 1.002
