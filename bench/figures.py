"""What follows from a run's rows: rates, shares of the ceiling, and ratios to the best peer."""

from dataclasses import dataclass
from typing import Any

from bench.case import OURS
from bench.cases.ceilings import COPY, GEMM, INT8_GEMM
from bench.store import Results

Row = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """One case: our row, and the peers'."""

    ours: Row
    peers: list[Row]
    ceilings: dict[str, float]  # bytes or FLOPs a second

    @property
    def best_peer(self) -> Row | None:
        """Other ways of calling our own op are shown, and are no peers."""
        others = (row for row in self.peers if not row["implementation"].startswith(OURS))
        timed = (row for row in others if row["status"] == "ok")
        return min(timed, key=lambda row: row["seconds"], default=None)

    def ratio(self, row: Row) -> float | None:
        """Above 1, `row` is faster than the best peer."""
        best = self.best_peer
        return best["seconds"] / row["seconds"] if best and row["status"] == "ok" else None

    def rate_and_share(self, row: Row) -> tuple[str, float | None]:
        """Against whichever ceiling bounds the case. Every row is credited with our op's bytes
        and FLOPs, so that rates compare as times do.
        """
        if not row["flops"] and not row["bytes"]:
            return "", None
        gemm = INT8_GEMM if row["series"].startswith(("w4a", INT8_GEMM)) else GEMM
        peak_flops, peak_bytes = self.ceilings.get(gemm), self.ceilings.get(COPY)
        ridge = peak_flops / peak_bytes if peak_flops and peak_bytes else 256
        if row["flops"] > ridge * row["bytes"]:
            rate = row["flops"] / row["seconds"]
            return f"{rate / 1e12:,.1f} TFLOP/s", peak_flops and rate / peak_flops
        rate = row["bytes"] / row["seconds"]
        return f"{rate / 1e9:,.1f} GB/s", peak_bytes and rate / peak_bytes


def ceilings(results: Results) -> dict[str, float]:
    return {
        row["series"]: (row["flops"] or row["bytes"]) / row["seconds"]
        for row in results["rows"].values()
        if row["family"] == "ceilings" and row["status"] == "ok"
    }


def comparisons(results: Results) -> list[Comparison]:
    cases: dict[tuple[str, int], list[Row]] = {}
    for row in results["rows"].values():
        cases.setdefault((row["series"], row["size"]), []).append(row)
    peaks = ceilings(results)
    return [
        Comparison(ours, [row for row in rows if row is not ours], peaks)
        for _, rows in sorted(cases.items())
        for ours in rows
        if ours["implementation"] == OURS
    ]
