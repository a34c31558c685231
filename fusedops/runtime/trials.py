"""First-use trials: check and benchmark a specialised kernel against its fallback on this GPU.

The first time that such a kernel meets a shape class, both run on random inputs. The kernel is
kept if it agrees and is not slower. Until there is a verdict, the fallback runs.
"""

import contextlib
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from fusedops.runtime import compat
from fusedops.runtime.agreement import TOLERANCES, disagreement, spoil
from fusedops.runtime.checks import check_choice
from fusedops.runtime.verdicts import Subject, Verdict, load_verdict, store_verdict, subject_of

# The most memory that a trial holds. Its noise and one result take at most a quarter of it each.
MAX_BYTES = 2**30
_TIE = 1.02  # a kernel within this factor of its fallback's time is not slower
_MOST_ROUNDS, _ENOUGH_MILLISECONDS = 7, 20.0
_HEAD_START_CYCLES = 2_000_000  # about a millisecond
_RETRY_SECONDS = 30.0  # after memory was short
_HUNG_SECONDS, _POLL_SECONDS = 60.0, 1e-4

_lock = threading.RLock()
_forced: tuple[bool, set[str]] | None = None  # for all threads, since backward has its own
_TRIALS: list["Trial[Any]"] = []


class ShapeClass(Protocol):
    """A NamedTuple of whatever the compiled kernels, and the faster of them, may depend on."""

    def _asdict(self) -> dict[str, Any]: ...


Shape = TypeVar("Shape", bound=ShapeClass)


class GpuLostError(RuntimeError):
    """A kernel on trial has hung or faulted, after which a process can't use its GPU."""


@dataclass(eq=False)
class Trial(Generic[Shape]):
    """A kernel that must beat its fallback. Both launchers take the same arguments."""

    name: str
    package: str  # of fusedops, whose source a verdict is stored by
    kernel: Callable[..., Any]
    fallback: Callable[..., Any]
    # From a seeded generator and a call's arguments, to arguments of like sizes that hold noise.
    # It reads only the metadata of the call's tensors.
    noise: Callable[..., Sequence[Any]]
    # Of a row's largest value, by the dtype of the first result.
    tolerance: Callable[[torch.dtype], float] = TOLERANCES.__getitem__
    # Whether to flush L2 before each timing, since in a model the weights come from memory.
    is_timed_cold: bool = False
    # What to compare of a result, where the two launchers' own forms can't be.
    comparable: Callable[[Any], Any] = lambda result: result
    _verdicts: dict[tuple[int, Shape], bool] = field(default_factory=dict)
    _retry_at: float = 0.0

    def __post_init__(self) -> None:
        _TRIALS.append(self)

    def run(self, like: Tensor, shape: Shape, *args: Any) -> Any:
        """Run whichever launcher has won for `shape` on `like`'s GPU."""
        wins: bool | None
        if forced := _forced:
            wins, names = forced
            names.add(self.name)
        elif like.is_meta:
            self.fallback(*args)  # a first call compiles both
            wins = True
        elif wins := are_trials_on():
            key = like.get_device(), shape
            wins = self._verdicts.get(key)
            if wins is None:
                wins = self._decide(key, args)
        return (self.kernel if wins else self.fallback)(*args)

    def _decide(self, key: tuple[int, Shape], args: Sequence[Any]) -> bool:
        gpu, shape = key
        shape_class = " ".join(f"{name}={value}" for name, value in shape._asdict().items())
        subject = subject_of(self.name, shape_class, self.package, gpu)
        with _lock, torch.cuda.device(gpu):
            if key in self._verdicts:  # another thread has just decided
                return self._verdicts[key]
            fault = None
            if (verdict := load_verdict(subject)) is None:
                # A trial makes the host wait, which both of these forbid.
                if torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode():
                    return False
                if time.monotonic() < self._retry_at:
                    return False
                try:
                    _check_room(gpu)
                    verdict, fault = self._hold(subject, gpu, args)
                except GpuLostError:
                    raise
                except Exception as error:
                    if _is_out_of_memory(error):
                        self._retry_at = time.monotonic() + _RETRY_SECONDS
                        return False
                    # It says nothing about the kernel, so the next process tries again.
                    fault = f"could not be tried ({_summary(error)})"
                    verdict = Verdict(False, fault)
            self._verdicts[key] = verdict.wins and not fault
        if fault:
            outcome = "The slower fallback runs in its place, so your results are not affected"
            warnings.warn(_bug_report(subject, fault, outcome), stacklevel=2)
        return self._verdicts[key]

    def _hold(self, subject: Subject, gpu: int, args: Sequence[Any]) -> tuple[Verdict, str | None]:
        """The stored verdict, and what was wrong with the kernel if it was worse than slow."""
        noise = self.noise(torch.Generator(torch.device("cuda", gpu)).manual_seed(0), *args)
        expected = self.comparable(self.fallback(*noise))
        torch.cuda.current_stream().synchronize()  # so that no earlier fault is taken for its own
        is_lost = False
        try:
            if (fault := self._find_fault(noise, expected)) is None:
                del expected
                launchers = self.kernel, self.fallback
                ours, theirs = _milliseconds(launchers, noise, self.is_timed_cold)
                times = f"{1e3 * ours:,.0f} us against the fallback's {1e3 * theirs:,.0f} us"
                verdict = Verdict(ours <= _TIE * theirs, f"it agrees, and takes {times}")
                return store_verdict(subject, verdict), None
        except GpuLostError as error:
            fault, is_lost = str(error), True
        except Exception as error:
            if isinstance(error, OSError) or _is_out_of_memory(error):
                raise
            fault, is_lost = f"does not compile or run ({_summary(error)})", not _gpu_works()
        # A race may show on one rank alone.
        verdict = store_verdict(subject, Verdict(False, f"it {fault}"), overrules=True)
        if is_lost:
            outcome = (
                "This process can't use the GPU any more. Start it again, with FUSEDOPS_TRIALS=0 "
                "to be sure that the fallback runs"
            )
            raise GpuLostError(_bug_report(subject, fault, outcome))
        return verdict, fault

    def _find_fault(self, noise: Sequence[Any], expected: Any) -> str | None:
        result = self.kernel(*noise)
        _finish(torch.cuda.Event())
        dtype = next(x.dtype for x in compat.pytree.tree_leaves(expected) if x is not None)
        difference = disagreement(self.comparable(result), expected, self.tolerance(dtype))
        spoil(result)
        return difference and f"disagrees with its fallback ({difference})"


def are_trials_on() -> bool:
    """In deterministic mode no timing may choose a kernel, so there the fallbacks run."""
    setting = os.environ.get("FUSEDOPS_TRIALS") or "1"
    if setting != "1":
        check_choice("FUSEDOPS_TRIALS", setting, ("0", "1"))
    return setting == "1" and not torch.are_deterministic_algorithms_enabled()


@contextlib.contextmanager
def forced_verdict(wins: bool) -> Iterator[set[str]]:
    """Skip the trials, and run all their kernels or all their fallbacks. For tools and tests.

    It holds for every thread, and yields the names of the trials that the block's calls meet.
    """
    global _forced
    names: set[str] = set()
    before, _forced = _forced, (wins, names)
    try:
        yield names
    finally:
        _forced = before


def forget_verdicts() -> None:
    """Read the stored verdicts again at the next call."""
    for trial in _TRIALS:
        trial._verdicts.clear()
        trial._retry_at = 0.0


def _check_room(gpu: int) -> None:
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    if torch.cuda.mem_get_info(gpu)[0] + cached < MAX_BYTES:
        raise torch.OutOfMemoryError


def _is_out_of_memory(error: Exception) -> bool:
    """The driver, when it has no room for a binary, says so only in words."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error)


def _summary(error: Exception) -> str:
    """torch puts a CUDA error's cause on the first line, and Triton a compiler's on the last."""
    lines = str(error).strip().splitlines() or [""]
    cause = lines[0] if lines[0].startswith("CUDA error") else lines[-1]
    return f"{type(error).__name__}: {cause[:300]}"


def _finish(event: torch.cuda.Event) -> None:
    """Record the event and wait for it. Unlike `synchronize`, this notices a kernel that hangs."""
    event.record()
    deadline = time.monotonic() + _HUNG_SECONDS
    while not event.query():
        if time.monotonic() > deadline:
            raise GpuLostError(f"did not finish in {_HUNG_SECONDS:g} s")
        time.sleep(_POLL_SECONDS)


def _gpu_works() -> bool:
    """After a kernel's fault, every call to the driver fails."""
    try:
        _finish(torch.cuda.Event())
    except RuntimeError:
        return False
    return True


def _milliseconds(
    launchers: Sequence[Callable[..., Any]], noise: Sequence[Any], is_cold: bool
) -> list[float]:
    """Each launcher's least time on the GPU, from rounds in which they take turns."""
    least, spent = [math.inf] * len(launchers), 0.0
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    filler = torch.zeros(l2_bytes // 2, dtype=torch.float32, device="cuda") if is_cold else None
    for _ in range(_MOST_ROUNDS):
        for index, launcher in enumerate(launchers):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            if filler is not None:
                filler.sum()  # reading leaves no dirty lines for the timed work to write back
            compat.keep_gpu_busy(_HEAD_START_CYCLES)  # so that the host's time is not counted
            start.record()
            launcher(*noise)
            _finish(end)
            elapsed = start.elapsed_time(end)
            least[index], spent = min(least[index], elapsed), spent + elapsed
        if spent > _ENOUGH_MILLISECONDS:
            break
    return least


def _bug_report(subject: Subject, fault: str, outcome: str) -> str:
    return (
        f"fusedops' {subject.kernel} kernel {fault}. {outcome}. "
        "Please paste this into a bug report:\n"
        f"  {subject.card}, driver for CUDA {subject.driver}\n"
        f"  fusedops source {subject.source}, torch {torch.__version__}, Triton {subject.triton}\n"
        f"  {subject.shape_class}"
    )
