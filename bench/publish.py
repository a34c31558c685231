"""Keeps a run in bench/results, and lists what is kept there in docs/performance.md."""

from pathlib import Path
from typing import Annotated

import typer

from bench import plots, targets
from bench.figures import comparisons
from bench.report import markdown_table, provenance, render_run
from bench.store import ROOT, read_results
from fusedops.runtime.files import write_json
from fusedops.runtime.tables import SHIPPED, file_stem, read_table

RESULTS = ROOT / "bench" / "results"
PAGE = ROOT / "docs" / "performance.md"
_RUNS_HEADING = "## Benchmark runs"


def main(
    run: Annotated[Path | None, typer.Argument(help="A run's --out folder, to keep.")] = None,
) -> None:
    if run is not None:
        keep_run(run, RESULTS, SHIPPED)
    lead, _, _ = PAGE.read_text(encoding="utf-8").partition(_RUNS_HEADING)
    PAGE.write_text(lead + render_runs(RESULTS), encoding="utf-8")


def keep_run(run: Path, results_folder: Path, tables_folder: Path) -> None:
    """It replaces the card's earlier run, and its table ships with the package."""
    results = read_results(run / "results.json")
    if results["smoke"]:
        raise typer.BadParameter(f"{run} is a rehearsal, whose figures are meaningless for speed")
    stem = file_stem(results["card"])
    write_json(results_folder / f"{stem}.json", results)
    images = [f"{stem}-{kind}.png" for kind in ("roofline", "ratios")]
    plots.draw(results, *(results_folder / image for image in images))
    (results_folder / f"{stem}.md").write_text(render_run(results, images), encoding="utf-8")
    if (run / "table.json").exists():
        table = read_table(run / "table.json", results["card"])
        table.path = tables_folder / f"{stem}.json"
        table.save()


def render_runs(folder: Path) -> str:
    """The end of the page: how each kept run stands against the targets."""
    blocks = [_RUNS_HEADING]
    for path in sorted(folder.glob("*.json")):
        run = read_results(path)
        rows = targets.target_rows(comparisons(run))
        blocks += [
            f"### {run['card']}",
            f"{provenance(run)} [Every row](../bench/results/{path.stem}.md), with its peers.",
            markdown_table(targets.COLUMNS, rows),
        ]
    return "\n\n".join(blocks if len(blocks) > 1 else [*blocks, "There are none yet."]) + "\n"


if __name__ == "__main__":
    typer.run(main)
