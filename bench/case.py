"""What a benchmark case is: one set of inputs, our op, and its peers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.trace import Trace, built_in_trace, read_trace
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import TINY, ModelShape
from fusedops.devtools.timing import Call
from fusedops.runtime.agreement import TOLERANCE

OURS = "fusedops"

# From a case's inputs to the call that is timed. Set-up, such as a change of layout, is not.
Implementation = Callable[[Any], Call]


@dataclass(frozen=True)
class Case:
    series: str  # the cases of a series differ in size alone
    size: int
    make: Callable[[Inputs], Any]
    ours: Implementation
    peers: Mapping[str, Implementation] = field(default_factory=dict)
    flops: int = 0  # that the maths needs
    nbytes: int = 0  # that must cross the memory bus
    peer_tolerance: float = TOLERANCE
    on_host: bool = False  # timed by the wall clock
    is_compared: bool = False  # with the reference, although it is `on_host`
    uncaptured: tuple[str, ...] = ()  # between ranks, the implementations timed without a graph

    @property
    def name(self) -> str:
        return f"{self.series}/{self.size}"

    @property
    def implementations(self) -> dict[str, Implementation]:
        return {OURS: self.ours, **self.peers}

    def row(self, family: str, implementation: str) -> dict[str, Any]:
        """What a row of results says before anything is measured."""
        names = {"family": family, "series": self.series, "implementation": implementation}
        return names | {"size": self.size, "flops": self.flops, "bytes": self.nbytes}


@dataclass(frozen=True)
class Settings:
    smoke: bool
    trace: Trace

    def models(self, *models: ModelShape) -> tuple[ModelShape, ...]:
        return (TINY,) if self.smoke else models

    def sizes(self, *sizes: int) -> tuple[int, ...]:
        return (min(sizes[0], 18),) if self.smoke else sizes


def make_settings(smoke: bool, trace: Path | None) -> Settings:
    requests = built_in_trace() if trace is None else read_trace(trace)
    return Settings(smoke, requests.shortened(24) if smoke else requests)


class Unavailable(Exception):
    """A peer can't run this case; the message says why."""
