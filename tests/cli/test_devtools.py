import json

import pytest
import torch

from tests.support import needs_triton


@needs_triton
def test_inspect(run):
    arguments = ("inspect", "--shape", "llama-3-8b", "--family", "gemm")
    code, out, _ = run(*arguments, "--json")
    rows = {(row["case"], row["kernel"]): row for row in json.loads(out)}
    decode, prefill = (rows[f"{n}-tokens", "w4a4_gemm_kernel"] for n in (1, 4096))
    assert (code, prefill["op"], prefill["arch"], prefill["spill_bytes"]) == (
        0,
        "w4a4_linear",
        "sm_90",
        0,
    )
    assert prefill["registers"] > 128 > decode["registers"]
    assert prefill["shared_bytes"] > 227 * 1024 // 2
    assert (prefill["warps_per_sm"], prefill["waves"]) == (8, round(16 * 32 / 132, 2))
    assert (decode["tile_fill"], prefill["tile_fill"]) == (round(1 / 16, 3), 1)
    assert 0 < prefill["main_loop_instructions"] < sum(prefill["instructions"].values())
    assert "train-gelu" in run(*arguments[:-1], "activation")[1]


def test_info_names_the_backend_and_the_table(run, tmp_path):
    code, out, _ = run("info")
    assert code == 0
    assert f"torch:        {torch.__version__}" in out
    assert "backend:      auto" in out
    assert f"none at {tmp_path / 'table.json'}" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "--arch", "sm_1"], "arch is 'sm_1'"),
        (["tune", "--family", "conv"], "family is 'conv'"),
        (["tune"], "tune needs a GPU"),
    ],
)
def test_errors(run, monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, out, err = run(*arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err
