"""Values and gradients, between real processes."""

import time
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import fusedops as fo
from tests.ranks import run_ranks
from tests.support import assert_accurate, counted, needs_triton

HIDDEN = 40
every_backend = pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=needs_triton), "reference"]
)
FORMS = [("one_shot", False), ("two_shot", False), ("two_shot", True), ("auto", True)]


def communicator(dtype=torch.float32, **options):
    defaults = {"max_tokens": 70, "hidden": HIDDEN, "dtype": dtype, "device": "cpu", "max_sms": 2}
    return fo.Communicator(**defaults | options)


def plain(parts, residual, weight, dtype):
    total = residual + sum(parts)
    return (F.rms_norm(total, total.shape[-1:], eps=1e-6) * weight).to(dtype), total


def call_and_check(comm, tokens, algorithm, is_sharded, residual_dtype=None, place=None):
    """Every rank draws every rank's input, from the same seed."""
    parts = torch.randn(comm.world_size, tokens, comm.hidden).to(comm.dtype)
    residual = torch.randn(tokens, comm.hidden).to(residual_dtype or comm.dtype)
    weight = torch.randn(comm.hidden).to(residual.dtype)
    own = comm.own_tokens(tokens) if is_sharded else slice(None)
    x = parts[comm.rank] if place is None else place(tokens).copy_(parts[comm.rank])
    y, total = fo.all_reduce_rms_norm(
        x, residual[own], weight, comm, algorithm=algorithm, sharded_residual=is_sharded
    )
    plain_y, plain_total = plain(parts, residual, weight, comm.dtype)
    exact_y, exact_total = plain(parts.double(), residual.double(), weight, torch.float64)
    assert_accurate(y, plain_y, exact_y)
    assert_accurate(total, plain_total[own], exact_total[own])
    return [y] if is_sharded else [y, total]


def assert_bit_equal(results):
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def every_form(rank, size, counts):
    with communicator(torch.bfloat16) as comm:
        forms = [*FORMS, ("auto", False), ("collective", False), ("collective", True)]
        results = [call_and_check(comm, t, *form) for t, form in product(counts, forms)]
        comm.check()
    return results


@every_backend
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_few_tokens(backend, size):
    assert_bit_equal(run_ranks(every_form, size, (0, 1, 3, 7, 70), backend=backend))


@needs_triton
@pytest.mark.parametrize("size", [6, 8])
def test_many_ranks(size):
    assert_bit_equal(run_ranks(every_form, size, (11,), backend="triton"))


def dtypes_and_places(rank, size):
    results = []
    for dtype, residual_dtype in ((torch.float16, torch.float32), (torch.float32, None)):
        comm = communicator(dtype)
        places = (
            comm.buffer,
            lambda t, comm=comm: comm.buffer(t + 3)[3:],
            lambda t, dtype=dtype: torch.empty(HIDDEN, t, dtype=dtype).T,
            lambda t, dtype=dtype: torch.empty(t, 2 * HIDDEN, dtype=dtype)[:, 1 : HIDDEN + 1],
        )
        for form, place in product(FORMS[:3], places):
            results.append(call_and_check(comm, 37, *form, residual_dtype, place))
    return results


@every_backend
def test_a_wide_residual_the_buffer_and_strides(backend):
    assert_bit_equal(run_ranks(dtypes_and_places, 2, backend=backend))


def one_rank_late(rank, size):
    comm = communicator()
    for call in range(50):
        time.sleep(0.02 * (rank == call // 17))
        call_and_check(comm, 1 + call * 13 % 40, *FORMS[call // 3 % 3])


@every_backend
def test_50_calls_with_one_rank_delayed(backend):
    run_ranks(one_rank_late, 3, backend=backend)


def remote_bytes(rank, size, tokens):
    comm, counts = communicator(torch.bfloat16, max_tokens=tokens), []
    for is_sharded in (False, True):
        with counted() as launches:
            call_and_check(comm, tokens, "two_shot", is_sharded, place=comm.buffer)
        (launch,) = launches
        moved = launch.total.loaded + launch.total.stored
        assert "own_input" not in moved  # the buffer saved the copy
        assert len(launch.programs) == 2  # max_sms
        remote = (name for name in moved if name.endswith("]") and f"[{rank}]" not in name)
        counts.append(sum(moved[name] for name in remote))
    return counts


@needs_triton
def test_two_shot_moves_what_a_ring_would():
    size, tokens = 3, 200
    ideal = 2 * (size - 1) / size * tokens * HIDDEN * 2
    for counts in run_ranks(remote_bytes, size, tokens, backend="triton"):
        assert counts == pytest.approx([ideal, ideal], rel=0.05)


def two_blocks(x, weights, ups, downs, norm, fork):
    y, residual = x, x
    for weight, up, down in zip(weights, ups, downs, strict=True):
        y, residual = norm(F.linear(F.silu(F.linear(fork(y), up)), down), residual, weight)
    return y


def training(rank, size, compiler):
    comm = communicator()
    for algorithm, is_sharded in FORMS[:3] if compiler is None else FORMS[1:3]:
        options = {"algorithm": algorithm, "sharded_residual": is_sharded}
        model = partial(
            two_blocks,
            norm=partial(fo.all_reduce_rms_norm, comm=comm, **options),
            fork=partial(fo.copy_to_ranks, comm=comm),
        )
        if compiler:
            torch.compiler.reset()
            model = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
        for tokens, stance in ((7, "default"), (12, "fail_on_recompile")):
            shapes = (tokens, HIDDEN), (2, HIDDEN), (2, 6 * size, HIDDEN), (2, HIDDEN, 6 * size)
            whole = [torch.randn(shape).requires_grad_() for shape in shapes]
            seed = torch.randn(tokens, HIDDEN)

            def own(x, weights, ups, downs):
                return x, weights, ups.chunk(size, 1)[rank], downs.chunk(size, 2)[rank]

            leaves = [tensor.detach().clone().requires_grad_() for tensor in own(*whole)]
            with torch.compiler.set_stance(stance):
                # Twice before backward, as gradient accumulation and stacked modules do.
                y = (model(*leaves) + model(*leaves)) / 2
            expected = two_blocks(*whole, fo.add_rms_norm, torch.clone)
            torch.testing.assert_close(
                [y, *torch.autograd.grad(y, leaves, seed)],
                [expected, *own(*torch.autograd.grad(expected, whole, seed))],
                rtol=1e-4,
                atol=1e-4,
            )


@every_backend
def test_two_stacked_blocks_get_one_ranks_gradients(backend):
    run_ranks(training, 3, None, backend=backend)


def test_two_stacked_blocks_compile():
    run_ranks(training, 2, "aot_eager")


def unused_and_repeated(rank, size):
    comm = communicator(timeout=90)

    def model(x, weight):
        fo.all_reduce_rms_norm(x + 1, x, weight, comm)
        first, _ = fo.all_reduce_rms_norm(x, x, weight, comm)
        second, _ = fo.all_reduce_rms_norm(x, x, weight, comm)
        return first + second

    # A rank that had lost or merged a call would be out of step with the one that runs eagerly.
    run = torch.compile(model, fullgraph=True) if rank else model
    x, weight = torch.randn(5, HIDDEN), torch.randn(HIDDEN)
    for needs_grad in (False, True):
        with counted() as launches:
            y = run(x, weight.requires_grad_(needs_grad))
        assert [launch.kernel for launch in launches] == ["one_shot_kernel"] * 3
        torch.testing.assert_close(y, 2 * plain([x, x], x, weight, x.dtype)[0])


@needs_triton
@pytest.mark.slow
def test_unused_and_repeated_calls_survive_inductor():
    run_ranks(unused_and_repeated, 2, backend="triton")


def replayed(rank, size):
    """What a graph does: the same launches with the same arguments, and no host code between."""
    from fusedops.comm.kernels import exchange
    from fusedops.runtime.launch import launch

    comm, x, weight, recorded = communicator(), torch.zeros(5, HIDDEN), torch.randn(HIDDEN), []
    exchange.launch = lambda *args, **options: recorded.append(partial(launch, *args, **options))
    results = [
        fo.all_reduce_rms_norm(x, x * 0, weight, comm, algorithm=algorithm)
        for algorithm in ("one_shot", "two_shot")
    ]
    for _ in range(3):
        parts = torch.randn(size, 5, HIDDEN)
        x.copy_(parts[rank])
        for replay in recorded:
            replay()
        torch.testing.assert_close(results, [plain(parts, 0, weight, x.dtype)] * 2)


@needs_triton
def test_recorded_launches_replay_with_new_inputs():
    run_ranks(replayed, 2, backend="triton")


def uneven_shares(rank, size):
    """Each rank compiles a graph of other shapes, which inductor would order in its own way."""
    comm = communicator(hidden=16)
    norm = partial(fo.all_reduce_rms_norm, comm=comm, sharded_residual=True)
    model = partial(two_blocks, norm=norm, fork=partial(fo.copy_to_ranks, comm=comm))
    shapes = (1, 16), (3, 16), (3, 8, 16), (3, 16, 8)
    leaves, seed = [torch.randn(shape).requires_grad_() for shape in shapes], torch.randn(1, 16)
    comm._link.timeout = 300  # while they compile
    compiled, eager = (
        torch.autograd.grad(run(*leaves), leaves, seed)
        for run in (torch.compile(model, fullgraph=True), model)
    )
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_inductor_keeps_the_order_of_backwards_exchanges():
    run_ranks(uneven_shares, 2)


def test_the_buffer_keeps_no_history_and_may_hold_the_residual(backend):
    comm, x = communicator(), torch.randn(4, HIDDEN, requires_grad=True)
    for _ in range(2):
        comm.buffer(4).copy_(x * x).sum().backward()
    residual = comm.buffer(4).fill_(3)
    _, total = fo.all_reduce_rms_norm(x, residual, x[0], comm, algorithm="two_shot")
    assert torch.equal(total, x + 3)
    product = torch.compile(
        lambda a: torch.mm(a[:, :4], a, out=comm.buffer(4)), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(product(x.detach()), x[:, :4] @ x)
