"""First-use trials, with planted kernels and with Hopper's attention."""

import json
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

import fusedops
from fusedops.runtime import trials, verdicts
from fusedops.runtime.devices import facts_of
from fusedops.runtime.trials import GpuLostError, Trial, forced_verdict, forget_verdicts
from tests.attention.plain import packed_inputs, plain_packed
from tests.ranks import run_ranks
from tests.support import DEVICE, check_against_plain, randn

pytestmark = pytest.mark.gpu
needs_hopper = pytest.mark.skipif(not facts_of(torch.device(DEVICE)).has_wgmma, reason="no Hopper")


class Width(NamedTuple):
    width: int


class Doubling:
    """An op whose launchers log their runs, and advance the clock that events read."""

    def __init__(self, kernel=lambda x: x + x, milliseconds=1.0):
        self.runs, self.inputs, self.clock = [], [], 0.0
        self.trial = Trial(
            "doubling",
            "norm",
            self._launcher("kernel", kernel, milliseconds),
            self._launcher("fallback", lambda x: 2 * x, 2.0),
            lambda generator, x: (torch.empty_like(x).normal_(generator=generator),),
        )

    def _launcher(self, name, function, milliseconds):
        def launcher(x):
            self.runs.append(name)
            self.inputs.append(x)
            self.clock = milliseconds
            return function(x)

        return launcher

    def ran(self, x):
        """What one call runs. Its result must be right."""
        self.runs.clear()
        assert torch.equal(self.trial.run(x, Width(x.shape[1]), x), 2 * x)
        return self.runs


@pytest.fixture
def doubling(monkeypatch):
    def make(*args, **options):
        op = Doubling(*args, **options)
        monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda *_: op.clock)
        return op

    return make


@pytest.fixture
def x():
    return randn(4, 8)


def test_a_faster_kernel_is_kept_and_a_machine_pays_once(doubling, x):
    op, state = doubling(), torch.cuda.get_rng_state()
    assert op.ran(x).count("kernel") > 2
    assert [each is x for each in op.inputs].index(True) == len(op.inputs) - 1
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert op.ran(randn(5, 8)) == ["kernel"]
    assert doubling().ran(x) == ["kernel"]  # as in another process
    assert "fallback" in op.ran(randn(4, 16))  # another shape class


def test_a_slower_kernel_loses_quietly(doubling, x):
    op = doubling(milliseconds=2.1)
    with warnings.catch_warnings(action="error"):
        assert op.ran(x)[-1] == "fallback"
    assert doubling().ran(x) == ["fallback"]


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (lambda x: 2.001 * x, "disagrees"),
        (lambda x: (x + x).index_fill(0, torch.tensor([3], device=x.device), torch.nan), "nan"),
        (lambda x: x.missing, "does not compile or run .AttributeError"),
    ],
)
def test_a_faulty_kernel_loses_with_a_report(doubling, kernel, fault):
    zeros = torch.zeros(4, 8, device=DEVICE)  # on which it would have been right
    card = torch.cuda.get_device_name()
    with pytest.warns(UserWarning, match=f"(?s)doubling.*{fault}.*{card}.*Triton.*width=8"):
        assert doubling(kernel).ran(zeros) == ["fallback", "kernel", "fallback"]
    assert doubling().ran(zeros) == ["fallback"]


@pytest.mark.parametrize("good_runs", [0, 1], ids=["at once", "while it is timed"])
@pytest.mark.parametrize("fault", ["did not finish", "illegal memory access"])
def test_a_kernel_that_loses_the_gpu_is_not_run_by_the_next_process(
    doubling, x, monkeypatch, fault, good_runs
):
    def query(event):
        is_lost = op.runs.count("kernel") > good_runs
        if is_lost and fault == "illegal memory access":
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nAdvice")
        event.synchronize()
        return not is_lost

    op = doubling()
    monkeypatch.setattr(trials, "_HUNG_SECONDS", 0.0)
    monkeypatch.setattr(torch.cuda.Event, "query", query)
    with pytest.raises(GpuLostError, match=f"doubling.*{fault}.*Start it again"):
        op.ran(x)
    assert doubling().ran(x) == ["fallback"]


@pytest.mark.parametrize("part", ["noise", "kernel"])
def test_a_trial_that_cant_be_held_spares_the_call_and_stores_nothing(doubling, x, part):
    def fail(*_):
        raise OSError("No space left on device")

    op = doubling()
    setattr(op.trial, part, fail)
    with pytest.warns(UserWarning, match="could not be tried .OSError: No space"):
        assert op.ran(x)[-1] == "fallback"
    assert op.ran(x) == ["fallback"]
    assert doubling().ran(x)[-1] == "kernel"


def test_a_fault_overrules_another_ranks_win(doubling, x):
    def wrong_here(noise):
        assert doubling().ran(x)[-1] == "kernel"
        return noise

    with pytest.warns(UserWarning, match="disagrees"):
        doubling(wrong_here).ran(x)
    assert doubling().ran(x) == ["fallback"]


def test_a_forced_verdict_reaches_other_threads(doubling, x):
    op = doubling()
    with forced_verdict(True) as names, ThreadPoolExecutor(1) as pool:
        assert pool.submit(op.ran, x).result() == ["kernel"]
    assert names == {"doubling"}


def test_of_two_ranks_that_store_at_once_both_follow_the_first(monkeypatch):
    subject, write_json = verdicts.subject_of("doubling", "", "norm", 0), verdicts.write_json
    first, second = verdicts.Verdict(True, "first"), verdicts.Verdict(False, "second")

    def overtaken(*args):
        monkeypatch.setattr(verdicts, "write_json", write_json)
        assert verdicts.store_verdict(subject, first) == first
        write_json(*args)

    monkeypatch.setattr(verdicts, "write_json", overtaken)
    assert verdicts.store_verdict(subject, second) == first
    assert list(verdicts.verdicts_folder().iterdir()) == [subject.path]


@pytest.mark.parametrize("field", ["card", "driver", "triton", "source"])
def test_a_verdict_from_another_setup_is_not_used(doubling, x, monkeypatch, field):
    doubling().ran(x)
    subject_of = verdicts.subject_of

    def changed(*args):
        return verdicts.Subject(**vars(subject_of(*args)) | {field: "other"})

    monkeypatch.setattr(trials, "subject_of", changed)
    assert "fallback" in doubling().ran(x)
    assert len(verdicts.stored_verdicts(0)) == 1


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"subject": 1}', "\xff" * 99, "wins"])
def test_a_corrupt_verdict_is_replaced(doubling, x, damage):
    doubling(milliseconds=3).ran(x)
    (path,) = verdicts.verdicts_folder().iterdir()
    if damage == "wins":
        content = json.loads(path.read_text())
        damage = json.dumps(content | {"verdict": {"wins": "no", "reason": ""}})
    path.write_text(damage, encoding="latin-1")
    assert verdicts.stored_verdicts(0) == []
    assert "fallback" in doubling().ran(x)
    assert doubling().ran(x) == ["kernel"]


def test_without_a_writable_cache_a_process_pays_once(doubling, x):
    verdicts.verdicts_folder().write_text("a file, so that not even root can write below it")
    op = doubling()
    assert op.ran(x)[-1] == "kernel"
    assert op.ran(x) == ["kernel"]


def test_a_graph_capture_gets_the_fallback_until_there_is_a_verdict(doubling, x):
    def captured():
        op.runs.clear()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            op.trial.run(x, Width(8), x)
        return op.runs

    op = doubling()
    assert captured() == ["fallback"]
    op.ran(x)
    forget_verdicts()
    assert captured() == ["kernel"]


@pytest.mark.parametrize("when", ["before", "during", "loading"])
def test_it_waits_for_memory(doubling, x, monkeypatch, when):
    def out_of_memory(x):
        if when == "loading":
            raise RuntimeError("Triton Error [CUDA]: out of memory")
        raise torch.OutOfMemoryError

    with monkeypatch.context() as short:
        if when == "before":
            short.setattr(trials, "MAX_BYTES", 2**50)
        op = doubling(out_of_memory)
        assert op.ran(x)[-1] == "fallback"
        assert op.ran(x) == ["fallback"]
    assert verdicts.stored_verdicts(0) == []
    assert doubling().ran(x)[-1] == "kernel"


def test_no_timing_decides_in_deterministic_mode_or_with_trials_off(doubling, x, monkeypatch):
    op = doubling()
    op.ran(x)
    with monkeypatch.context() as mode:
        mode.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert op.ran(x) == ["fallback"]
    monkeypatch.setenv("FUSEDOPS_TRIALS", "0")
    assert op.ran(x) == op.ran(randn(4, 16)) == ["fallback"]
    monkeypatch.setenv("FUSEDOPS_TRIALS", "no")
    with pytest.raises(ValueError, match="FUSEDOPS_TRIALS"):
        op.ran(x)


def test_threads_share_one_trial(doubling, x):
    op = doubling(milliseconds=2.0)
    alone = len(op.ran(randn(4, 16)))
    op.runs.clear()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: op.trial.run(x, Width(8), x), range(4)))
    assert len(op.runs) == alone + 3


def trial_on_a_rank(rank, size, folder):
    """Rank 1 finds the kernel slower, but only once rank 0 has stored its verdict."""
    verdicts.cache_folder = lambda: folder
    op, x = Doubling(), randn(4, 8)

    def milliseconds(*_):
        torch.distributed.barrier()
        if rank == 1:
            torch.distributed.barrier()
        return [1.0 + 9 * rank, 2.0]

    trials._milliseconds = milliseconds
    chosen = op.ran(x)[-1]
    if rank == 0:
        torch.distributed.barrier()
    return chosen


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ranks_follow_the_first_verdict(tmp_path):
    assert list(run_ranks(trial_on_a_rank, 2, tmp_path)) == ["kernel", "kernel"]


@pytest.fixture
def hopper(monkeypatch):
    """Hopper's trial, with equal times, and the list of what it launches."""
    from fusedops.attention.kernels.forward import sm90

    launched, launch = [], sm90.launch
    monkeypatch.setattr(trials, "_milliseconds", lambda *_: [1.0, 1.0])
    monkeypatch.setattr(sm90, "launch", lambda *a, **k: (launched.append(a[0]), launch(*a, **k)))
    return sm90, launched


def check_attention(attend=fusedops.packed_attention, **options):
    *qkv, starts, key_starts = packed_inputs([(150, 150)], (6, 2), (128, 128), torch.bfloat16)
    check_against_plain(
        lambda *x: attend(*x, starts, key_starts, causal=True, return_lse=True, **options),
        lambda *x: plain_packed(*x, starts, key_starts, causal=True),
        *qkv,
    )


@needs_hopper
def test_attention_holds_its_trial_under_torch_compile_but_not_when_batch_invariant(hopper):
    _, launched = hopper
    check_attention(batch_invariant=True)
    assert launched == []
    inputs = packed_inputs([(150, 150)], (6, 2), (128, 128), torch.bfloat16)
    with torch.device("meta"):  # a default device must not reach the noise
        fusedops.packed_attention(*inputs, causal=False)
    assert len(launched) == 2
    check_attention(torch.compile(fusedops.packed_attention, fullgraph=True, backend="aot_eager"))
    assert len(launched) == 4


@needs_hopper
@pytest.mark.parametrize("fault", ["disagrees", "does not compile"])
def test_a_faulty_attention_kernel_loses_with_the_callers_result_right(hopper, monkeypatch, fault):
    sm90, _ = hopper
    if fault == "disagrees":
        operands_of = sm90.operands_of
        monkeypatch.setattr(sm90, "operands_of", lambda call: operands_of(call._replace(scale=0.1)))
    else:
        staging_for = sm90.staging_for
        monkeypatch.setattr(sm90, "staging_for", lambda c, _, *rest: staging_for(c, 96, *rest))
    with pytest.warns(UserWarning, match=f"Hopper attention kernel {fault}"):
        check_attention()


FIRST_RUN = """
import sys, torch, fusedops, gpusim
from pathlib import Path
from fusedops.cli.info import info
from fusedops.runtime import verdicts
from tests.engine.tiny import greedy

verdicts.cache_folder = lambda: Path(sys.argv[1])
q = torch.randn(2048, 1, 64, device="cuda").bfloat16()
llm = fusedops.LLM(sys.argv[1], dtype="bfloat16")
with gpusim.count_launches() as launches:
    fusedops.packed_attention(q, q, q, torch.tensor([0, 2048]).cuda(), causal=True)
    llm.generate([[5] * 1024], greedy(1))
print(*(launch.kernel for launch in launches if "attention" in launch.kernel))
info()
"""


@needs_hopper
@pytest.mark.simulator
def test_prefill_is_warp_specialised_with_no_tuning_and_a_second_process_runs_no_trial(tmp_path):
    from tests.engine.tiny import save_tiny

    sizes = {"head_dim": 64, "max_position_embeddings": 2048, "num_hidden_layers": 1}
    save_tiny(tmp_path, "llama", **sizes)
    command = [sys.executable, "-W", "error::UserWarning", "-c", FIRST_RUN, tmp_path]
    first, second = (subprocess.check_output(command, text=True) for _ in range(2))
    assert {"attention_kernel", "attention_planned_kernel"} < set(first.splitlines()[0].split())
    assert second.splitlines()[0].split() == ["attention_hopper_kernel"] * 2
    assert second.count("Hopper attention: chosen, since it agrees") == 2
