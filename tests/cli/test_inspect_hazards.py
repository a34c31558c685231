import json
import re

import pytest

pytest.importorskip("triton")


def test_inspect_shows_a_hazard_and_fails(run, monkeypatch):
    monkeypatch.setattr("fusedops.devtools.binary.Binary.hazards", ["a planted hazard"])
    arguments = "inspect", "--shape", "llama-3-8b", "--family", "activation"
    code, out, _ = run(*arguments)
    assert code == 1
    assert re.search("Hazard in swiglu_kernel .*: a planted hazard", out)
    code, out, _ = run(*arguments, "--json")
    assert (code, json.loads(out)[0]["hazards"]) == (1, ["a planted hazard"])
