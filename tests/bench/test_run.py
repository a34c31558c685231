import os
import subprocess
import sys

import pytest
import typer

from bench import parts, publish, store
from bench.parts import Part, run_parts
from bench.report import SMOKE_NOTICE, render_run
from fusedops.devtools.workloads import FAMILIES
from fusedops.runtime.tables import Table


def bench(out, *options):
    command = [sys.executable, "-m", "bench", "--smoke", "--out", out, "--minutes=120", *options]
    result = subprocess.run(command, cwd=store.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr + (out / "log.txt").read_text()
    return result.stdout, store.read_results(out / "results.json")


@pytest.mark.slow
def test_a_whole_rehearsal_checks_and_times_every_family_and_resumes(tmp_path):
    summary, results = bench(tmp_path)
    assert summary.startswith(SMOKE_NOTICE)
    assert {part["status"] for part in results["parts"].values()} == {"done"}
    assert {name.partition(" ")[0] for name in results["parts"]} == set(parts.SHARES)
    assert {file.name for file in tmp_path.iterdir()} == {
        *("results.json", "table.json", "log.txt", "report.md", "roofline.png", "ratios.png")
    }
    log = (tmp_path / "log.txt").read_text()
    assert bench(tmp_path)[1]["rows"] == results["rows"]
    assert (tmp_path / "log.txt").read_text() == log

    rows = results["rows"].values()
    ours = [row for row in rows if row["implementation"] == "fusedops"]
    assert {row["family"] for row in ours} == {"ceilings", "engine", "training", *FAMILIES}
    assert all(row["status"] == "ok" and row["seconds"] > 0 for row in ours)
    assert all(
        row["status"] == "ok" or (row["status"], bool(row["reason"])) == ("unavailable", True)
        for row in rows
    )


@pytest.fixture
def path(tmp_path):
    store.start_or_resume(tmp_path / "results.json", True, "built-in", None)
    return tmp_path / "results.json"


def statuses(path):
    return {name: part["status"] for name, part in store.read_results(path)["parts"].items()}


def test_a_crash_or_a_hang_loses_one_part(path, monkeypatch):
    monkeypatch.setattr(parts, "_TOO_SHORT", 0.1)
    programs = {"a": "import os; os.abort()", "b": "import time; time.sleep(600)", "c": "pass"}
    run_parts([Part("time", name, ["-c", code]) for name, code in programs.items()], path.parent, 6)
    assert statuses(path) == {"time a": "failed", "time b": "timed out", "time c": "done"}
    run_parts([Part("time", name, ["-c", "pass"]) for name in "ac"], path.parent, 0)
    assert (statuses(path)["time a"], statuses(path)["time c"]) == ("no time left", "done")


def row(implementation, microseconds, series="op/model", family="norm", **fields):
    return {
        **{"family": family, "series": series, "size": 8, "implementation": implementation},
        **{"status": "ok", "seconds": microseconds / 1e6, "spread": 0.01, "launches": 1},
        **{"flops": 0, "bytes": 10**6, "peak_bytes": 2**20, **fields},
    }


def test_a_changed_family_is_measured_again(path):
    with store.updating(path) as results:
        results["parts"] = {name: {"status": "done"} for name in ("time norm", "time moe")}
        results["rows"] = {"a": row("fusedops", 1), "b": row("fusedops", 1, family="moe")}
        results["kernel_hashes"]["norm"] = "older"
    store.start_or_resume(path, True, "built-in", None)
    assert (list(statuses(path)), list(store.read_results(path)["rows"])) == (["time moe"], ["b"])
    with pytest.raises(ValueError, match="another trace"):
        store.start_or_resume(path, True, "other.csv", None)


def test_a_loss_is_published_like_a_win(path, tmp_path):
    with pytest.raises(typer.BadParameter, match="meaningless for speed"):
        publish.keep_run(tmp_path, tmp_path / "kept", tmp_path / "shipped")
    rows = [
        row("fusedops", 1, "ceiling/copy", "ceilings"),
        row("fusedops", 4),
        row("quick", 2),
        row("absent", 0, status="unavailable", reason="not installed"),
    ]
    with store.updating(path) as results:
        results.update(card="Test Card", smoke=False, rows={str(i): r for i, r in enumerate(rows)})
    report = render_run(results, [])
    assert "| op/model | 8 | fusedops | 4.0 | 1.0% | 250.0 GB/s | 25% | 1.0 | 1 | 0.50 |" in report
    assert "| absent | unavailable: not installed |" in report

    Table(tmp_path / "table.json", "Test Card").save()
    publish.keep_run(tmp_path, tmp_path / "kept", tmp_path / "shipped")
    assert "### Test Card" in publish.render_runs(tmp_path / "kept")
    assert "| 0.50 |" in (tmp_path / "kept/test-card.md").read_text()
    assert (tmp_path / "shipped/test-card.json").exists()


def test_a_report_says_which_targets_are_met(path):
    gemm, engine = "w4a4_linear/llama-3-8b/down", "engine/llama-3-8b/decode, a token"
    prefill = "packed_attention/llama-3-8b/prefill"
    rows = [
        row("fusedops", 3, "ceiling/copy", "ceilings"),
        row("fusedops", 4, engine, "engine", size=1),
        *(row("fusedops", 2, gemm, "gemm", size=size) for size in (16, 4096)),
        row("fusedops", 5, "expert_parallel_moe/deepseek-v3/8-ranks", "comm", size=128),
        row("all_to_all", 7, "expert_parallel_moe/deepseek-v3/8-ranks", "comm", size=128),
        row("cublas-bf16", 7, gemm, "gemm", size=16),
        row("fusedops", 2, "fused_moe/a/forward", "moe", size=8192) | {"flops": 1.4e9},
        row("fusedops", 2, prefill, "attention", size=8192),
        row("sdpa-cudnn", 3, prefill, "attention", size=8192),
        row("fusedops", 12, f"{prefill}-train", "attention", size=8192),
        row("fusedops", 2, "training step/llama-3-8b/2-layers", "training", size=8192),
        row(
            "liger", 3, "training step/llama-3-8b/2-layers", "training", size=8192, peak_bytes=2**19
        ),
        row("sdpa-cudnn", 11, f"{prefill}-train", "attention", size=8192),
    ]
    with store.updating(path) as results:
        results["rows"] = {str(index): each for index, each in enumerate(rows)}
    report = render_run(results, [])
    assert "| 16 | 3.30x cublas-bf16 | 3.50x cublas-bf16 | yes |" in report
    assert "| 4096 | 1.75x cublas-bf16 | unmeasured |" in report
    assert "| 1 | 80% of the ceiling | 75% of the ceiling | no |" in report
    assert "| 128 | 1.50x all_to_all | 1.40x all_to_all | no |" in report
    assert "| 0.50x less memory than liger | no |" in report
    assert "| 550 TFLOP/s | 700 TFLOP/s | yes |" in report
    assert "| 0.80x sdpa-cudnn in backward | no |" in report


def test_the_performance_page_is_generated_from_the_kept_results():
    assert publish.PAGE.read_text(encoding="utf-8").endswith(publish.render_runs(publish.RESULTS))


@pytest.mark.slow
def test_under_torchrun_the_ranks_are_timed_against_the_collective(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node=2", "-m", "bench", "--smoke"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, f"--out={tmp_path}"], check=True, cwd=store.ROOT, env=environment)
    rows = store.read_results(tmp_path / "results.json")["rows"].values()
    assert [row["status"] for row in rows] == ["ok"] * 4 + ["unavailable"] + ["ok"] * 3
    report = (tmp_path / "report.md").read_text()
    assert "all_reduce_rms_norm/tiny/2-ranks" in report
    assert "| expert_parallel_moe/tiny/2-ranks | 18 | all_to_all |" in report
