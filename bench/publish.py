"""Keeps a run in bench/results, and generates docs/performance.md from what is kept there."""

import json
from pathlib import Path
from typing import Annotated

import typer

from bench import plots
from bench.report import markdown_table, render_run
from bench.store import ROOT, kernel_hashes, read_results
from fusedops.devtools.environment import versions
from fusedops.devtools.workloads import select_workloads
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.files import write_json
from fusedops.runtime.tables import SHIPPED, file_stem, read_table

RESULTS = ROOT / "bench" / "results"
PAGE = ROOT / "docs" / "performance.md"
_COUNTS = "counts.json"
_PEER_COLUMNS = (
    *("Kernel", "Instructions per MMA instruction", "Per MMA tile"),
    *("Peer", "Instructions per MMA instruction", "Per MMA tile"),
)
_COUNTED = {
    "op": "Op",
    "case": "Case",
    "kernel": "Kernel",
    "registers": "Registers",
    "spill_bytes": "Spill",
    "shared_bytes": "Shared bytes",
    "warps_per_sm": "Warps per SM",
    "uses_wgmma": "wgmma",
    "main_loop_instructions": "Main loop",
}


def main(
    run: Annotated[Path | None, typer.Argument(help="A run's --out folder, to keep.")] = None,
    count: Annotated[
        bool, typer.Option(help="Compile for sm_90 again, and keep the counts.")
    ] = False,
    count_peers: Annotated[
        bool, typer.Option(help="The same for FlexAttention and Liger, which must be installed.")
    ] = False,
) -> None:
    if run is not None:
        keep_run(run, RESULTS, SHIPPED)
    counts = json.loads((RESULTS / _COUNTS).read_bytes())
    if count:
        counts |= _count()
    if count_peers:
        from bench.peer_code import peer_loops

        counts["peers"] = {"versions": versions(), "rows": peer_loops()}
    write_json(RESULTS / _COUNTS, counts)
    PAGE.write_text(render_page(RESULTS), encoding="utf-8")


def keep_run(run: Path, results_folder: Path, tables_folder: Path) -> None:
    """It replaces the card's earlier run, and its table ships with the package."""
    results = read_results(run / "results.json")
    if results["smoke"]:
        raise typer.BadParameter(f"{run} is a rehearsal, whose figures are meaningless for speed")
    stem = file_stem(results["card"])
    write_json(results_folder / f"{stem}.json", results)
    plots.draw(results, *(results_folder / f"{stem}-{kind}.png" for kind in ("roofline", "ratios")))
    if (run / "table.json").exists():
        table = read_table(run / "table.json", results["card"])
        table.path = tables_folder / f"{stem}.json"
        table.save()


def render_page(folder: Path) -> str:
    runs = {p.stem: read_results(p) for p in sorted(folder.glob("*.json")) if p.name != _COUNTS}
    measured = [run["card"] for run in runs.values()]
    blocks = [
        "# Performance",
        "Generated from `bench/results` by `python -m bench.publish`. "
        "[Benchmarks and tuning](benchmarks.md) gives the method.",
        f"The kernels have run on: {', '.join(measured)}."
        if measured
        else "**GPU speed is unmeasured: no kernel has run on a GPU.** "
        "This page shows only what was counted.",
        "The kernels are compiled for these cards, but have not run on them: "
        + ", ".join(
            f"{f.arch} ({f.name})" for f in KNOWN_DEVICES.values() if f.name not in measured
        )
        + ".",
    ]
    for stem, run in runs.items():
        images = [f"../bench/results/{stem}-{kind}.png" for kind in ("roofline", "ratios")]
        blocks.append(render_run(run, images).rstrip())
    counts = json.loads((folder / _COUNTS).read_bytes())
    rows = ([row[key] for key in _COUNTED] for row in counts["kernels"])
    blocks += [
        "## Machine code for sm_90",
        f"From `fusedops inspect` under Triton {counts['triton']}, in bf16, at Llama-3-8B's shapes "
        "and Qwen3-30B-A3B's for the experts. The main loop is in instructions per thread, and is "
        "blank where there is none. These are counts, not times.",
        markdown_table(list(_COUNTED.values()), rows),
        "## Main loops beside the peers'",
        "From `python -m bench.publish --count-peers` under torch {torch} and Triton {triton}. "
        "Ours is the worst of a training call's loops. FlexAttention's is its unmasked causal loop "
        "with inductor's H100 defaults, and Liger 0.8.7's the best over its autotuner's tiles. An "
        "MMA tile is 64 x 128 x 16. Where Liger has fewer instructions per MMA instruction, "
        "ours are wider and do more of the work.".format(**counts["peers"]["versions"]),
        markdown_table(_PEER_COLUMNS, ([*row.values()] for row in counts["peers"]["rows"])),
    ]
    return "\n\n".join(blocks) + "\n"


def _count() -> dict[str, object]:
    from fusedops.devtools.inspection import inspect_workload

    workloads = select_workloads(["llama-3-8b"], None) + select_workloads(
        ["qwen3-30b-a3b"], ["moe"]
    )
    distinct: dict[tuple[str, str], dict[str, object]] = {}
    for workload in workloads:
        for row in inspect_workload(workload, "sm_90"):
            distinct.setdefault((row["kernel"], str(row["instructions"])), row)
    kernels = [{key: row[key] for key in _COUNTED} for row in distinct.values()]
    return {"triton": versions()["triton"], "kernel_hashes": kernel_hashes(), "kernels": kernels}


if __name__ == "__main__":
    typer.run(main)
