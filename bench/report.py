"""A run's tables, in Markdown."""

from collections.abc import Iterable, Iterator, Sequence

from bench import targets
from bench.cases import CASES
from bench.cases.ceilings import FP32_GEMM, INT8_GEMM
from bench.figures import Comparison, Row, ceilings, comparisons
from bench.store import Results

SMOKE_NOTICE = "A rehearsal with tiny shapes: these figures are meaningless for speed."
_COLUMNS = ("Case", "Size", "Implementation", "Time, µs", "Spread", "Rate", "Of ceiling")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = ("" if cell is None else str(cell).replace("|", "\\|") for cell in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def provenance(results: Results) -> str:
    versions = ", ".join(f"{name} {v}" for name, v in results["versions"].items() if v)
    return f"Commit `{results['commit']}`, {results['date']}; {versions}; {results['trace']} trace."


def render_run(results: Results, plots: Sequence[str]) -> str:
    hashes = ", ".join(f"{name} `{digest}`" for name, digest in results["kernel_hashes"].items())
    blocks = [
        f"## {results['card']}",
        *[f"**{SMOKE_NOTICE}**"] * results["smoke"],
        f"{provenance(results)} Kernel hashes: {hashes}.",
    ]
    if unfinished := unfinished_parts(results):
        blocks.append(f"Parts that did not finish: {', '.join(unfinished)}.")
    peaks = ceilings(results)
    if {INT8_GEMM, FP32_GEMM} <= peaks.keys():
        rho = peaks[INT8_GEMM] / peaks[FP32_GEMM]
        blocks.append(f"rho, int8 tensor-core over fp32 CUDA-core throughput: {rho:.1f}.")
    blocks += [f"![{plot}]({plot})" for plot in plots]
    cases = comparisons(results)
    if standings := list(targets.target_rows(cases)):
        blocks += ["### Targets for an H100", markdown_table(targets.COLUMNS, standings)]
    for family in (*CASES, "engine"):
        rows = [
            _cells(case, row)
            for case in cases
            if case.ours["family"] == family
            for row in (case.ours, *case.peers)
        ]
        if rows:
            header = (*_COLUMNS, "Peak MiB", "Launches", "Ratio to best peer")
            blocks += [f"### {family}", markdown_table(header, rows)]
    return "\n\n".join(blocks) + "\n"


def unfinished_parts(results: Results) -> list[str]:
    parts = results["parts"].items()
    return [f"{name} ({part['status']})" for name, part in parts if part["status"] != "done"]


def summary(results: Results) -> Iterator[str]:
    """For each series, the size at which we fare worst."""
    if results["smoke"]:
        yield SMOKE_NOTICE
    worst: dict[str, Comparison] = {}
    for case in sorted(comparisons(results), key=_standing, reverse=True):
        worst[case.ours["series"]] = case
    for series, case in sorted(worst.items()):
        row, ratio = case.ours, case.ratio(case.ours)
        figures = case.rate_and_share(row)[0] if row["status"] == "ok" else row["status"]
        peer = case.best_peer
        versus = f"{ratio:.2f}x {peer['implementation']}" if ratio and peer else ""
        yield f"{series:<56}{row['size']:>10} {figures:>16}  {versus}"
    yield from unfinished_parts(results)


def _standing(case: Comparison) -> float:
    return case.ratio(case.ours) or (float("inf") if case.ours["status"] == "ok" else 0.0)


def _cells(case: Comparison, row: Row) -> list[object]:
    names = [row["series"], row["size"], row["implementation"]]
    if row["status"] != "ok":
        return [*names, f"{row['status']}: {row['reason']}", *[None] * 6]
    rate, share = case.rate_and_share(row)
    ratio, peak = case.ratio(row), row.get("peak_bytes")
    return [
        *names,
        f"{row['seconds'] * 1e6:,.1f}",
        f"{row['spread']:.1%}",
        ", ".join(filter(None, [rate, row.get("note")])),
        share and f"{share:.0%}",
        None if peak is None else f"{peak / 2**20:,.1f}",
        row["launches"],
        ratio and f"{ratio:.2f}",
    ]
