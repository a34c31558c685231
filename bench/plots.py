"""A run's roofline, and its ratios against size."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.cases.ceilings import COPY, GEMM, INT8_GEMM
from bench.figures import Comparison, ceilings, comparisons
from bench.store import Results


def draw(results: Results, roofline_path: Path, ratios_path: Path) -> None:
    families: dict[str, list[Comparison]] = {}
    for case in comparisons(results):
        if case.ours["status"] == "ok" and case.ours["family"] != "ceilings":
            families.setdefault(case.ours["family"], []).append(case)
    title = results["card"] + ": meaningless for speed" * results["smoke"]
    for figure, path in (
        (_roofline(families, ceilings(results)), roofline_path),
        (_ratios(families), ratios_path),
    ):
        figure.suptitle(title)
        figure.savefig(path, dpi=100)


def _roofline(families: dict[str, list[Comparison]], peaks: dict[str, float]) -> Figure:
    figure = Figure((8, 5), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="FLOPs a byte", ylabel="TFLOP/s")
    for gemm, style in ((GEMM, "k-"), (INT8_GEMM, "k:")):
        if COPY in peaks and gemm in peaks:
            intensities = [2 ** (step / 4) for step in range(-4, 56)]
            roof = [min(x * peaks[COPY], peaks[gemm]) / 1e12 for x in intensities]
            axes.plot(intensities, roof, style, label=gemm)
    for family, cases in families.items():
        if rows := [case.ours for case in cases if case.ours["flops"] and case.ours["bytes"]]:
            speeds = [row["flops"] / row["seconds"] / 1e12 for row in rows]
            axes.scatter([row["flops"] / row["bytes"] for row in rows], speeds, label=family)
    if axes.has_data():
        axes.legend()
    return figure


def _ratios(families: dict[str, list[Comparison]]) -> Figure:
    figure = Figure((11, 3.2 * max(len(families), 1)), layout="constrained")
    for index, (family, cases) in enumerate(families.items(), 1):
        axes = figure.add_subplot(
            len(families), 1, index, title=family, xscale="log", xlabel="size"
        )
        axes.set_ylabel("best peer's time / ours")
        axes.axhline(1, color="black", linewidth=1)
        series: dict[str, list[tuple[int, float]]] = {}
        for case in cases:
            if ratio := case.ratio(case.ours):
                series.setdefault(case.ours["series"], []).append((case.ours["size"], ratio))
        for name, points in series.items():
            axes.plot(*zip(*points, strict=True), marker="o", label=name)
        if series:
            axes.legend(fontsize=6, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
