"""The project's speed targets on an H100, and how a run stands against each."""

from collections.abc import Iterator
from typing import NamedTuple

from bench.figures import Comparison


class Target(NamedTuple):
    series: str  # how the names of its series begin
    sizes: tuple[int, ...]
    goal: float
    peer: str | None = None  # the goal is a speedup over it; without one, a share of the ceiling

    def reached_in(self, case: Comparison) -> float | None:
        """None if a row that it needs was not measured."""
        if case.ours["status"] != "ok":
            return None
        if self.peer is None:
            return case.rate_and_share(case.ours)[1]
        peers = (row for row in case.peers if row["implementation"] == self.peer)
        return next(
            (r["seconds"] / case.ours["seconds"] for r in peers if r["status"] == "ok"), None
        )

    def describe(self, figure: float) -> str:
        return f"{figure:.2f}x {self.peer}" if self.peer else f"{figure:.0%} of the ceiling"


TARGETS = [
    Target("w4a4_linear/llama-3-8b/", (4096,), 1.6, "cublas-bf16"),
    Target("w4a4_linear/llama-3-8b/", (1, 16), 3.0, "cublas-bf16"),
    Target("linear_cross_entropy/llama-3-8b/train", (8192,), 1.0, "liger"),
    Target("linear_cross_entropy/llama-3-8b/train", (8192,), 1 / 1.4, "torch.compile"),
    Target("engine/llama-3-8b/decode, a token", (1,), 0.8),
]
COLUMNS = ("Case", "Size", "Target", "Measured", "Met")


def target_rows(cases: list[Comparison]) -> Iterator[list[object]]:
    for target in TARGETS:
        for case in cases:
            series, size = case.ours["series"], case.ours["size"]
            if series.startswith(target.series) and size in target.sizes:
                outcome = ["unmeasured", None]
                if (figure := target.reached_in(case)) is not None:
                    outcome = [target.describe(figure), "yes" if figure >= target.goal else "no"]
                yield [series, size, target.describe(target.goal), *outcome]
