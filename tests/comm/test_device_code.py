"""What the interpreter can't show between processes: the machine code, and real concurrency."""

import time

import pytest
import torch

import fusedops as fo
import gpusim
from fusedops.comm.configs import MAX_PROGRAMS, POLLS_PER_SECOND
from fusedops.comm.memory import bytes_needed, regions_of
from fusedops.devtools.inputs import Inputs
from fusedops.runtime.launch import launch
from tests.support import DEVICE, every_dtype, randn

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fusedops.comm.kernels import one_shot as one_shot_module  # noqa: E402
from fusedops.comm.kernels import two_shot as two_shot_module  # noqa: E402
from fusedops.comm.kernels.barrier import Signals, barrier  # noqa: E402
from fusedops.comm.kernels.multimem import from_words, to_words  # noqa: E402
from fusedops.comm.kernels.one_shot import one_shot_kernel  # noqa: E402
from fusedops.comm.kernels.rows import Operands, Spec  # noqa: E402
from fusedops.comm.kernels.two_shot import two_shot_kernel  # noqa: E402
from fusedops.devtools.offline import compile_for  # noqa: E402
from fusedops.runtime.arguments import constants  # noqa: E402

HIDDEN, TOKENS, PROGRAMS = 256, 19, 2
POLLS = POLLS_PER_SECOND["cuda"]


@triton.jit
def repack_kernel(words, values, words_again, VECTORS: tl.constexpr, COLUMNS: tl.constexpr):
    """The multimem instructions' four words a vector, moved by plain loads and stores."""
    rows = tl.arange(0, 2)[:, None]
    places = (rows * VECTORS + tl.arange(0, VECTORS)[None, :]) * 4
    loaded = ()
    for word in tl.static_range(4):
        loaded += (tl.load(words + places + word),)
    tile = from_words(loaded, values.dtype.element_ty)
    tl.store(values + rows * COLUMNS + tl.arange(0, COLUMNS)[None, :], tile)
    packed = to_words(tile)
    for word in tl.static_range(4):
        tl.store(words_again + places + word, packed[word])


@every_dtype
def test_multimem_words_hold_the_values_in_order(kernels, dtype):
    x = randn(2, 64, dtype=dtype)
    words, values = x.view(torch.uint32), torch.zeros_like(x)
    again = torch.zeros_like(x).view(torch.uint32)
    launch(repack_kernel, (1,), words, values, again, words.shape[1] // 4, 64)
    assert torch.equal(values, x)
    assert torch.equal(again.view(dtype), x)


@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot", "multimem"])
def test_peer_loads_are_128_bits_and_barriers_are_system_wide(algorithm):
    make = Inputs("meta")
    x, comm = make.normal(64, 4096), make.communicator(64, 4096, multimem=True)
    with compile_for("sm_90") as binaries:
        fo.all_reduce_rms_norm(x, x, x[0], comm, algorithm=algorithm)
    counts = binaries[0].instructions
    # Peer loads alone bypass L1.
    assert {op for op in counts if op.startswith("LDG.") and "STRONG" in op} == {
        "LDG.E.128.STRONG.GPU"
    }
    assert counts["MEMBAR.ALL.SYS"]
    assert counts["LDGMC.E.F32ADD.BF16x8.RN.STRONG.SYS"] == (algorithm == "multimem")


@triton.jit
def stall(somewhere, rank, step):
    """One time in eight, for some tens of microseconds."""
    seed = rank * 128 + tl.program_id(0)
    for _ in range(tl.randint(seed, step.to(tl.int32)).to(tl.uint32) % 64 // 56 * 40):
        tl.atomic_add(somewhere, 0)


@triton.jit
def stalling_barrier(signals, call, round, is_sound):
    """A reused buffer shows only if a reader is held up just after the barrier."""
    is_sound = barrier(signals, call, round, is_sound)
    stall(signals.failure, call.rank, round)
    return is_sound


@triton.jit
def only_buffer(round, buffer_size):
    return 0


@pytest.fixture
def stalls(monkeypatch):
    for module in (one_shot_module, two_shot_module):
        monkeypatch.setattr(module, "barrier", stalling_barrier)


@triton.jit
def emulated_ranks_kernel(
    x, total, errors, rounds, failures, flags, inputs, scratch, buffer_size, spec, num_rounds,
    max_polls, ONE_SHOT: tl.constexpr, NUM_ROWS: tl.constexpr, VARIANT: tl.constexpr,
):  # fmt: skip
    """One program per rank and flag, with no kernel boundary to line them up between rounds."""
    WORLD: tl.constexpr = len(flags)
    rank, program = tl.program_id(1), tl.program_id(0)
    own_flags, own_input, own_scratch = flags[0], inputs[0], scratch[0]
    for peer in tl.static_range(1, WORLD):
        if rank == peer:
            own_flags, own_input, own_scratch = flags[peer], inputs[peer], scratch[peer]
    signals = Signals(flags, own_flags, rounds + rank * 128, failures + rank, failures + rank)
    x += (rank * tl.num_programs(0) + program) * spec.HIDDEN
    total += (rank * tl.num_programs(0) + program) * NUM_ROWS * spec.HIDDEN
    columns = tl.arange(0, spec.HIDDEN)
    everything = tl.arange(0, 32)[:, None] * spec.HIDDEN + columns[None, :]
    is_real = everything < NUM_ROWS * spec.HIDDEN
    for step in range(num_rounds):
        stall(errors, rank, -step)
        tl.store(x + columns, (step % 1000 + columns) * (rank + 1))
        tl.store(total + everything, -1.0, is_real)
        tl.debug_barrier()
        operands = Operands((x, 0), None, None, None, total, 0.0, None)
        if ONE_SHOT:
            one_shot_kernel(
                operands,
                scratch,
                own_scratch,
                buffer_size,
                signals,
                spec,
                rank,
                NUM_ROWS,
                1,
                max_polls,
            )
        else:
            two_shot_kernel(
                operands, inputs, own_input, scratch, own_scratch, None, signals, spec, False,
                rank, NUM_ROWS, 1, max_polls,
            )  # fmt: skip
        tl.debug_barrier()
        sums = tl.load(total + everything, is_real, other=-1.0)
        expected = (step % 1000 + columns[None, :]) * (WORLD * (WORLD + 1) // 2)
        tl.atomic_add(errors, tl.sum(((sums != -1.0) & (sums != expected)).to(tl.int32)))
        tl.atomic_add(errors + 1, tl.sum((sums == expected).to(tl.int32)) // spec.HIDDEN)
        tl.debug_barrier()


def emulate(ranks, num_rounds, one_shot, device, launched=None, variant="stalls", max_polls=POLLS):
    """`variant` keeps Triton from reusing what it compiled under other patches."""

    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=device)

    nbytes = bytes_needed(TOKENS * HIDDEN, torch.float32)
    regions = regions_of([zeros(nbytes, dtype=torch.uint8) for _ in range(ranks)], torch.float32)
    scratch = regions.scratch[torch.float32]
    counts, failures = zeros(2, dtype=torch.int32), zeros(ranks, dtype=torch.int32)
    launch(
        emulated_ranks_kernel, (PROGRAMS, launched or ranks),
        zeros(ranks, PROGRAMS, HIDDEN), zeros(ranks, PROGRAMS, TOKENS, HIDDEN), counts,
        zeros(ranks, MAX_PROGRAMS, dtype=torch.int64), failures, regions.flags, regions.inputs,
        scratch, len(scratch[0]) // 2,
        constants(Spec, HIDDEN=HIDDEN, BLOCK_ROWS=1, BLOCK_HIDDEN=HIDDEN),
        num_rounds, max_polls,
        one_shot, TOKENS, variant, **{"launch_cooperative_grid": True} if device != "cpu" else {},
    )  # fmt: skip
    return counts, failures


every_algorithm = pytest.mark.parametrize("one_shot", [True, False], ids=["one_shot", "two_shot"])


@every_algorithm
def test_the_emulation_runs_for_one_rank_and_compiles_for_eight(one_shot, stalls):
    assert emulate(1, 3, one_shot, DEVICE)[0].tolist() == [0, 3 * TOKENS]
    with compile_for("sm_90") as binaries:
        emulate(8, 3, one_shot, "meta")
    assert len(binaries) == 1


@pytest.fixture
def num_rounds(request):
    """The simulator takes minutes over 10,000, and its random order needs far fewer."""
    if gpusim.simulated_card() is None:
        yield 10_000
    else:
        with gpusim.interleaved(seed=0):
            yield 1_000 if request.config.getoption("--slow") else 50


@pytest.mark.gpu
@every_algorithm
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_many_rounds_with_random_delays(ranks, one_shot, stalls, num_rounds):
    counts, failures = emulate(ranks, num_rounds, one_shot, "cuda")
    assert not failures.any()
    assert counts.tolist() == [0, num_rounds * ranks * TOKENS]


@pytest.mark.gpu
def test_the_delays_expose_a_missing_second_buffer(stalls, monkeypatch, num_rounds):
    monkeypatch.setattr(one_shot_module, "buffer_of", only_buffer)
    assert emulate(4, num_rounds, True, "cuda", variant="one buffer")[0][0] > 0


@pytest.mark.gpu
def test_a_wait_for_an_absent_rank_ends_and_names_it(stalls):
    assert emulate(2, 2, True, "cuda", launched=1, max_polls=1000)[1].tolist() == [2, 0]


@pytest.mark.gpu
@pytest.mark.skipif(gpusim.simulated_card() is not None, reason="the simulator has no clock")
def test_a_wait_on_the_gpu_lasts_about_its_timeout(stalls):
    emulate(2, 2, True, "cuda")[0].tolist()
    start = time.monotonic()
    assert emulate(2, 2, True, "cuda", launched=1)[1].tolist() == [2, 0]
    assert 0.2 < time.monotonic() - start < 5


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot"])
def test_each_replay_of_a_graph_is_a_new_round(algorithm):
    x, weight = randn(5, HIDDEN), randn(HIDDEN)
    comm = fo.Communicator(max_tokens=5, hidden=HIDDEN, dtype=x.dtype, device="cuda")
    fo.all_reduce_rms_norm(x, x, weight, comm, algorithm=algorithm)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fo.all_reduce_rms_norm(x, x, weight, comm, algorithm=algorithm)
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(result, fo.add_rms_norm(x, x, weight))
    assert comm._link.rounds[0] == (4 if algorithm == "one_shot" else 8)
