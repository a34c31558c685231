"""The project's speed targets on an H100, and how a run stands against each."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from bench.case import OURS
from bench.cases.attention_peers import FLASH_ATTENTION_3
from bench.figures import Comparison


class ShareOfCeiling(NamedTuple):
    goal: float

    def reached_in(self, case: Comparison, cases: list[Comparison]) -> float | None:
        return case.rate_and_share(case.ours)[1]

    def describe(self, figure: float) -> str:
        return f"{figure:.0%} of the ceiling"


class Teraflops(NamedTuple):
    goal: float

    def reached_in(self, case: Comparison, cases: list[Comparison]) -> float | None:
        return case.ours["flops"] / case.ours["seconds"] / 1e12

    def describe(self, figure: float) -> str:
        return f"{figure:.0f} TFLOP/s"


class Speedup(NamedTuple):
    goal: float
    peer: str

    def reached_in(self, case: Comparison, cases: list[Comparison]) -> float | None:
        seconds = _seconds_of(self.peer, case)
        return seconds and seconds / case.ours["seconds"]

    def describe(self, figure: float) -> str:
        return f"{figure:.2f}x {self.peer}"


class BackwardSpeedup(NamedTuple):
    """Backward's time is a "-train" row's less that of the forward row of the same name."""

    goal: float
    peer: str

    def reached_in(self, case: Comparison, cases: list[Comparison]) -> float | None:
        wanted = case.ours["series"].removesuffix("-train"), case.ours["size"]
        forward = next((c for c in cases if (c.ours["series"], c.ours["size"]) == wanted), None)
        backward = []
        for name in (self.peer, OURS):
            both, first = _seconds_of(name, case), forward and _seconds_of(name, forward)
            if not both or not first or both <= first:
                return None
            backward.append(both - first)
        return backward[0] / backward[1]

    def describe(self, figure: float) -> str:
        return f"{figure:.2f}x {self.peer} in backward"


class MemorySaving(NamedTuple):
    """The peer's peak memory over ours."""

    goal: float
    peer: str

    def reached_in(self, case: Comparison, cases: list[Comparison]) -> float | None:
        peaks = {row["implementation"]: row.get("peak_bytes") for row in (case.ours, *case.peers)}
        theirs, ours = peaks.get(self.peer), peaks[OURS]
        return theirs / ours if theirs and ours else None

    def describe(self, figure: float) -> str:
        return f"{figure:.2f}x less memory than {self.peer}"


def _seconds_of(implementation: str, case: Comparison) -> float | None:
    rows = (row for row in (case.ours, *case.peers) if row["implementation"] == implementation)
    return next((row["seconds"] for row in rows if row["status"] == "ok"), None)


class Target(NamedTuple):
    series: str  # a pattern for the names of its series, with * for any text
    sizes: tuple[int, ...]
    # Its `reached_in` is None if a row that it needs was not measured.
    measure: ShareOfCeiling | Teraflops | Speedup | BackwardSpeedup | MemorySaving


TARGETS = [
    Target("packed_attention/llama-3-8b/prefill", (8192,), Speedup(1.0, "sdpa-cudnn")),
    Target("packed_attention/llama-3-8b/prefill", (8192,), Speedup(0.97, FLASH_ATTENTION_3)),
    Target(
        "packed_attention/llama-3-8b/prefill-train", (8192,), BackwardSpeedup(1.0, "sdpa-cudnn")
    ),
    Target("paged_attention/llama-3-8b/decode-2k-keys*", (128,), ShareOfCeiling(0.9)),
    Target("mla_attention/16-heads/decode", (128,), ShareOfCeiling(0.8)),
    Target("mla_attention/128-heads/decode", (128,), Teraflops(500)),
    Target("fused_moe/*/forward", (8192,), Teraflops(550)),
    Target("fused_moe/*/train", (8192,), Teraflops(550)),
    Target("route_and_fused_moe/*", (1,), ShareOfCeiling(1 / 1.3)),
    Target("expert_parallel_moe/*", (128,), Speedup(1.5, "all_to_all")),
    Target("w4a4_linear/llama-3-8b/*", (4096,), Speedup(1.75, "cublas-bf16")),
    Target("w4a4_linear/llama-3-8b/*", (1, 16), Speedup(3.3, "cublas-bf16")),
    Target("four_linears/*/llama-3-8b", (1, 16), Speedup(3.3, "cublas-bf16")),
    Target("quantized_linear/w4a16/*", (1, 16), Speedup(3.3, "cublas-bf16")),
    Target("quantized_linear/w4a16/*", (1, 16), Speedup(1.0, "torch._weight_int4pack_mm")),
    Target("quantized_linear/fp8-*", (4096,), Speedup(1.0, "torch._scaled_mm")),
    Target("linear_cross_entropy/llama-3-8b/train", (8192,), Speedup(1.0, "liger")),
    Target("linear_cross_entropy/llama-3-8b/train", (8192,), Speedup(1 / 1.1, "torch.compile")),
    Target("gated_delta_rule/per-head/prefill", (8192,), Speedup(1.3, "fla")),
    Target("gated_delta_rule/per-head/prefill-train", (8192,), BackwardSpeedup(1.3, "fla")),
    Target("gated_delta_rule_decode/*", (128,), ShareOfCeiling(0.8)),
    Target("training step/llama-3-8b/*", (8192,), Speedup(1.0, "liger")),
    Target("training step/llama-3-8b/*", (8192,), MemorySaving(1.0, "liger")),
    Target("dora layer/*/*-rank-384/*", (4096,), Speedup(1.5, "peft")),
    Target("training step/llama-3.2-1b/*", (8192,), Speedup(1.2, "liger")),
    Target("engine/llama-3-8b/decode, a token*", (1,), ShareOfCeiling(0.8)),
]
COLUMNS = ("Case", "Size", "Target", "Measured", "Met")


def target_rows(cases: list[Comparison]) -> Iterator[list[object]]:
    for pattern, sizes, measure in TARGETS:
        for case in cases:
            series, size = case.ours["series"], case.ours["size"]
            if fnmatchcase(series, pattern) and size in sizes:
                figure = measure.reached_in(case, cases) if case.ours["status"] == "ok" else None
                outcome = ["unmeasured", None]
                if figure is not None:
                    outcome = [measure.describe(figure), "yes" if figure >= measure.goal else "no"]
                yield [series, size, measure.describe(measure.goal), *outcome]
